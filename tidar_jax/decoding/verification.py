"""Which drafts stand. Both rules name a token for each slot, and a draft stands if it is that one.

Coupled verification names AR's own sample. Rejection names the draft itself with probability
min(1, p / q), and else a sample from what p has more of than q, which is never the draft.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from tidar_jax.decoding import sampling
from tidar_jax.decoding.drafting import draft_scores
from tidar_jax.decoding.guidance import Scores
from tidar_jax.decoding.state import NO_TOKEN, DecodeState, Draft
from tidar_jax.model.params import Params

Tokens = Int[Array, "batch tokens"]
# Added to an output index, these give noise that is independent of the draft's.
ACCEPTANCE_NOISE, RESIDUAL_NOISE = 1 << 29, 1 << 30


def count_accepted(
    drafts: Int[Array, "batch drafts"], chosen: Int[Array, "batch drafts+1"]
) -> Int[Array, " batch"]:
    return jnp.cumprod(drafts == chosen[:, :-1], axis=1).sum(axis=1)


def with_rejection(params: Params, state: DecodeState, logits: Scores, chosen: Tokens) -> Tokens:
    """Replaces AR's samples, in the rows that ask for it. Greedy, the two rules are one."""
    draft, settings = state.draft, state.settings
    assert isinstance(draft, Draft)
    if not (count := draft.tokens.shape[1]):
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
