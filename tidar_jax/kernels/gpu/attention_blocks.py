"""The H100's kernel for the keys that are read in blocks of pages.

A program takes a tile of one segment's tokens, one KV head and one split of the blocks. Block b of
a text belongs to split b % SPLITS in every pass, so a token's sums never change their order.

Masks are many, and may have any rounding. So they have one split, which goes on to read the blocks
of the token list that they attend to, and two warpgroups share each block that is read.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from tidar_jax.kernels import paged_tokens
from tidar_jax.kernels.gpu import attention_ring
from tidar_jax.kernels.gpu import attention_softmax as softmaxes
from tidar_jax.kernels.gpu.attention_ring import PAGES_PER_BLOCK, Ring
from tidar_jax.kernels.gpu.attention_softmax import DTYPE, KEYS_PER_BLOCK, ROWS, Softmax
from tidar_jax.kernels.paged_tokens import PAGE_SIZE, RECENT, Prefixes, Tokens

REAL_NAME, MASKS_NAME = "paged_attention_real", "paged_attention_masks"
SPLITS = 8
PADDING_ROWS = 2 * ROWS
"""A warpgroup reads all of its rows, even those past the end of the list."""
ENOUGH_PROGRAMS = 4 * 132
"""Four for each multiprocessor. Most tiles are often unused, so the programs loop over the rest."""


class Inputs(NamedTuple):
    """What differs from layer to layer."""

    queries: Any
    """`[kv_heads, entries * group + PADDING_ROWS, head_dim]`"""
    pool: tuple[Any, Any]
    """The keys and the values, each with a row for every position of every layer's pages."""
    first_row: Any
    """`[1]`: where this layer's rows begin."""


class Parts(NamedTuple):
    """For each entry: the results of attention over some disjoint sets of keys."""

    mixed: Array
    """`[entries, kv_heads, parts, group, head_dim]`. Each slice of a wide head is a KV head."""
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


def attend(
    inputs: Inputs,
    prefixes: Prefixes,
    tokens: Tokens,
    group: int,
    keys_values: tuple[Array, Array] | None = None,
) -> Parts:
    """Attends for the real tokens or, given the list's keys and values, for the masks."""
    kv_heads, _, head_dim = inputs.queries.shape
    slices = softmaxes.slices_of(head_dim)
    kv_heads, value_dim = kv_heads * slices, head_dim // slices
    warpgroups = _warpgroups(bool(keys_values), head_dim)
    size = warpgroups * _warpgroup_tokens(group)
    side = slice(tokens.real_len, None) if keys_values else slice(0, tokens.real_len)
    segment, splits = tokens.segment[side], 1 if keys_values else SPLITS
    tiles = paged_tokens.tiles_of(segment, size, len(prefixes.lengths))
    place = jnp.clip(jnp.arange(size), 0, jnp.maximum(tiles.sizes[:, None] - 1, 0))
    members = tiles.first[:, None] + place
    start, end = (x[side] for x in paged_tokens.block_range(prefixes, tokens))
    positions = (start[members].min(1), end[members].max(1))
    work = _Work(
        (tiles.sizes > 0).sum(keepdims=True),
        jnp.stack([tiles.first, tiles.sizes, segment[tiles.first], *positions], axis=1),
        prefixes.tables,
        *(_for_each_row(x, group) for x in (start, end)),
    )
    listed = keys_values and _listed(keys_values, prefixes, tokens, members, group)

    stride = _tiles_at_once(len(members), kv_heads, splits)
    mixed, log_sum_exp = softmaxes.launch(
        functools.partial(_program, stride, side.start, prefixes.keys.shape[1]),
        MASKS_NAME if listed else REAL_NAME,
        slices,
        stride * kv_heads * splits,
        out_type=[
            jax.ShapeDtypeStruct((len(segment), kv_heads, splits, group, value_dim), DTYPE),
            jax.ShapeDtypeStruct((len(members), kv_heads, splits, warpgroups, ROWS), jnp.float32),
        ],
        scratch_types={
            "queries": softmaxes.operand(warpgroups, ROWS, head_dim),
            "weights": softmaxes.operand(warpgroups, ROWS, KEYS_PER_BLOCK),
            "results": plgpu.SMEM((warpgroups, ROWS, value_dim), DTYPE),
            **attention_ring.scratch(head_dim, value_dim, warpgroups),
        },
        num_threads=warpgroups,
        thread_name="warpgroup",
    )(inputs, work, listed)
    by_token = log_sum_exp[..., : size // warpgroups * group].reshape(
        -1, kv_heads, splits, size, group
    )
    return Parts(mixed, by_token[tiles.of_entry, :, :, tiles.place])


def bytes_moved(
    result: tuple[int, ...], slices: int, tokens: int, page_blocks: int, list_blocks: int
) -> int:
    """The traffic of a call whose first result has this shape, if one segment has all the `tokens`
    in use and each of its tiles reads that many blocks. Reads from the L2 cache count too."""
    entries, kv_heads, splits, group, value_dim = result
    warpgroups = _warpgroups(list_blocks > 0, slices * value_dim)
    key, value = 2 * slices * value_dim, 2 * value_dim
    tiles = pl.cdiv(tokens, warpgroups * _warpgroup_tokens(group))
    blocks = (page_blocks + list_blocks) * (KEYS_PER_BLOCK * (key + value) + 4 * PAGES_PER_BLOCK)
    visible = warpgroups * list_blocks * (2 * ROWS * KEYS_PER_BLOCK + 4)
    each_split = tiles * warpgroups * (ROWS * (key + 3 * 4) + 7 * 4) + tokens * group * value
    each_split += 4 * warpgroups * _tiles_at_once(entries, kv_heads, splits)
    return kv_heads * (tiles * (blocks + visible) + splits * each_split)


def _warpgroups(for_masks: bool, head_dim: int) -> int:
    """Shared memory has no room for two warpgroups' heads of 256."""
    return 2 if for_masks and head_dim <= 128 else 1


def _warpgroup_tokens(group: int) -> int:
    """No more than RECENT, so that padding in a tile does not make it read unwritten values."""
    return min(ROWS // group, RECENT)


def _tiles_at_once(max_tiles: int, kv_heads: int, splits: int) -> int:
    return min(max_tiles, pl.cdiv(ENOUGH_PROGRAMS, kv_heads * splits))


def _for_each_row(by_entry: Array, group: int) -> Array:
    padding = [(0, PADDING_ROWS)] + [(0, 0)] * (by_entry.ndim - 1)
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
    queries: Any,
    weights: Any,
    results: Any,
    **ring_scratch: Any,
) -> None:
    (_, kv_heads, splits, group, value_dim), head_dim = mixed.shape, queries.shape[-1]
    first_tile, head, split = softmaxes.program_index(kv_heads, splits)
    key_head = jax.lax.div(head, head_dim // value_dim)
    columns = (pl.ds(key_head * head_dim, head_dim), pl.ds(head * value_dim, value_dim))
    warpgroup, share = jax.lax.axis_index("warpgroup"), _warpgroup_tokens(group)
    ring = Ring(**ring_scratch, columns=columns, sharers=queries.shape[0])
    queries, weights, results = (x.at[warpgroup] for x in (queries, weights, results))

    @pl.loop(0, _count(first_tile, work.in_use[0], stride))
    def attend_tile(turn: Array) -> None:
        tile = first_tile + turn * stride
        entry, tokens, segment, low, high = (work.tiles[tile, field] for field in range(5))
        entry, tokens = entry + warpgroup * share, jnp.minimum(tokens - warpgroup * share, share)
        rows, first_row = pl.ds(entry * group, ROWS), inputs.first_row[0]
        own_queries = inputs.queries.at[key_head, pl.ds((first_entry + entry) * group, ROWS)]
        start, end = softmaxes.load(work.start.at[rows]), softmaxes.load(work.end.at[rows])
        last_entry = jnp.minimum(jax.lax.div(high - 1, PAGE_SIZE), work.tables.shape[1] - 1)
        first_block = split + splits * _count(split, jax.lax.div(low, KEYS_PER_BLOCK), splits)

        def pool_row(step: Array, index: int) -> Array:
            table_entry = (first_block + step * splits) * PAGES_PER_BLOCK + index
            page = work.tables[segment, jnp.minimum(table_entry, last_entry)]
            return first_row + jnp.minimum(jnp.maximum(page, 0), pages - 1) * PAGE_SIZE

        def add_pages(step: Array, softmax: Softmax, keys: Any, values: Any) -> Softmax:
            first = (first_block + step * splits) * KEYS_PER_BLOCK

            @pl.when((first < low) | (first + KEYS_PER_BLOCK > high))
            def _() -> None:  # the values outside that range may be NaN
                ring.keep_rows(values, low - first, high - first)

            position = first + softmaxes.iota((ROWS, KEYS_PER_BLOCK), 1)
            starts, ends = (softmaxes.spread(x, KEYS_PER_BLOCK) for x in (start, end))
            visible = (position >= starts) & (position < ends)
            return softmaxes.add_block(softmax, queries, keys, values, weights, visible)

        queries[...] = softmaxes.load(own_queries)
        plgpu.commit_smem()
        steps = _count(first_block, _count(0, high, KEYS_PER_BLOCK), splits)
        softmax = ring.loop(inputs.pool, steps, pool_row, add_pages, softmaxes.empty(value_dim))
        if listed:

            def list_row(step: Array, index: int) -> Array:
                return listed.blocks[tile, step] * KEYS_PER_BLOCK + index * PAGE_SIZE

            def add_listed(step: Array, softmax: Softmax, keys: Any, values: Any) -> Softmax:
                flags = listed.visible.at[rows, pl.ds(list_row(step, 0), KEYS_PER_BLOCK)]
                visible = softmaxes.load(flags).astype(jnp.float32) > 0
                return softmaxes.add_block(softmax, queries, keys, values, weights, visible)

            steps = listed.blocks[tile, listed.blocks.shape[1] - 1]
            softmax = ring.loop(listed.keys_values, steps, list_row, add_listed, softmax)

        softmaxes.finish(softmax, results, log_sum_exp.at[tile, head, split, warpgroup])

        @pl.loop(0, tokens)
        def copy_out(token: Array) -> None:
            heads = results.at[pl.ds(token * group, group)]
            plgpu.copy_smem_to_gmem(heads, mixed.at[entry + token, head, split])

        plgpu.wait_smem_to_gmem(0)


def _count(start: Any, stop: Array, step: int) -> Array:
    """The length of `range(start, stop, step)`."""
    return jax.lax.div(jnp.maximum(stop - start + step - 1, 0), step)
