"""Appends a step's tokens to each reply, and ends the replies that are done."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from tidar_jax.decoding.state import DecodeState, Indices, Rows
from tidar_jax.model.params import Params


class Emitted(NamedTuple):
    """The results of a step that the host reads. Each has a line for each row of the step."""

    count: Any
    tokens: Any
    """The first `count` of these were appended to the reply."""
    logprobs: Any
    length: Any
    steps: Any
    active: Any
    drafts: Any
    """The drafts that the step verified. `parents` gives their tree."""
    parents: Any
    last: Any
    """The index in the step of the last accepted token. The anchor has index 0."""
    prompt_logprobs: Any = None
    """This has a line for each prompt token that the step read, instead of for each row."""


def emit(
    params: Params,
    state: DecodeState,
    chosen_rows: Indices,
    rows: Rows,
    tokens: Int[Array, "chosen tokens"],
    count: Indices,
) -> tuple[DecodeState, Rows, Indices]:
    """Appends `count` tokens, or fewer if an end token or the limit falls among them."""
    index, limit = jnp.arange(tokens.shape[1]), rows.settings.max_new_tokens
    is_end = jnp.isin(tokens, jnp.array(params.config.end_tokens, jnp.int32))
    is_end &= ~rows.settings.ignore_eos[:, None]
    # A cumulative sum here would abort XLA (jax 0.10.2) for a model with no end tokens.
    after_end = index > jnp.where(is_end, index, len(index)).min(1, keepdims=True)
    if short_len := params.config.longrope_switch_len:
        count = jnp.minimum(count, rows.room_before_switch(short_len))
    kept = index < jnp.minimum(count, limit - rows.reply_len)[:, None]
    kept &= rows.active[:, None] & ~after_end

    count, end = kept.sum(axis=1), rows.prompt_len + rows.reply_len
    positions = jnp.where(kept, end[:, None] + index, state.text.shape[1])
    text = state.text.at[chosen_rows[:, None], positions].set(tokens, mode="drop")
    rows = rows.replace(
        reply_len=rows.reply_len + count,
        active=rows.active & (rows.reply_len + count < limit) & ~(kept & is_end).any(axis=1),
    )
    return state.replace(text=text), rows, count
