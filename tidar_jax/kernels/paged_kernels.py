"""Chooses an accelerator's kernel for attention over the pages, and checks it."""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tidar_jax import device
from tidar_jax.kernels import paged
from tidar_jax.kernels.checking import Check, compare, random_arrays

SEGMENTS = {0: 1, 5: 2, 300: 4}
"""The check's segments: each prefix's length, and the number of real tokens that follow it."""
MASKS, WINDOW = 3, 200


def kernel_for(platform: str) -> paged.PagedAttention:
    """The kernel is imported only when needed, since Pallas takes a while to import."""
    module = {"gpu": "gpu.attention", "tpu": "paged_tpu"}[platform]
    return importlib.import_module(f"tidar_jax.kernels.{module}").attention


def supported(kv_heads: int, head_dim: int, dtype: Any) -> bool:
    """Whether this device has a kernel for such heads. A TPU copies whole vectors."""
    if device.current().platform == "tpu":
        return kv_heads * head_dim % 128 == 0
    fits = head_dim in (64, 128, 256, 512) and dtype == jnp.bfloat16
    return fits and not device.current().why_no_gpu_kernels


@functools.cache
def check(platform: str, heads: int, kv_heads: int, head_dim: int, dtype: Any) -> Check:
    """Compares the kernel with the reference implementation. The head counts are one device's."""
    entries = sum(SEGMENTS.values()) + MASKS
    table_len = -(-(max(SEGMENTS) + max(SEGMENTS.values())) // paged.PAGE_SIZE)
    pool = (2, len(SEGMENTS) * table_len, paged.PAGE_SIZE, kv_heads * head_dim)
    shapes = [(entries, count, head_dim) for count in (heads, kv_heads, kv_heads)]
    tables = np.random.default_rng(0).permutation(pool[1]).reshape(len(SEGMENTS), -1)

    @jax.jit
    def both(queries: Any, keys: Any, values: Any, *pages: Any) -> Any:
        tokens, lengths = _example_tokens(), jnp.array(list(SEGMENTS))
        earliest = jnp.maximum(tokens.position - WINDOW, 0)
        prefixes = paged.Prefixes._make(
            [*pages, jnp.int32(1), jnp.array(tables), lengths, earliest]
        )
        sinks = jnp.linspace(-4, 4, heads)  # these also show whether the softmax's total is right
        versions = (kernel_for(platform), paged.attention)
        return [version(queries, keys, values, prefixes, tokens, sinks) for version in versions]

    arrays = random_arrays(dtype, *shapes, pool, pool)
    name = f"the Pallas kernel for paged attention on a {platform.upper()}"
    return compare(name, lambda: both(*arrays), 1e-4 if dtype == jnp.float32 else 0.03)


def _example_tokens() -> paged.Tokens:
    """Each segment is a tree whose drafts all follow the anchor. The last also has some masks."""
    width, last = max(SEGMENTS.values()), len(SEGMENTS) - 1
    real = [(row, index) for row, count in enumerate(SEGMENTS.values()) for index in range(count)]
    segment, index = np.array([*real, *((last, width + slot) for slot in range(MASKS))]).T
    lengths, is_mask = np.array(list(SEGMENTS)), np.arange(width + MASKS) >= width
    attention_mask = np.eye(len(is_mask), dtype=bool) | (is_mask[:, None] & is_mask)
    attention_mask[:, 0] = True
    position = lengths[segment] + np.where(index < width, index > 0, 1 + index - width)
    fields = (segment, index, position, np.stack([attention_mask] * len(lengths)))
    arrays: list[Any] = [jnp.asarray(field) for field in fields]
    return paged.Tokens(*arrays, real_len=len(real))  # type: ignore[misc]
