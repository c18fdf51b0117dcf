"""Reads prompts into a fresh decode state, with a first token and a first draft."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from tidar_jax.decoding import step
from tidar_jax.decoding.state import DecodeState, Settings
from tidar_jax.model import layout as layouts
from tidar_jax.model.cache import Cache
from tidar_jax.model.params import Params


def chunk_len(params: Params) -> int:
    """Prompt tokens a pass: enough to hide reading the weights, few enough to waste little."""
    wanted = 24 if params.module.cpu_kernels else 64 if jax.default_backend() == "cpu" else 256
    return min(wanted, params.config.context_len)


def headroom(params: Params, draft_len: int) -> int:
    """The cache slots beyond a row's length that a prefill chunk or a step may write."""
    chunk = chunk_len(params) + step.block_len(params, draft_len)
    return max(chunk, step.step_len(params, draft_len) + 1)


@functools.partial(jax.jit, static_argnames="draft_len")
def prefill(
    params: Params,
    tokens: Int[Array, "batch slots"],
    lengths: Int[Array, " batch"],
    settings: Settings,
    draft_len: int,
) -> DecodeState:
    """`tokens` is padded on the right to the cache's capacity, which must include the headroom.

    The prompts go through in chunks, as many as the longest needs. So padding costs no work, memory
    does not grow with the square of the length, and one compilation serves a whole bucket.
    """
    batch, capacity = tokens.shape
    chunk, masks = chunk_len(params), step.block_len(params, draft_len)
    rows = jnp.arange(batch)[:, None]

    def read_chunk(carry: tuple[Cache, Array]) -> tuple[Cache, Array]:
        cache, tail = carry
        real = jnp.minimum(lengths - cache.length, chunk)
        last = jnp.maximum(real - 1, 0)[:, None]
        layout = layouts.add_blocks(layouts.causal(cache.length, chunk, real), last, masks)
        ids = jnp.where(layout.cacheable, tokens[rows, layout.position], 0)
        output = params.forward(ids, layout, cache)
        assert output.cache is not None
        new_tail = jnp.hstack([output.hidden[rows, last], output.hidden[:, chunk:]])
        return output.cache.commit(layout), jnp.where(real[:, None, None] > 0, new_tail, tail)

    # The tail is the final state of a prompt's last token, then those of the block after it.
    tail = jnp.zeros((batch, 1 + masks, params.config.width), params.module.dtype)
    cache, tail = jax.lax.while_loop(
        lambda carry: (carry[0].length < lengths).any(),
        read_chunk,
        (params.empty_cache(batch, capacity), tail),
    )

    zeros = jnp.zeros(batch, jnp.int32)
    state = DecodeState(
        tokens=tokens,
        step_of_token=jnp.zeros_like(tokens),
        cache=cache,
        drafts=jnp.zeros((batch, draft_len - 1), jnp.int32),
        prompt_len=lengths,
        reply_len=zeros,
        steps=zeros,
        active=lengths > 0,
        settings=settings,
    )
    state = step.emit(params, state, step.choose(params, state, tail[:, :1]), zeros + 1)
    return step.redraft(params, state, tail[:, 1:])
