"""Which drafts stand. Both rules name a token for each slot, and a draft stands if it is that one.

Coupled verification names AR's own sample. Rejection names the draft itself with probability
min(1, p / q), and else a sample from what p has more of than q, which is never the draft.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from tidar_jax.decoding import sampling
from tidar_jax.decoding.drafting import draft_scores
from tidar_jax.decoding.guidance import Scores
from tidar_jax.decoding.state import NO_TOKEN, DecodeState, Draft
from tidar_jax.model.params import Params

Tokens = Int[Array, "batch tokens"]
# Added to an output index, these give noise that is independent of the draft's.
ACCEPTANCE_NOISE, RESIDUAL_NOISE = 1 << 29, 1 << 30


def accepted_path(
    draft: Draft, chosen: Tokens, follows: Bool[Array, "batch tokens tokens"]
) -> tuple[Tokens, Int[Array, " batch"]]:
    """The slots of the anchor and the drafts that stand, in order, and the number of those drafts.

    `follows[row, i]` marks slot i and its ancestors. A draft stands if each of them was named.
    """
    rows, slot, depth = jnp.arange(len(chosen)), jnp.arange(chosen.shape[1]), follows.sum(-1) - 1
    named = draft.tokens == chosen[rows[:, None], draft.parents]
    reach = depth * (named[:, None, :] | ~follows[:, :, 1:]).all(-1)
    on_path = follows[rows, reach.argmax(-1)]
    path = (slot * (on_path[:, None, :] & (depth[:, None, :] == slot[:, None]))).sum(-1)
    return path, reach.max(-1)


def along(draft: Draft, path: Tokens, accepted: Int[Array, " batch"]) -> Int[Array, "batch drafts"]:
    """The drafts as one chain: those that stand, and then those that went on from them."""
    if draft.layout != "tree":
        return draft.tokens
    rows, index = jnp.arange(len(path)), jnp.arange(draft.tokens.shape[1])
    children = draft.parents == path[rows, accepted][:, None]
    rival = jnp.where(children.any(-1), draft.tokens[rows, children.argmax(-1)], NO_TOKEN)
    rejected = jnp.where(index == accepted[:, None], rival[:, None], NO_TOKEN)
    standing = draft.tokens[rows[:, None], path[:, 1:] - 1]
    return jnp.where(index < accepted[:, None], standing, rejected)


def with_rejection(params: Params, state: DecodeState, logits: Scores, chosen: Tokens) -> Tokens:
    """Replaces AR's samples, in the rows that ask for it. Greedy, the two rules are one.

    A tree's drafts are not drawn from any q, so there AR's samples are the rejection rule too.
    """
    draft, settings = state.draft, state.settings
    assert isinstance(draft, Draft)
    if not (count := draft.tokens.shape[1]) or draft.layout == "tree":
        return chosen
    used = (settings.rejection & (settings.temperature > 0))[:, None] & (draft.tokens != NO_TOKEN)

    def verified() -> Tokens:
        p = jax.nn.softmax(sampling.filtered(logits[:, :count], settings))
        scores = draft_scores(params, draft.states, state.guidance)
        q = jax.nn.softmax(sampling.filtered(scores, settings))
        if params.drafting.shortlist_size:
            q = jnp.zeros_like(p).at[..., params.draft_vocabulary].set(q)
        vocabulary, indices = jnp.arange(p.shape[-1]), state.next_indices(count)
        is_draft = vocabulary == draft.tokens[..., None]
        q = jnp.where(draft.copied[..., None], is_draft, q)  # a copy is certain

        chance = sampling.uniform(settings.seed, indices + ACCEPTANCE_NOISE, vocabulary[:1])[..., 0]
        stands = chance * (q * is_draft).sum(-1) < (p * is_draft).sum(-1)
        noise = sampling.gumbel(settings.seed, indices + RESIDUAL_NOISE, vocabulary)
        named = jnp.where(stands, draft.tokens, sampling.argmax(jnp.log(residual(p, q)) + noise))
        return chosen.at[:, :count].set(jnp.where(used, named, chosen[:, :count]))

    return jax.lax.cond(used.any(), verified, lambda: chosen)


def residual(p: Scores, q: Scores) -> Scores:
    """Not normalised. If p equals q, only rounding can reject a draft, and p stands in."""
    surplus = jnp.maximum(p - q, 0)
    return jnp.where(surplus.any(-1, keepdims=True), surplus, p)
