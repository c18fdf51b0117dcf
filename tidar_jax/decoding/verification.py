"""Which drafts stand. Both rules name the token that follows each one of the step, and a draft
stands if it is that one.

Coupled verification names AR's own sample. Rejection names the draft itself with probability
min(1, p / q), and else a sample from what p has more of than q, which is never the draft.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from tidar_jax.decoding import sampling
from tidar_jax.decoding.guidance import Guidance, Scores
from tidar_jax.decoding.logprobs import Logprobs, logprobs_of
from tidar_jax.decoding.scores import (
    PassOutput,
    TokenScores,
    guided,
    in_blocks,
    rules_of,
    scores_of,
)
from tidar_jax.decoding.state import NO_TOKEN, Draft
from tidar_jax.model.params import Params
from tidar_jax.model.transformer import read_out

Tokens = Int[Array, "batch tokens"]
# Added to an output index, these give noise that is independent of the draft's.
ACCEPTANCE_NOISE, RESIDUAL_NOISE = 1 << 29, 1 << 30


def sample_targets(
    params: Params, checked: PassOutput, masks: int, extras: bool
) -> tuple[Tokens, Logprobs]:
    """For each row's anchor and drafts: the token after it, and that token's log-probabilities."""
    layout, rows, listed = checked.layout, checked.rows, checked.layout.listed
    assert listed
    size, entry = listed.real_len, listed.entry[: len(rows.length), : layout.real_len]
    count = (entry >= 0).sum()
    row = jnp.clip(listed.segment[:size], 0, len(rows.length) - 1)
    index, pair = listed.index[:size], rows.guidance
    each = TokenScores(
        jnp.arange(size),
        (layout.position[row, index] + (rows.reply_len - rows.length)[row])[:, None],
        jax.tree.map(lambda x: x[row], rows.settings),
        Guidance(
            entry[pair.conditional[row], index],
            entry[pair.unconditional[row], index],
            pair.scale[row],
        ),
        rules_of(checked, row, index) if extras and checked.state.penalties else None,
    )

    logits = params.logits(checked.hidden[:size, None], count)
    if masks and params.drafting.joint:
        first_masks = listed.entry.at[row, layout.real_len + index * masks].get(mode="clip")
        previous = jnp.maximum(checked.tokens[row, index], 0)
        logits = _mixed(params, logits, checked.hidden[first_masks], previous, each.settings.ar_mix)

    def sampled(some: TokenScores) -> Tokens:
        scores = scores_of(params, checked, logits, some)
        vocabulary = jnp.arange(scores.shape[-1])
        return sampling.sample(scores, vocabulary, some.output_index, some.settings)

    zeros = jnp.zeros((size, 1), jnp.int32)
    changed = ((rows.settings.temperature > 0) | (pair.conditional != pair.unconditional)).any()
    named = jax.lax.cond(
        changed | each.rules.apply.any() if each.rules else changed,
        lambda: in_blocks(params, sampled, each, count, zeros),
        lambda: in_blocks(params, sampling.argmax, logits, count, zeros),  # copies no scores
    )
    if extras and checked.draft.tokens.shape[1]:
        named = _with_rejection(params, checked, each, (row, index, count), logits, named)

    def scored(both: tuple[TokenScores, Array]) -> Logprobs:
        some, named = both
        return logprobs_of(guided(logits, some), named, some.settings.logprobs)

    nothing = jax.tree.map(jnp.asarray, Logprobs.zeros((size, 1), logits.shape[-1]))
    logprobs = jax.lax.cond(
        rows.settings.logprobs.any(),
        lambda: in_blocks(params, scored, (each, named), count, nothing),
        lambda: nothing,
    )
    return jax.tree.map(lambda x: x[entry, 0], (named, logprobs))


def accepted_path(
    draft: Draft, named: Tokens, follows: Bool[Array, "batch tokens tokens"]
) -> tuple[Tokens, Int[Array, " batch"]]:
    """The indices of the anchor and the drafts that stand, in order, and how many drafts do.

    `follows[row, i]` marks token i and its ancestors. A draft stands if each of them was named.
    """
    rows, index, depth = jnp.arange(len(named)), jnp.arange(named.shape[1]), follows.sum(-1) - 1
    right = draft.tokens == named[rows[:, None], draft.parents]
    reach = depth * (right[:, None, :] | ~follows[:, :, 1:]).all(-1)
    on_path = follows[rows, reach.argmax(-1)]
    path = (index * (on_path[:, None, :] & (depth[:, None, :] == index[:, None]))).sum(-1)
    return path, reach.max(-1)


def _with_rejection(
    params: Params,
    checked: PassOutput,
    each: TokenScores,
    where: tuple[Array, Array, Array],
    logits: Scores,
    named: Tokens,
) -> Tokens:
    """Replaces AR's samples, in the rows that ask for it. Greedy, the two rules are one.

    Those rows have chains. A tree's drafts are not drawn from any q, so there AR's samples are the
    rejection rule too.
    """
    (row, index, count), settings = where, each.settings
    drafts = checked.draft.tokens.at[row, index].get(mode="fill", fill_value=NO_TOKEN)
    used = settings.rejection & (settings.temperature > 0) & (drafts != NO_TOKEN)

    def verified() -> Tokens:
        states = checked.state.draft_states.at[checked.work.rows[row], index].get(mode="clip")
        proposed = read_out(states[:, None], params.draft_readout, count)

        def by_rejection(inputs: tuple[TokenScores, Array, Array]) -> Tokens:
            some, drafts, copied = inputs
            p, q = (
                jax.nn.softmax(sampling.filtered(scores, some.settings))
                for scores in (scores_of(params, checked, logits, some), guided(proposed, some))
            )
            if params.drafting.shortlist_size:
                q = jnp.zeros_like(p).at[..., params.draft_vocabulary].set(q)
            vocabulary, seed, at = jnp.arange(p.shape[-1]), some.settings.seed, some.output_index
            is_draft = vocabulary == drafts[:, None, None]
            q = jnp.where(copied[:, None, None], is_draft, q)  # a copy is certain

            probability = sampling.uniform(seed, at + ACCEPTANCE_NOISE, vocabulary[:1])[..., 0]
            stands = probability * (q * is_draft).sum(-1) < (p * is_draft).sum(-1)
            noise = sampling.gumbel(seed, at + RESIDUAL_NOISE, vocabulary)
            return jnp.where(
                stands, drafts[:, None], sampling.argmax(jnp.log(residual(p, q)) + noise)
            )

        inputs = (each, drafts, checked.draft.copied.at[row, index].get(mode="clip"))
        return jnp.where(
            used[:, None], in_blocks(params, by_rejection, inputs, count, named), named
        )

    return jax.lax.cond((used & (each.entry < count)).any(), verified, lambda: named)


def residual(p: Scores, q: Scores) -> Scores:
    """Not normalised. If p equals q, only rounding can reject a draft, and p stands in."""
    surplus = jnp.maximum(p - q, 0)
    return jnp.where(surplus.any(-1, keepdims=True), surplus, p)


def _mixed(
    params: Params, logits: Scores, first_masks: Array, clean: Array, ar_mix: Array
) -> Scores:
    """The paper's logit mixing. A joint block's first mask has the same target as its origin."""

    def mixed() -> Scores:
        weight, masks = ar_mix[:, None, None], params.draft_logits(first_masks, clean)[:, None]
        return jnp.where(weight < 1, weight * logits + (1 - weight) * masks, logits)

    return jax.lax.cond((ar_mix < 1).any(), mixed, lambda: logits)
