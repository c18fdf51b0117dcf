"""Decides which drafts are accepted. Both rules sample a target, the token that follows each token
of the step. A draft is accepted if it equals its parent's target.

In coupled verification the target is AR's sample. In rejection sampling it is the draft itself
with probability min(1, p / q), and otherwise a sample from max(p - q, 0), which is never the draft.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from tidar_jax.decoding import sampling
from tidar_jax.decoding.branching import only_if
from tidar_jax.decoding.guidance import Guidance, Scores
from tidar_jax.decoding.logits import StepLogits
from tidar_jax.decoding.logprobs import Logprobs, logprobs_of
from tidar_jax.decoding.scores import (
    PassOutput,
    SamplingInputs,
    guided,
    map_in_chunks,
    rules_of,
    scores_of,
)
from tidar_jax.decoding.settings import Features
from tidar_jax.decoding.state import DRAFTER, NO_TOKEN, Draft
from tidar_jax.kernels import sums
from tidar_jax.kernels.matmul import cpu_argmax
from tidar_jax.model.params import Params

Tokens = Int[Array, "batch tokens"]
# Added to an output index, these give noise that is independent of the draft's.
ACCEPTANCE_NOISE, RESIDUAL_NOISE = 1 << 29, 1 << 30


def sample_targets(
    params: Params, output: PassOutput, all_logits: StepLogits
) -> tuple[Tokens, Logprobs]:
    """For each row's anchor and drafts: the token after it, and that token's log-probabilities."""
    layout, rows, (row, index, count) = output.layout, output.rows, output.real_tokens()
    assert layout.token_list
    size, entry = len(row), layout.token_list.entry[: len(rows.length), : layout.real_len]
    pair, has_all_features = rows.guidance, rows.settings.features == Features.ALL
    all_tokens = SamplingInputs(
        jnp.arange(size),
        (layout.position[row, index] + (rows.reply_len - rows.length)[row])[:, None],
        jax.tree.map(lambda x: x[row], rows.settings),
        Guidance(
            entry[pair.conditional[row], index],
            entry[pair.unconditional[row], index],
            pair.scale[row],
        ),
        rules_of(output, row, index) if has_all_features and output.state.penalties else None,
    )

    logits = all_logits.real
    if all_logits.of_first_masks:
        logits = _mixed(logits, all_logits.of_first_masks, all_tokens.settings.ar_mix)

    def sampled(chunk: SamplingInputs) -> Tokens:
        scores = scores_of(params, output, logits, chunk)
        vocabulary = jnp.arange(scores.shape[-1])
        return sampling.sample(scores, vocabulary, chunk.output_index, chunk.settings)

    def greedy() -> Tokens:
        if params.module.cpu_kernels:
            return cpu_argmax(logits, count)
        return map_in_chunks(params, sampling.argmax, logits, count, zeros)

    zeros = jnp.zeros((size, 1), jnp.int32)
    is_plain = (rows.settings.temperature == 0) & (pair.conditional == pair.unconditional)
    has_rules = all_tokens.rules.is_active.any() if all_tokens.rules else False
    targets = only_if(
        ~is_plain.all() | has_rules,
        lambda: map_in_chunks(params, sampled, all_tokens, count, zeros),
        greedy,
    )
    if has_all_features and output.draft.tokens.shape[1]:
        targets = _with_rejection(params, output, all_tokens, logits, all_logits.of_drafts, targets)

    def scored(both: tuple[SamplingInputs, Array]) -> Logprobs:
        chunk, targets = both
        return logprobs_of(guided(logits, chunk), targets, chunk.settings.logprobs)

    logprobs = no_logprobs = jax.tree.map(jnp.asarray, Logprobs.zeros((size, 1), logits.shape[-1]))
    if has_all_features:
        logprobs = only_if(
            rows.settings.logprobs.any(),
            lambda: map_in_chunks(params, scored, (all_tokens, targets), count, no_logprobs),
            lambda: no_logprobs,
        )
    return jax.tree.map(lambda x: x[entry, 0], (targets, logprobs))


def accepted_path(
    draft: Draft, targets: Tokens, ancestor_mask: Bool[Array, "batch tokens tokens"]
) -> tuple[Tokens, Int[Array, " batch"]]:
    """The indices of the anchor and the accepted drafts, in order, and the number of those drafts.

    `ancestor_mask[row, i]` marks token i and its ancestors. All must equal their targets.
    """
    rows, index, depth = (
        jnp.arange(len(targets)),
        jnp.arange(targets.shape[1]),
        ancestor_mask.sum(-1) - 1,
    )
    matches = draft.tokens == targets[rows[:, None], draft.parents]
    accepted_depth = depth * (matches[:, None, :] | ~ancestor_mask[:, :, 1:]).all(-1)
    on_path = ancestor_mask[rows, accepted_depth.argmax(-1)]
    path = (index * (on_path[:, None, :] & (depth[:, None, :] == index[:, None]))).sum(-1)
    return path, accepted_depth.max(-1)


def _with_rejection(
    params: Params,
    output: PassOutput,
    all_tokens: SamplingInputs,
    logits: Scores,
    get_draft_logits: Callable[[], Array] | None,
    targets: Tokens,
) -> Tokens:
    """Replaces AR's samples, in the rows that ask for it. At temperature 0 the two rules agree.

    Those rows have chains. A tree's drafts are not sampled from a distribution q, so for a tree
    rejection sampling reduces to AR's samples.
    """
    (row, index, count), settings = output.real_tokens(), all_tokens.settings
    drafts = output.draft.tokens.at[row, index].get(mode="fill", fill_value=NO_TOKEN)
    used = settings.rejection & (settings.temperature > 0) & (drafts != NO_TOKEN)

    def verified() -> Tokens:
        proposed = get_draft_logits() if get_draft_logits else None

        def by_rejection(inputs: tuple[SamplingInputs, Array, Array]) -> Tokens:
            chunk, drafts, source = inputs
            p = sums.softmax(
                sampling.filtered(scores_of(params, output, logits, chunk), chunk.settings)
            )
            vocabulary, seed, at = jnp.arange(p.shape[-1]), chunk.settings.seed, chunk.output_index
            is_draft = vocabulary == drafts[:, None, None]
            q = is_draft.astype(p.dtype)  # prompt lookup is certain of its draft
            if proposed is not None:
                learned = sums.softmax(sampling.filtered(guided(proposed, chunk), chunk.settings))
                if params.drafter.shortlist_size:
                    learned = jnp.zeros_like(p).at[..., params.draft_vocabulary].set(learned)
                q = jnp.where(source[:, None, None] == DRAFTER, learned, q)

            probability = sampling.uniform(seed, at + ACCEPTANCE_NOISE, vocabulary[:1])[..., 0]
            accepted = probability * (q * is_draft).sum(-1) < (p * is_draft).sum(-1)
            noise = sampling.gumbel(seed, at + RESIDUAL_NOISE, vocabulary)
            return jnp.where(
                accepted, drafts[:, None], sampling.argmax(jnp.log(residual(p, q)) + noise)
            )

        inputs = (all_tokens, drafts, output.draft.source.at[row, index].get(mode="clip"))
        return jnp.where(
            used[:, None], map_in_chunks(params, by_rejection, inputs, count, targets), targets
        )

    return only_if((used & (all_tokens.entry < count)).any(), verified, lambda: targets)


def residual(p: Scores, q: Scores) -> Scores:
    """The unnormalised max(p - q, 0). If p equals q, only rounding can reject, and p is used."""
    surplus = jnp.maximum(p - q, 0)
    return jnp.where(surplus.any(-1, keepdims=True), surplus, p)


def _mixed(logits: Scores, get_mask_logits: Callable[[], Array], ar_mix: Array) -> Scores:
    """The paper's logit mixing. A joint block's first mask has the same target as its origin."""

    def mixed() -> Scores:
        weight = ar_mix[:, None, None]
        return jnp.where(weight < 1, weight * logits + (1 - weight) * get_mask_logits(), logits)

    return only_if((ar_mix < 1).any(), mixed, lambda: logits)
