"""Attention over the prefixes, as a Pallas kernel for a GPU. Its plain twin is in `paged`.

A program takes one KV head, a tile of one segment's queries, and a share of that segment's pages.
Few segments would leave most of a card idle, so their prefixes are split into several shares.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Int

from tidar_jax.kernels.matmul import precision_for
from tidar_jax.kernels.paged import NOTHING, PAGE_SIZE, Grouped, Part, Prefixes, earliest_for

KEYS_A_BLOCK, LARGEST_TILE, SMALLEST_TILE = 64, 64, 16
PROGRAMS_WANTED, MOST_SHARES = 1024, 8


def prefix_attention(
    queries: Grouped, prefixes: Prefixes, wanted: Int[Array, " segments"], interpret: bool = False
) -> Part:
    segments, kv_heads, count, head_dim = queries.shape
    tile = min(max(pl.next_power_of_2(count), SMALLEST_TILE), LARGEST_TILE)
    tiles = pl.cdiv(count, tile)
    shares = min(pl.cdiv(PROGRAMS_WANTED, segments * kv_heads), MOST_SHARES)
    queries = jnp.pad(queries, ((0, 0), (0, 0), (0, tiles * tile - count), (0, 0)))
    earliest = earliest_for(prefixes, queries.shape[2])
    results = (segments, kv_heads, shares, tiles * tile)

    def result_block(segment: Any, head: Any, part: Any) -> tuple[Any, ...]:
        return segment, head, part % shares, part // shares

    mixed, log_sum_exp = pl.pallas_call(
        functools.partial(_kernel, shares=shares),
        grid=(segments, kv_heads, tiles * shares),
        in_specs=[
            pl.BlockSpec((None, None, tile, head_dim), lambda s, h, p: (s, h, p // shares, 0)),
            pl.BlockSpec((None, tile), lambda s, h, p: (s, p // shares)),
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
    )(queries, earliest, *prefixes[:2], prefixes.layer[None], *prefixes[3:5], wanted)
    total = jax.nn.logsumexp(log_sum_exp, axis=2)
    mixed = (mixed * jnp.exp(log_sum_exp - total[:, :, None])[..., None]).sum(2)
    return Part(mixed[:, :, :count], total[:, :, :count])


def _kernel(*refs: Any, shares: int) -> None:
    queries_ref, earliest_ref, keys_ref, values_ref, layer_ref = refs[:5]
    tables_ref, lengths_ref, wanted_ref, mixed_ref, log_sum_exp_ref = refs[5:]
    segment, head, part = (pl.program_id(axis) for axis in range(3))
    queries, earliest, layer = queries_ref[...], earliest_ref[...], layer_ref[0]
    first = earliest.min()
    first_block = first // KEYS_A_BLOCK
    tile, head_dim = queries.shape
    length = jnp.where(part // shares * tile < wanted_ref[segment], lengths_ref[segment], 0)
    columns = head * head_dim + jnp.arange(head_dim)
    product = functools.partial(
        jax.lax.dot_general,
        precision=precision_for(queries.dtype),
        preferred_element_type=jnp.float32,
    )

    def add_block(turn: Array, so_far: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        mixed, top, total = so_far
        block = first_block + turn * shares + part % shares
        position = block * KEYS_A_BLOCK + jnp.arange(KEYS_A_BLOCK)
        seen = (position[None] < length) & (position[None] >= earliest[:, None])
        # Positions before the window or past the prefix may hold NaN, so they are never read.
        position = jnp.minimum(jnp.maximum(position, first), length - 1)
        page = tables_ref[segment, position // PAGE_SIZE]
        at = (layer, page[:, None], position[:, None] % PAGE_SIZE, columns[None])
        scores = product(queries, keys_ref[at], (((1,), (1,)), ((), ()))) * head_dim**-0.5
        scores = jnp.where(seen, scores, NOTHING)
        new_top = jnp.maximum(top, scores.max(1))
        weights, kept = jnp.exp(scores - new_top[:, None]), jnp.exp(top - new_top)
        more = product(weights.astype(queries.dtype), values_ref[at], (((1,), (0,)), ((), ())))
        return mixed * kept[:, None] + more, new_top, total * kept + weights.sum(1)

    blocks = jnp.maximum((length + KEYS_A_BLOCK - 1) // KEYS_A_BLOCK - first_block, 0)
    turns = (blocks + shares - 1 - part % shares) // shares
    zeros = jnp.zeros(tile, jnp.float32)
    nothing = (jnp.zeros((tile, head_dim), jnp.float32), zeros + NOTHING, zeros)
    mixed, top, total = jax.lax.fori_loop(0, turns, add_block, nothing)
    total = jnp.maximum(total, 1)  # the top key adds 1, so this changes only an empty share
    mixed_ref[...], log_sum_exp_ref[...] = mixed / total[:, None], top + jnp.log(total)
