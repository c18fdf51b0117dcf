"""Chooses an accelerator's kernel for attention over the pages, and checks it."""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tidar_jax.kernels import paged
from tidar_jax.kernels.checking import Check, compare, random_arrays

SEGMENTS = {0: 1, 5: 3, 131: 16, 300: 2}
"""The check's segments: each prefix's length, and the number of tokens that follow it."""
WINDOW = 150


def kernel_for(platform: str) -> paged.PrefixAttention:
    """The kernel is imported only when needed, since some releases of JAX lack its backend."""
    return importlib.import_module(f"tidar_jax.kernels.paged_{platform}").prefix_attention


def supported(platform: str, kv_heads: int, head_dim: int) -> bool:
    """A TPU copies whole vectors. Triton's products need powers of two that are at least 16."""
    if platform == "tpu":
        return kv_heads * head_dim % 128 == 0
    return platform == "gpu" and head_dim >= 16 and head_dim.bit_count() == 1


@functools.cache
def check(
    platform: str, heads: int, kv_heads: int, head_dim: int, dtype: Any, **options: Any
) -> Check:
    """Compares the kernel with the reference implementation. The head counts are one device's."""
    lengths, counts = (np.array(list(x), np.int32) for x in (SEGMENTS, SEGMENTS.values()))
    size, table_len = len(lengths), -(-max(SEGMENTS) // paged.PAGE_SIZE)
    pool = (2, size * table_len, paged.PAGE_SIZE, kv_heads * head_dim)
    shapes = [
        (size, max(SEGMENTS.values()), count, head_dim) for count in (heads, kv_heads, kv_heads)
    ]
    *arrays, keys, values = random_arrays(dtype, *shapes, pool, pool)
    tables = np.random.default_rng(0).permutation(pool[1]).astype(np.int32).reshape(size, -1)

    @jax.jit
    def both(arrays: Any, prefixes: paged.Prefixes, counts: Any) -> Any:
        index = jnp.arange(shapes[0][1])
        attention_mask = jnp.broadcast_to(index <= index[:, None], (size, len(index), len(index)))
        versions = (
            functools.partial(kernel_for(platform), **options),
            functools.partial(paged.plain_prefix_attention, stored_as=None),
        )
        results = (
            paged.paged_attention(*arrays, attention_mask, prefixes, counts, v)  # type: ignore[call-arg]
            for v in versions
        )
        return [jnp.where((index < counts[:, None])[..., None, None], x, 0) for x in results]

    earliest = np.maximum(lengths[:, None] + np.arange(shapes[0][1], dtype=np.int32) - WINDOW, 0)
    prefixes: Any = paged.Prefixes(*(keys, values, np.int32(1), tables, lengths, earliest))  # type: ignore[arg-type]
    name = f"the Pallas kernel for paged attention on a {platform.upper()}"
    return compare(
        name, lambda: both(arrays, prefixes, counts), 1e-4 if dtype == jnp.float32 else 0.03
    )
