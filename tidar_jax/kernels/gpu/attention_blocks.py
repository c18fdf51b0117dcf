"""The H100's kernel for the keys that are read in blocks of pages.

A program takes a tile of one segment's tokens, one KV head and one split of the blocks. Block b of
a text belongs to split b % SPLITS in every pass, so a token's sums never change their order. The
copies of the next block are in flight while the program multiplies one.

Masks are many, and may have any rounding. So they have one split, which goes on to read the blocks
of the token list that they attend to.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from tidar_jax.kernels import paged_tokens
from tidar_jax.kernels.gpu import attention_softmax as softmaxes
from tidar_jax.kernels.gpu.attention_softmax import DTYPE, KEYS_PER_BLOCK, ROWS, Softmax
from tidar_jax.kernels.paged_tokens import PAGE_SIZE, RECENT, Prefixes, Tokens

REAL_NAME, MASKS_NAME = "paged_attention_real", "paged_attention_masks"
SPLITS, STAGES = 8, 2
PAGES_PER_BLOCK = KEYS_PER_BLOCK // PAGE_SIZE
ENOUGH_PROGRAMS = 4 * 132
"""Four for each multiprocessor. Most tiles are often unused, so the programs loop over the rest."""


class Inputs(NamedTuple):
    """What differs from layer to layer."""

    queries: Any
    """`[kv_heads, entries * group + ROWS, head_dim]`"""
    pool: tuple[Any, Any]
    """The keys and the values, each with a row for every position of every layer's pages."""
    first_row: Any
    """`[1]`: where this layer's rows begin."""


class Parts(NamedTuple):
    """For each entry: the results of attention over some disjoint sets of keys."""

    mixed: Array
    """`[entries, kv_heads, parts, group, head_dim]`"""
    log_sum_exp: Array
    """`[entries, kv_heads, parts, group]`"""


class _Work(NamedTuple):
    in_use: Any
    """`[1]`: the number of tiles that hold tokens."""
    tiles: Any
    """For each tile: its first entry, its tokens, its segment, and the range of its positions."""
    tables: Any
    start: Any
    """Like `end`, it has a position for each row of the queries."""
    end: Any


class _Listed(NamedTuple):
    """The part of the masks' work that lies in the token list."""

    keys_values: tuple[Any, Any]
    visible: Any
    """A row for each of the masks' queries, with 1 at each entry that it attends to."""
    blocks: Any
    """For each tile: the blocks of the list that it needs, and last their number."""


def tile_tokens(group: int) -> int:
    """No more than RECENT, so that padding in a tile does not make it read unwritten values."""
    return min(ROWS // group, RECENT)


def attend(
    inputs: Inputs,
    prefixes: Prefixes,
    tokens: Tokens,
    group: int,
    keys_values: tuple[Array, Array] | None = None,
) -> Parts:
    """Attends for the real tokens or, given the list's keys and values, for the masks."""
    (kv_heads, _, head_dim), size = inputs.queries.shape, tile_tokens(group)
    side = slice(tokens.real_len, None) if keys_values else slice(0, tokens.real_len)
    segment, splits = tokens.segment[side], 1 if keys_values else SPLITS
    tiles = paged_tokens.tiles_of(segment, size, len(prefixes.lengths))
    place = jnp.clip(jnp.arange(size), 0, jnp.maximum(tiles.count[:, None] - 1, 0))
    members = tiles.first[:, None] + place
    start, end = (x[side] for x in paged_tokens.block_range(prefixes, tokens))
    positions = (start[members].min(1), end[members].max(1))
    work = _Work(
        (tiles.count > 0).sum(keepdims=True),
        jnp.stack([tiles.first, tiles.count, segment[tiles.first], *positions], axis=1),
        prefixes.tables,
        *(_for_each_row(x, group) for x in (start, end)),
    )
    listed = keys_values and _listed(keys_values, prefixes, tokens, members, group)

    stride = _tiles_at_once(len(members), kv_heads, splits)
    mixed, log_sum_exp = softmaxes.launch(
        functools.partial(_program, stride, side.start, prefixes.keys.shape[1]),
        MASKS_NAME if listed else REAL_NAME,
        stride * kv_heads * splits,
        out_type=[
            jax.ShapeDtypeStruct((len(segment), kv_heads, splits, group, head_dim), DTYPE),
            jax.ShapeDtypeStruct((len(members), kv_heads, splits, ROWS), jnp.float32),
        ],
        scratch_types={
            "queries": softmaxes.operand(ROWS, head_dim),
            "stages": softmaxes.operand(STAGES, 2, KEYS_PER_BLOCK, head_dim),
            "weights": softmaxes.operand(ROWS, KEYS_PER_BLOCK),
            "results": plgpu.SMEM((ROWS, head_dim), DTYPE),
            "arrived": plgpu.Barrier(num_arrivals=2 * PAGES_PER_BLOCK, num_barriers=STAGES),
        },
    )(inputs, work, listed)
    by_token = log_sum_exp[..., : size * group].reshape(-1, kv_heads, splits, size, group)
    return Parts(mixed, by_token[tiles.of_entry, :, :, tiles.place])


def bytes_moved(result: tuple[int, ...], tokens: int, page_blocks: int, list_blocks: int) -> int:
    """The traffic of a call whose first result has this shape, if one segment has all the `tokens`
    in use and each of its tiles reads that many blocks. Reads from the L2 cache count too."""
    entries, kv_heads, splits, group, head_dim = result
    tiles, vector = pl.cdiv(tokens, tile_tokens(group)), 2 * head_dim
    blocks = (page_blocks + list_blocks) * 2 * KEYS_PER_BLOCK * vector
    indices = 4 * PAGES_PER_BLOCK * page_blocks + (4 + 2 * ROWS * KEYS_PER_BLOCK) * list_blocks
    each_split = tiles * (ROWS * (vector + 3 * 4) + 7 * 4) + tokens * group * vector
    each_split += 4 * _tiles_at_once(entries, kv_heads, splits)
    return kv_heads * (tiles * (blocks + indices) + splits * each_split)


def _tiles_at_once(max_tiles: int, kv_heads: int, splits: int) -> int:
    return min(max_tiles, pl.cdiv(ENOUGH_PROGRAMS, kv_heads * splits))


def _for_each_row(by_entry: Array, group: int) -> Array:
    padding = [(0, ROWS)] + [(0, 0)] * (by_entry.ndim - 1)
    return jnp.pad(jnp.repeat(by_entry, group, axis=0), padding)


def _listed(
    keys_values: tuple[Array, Array], prefixes: Prefixes, tokens: Tokens, members: Array, group: int
) -> _Listed:
    padding = (0, -len(tokens.segment) % KEYS_PER_BLOCK)
    keys, values = (jnp.pad(x.reshape(len(x), -1), (padding, (0, 0))) for x in keys_values)
    visible = jnp.pad(paged_tokens.visible_to_masks(prefixes, tokens), ((0, 0), padding))
    needed = visible.reshape(len(visible), -1, KEYS_PER_BLOCK).any(2)[members].any(1)
    needed_up_to = jnp.cumsum(needed, axis=1)
    blocks = (needed_up_to[:, None] <= jnp.arange(needed.shape[1])[:, None]).sum(2)
    blocks = jnp.hstack([blocks, needed_up_to[:, -1:]])
    return _Listed((keys, values), _for_each_row(visible.astype(DTYPE), group), blocks)


def _program(
    stride: int,
    first_entry: int,
    pages: int,
    inputs: Inputs,
    work: _Work,
    listed: _Listed | None,
    mixed: Any,
    log_sum_exp: Any,
    *,
    results: Any,
    **scratch: Any,
) -> None:
    _, kv_heads, splits, group, head_dim = mixed.shape
    first_tile, head, split = softmaxes.program_index(kv_heads, splits)
    add_blocks = functools.partial(_add_blocks, pl.ds(head * head_dim, head_dim), **scratch)

    @pl.loop(0, _count(first_tile, work.in_use[0], stride))
    def _(turn: Array) -> None:
        tile = first_tile + turn * stride
        entry, tokens, segment, low, high = (work.tiles[tile, field] for field in range(5))
        rows, first_row = pl.ds(entry * group, ROWS), inputs.first_row[0]
        own_queries = inputs.queries.at[head, pl.ds((first_entry + entry) * group, ROWS)]
        start, end = softmaxes.load(work.start.at[rows]), softmaxes.load(work.end.at[rows])
        last_entry = jnp.minimum(jax.lax.div(high - 1, PAGE_SIZE), work.tables.shape[1] - 1)
        first_block = split + splits * _count(split, jax.lax.div(low, KEYS_PER_BLOCK), splits)

        def pool_row(step: Array, index: int) -> Array:
            table_entry = (first_block + step * splits) * PAGES_PER_BLOCK + index
            page = work.tables[segment, jnp.minimum(table_entry, last_entry)]
            return first_row + jnp.minimum(jnp.maximum(page, 0), pages - 1) * PAGE_SIZE

        def mask_pages(step: Array, values: Any) -> Array:
            first = (first_block + step * splits) * KEYS_PER_BLOCK

            @pl.when((first < low) | (first + KEYS_PER_BLOCK > high))
            def _() -> None:  # the values outside that range may be NaN
                position = first + softmaxes.iota(values.shape, 0)
                values[...] = jnp.where((position >= low) & (position < high), values[...], 0)
                plgpu.commit_smem()

            position = first + softmaxes.iota((ROWS, KEYS_PER_BLOCK), 1)
            starts, ends = (softmaxes.spread(x, KEYS_PER_BLOCK) for x in (start, end))
            return (position >= starts) & (position < ends)

        scratch["queries"][...] = softmaxes.load(own_queries)
        plgpu.commit_smem()
        steps = _count(first_block, _count(0, high, KEYS_PER_BLOCK), splits)
        softmax = add_blocks(softmaxes.empty(head_dim), inputs.pool, steps, pool_row, mask_pages)
        if listed:

            def list_row(step: Array, index: int) -> Array:
                return listed.blocks[tile, step] * KEYS_PER_BLOCK + index * PAGE_SIZE

            def mask_list(step: Array, values: Any) -> Array:
                visible = listed.visible.at[rows, pl.ds(list_row(step, 0), KEYS_PER_BLOCK)]
                return softmaxes.load(visible).astype(jnp.float32) > 0

            steps = listed.blocks[tile, listed.blocks.shape[1] - 1]
            softmax = add_blocks(softmax, listed.keys_values, steps, list_row, mask_list)

        softmaxes.finish(softmax, results, log_sum_exp.at[tile, head, split])

        @pl.loop(0, tokens)
        def _(token: Array) -> None:
            heads = results.at[pl.ds(token * group, group)]
            plgpu.copy_smem_to_gmem(heads, mixed.at[entry + token, head, split])

        plgpu.wait_smem_to_gmem(0)


def _add_blocks(
    columns: Any,
    softmax: Softmax,
    keys_values: tuple[Any, Any],
    steps: Array,
    row_of: Callable[[Array, int], Array],
    mask: Callable[[Array, Any], Array],
    *,
    queries: Any,
    stages: Any,
    weights: Any,
    arrived: Any,
) -> Softmax:
    """Adds a block in each step. `row_of(step, index)` is where one of its pages begins.
    `mask(step, values)` makes its values finite, and returns the keys that each row attends to."""

    def fetch(step: Array) -> None:
        stage = jax.lax.rem(step, STAGES)
        rows = [row_of(step, index) for index in range(PAGES_PER_BLOCK)]
        for index, row in enumerate(rows):
            for half, source in enumerate(keys_values):
                plgpu.copy_gmem_to_smem(
                    source.at[pl.ds(pl.multiple_of(row, PAGE_SIZE), PAGE_SIZE), columns],
                    stages.at[stage, half, pl.ds(index * PAGE_SIZE, PAGE_SIZE)],
                    arrived.at[stage],
                )

    def add_block(step: Array, softmax: Softmax) -> Softmax:
        stage = jax.lax.rem(step, STAGES)
        keys, values = stages.at[stage, 0], stages.at[stage, 1]
        plgpu.barrier_wait(arrived.at[stage])
        softmax = softmaxes.add_block(softmax, queries, keys, values, weights, mask(step, values))
        pl.when(step + STAGES < steps)(lambda: fetch(step + STAGES))
        return softmax

    pl.loop(0, jnp.minimum(steps, STAGES))(fetch)
    return jax.lax.fori_loop(0, steps, add_block, softmax)


def _count(start: Any, stop: Array, step: int) -> Array:
    """The length of `range(start, stop, step)`."""
    return jax.lax.div(jnp.maximum(stop - start + step - 1, 0), step)
