"""A step's products with the output matrix, which is the largest that it reads."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from tidar_jax import device
from tidar_jax.decoding.prompt_logprobs import chunks_to_score
from tidar_jax.decoding.scores import PassOutput
from tidar_jax.decoding.settings import Features
from tidar_jax.model.params import Params


class StepLogits(NamedTuple):
    """Each is `[tokens, 1, vocab]`, for the real tokens of the pass. The drafter's are functions,
    so that a CPU computes them only if a row needs them, and None if no row can."""

    real: Array
    of_drafts: Callable[[], Array] | None = None
    """For rejection sampling: those that the draft after each token was sampled from."""
    of_first_masks: Callable[[], Array] | None = None
    """For logit mixing: those of the first mask in each token's block."""


def logits_of(params: Params, output: PassOutput, masks: int) -> StepLogits:
    """`masks` is the length of the block after each token, or 0 if the pass has none."""
    row, _, count = output.real_tokens()
    real = output.hidden[: len(row), None]
    if output.rows.settings.features < Features.ALL:
        return StepLogits(params.logits(real, count))

    drafted = _drafter_states(params, output, masks)
    has_other_readout = params.drafter.shortlist_size or params.drafter.bias_rank
    if device.current().branches_cheaply or has_other_readout:
        is_scoring = chunks_to_score(output.state, output.work).any()
        logits = params.logits(real, count + is_scoring * output.work.chunks[:, 2].sum())
        later = {name: partial(params.draft_logits, x, count) for name, x in drafted.items()}
        return StepLogits(logits, **later)

    # An accelerator computes them all in any case. In one product, it reads the matrix only once.
    every = params.logits(jnp.concatenate([real, *drafted.values()]))
    logits, *others = jnp.split(every, 1 + len(drafted))
    return StepLogits(
        logits, **{name: partial(jnp.asarray, x) for name, x in zip(drafted, others, strict=True)}
    )


def _drafter_states(params: Params, output: PassOutput, masks: int) -> dict[str, Array]:
    """The inputs of the output matrix for the drafter's fields of `StepLogits`."""
    (row, index, _), layout, states = output.real_tokens(), output.layout, {}
    if (
        params.drafter.is_learned
        and params.drafter.samples_from_draft_logits
        and output.draft.tokens.shape[1]
    ):
        sampled_from = output.state.draft_states.at[output.work.rows[row], index].get(mode="clip")
        states["of_drafts"] = sampled_from[:, None]
    if masks and params.drafter.trains_backbone:
        assert layout.token_list
        first = layout.token_list.entry.at[row, layout.real_len + index * masks].get(mode="clip")
        previous = jnp.maximum(output.tokens[row, index], 0)
        states["of_first_masks"] = params.draft_states(output.hidden[first], previous)[:, None]
    return states
