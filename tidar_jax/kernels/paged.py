"""Attention over a pool of pages, in plain JAX. `paged_tokens` says which keys come from where.

A real token's result is the same bits in any pass. Its softmax grows by one block of keys at a
time, the blocks lie at fixed positions, and a key or a block that it does not attend to changes no
bit. Each product has one shape, however many tokens the pass has. An accelerator runs them as one
batch, and XLA does not promise that its size changes no bit.

With a sliding window, the pages before every query's window may have been freed. Their contents,
like those past a row's length, may be anything.

This is the reference implementation of `paged_tpu`, `gpu/attention` and `cpu/paged.h`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int8

from tidar_jax import device
from tidar_jax.kernels import int8_cache, paged_tokens
from tidar_jax.kernels.matmul import precision_for
from tidar_jax.kernels.paged_tokens import PAGE_SIZE, RECENT, TILE_TOKENS, Prefixes, Tokens

PAGES_PER_BLOCK = 8
KEYS_PER_BLOCK = PAGES_PER_BLOCK * PAGE_SIZE
MASKED_SCORE = -1e30

Heads = Float[Array, "entries _ head_dim"]
StoredHeads = Heads | Int8[Array, "entries _ _"]
PagedAttention = Callable[[Array, Array, Array, Prefixes, Tokens, Array | None], Array]
"""Takes the list's queries, keys and values, and last any sinks: for each head, the score of one
more key, whose value is zero. An unused entry's result is zero."""


class Softmax(NamedTuple):
    """Attention over some of the keys, before it is normalised."""

    mixed: Array
    """The sum of the values, each weighted by `exp(score - top)`."""
    top: Array
    total: Array
    """The sum of the weights. Like `top`, it ends in an axis of size 1."""


class QueryTiles(NamedTuple):
    """Each field has a leading axis of tiles."""

    queries: Array
    """`[kv_heads, rows, head_dim]`. The rows are ordered by token and then by head."""
    table: Array
    start: Array
    """`[rows]`: each query attends to the positions from `start` to just before `end`."""
    end: Array


def attention(
    queries: Heads,
    keys: StoredHeads,
    values: StoredHeads,
    prefixes: Prefixes,
    tokens: Tokens,
    sinks: Array | None = None,
    attend_blocks: Callable[[QueryTiles, Prefixes], Softmax] | None = None,
) -> Heads:
    """`keys` and `values` have the type whose bits the pages hold, and in int8 they are as
    `int8_cache` stores them. A kernel may do the greater part of the work, as `attend_blocks`."""
    one_by_one = device.current().branches_cheaply and jax.sharding.get_abstract_mesh().size <= 1
    return _attention(queries, keys, values, prefixes, tokens, sinks, attend_blocks, one_by_one)


@functools.partial(jax.jit, static_argnames=("attend_blocks", "one_by_one"))  # traced once a pass
def _attention(
    queries: Array,
    keys: Array,
    values: Array,
    prefixes: Prefixes,
    tokens: Tokens,
    sinks: Array | None,
    attend_blocks: Any,
    one_by_one: bool,
) -> Array:
    (entries, kv_heads, stored_width), real_len = keys.shape, tokens.real_len
    grouped = queries.reshape(entries, kv_heads, -1, queries.shape[-1])
    used = tokens.segment[:, None, None] >= 0

    def for_each(function: Any, arguments: Any) -> Any:
        return jax.lax.map(function, arguments) if one_by_one else jax.vmap(function)(arguments)

    def read(*at: Array) -> list[Array]:
        halves = (half.at[prefixes.layer, *at].get(mode="clip") for half in prefixes[:2])
        heads = (half.view(keys.dtype).reshape(-1, kv_heads, stored_width) for half in halves)
        return [_as_floats(half) for half in heads]

    def add_recent(token: Any) -> Array:
        softmax, queries, rows, skipped = token
        visible = jnp.arange(RECENT) >= skipped
        keys, values = read(*jnp.divmod(rows, PAGE_SIZE))
        return _result(_add_keys(softmax, queries, keys, values, visible), sinks)

    tiles, query_tiles = _query_tiles(grouped, prefixes, tokens)
    if attend_blocks:
        by_tile = attend_blocks(query_tiles, prefixes)
    else:
        by_tile = for_each(functools.partial(_attend_blocks, read), query_tiles)

    def by_entry(x: Array, side: slice) -> Array:
        x = x.reshape(len(x), kv_heads, TILE_TOKENS, -1, x.shape[-1])
        return x[tiles.of_entry[side], :, tiles.place[side]]

    results, real, masks = [], slice(real_len), slice(real_len, None)
    if real_len:
        softmax = Softmax(*(by_entry(x, real) for x in by_tile))
        recent = paged_tokens.recent_keys(prefixes, tokens)
        results.append(for_each(add_recent, (softmax, grouped[real], *recent)))
    if real_len < entries:
        softmax = Softmax(*(by_entry(x, masks) for x in by_tile))
        listed = _as_floats(keys), jnp.where(used, _as_floats(values), 0)
        results.append(
            _result(_add_listed(softmax, grouped[masks], *listed, prefixes, tokens), sinks)
        )
    result = jnp.concatenate(results).astype(queries.dtype).reshape(queries.shape)
    return jnp.where(used, result, 0)


def _as_floats(heads: Array) -> Array:
    return int8_cache.dequantize(heads) if heads.dtype == jnp.int8 else heads


def _add_listed(
    softmax: Softmax, queries: Array, keys: Array, values: Array, prefixes: Prefixes, tokens: Tokens
) -> Softmax:
    """Adds the keys of the token list to the masks' softmax.

    Masks that share the whole list need no copy of it, but their scores grow with the square of the
    batch. So in a large batch, each mask gathers the keys of its own segment.
    """
    add = functools.partial(_add_keys, exact=False)
    segments, width, _ = tokens.attention_mask.shape
    if len(keys) * queries.shape[2] <= 2 * width * keys.shape[2]:  # the smaller scratch memory
        visible = paged_tokens.visible_to_masks(prefixes, tokens)
        return jax.vmap(add, (0, 0, None, None, 0))(softmax, queries, keys, values, visible)
    segment = jnp.where(tokens.segment >= 0, tokens.segment, segments)
    places = jnp.full((segments, width), -1).at[segment, tokens.index]
    entries = places.set(jnp.arange(len(keys)), mode="drop")[tokens.segment[tokens.real_len :]]
    visible = paged_tokens.visible_to_masks(prefixes, tokens, entries) & (entries >= 0)
    return jax.vmap(add)(softmax, queries, keys[entries], values[entries], visible)


def _query_tiles(
    grouped: Float[Array, "entries kv_heads group head_dim"], prefixes: Prefixes, tokens: Tokens
) -> tuple[paged_tokens.Tiles, QueryTiles]:
    sides = (tokens.real_len > 0) + (tokens.real_len < len(grouped))
    tiles = paged_tokens.tiles_of(tokens.segment, TILE_TOKENS, sides * len(prefixes.lengths))
    count = tiles.sizes[:, None]
    entry = tiles.first[:, None] + jnp.clip(jnp.arange(TILE_TOKENS), 0, jnp.maximum(count - 1, 0))
    start, end = (
        jnp.repeat(jnp.where(count > 0, x[entry], 0), grouped.shape[2], axis=1)
        for x in paged_tokens.block_range(prefixes, tokens)
    )
    queries = jax.lax.collapse(grouped[entry].swapaxes(1, 2), 2, 4)
    return tiles, QueryTiles(queries, prefixes.tables[tokens.segment[tiles.first]], start, end)


def _attend_blocks(read: Callable[[Array], list[Array]], tile: QueryTiles) -> Softmax:
    first, last = tile.start.min(), tile.end.max()

    def add_block(block: Array, softmax: Softmax) -> Softmax:
        entries = block * PAGES_PER_BLOCK + jnp.arange(PAGES_PER_BLOCK)
        keys, values = read(tile.table.at[entries].get(mode="clip"))
        position = block * KEYS_PER_BLOCK + jnp.arange(KEYS_PER_BLOCK)
        valid = (position >= first) & (position < last)
        values = jnp.where(valid[:, None, None], values, 0)  # the others may be NaN
        visible = (position >= tile.start[:, None]) & (position < tile.end[:, None])
        return _add_keys(softmax, tile.queries, keys, values, visible)

    zeros = jnp.zeros(tile.queries.shape, jnp.float32)
    empty = Softmax(zeros, zeros[..., :1] + MASKED_SCORE, zeros[..., :1])
    return jax.lax.fori_loop(first // KEYS_PER_BLOCK, -(-last // KEYS_PER_BLOCK), add_block, empty)


def _add_keys(
    softmax: Softmax,
    queries: Float[Array, "kv_heads rows head_dim"],
    keys: Float[Array, "keys kv_heads head_dim"],
    values: Float[Array, "keys kv_heads head_dim"],
    visible: Array,
    exact: bool = True,
) -> Softmax:
    dtype = queries.dtype
    product = functools.partial(
        jnp.einsum, precision=precision_for(dtype), preferred_element_type=jnp.float32
    )
    scores = product("hqd,khd->hqk", queries, keys.astype(dtype))
    scores = jnp.where(visible, scores * queries.shape[-1] ** -0.5, MASKED_SCORE)
    top = jnp.maximum(softmax.top, scores.max(-1, keepdims=True))
    weights, rescale = jnp.where(visible, jnp.exp(scores - top), 0), jnp.exp(softmax.top - top)
    mixed = product("hqk,khd->hqd", weights.astype(dtype), values.astype(dtype))
    total = _exact_sum(weights) if exact else weights.sum(-1, keepdims=True)
    return Softmax(softmax.mixed * rescale + mixed, top, softmax.total * rescale + total)


def _exact_sum(weights: Array) -> Array:
    """Sums up to 255 numbers from 0 to 1 in fixed point, since XLA may add them in any order."""
    fixed = (weights * 2**24 + 0.5).astype(jnp.uint32)
    return fixed.sum(-1, keepdims=True).astype(jnp.float32) / 2**24


def _result(softmax: Softmax, sinks: Array | None) -> Array:
    if sinks is None:
        return softmax.mixed / softmax.total
    sink_weight = jnp.exp(sinks.reshape(softmax.top.shape[-3:]) - softmax.top)
    return softmax.mixed / (softmax.total + sink_weight)
