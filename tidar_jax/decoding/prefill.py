"""Prefills whole prompts in one program. The engine instead prefills in chunks within its steps."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from tidar_jax import device
from tidar_jax.model import layout as layouts
from tidar_jax.model.cache import Cache
from tidar_jax.model.params import Params


def chunk_len(params: Params) -> int:
    """The prompt tokens per pass: enough to amortise reading the weights, with little padding."""
    wanted = 24 if params.module.cpu_kernels else device.current().prefill_chunk
    return min(wanted, params.config.context_len)


def prefill(
    params: Params,
    cache: Cache,
    tokens: Int[Array, "batch positions"],
    until: Int[Array, " batch"],
) -> Cache:
    """Extends each row's cache to the length `until`. For a prompt, that excludes its last token.

    The tokens are processed in chunks, so memory does not grow with the square of the length.
    """
    chunk = chunk_len(params)

    def read_chunk(cache: Cache) -> Cache:
        layout = layouts.causal(cache.length, chunk, until - cache.length)
        ids = jnp.take_along_axis(tokens, layout.position, axis=1, mode="clip")
        written = params.forward(jnp.where(layout.cacheable, ids, 0), layout, cache).cache
        assert written is not None
        return written.commit(layout)

    return jax.lax.while_loop(lambda cache: (cache.length < until).any(), read_chunk, cache)
