"""`decode_tokens`: all of decoding as one pure function, for use inside a caller's `jax.jit`."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from tidar_jax.decoding.loop import advance
from tidar_jax.decoding.prefill import headroom, prefill
from tidar_jax.decoding.state import DecodeState, Settings
from tidar_jax.errors import UsageError
from tidar_jax.model.params import Params


class Decoded(NamedTuple):
    token_ids: Array
    """`[batch, output_len]`: the replies, with zeros after each one's length."""
    lengths: Array
    steps: Array


@functools.partial(jax.jit, static_argnames=("output_len", "draft_len"))
def decode_tokens(
    params: Params,
    token_ids: Int[Array, "batch prompt_len"],
    lengths: Int[Array, " batch"],
    settings: Settings,
    *,
    output_len: int = 256,
    draft_len: int | None = None,
) -> Decoded:
    """Decodes a batch of prompts, padded on the right. A row of length 0 gets an empty reply.

    `output_len` and `draft_len` set shapes, so they are static. A reply ends at `output_len` or at
    its row's `max_new_tokens`, whichever is less. `draft_len` is the trained K unless given,
    and 1 is AR.
    """
    draft_len = params.drafting.draft_len if draft_len is None else draft_len
    for name, value in (("output_len", output_len), ("draft_len", draft_len)):
        if value < 1:
            raise UsageError(f"{name} must be at least 1, not {value}")
    state = run_to_end(params, token_ids, lengths, settings, output_len, draft_len)
    index = jnp.arange(output_len)
    replies = jnp.take_along_axis(state.tokens, state.prompt_len[:, None] + index, axis=1)
    replies = jnp.where(index < state.reply_len[:, None], replies, 0)
    return Decoded(replies, state.reply_len, state.steps)


def run_to_end(
    params: Params,
    token_ids: Int[Array, "batch prompt_len"],
    lengths: Int[Array, " batch"],
    settings: Settings,
    output_len: int,
    draft_len: int,
) -> DecodeState:
    lengths = jnp.clip(lengths, 0, token_ids.shape[1]).astype(jnp.int32)
    room = output_len + headroom(params, draft_len)
    room += -(token_ids.shape[1] + room) % 8  # fused attention wants a round capacity
    tokens = jnp.pad(token_ids.astype(jnp.int32), ((0, 0), (0, room)))
    settings = settings.replace(max_new_tokens=jnp.minimum(settings.max_new_tokens, output_len))
    return advance(params, prefill(params, tokens, lengths, settings, draft_len), output_len)
