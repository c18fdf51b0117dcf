"""Reads whole prompts into a cache, inside one program. The engine reads them within its steps."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from tidar_jax import device
from tidar_jax.model import layout as layouts
from tidar_jax.model.cache import Cache
from tidar_jax.model.params import Params


def chunk_len(params: Params) -> int:
    """Prompt tokens a pass: enough to hide reading the weights, few enough to waste little."""
    wanted = 24 if params.module.cpu_kernels else device.current().prefill_chunk
    return min(wanted, params.config.context_len)


def prefill(
    params: Params,
    cache: Cache,
    tokens: Int[Array, "batch positions"],
    until: Int[Array, " batch"],
) -> Cache:
    """Goes on from each row's cached length to `until`, which for a whole prompt is its last token.

    The tokens go through in chunks. So memory does not grow with the square of the length.
    """
    chunk = chunk_len(params)

    def read_chunk(cache: Cache) -> Cache:
        layout = layouts.causal(cache.length, chunk, until - cache.length)
        ids = jnp.take_along_axis(tokens, layout.position, axis=1, mode="clip")
        written = params.forward(jnp.where(layout.cacheable, ids, 0), layout, cache).cache
        assert written is not None
        return written.commit(layout)

    return jax.lax.while_loop(lambda cache: (cache.length < until).any(), read_chunk, cache)
