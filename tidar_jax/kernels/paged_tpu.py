"""Attention over the prefixes, as a Pallas kernel for a TPU. `paged` is its reference.

The pool stays in the chip's main memory. A program takes a tile of one segment's queries, for all
heads, and copies in that segment's pages a block at a time, prefetching the next block.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu
from jaxtyping import Array, Int

from tidar_jax.kernels.matmul import precision_for
from tidar_jax.kernels.paged import (
    MASKED_SCORE,
    PAGE_SIZE,
    PAGES_PER_BLOCK,
    Grouped,
    Part,
    Prefixes,
    earliest_for,
)

LARGEST_TILE, SUBLANES = 128, 16
KEYS_PER_BLOCK = PAGES_PER_BLOCK * PAGE_SIZE


def prefix_attention(
    queries: Grouped,
    prefixes: Prefixes,
    query_counts: Int[Array, " segments"],
    interpret: Any = False,
) -> Part:
    segments, kv_heads, count, head_dim = queries.shape
    tile = min(count + -count % SUBLANES, LARGEST_TILE)
    queries = jnp.pad(queries, ((0, 0), (0, 0), (0, -count % tile), (0, 0)))
    tables, pages = prefixes.tables[:, None], prefixes.keys
    earliest = earliest_for(prefixes, queries.shape[2])
    scalars = (prefixes.layer[None], earliest.min(1), prefixes.lengths, query_counts)

    def tile_of(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, kv_heads, tile, width), lambda s, part, *_: (s, 0, part, 0))

    # All the tables of a long context would not fit in the scalar memory.
    table = pl.BlockSpec((None, *tables.shape[1:]), lambda s, *_: (s, 0, 0), memory_space=tpu.SMEM)
    by_query = pl.BlockSpec((None, tile, 1), lambda s, part, *_: (s, part, 0))
    in_place = pl.BlockSpec(memory_space=pl.ANY)
    mixed, log_sum_exp = pl.pallas_call(
        _kernel,
        grid_spec=tpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=4,
            grid=(segments, queries.shape[2] // tile),
            in_specs=[table, by_query, tile_of(head_dim), in_place, in_place],
            out_specs=[tile_of(head_dim), tile_of(1)],
            scratch_shapes=[
                tpu.VMEM((2, 2, KEYS_PER_BLOCK, pages.shape[3]), pages.dtype),
                tpu.SemaphoreType.DMA((2,)),
                tpu.VMEM((kv_heads, tile, 1), jnp.float32),
            ],
        ),
        out_shape=[
            jax.ShapeDtypeStruct(queries.shape, jnp.float32),
            jax.ShapeDtypeStruct((*queries.shape[:3], 1), jnp.float32),
        ],
        compiler_params=tpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
        interpret=interpret,
        name="paged_attention",
    )(*scalars, tables, earliest[..., None], queries, *prefixes[:2])
    return Part(mixed[:, :, :count], log_sum_exp[:, :, :count, 0])


def _kernel(*refs: Any) -> None:
    layer_ref, firsts_ref, lengths_ref, query_counts_ref = refs[:4]
    table_ref, earliest_ref, queries_ref, *pool = refs[4:9]
    mixed_ref, top_ref, blocks_ref, arrived, total_ref = refs[9:]
    segment, (kv_heads, tile, head_dim) = pl.program_id(0), queries_ref.shape
    length = jnp.where(pl.program_id(1) * tile < query_counts_ref[segment], lengths_ref[segment], 0)
    blocks, last_page = pl.cdiv(length, KEYS_PER_BLOCK), pl.cdiv(length, PAGE_SIZE) - 1
    product = functools.partial(
        jax.lax.dot_general,
        precision=precision_for(queries_ref.dtype),
        preferred_element_type=jnp.float32,
    )

    def transfers(block: Any) -> list[Any]:
        return [
            tpu.make_async_copy(
                half.at[
                    layer_ref[0], table_ref[0, jnp.minimum(block * PAGES_PER_BLOCK + i, last_page)]
                ],
                blocks_ref.at[block % 2, which, pl.ds(i * PAGE_SIZE, PAGE_SIZE)],
                arrived.at[block % 2],
            )
            for which, half in enumerate(pool)
            for i in range(PAGES_PER_BLOCK)
        ]

    def fetch(block: Any) -> None:
        @pl.when(block < blocks)
        def _() -> None:
            for copy in transfers(block):
                copy.start()

    def add_block(block: Array, _: None) -> None:
        fetch(block + 1)
        for copy in transfers(block):
            copy.wait()
        left = length - block * KEYS_PER_BLOCK
        key = jax.lax.broadcasted_iota(jnp.int32, (tile, KEYS_PER_BLOCK), 1)
        visible = (key < left) & (key >= earliest_ref[...] - block * KEYS_PER_BLOCK)
        value = jax.lax.broadcasted_iota(jnp.int32, (KEYS_PER_BLOCK, head_dim), 0)
        valid = (value < left) & (value >= firsts_ref[segment] - block * KEYS_PER_BLOCK)
        for head in range(kv_heads):
            columns = pl.ds(head * head_dim, head_dim)
            keys, values = (blocks_ref[block % 2, which, :, columns] for which in range(2))
            values = jnp.where(valid, values.astype(jnp.float32), 0).astype(keys.dtype)
            scores = product(queries_ref[head], keys, (((1,), (1,)), ((), ()))) * head_dim**-0.5
            scores = jnp.where(visible, scores, MASKED_SCORE)
            top = jnp.maximum(top_ref[head], scores.max(1, keepdims=True))
            weights, rescale = jnp.exp(scores - top), jnp.exp(top_ref[head] - top)
            more = product(weights.astype(keys.dtype), values, (((1,), (0,)), ((), ())))
            mixed_ref[head], top_ref[head] = mixed_ref[head] * rescale + more, top
            total_ref[head] = total_ref[head] * rescale + weights.sum(1, keepdims=True)

    for ref, initial in ((mixed_ref, 0.0), (top_ref, MASKED_SCORE), (total_ref, 0.0)):
        ref[...] = jnp.full(ref.shape, initial, jnp.float32)
    # `//` would ask for the TPU's generation, and could not be lowered without one.
    fetch(first_block := jax.lax.div(firsts_ref[segment], KEYS_PER_BLOCK))
    jax.lax.fori_loop(first_block, blocks, add_block, None)
    total = jnp.maximum(total_ref[...], 1)  # the top key adds 1, so this changes only an empty sum
    mixed_ref[...], top_ref[...] = mixed_ref[...] / total, top_ref[...] + jnp.log(total)
