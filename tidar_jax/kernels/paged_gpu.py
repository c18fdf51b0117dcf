"""Attention over the prefixes, as a Pallas kernel for a GPU. `paged` is its reference.

A program takes one KV head, a tile of one segment's queries, and a split of that segment's pages.
With few segments most of the GPU would be idle, so each prefix is divided into several splits.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Int

from tidar_jax.kernels.matmul import precision_for
from tidar_jax.kernels.paged import MASKED_SCORE, PAGE_SIZE, Grouped, Part, Prefixes, earliest_for

KEYS_PER_BLOCK, LARGEST_TILE, SMALLEST_TILE = 64, 64, 16
TARGET_PROGRAMS, MAX_SPLITS = 1024, 8


def _grid(segments: int, kv_heads: int, count: int) -> tuple[int, int, int]:
    """The queries in a tile, the tiles of a segment, and the splits of its prefix."""
    tile = min(max(pl.next_power_of_2(count), SMALLEST_TILE), LARGEST_TILE)
    splits = min(pl.cdiv(TARGET_PROGRAMS, segments * kv_heads), MAX_SPLITS)
    return tile, pl.cdiv(count, tile), splits


def bytes_moved(shape: tuple[int, ...], query_count: int, prefix_bytes: int) -> int:
    """The traffic of one call with 16-bit queries of this shape, if one segment is in use.

    Every program reads its tile of queries and writes its results, even if they are padding. Each
    tile that holds real queries reads the whole prefix, between its splits.
    """
    segments, kv_heads, count, head_dim = shape
    tile, tiles, splits = _grid(segments, kv_heads, count)
    per_program = tile * (2 * head_dim + 4 * (head_dim + 2))
    programs = segments * kv_heads * tiles * splits
    return programs * per_program + pl.cdiv(query_count, tile) * prefix_bytes


def prefix_attention(
    queries: Grouped,
    prefixes: Prefixes,
    query_counts: Int[Array, " segments"],
    interpret: bool = False,
) -> Part:
    segments, kv_heads, count, head_dim = queries.shape
    tile, tiles, splits = _grid(segments, kv_heads, count)
    queries = jnp.pad(queries, ((0, 0), (0, 0), (0, tiles * tile - count), (0, 0)))
    earliest = earliest_for(prefixes, queries.shape[2])
    results = (segments, kv_heads, splits, tiles * tile)

    def result_block(segment: Any, head: Any, part: Any) -> tuple[Any, ...]:
        return segment, head, part % splits, part // splits

    mixed, log_sum_exp = pl.pallas_call(
        functools.partial(_kernel, splits=splits),
        grid=(segments, kv_heads, tiles * splits),
        in_specs=[
            pl.BlockSpec((None, None, tile, head_dim), lambda s, h, p: (s, h, p // splits, 0)),
            pl.BlockSpec((None, tile), lambda s, h, p: (s, p // splits)),
            *[pl.no_block_spec] * 6,
        ],
        out_specs=[
            pl.BlockSpec((None, None, None, tile, head_dim), lambda *at: (*result_block(*at), 0)),
            pl.BlockSpec((None, None, None, tile), result_block),
        ],
        out_shape=[
            jax.ShapeDtypeStruct((*results, head_dim), jnp.float32),
            jax.ShapeDtypeStruct(results, jnp.float32),
        ],
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name="paged_attention",
    )(queries, earliest, *prefixes[:2], prefixes.layer[None], *prefixes[3:5], query_counts)
    total = jax.nn.logsumexp(log_sum_exp, axis=2)
    mixed = (mixed * jnp.exp(log_sum_exp - total[:, :, None])[..., None]).sum(2)
    return Part(mixed[:, :, :count], total[:, :, :count])


def _kernel(*refs: Any, splits: int) -> None:
    queries_ref, earliest_ref, keys_ref, values_ref, layer_ref = refs[:5]
    tables_ref, lengths_ref, query_counts_ref, mixed_ref, log_sum_exp_ref = refs[5:]
    segment, head, part = (pl.program_id(axis) for axis in range(3))
    queries, earliest, layer = queries_ref[...], earliest_ref[...], layer_ref[0]
    first = earliest.min()
    first_block = first // KEYS_PER_BLOCK
    tile, head_dim = queries.shape
    length = jnp.where(part // splits * tile < query_counts_ref[segment], lengths_ref[segment], 0)
    columns = head * head_dim + jnp.arange(head_dim)
    product = functools.partial(
        jax.lax.dot_general,
        precision=precision_for(queries.dtype),
        preferred_element_type=jnp.float32,
    )

    def add_block(
        iteration: Array, so_far: tuple[Array, Array, Array]
    ) -> tuple[Array, Array, Array]:
        mixed, top, total = so_far
        block = first_block + iteration * splits + part % splits
        position = block * KEYS_PER_BLOCK + jnp.arange(KEYS_PER_BLOCK)
        visible = (position[None] < length) & (position[None] >= earliest[:, None])
        # Positions before the window or past the prefix may hold NaN, so they are never read.
        position = jnp.minimum(jnp.maximum(position, first), length - 1)
        page = tables_ref[segment, position // PAGE_SIZE]
        at = (layer, page[:, None], position[:, None] % PAGE_SIZE, columns[None])
        scores = product(queries, keys_ref[at], (((1,), (1,)), ((), ()))) * head_dim**-0.5
        scores = jnp.where(visible, scores, MASKED_SCORE)
        new_top = jnp.maximum(top, scores.max(1))
        weights, rescale = jnp.exp(scores - new_top[:, None]), jnp.exp(top - new_top)
        more = product(weights.astype(queries.dtype), values_ref[at], (((1,), (0,)), ((), ())))
        return mixed * rescale[:, None] + more, new_top, total * rescale + weights.sum(1)

    blocks = jnp.maximum((length + KEYS_PER_BLOCK - 1) // KEYS_PER_BLOCK - first_block, 0)
    iterations = (blocks + splits - 1 - part % splits) // splits
    zeros = jnp.zeros(tile, jnp.float32)
    empty = (jnp.zeros((tile, head_dim), jnp.float32), zeros + MASKED_SCORE, zeros)
    mixed, top, total = jax.lax.fori_loop(0, iterations, add_block, empty)
    total = jnp.maximum(total, 1)  # the top key adds 1, so this changes only an empty split
    mixed_ref[...], log_sum_exp_ref[...] = mixed / total[:, None], top + jnp.log(total)
