"""Attention over blocks of pages, as a Pallas kernel for a TPU. `paged` is its reference.

The pool stays in the chip's main memory. A program takes a tile of one segment's queries, for all
heads, and copies in that segment's pages a block at a time, prefetching the next block.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu
from jaxtyping import Array

from tidar_jax.kernels import paged
from tidar_jax.kernels.matmul import precision_for
from tidar_jax.kernels.paged import KEYS_PER_BLOCK, MASKED_SCORE, PAGES_PER_BLOCK
from tidar_jax.kernels.paged_tokens import PAGE_SIZE, Prefixes


def attention(*arguments: Any, interpret: Any = False) -> Array:
    """A `paged.PagedAttention`. The few keys that are not read in blocks are left to XLA."""
    return paged.attention(*arguments, attend_blocks=_attend_blocks_for(interpret))  # type: ignore[misc]


@functools.cache  # the same function each time, so that its callers are traced once
def _attend_blocks_for(interpret: Any) -> Any:
    return functools.partial(_attend_blocks, interpret=interpret)


def _attend_blocks(tiles: paged.QueryTiles, prefixes: Prefixes, interpret: Any) -> paged.Softmax:
    count, kv_heads, rows, head_dim = tiles.queries.shape
    tables, pages = tiles.table[:, None], prefixes.keys
    scalars = (prefixes.layer[None], tiles.start.min(1), tiles.end.max(1))

    def tile_of(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, kv_heads, rows, width), lambda tile, *_: (tile, 0, 0, 0))

    # All the tables of a long context would not fit in the scalar memory.
    table = pl.BlockSpec((None, *tables.shape[1:]), lambda t, *_: (t, 0, 0), memory_space=tpu.SMEM)
    by_query = pl.BlockSpec((None, rows, 1), lambda tile, *_: (tile, 0, 0))
    in_place, widths = pl.BlockSpec(memory_space=pl.ANY), (head_dim, 1, 1)
    results = pl.pallas_call(
        _kernel,
        grid_spec=tpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(scalars),
            grid=(count,),
            in_specs=[table, by_query, by_query, tile_of(head_dim), in_place, in_place],
            out_specs=[tile_of(width) for width in widths],
            scratch_shapes=[
                tpu.VMEM((2, 2, KEYS_PER_BLOCK, pages.shape[3]), pages.dtype),
                tpu.SemaphoreType.DMA((2,)),
            ],
        ),
        out_shape=[jax.ShapeDtypeStruct((count, kv_heads, rows, n), jnp.float32) for n in widths],
        compiler_params=tpu.CompilerParams(dimension_semantics=("parallel",)),
        interpret=interpret,
        name="paged_attention",
    )(*scalars, tables, tiles.start[..., None], tiles.end[..., None], tiles.queries, *prefixes[:2])
    return paged.Softmax(*results)


def _kernel(*refs: Any) -> None:
    layer_ref, firsts_ref, lengths_ref, table_ref, start_ref, end_ref, queries_ref = refs[:7]
    *pool, mixed_ref, top_ref, total_ref, blocks_ref, arrived = refs[7:]
    kv_heads, rows, head_dim = queries_ref.shape
    first, length = firsts_ref[pl.program_id(0)], lengths_ref[pl.program_id(0)]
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
        key, value = (
            block * KEYS_PER_BLOCK + jax.lax.broadcasted_iota(jnp.int32, shape, axis)
            for shape, axis in (((rows, KEYS_PER_BLOCK), 1), ((KEYS_PER_BLOCK, head_dim), 0))
        )
        visible = (key >= start_ref[...]) & (key < end_ref[...])
        valid = (value >= first) & (value < length)
        for head in range(kv_heads):
            columns = pl.ds(head * head_dim, head_dim)
            keys, values = (blocks_ref[block % 2, which, :, columns] for which in range(2))
            values = jnp.where(valid, values.astype(jnp.float32), 0).astype(keys.dtype)
            scores = product(queries_ref[head], keys, (((1,), (1,)), ((), ()))) * head_dim**-0.5
            scores = jnp.where(visible, scores, MASKED_SCORE)
            top = jnp.maximum(top_ref[head], scores.max(1, keepdims=True))
            weights = jnp.where(visible, jnp.exp(scores - top), 0)
            rescale = jnp.exp(top_ref[head] - top)
            more = product(weights.astype(keys.dtype), values, (((1,), (0,)), ((), ())))
            mixed_ref[head], top_ref[head] = mixed_ref[head] * rescale + more, top
            total_ref[head] = total_ref[head] * rescale + weights.sum(1, keepdims=True)

    for ref, initial in ((mixed_ref, 0.0), (top_ref, MASKED_SCORE), (total_ref, 0.0)):
        ref[...] = jnp.full(ref.shape, initial, jnp.float32)
    # `//` would ask for the TPU's generation, and could not be lowered without one.
    fetch(first_block := jax.lax.div(first, KEYS_PER_BLOCK))
    jax.lax.fori_loop(first_block, blocks, add_block, None)
