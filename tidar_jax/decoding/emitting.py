"""Appends a step's tokens to each reply, and ends the replies that are done."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int

from tidar_jax.decoding.logprobs import Logprobs
from tidar_jax.decoding.state import DecodeState
from tidar_jax.model.arrays import AnyArray
from tidar_jax.model.params import Params


class Emitted(struct.PyTreeNode):
    """What a step tells the host. `advance` stacks these along a first axis."""

    count: Int[AnyArray, "*batch"]
    tokens: Int[AnyArray, "*batch tokens"]
    """The first `count` have joined the reply."""
    logprobs: Logprobs | None
    """The host drops them if no row asked."""
    drafts: Int[AnyArray, "*batch drafts"]
    """Those that the step verified; of a tree, one branch."""
    steps: Int[AnyArray, "*batch"]
    """The reply's count so far."""


def emit(
    params: Params,
    state: DecodeState,
    chosen: Int[Array, "batch tokens"],
    count: Int[Array, " batch"],
    logprobs: Logprobs,
    drafts: Int[Array, "batch drafts"],
) -> tuple[DecodeState, Emitted]:
    """Appends `count` tokens, or fewer if an end token or a limit falls among them."""
    config, index, pair = params.config, jnp.arange(chosen.shape[1]), state.guidance
    longer = jnp.maximum(state.prompt_len[pair.conditional], state.prompt_len[pair.unconditional])
    limit = jnp.minimum(state.settings.max_new_tokens, config.context_len - longer)
    is_end = jnp.isin(chosen, jnp.array(config.end_tokens, jnp.int32))
    after_end = jnp.cumsum(is_end, axis=1) > is_end
    kept = index < jnp.minimum(count, limit - state.reply_len)[:, None]
    kept &= state.active[:, None] & ~after_end

    rows, count = jnp.arange(len(count))[:, None], kept.sum(axis=1)
    slots = jnp.where(kept, (state.prompt_len + state.reply_len)[:, None] + index, state.capacity)
    state = state.replace(
        tokens=state.tokens.at[rows, slots].set(chosen, mode="drop"),
        reply_len=state.reply_len + count,
        active=state.active & (state.reply_len + count < limit) & ~(kept & is_end).any(axis=1),
    )
    return state, Emitted(count, chosen, logprobs, drafts, state.steps)
