"""Attention over the pages on an H100. `paged` is its reference implementation.

    real tokens     attention_blocks, in SPLITS parts  --+
                    attention_recent, in one part      --+--> merged by their log-sum-exp
    masks           attention_blocks, whole

The kernels work from the token list, and skip its unused entries. A real token's parts are fixed by
its position, and are merged in a fixed order, so its result is the same bits in any pass.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from tidar_jax.kernels.gpu import attention_blocks, attention_recent
from tidar_jax.kernels.gpu.attention_blocks import PADDING_ROWS, Inputs, Parts
from tidar_jax.kernels.gpu.attention_softmax import (
    DTYPE,
    KEYS_PER_BLOCK,
    ROWS,
    SLICES,
    WIDE_SUFFIX,
    slices_of,
)
from tidar_jax.kernels.paged_tokens import PAGE_SIZE, RECENT, Prefixes, Tokens


@jax.jit  # all layers share one trace and lowering
def attention(
    queries: Array,
    keys: Array,
    values: Array,
    prefixes: Prefixes,
    tokens: Tokens,
    sinks: Array | None = None,
) -> Array:
    """A `paged.PagedAttention`."""
    entries, kv_heads, head_dim = keys.shape
    group, used = queries.shape[1] // kv_heads, tokens.segment[:, None, None] >= 0
    if group > ROWS:
        raise ValueError(f"{group} heads share a KV head, and the kernel takes at most {ROWS}")
    if not queries.dtype == keys.dtype == DTYPE:
        raise ValueError("the kernel takes bfloat16 only")
    by_head = queries.reshape(entries, kv_heads, group, head_dim).swapaxes(0, 1)
    key_rows, value_rows = (jax.lax.collapse(half, 0, 3).view(DTYPE) for half in prefixes[:2])
    inputs = Inputs(
        jnp.pad(by_head.reshape(kv_heads, -1, head_dim), ((0, 0), (0, PADDING_ROWS), (0, 0))),
        (key_rows, value_rows),
        prefixes.layer[None] * prefixes.keys.shape[1] * PAGE_SIZE,
    )
    work, results = (inputs, prefixes, tokens, group), []
    slices = slices_of(head_dim)
    if sinks is not None:
        sinks = jnp.repeat(sinks.reshape(kv_heads, group, 1), slices, axis=0)
    if tokens.real_len:
        parts = (attention_blocks.attend(*work), attention_recent.attend(*work))
        results.append(_merge(parts, sinks))
    if tokens.real_len < entries:
        masks = attention_blocks.attend(*work, (keys, jnp.where(used, values, 0)))
        results.append(masks.mixed[:, :, 0] if sinks is None else _merge([masks], sinks))
    by_slice = jnp.concatenate(results).reshape(entries, kv_heads, slices, group, -1)
    return jnp.where(used, by_slice.swapaxes(2, 3).reshape(queries.shape), 0)


def bytes_moved(
    name: str, result: tuple[int, ...], context_len: int, real: int, masks: int
) -> int | None:
    """The traffic of a compiled call, from its name and the shape of its first result, or None if
    it is not one of these kernels.

    One row is in use: `context_len` cached tokens, which lie within any sliding window, and then
    that many real tokens and masks.
    """
    slices = SLICES if WIDE_SUFFIX in name else 1
    if attention_recent.NAME in name:
        return attention_recent.bytes_moved(result, slices, real)
    if attention_blocks.REAL_NAME in name:
        blocks = pl.cdiv(max(context_len + real - RECENT, 0), KEYS_PER_BLOCK)
        return attention_blocks.bytes_moved(result, slices, real, blocks, 0)
    if attention_blocks.MASKS_NAME in name:
        # In the list, the row's real tokens lie in one block, and a tile's masks in at most two.
        blocks = pl.cdiv(context_len, KEYS_PER_BLOCK)
        return attention_blocks.bytes_moved(result, slices, masks, blocks, 2 + (real > 0))
    return None


def _merge(all_parts: Sequence[Parts], sinks: Array | None) -> Array:
    """Adds the parts one by one, since XLA chooses the order of a `sum` by its shape."""
    parts = [
        (mixed[:, :, index], log_sum_exp[:, :, index, :, None])
        for mixed, log_sum_exp in all_parts
        for index in range(mixed.shape[2])
    ]
    top = functools.reduce(jnp.maximum, (log_sum_exp for _, log_sum_exp in parts))
    result = total = jnp.zeros((), jnp.float32)
    for mixed, log_sum_exp in parts:
        # A weight of 16 bits makes the product exact, whether or not XLA fuses it with the sum.
        weight = jax.lax.reduce_precision(jnp.exp(log_sum_exp - top), 8, 15)
        result, total = result + weight * mixed, total + weight
    if sinks is not None:
        total += jnp.exp(sinks - top)
    return (result / total).astype(DTYPE)
