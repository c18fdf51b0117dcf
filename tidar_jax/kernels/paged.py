"""Attention over a pool of pages, in two parts that are merged by their log-sum-exp.

    prefix, in pages             step's tokens
    x x x x | x x x x | x x      x . .          Each token attends to its row's whole prefix, which
    x x x x | x x x x | x x      x x .          needs no mask. Only the small square of a segment's
    x x x x | x x x x | x x      x . x          tokens in this step has an attention mask.

With a sliding window, a query attends to the prefix only from its `earliest` position on. The
pages before every query's window may have been freed. Their table entries are still pages of the
pool, but their contents, like those past a row's length, may be anything.

This is the reference implementation of `paged_tpu`, `paged_gpu` and `cpu/paged.h`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from tidar_jax import device
from tidar_jax.kernels.matmul import precision_for

PAGE_SIZE = 16
PAGES_PER_BLOCK = 8
MASKED_SCORE = -1e30
"""The score of a masked key, and the log-sum-exp over no keys."""

Pages = Shaped[Array, "layers pages page_size kv_width"]
Grouped = Float[Array, "segments kv_heads queries head_dim"]
"""The queries that share a KV head, ordered by token and then by head."""


class Part(NamedTuple):
    """The result of attention over some of the keys."""

    mixed: Array
    log_sum_exp: Array


class Prefixes(NamedTuple):
    """Where each segment's earlier keys and values are."""

    keys: Array
    values: Array
    layer: Any
    """The index along the first axis of `keys` and `values`."""
    tables: Array
    """`[segments, table_len]`: each segment's pages, in order."""
    lengths: Array
    earliest: Array | None = None
    """`[segments, tokens]`. A `PrefixAttention` gets one for each grouped query."""


PrefixAttention = Callable[[Array, Prefixes, Array], Part]
"""Takes grouped queries, their prefixes, and the number of real queries in each segment."""


def paged_attention(
    queries: Float[Array, "segments tokens heads head_dim"],
    keys: Float[Array, "segments tokens kv_heads head_dim"],
    values: Float[Array, "segments tokens kv_heads head_dim"],
    attention_mask: Bool[Array, "segments tokens tokens"],
    prefixes: Prefixes,
    query_counts: Int[Array, " segments"],
    attend_prefixes: PrefixAttention,
) -> Float[Array, "segments tokens heads head_dim"]:
    """A segment's results past its entry of `query_counts` are finite but meaningless."""
    (segments, tokens, heads, head_dim), kv_heads = queries.shape, keys.shape[2]
    group = heads // kv_heads
    grouped = queries.reshape(segments, tokens, kv_heads, group, head_dim).swapaxes(1, 2)
    grouped = grouped.reshape(segments, kv_heads, tokens * group, head_dim)
    in_step = jax.vmap(_attend)(grouped, keys, values, jnp.repeat(attention_mask, group, axis=1))
    if prefixes.earliest is not None:
        prefixes = prefixes._replace(earliest=jnp.repeat(prefixes.earliest, group, axis=1))
    mixed = merge_parts(attend_prefixes(grouped, prefixes, query_counts * group), in_step).mixed
    mixed = mixed.astype(queries.dtype).reshape(segments, kv_heads, tokens, group, head_dim)
    return mixed.swapaxes(1, 2).reshape(queries.shape)


def earliest_for(prefixes: Prefixes, padded_queries: int) -> Int[Array, "segments queries"]:
    """The padded `earliest` for a kernel, which always takes one. Without a window it is 0."""
    if (earliest := prefixes.earliest) is None:
        return jnp.zeros((len(prefixes.lengths), padded_queries), jnp.int32)
    return jnp.pad(earliest, ((0, 0), (0, padded_queries - earliest.shape[1])), mode="edge")


def merge_parts(first: Part, second: Part) -> Part:
    total = jnp.logaddexp(first.log_sum_exp, second.log_sum_exp)
    a, b = (part.mixed * jnp.exp(part.log_sum_exp - total)[..., None] for part in (first, second))
    return Part(a + b, total)


def plain_prefix_attention(
    queries: Grouped,
    prefixes: Prefixes,
    query_counts: Int[Array, " segments"],
    stored_as: type | None,
) -> Part:
    """Reads each prefix a block of pages at a time. The pages hold the bits of type `stored_as`.

    A CPU processes the segments one by one. Other devices run them together, up to the longest.
    """
    size, (_, kv_heads, _, head_dim) = PAGES_PER_BLOCK * PAGE_SIZE, queries.shape
    tables = jnp.pad(prefixes.tables, ((0, 0), (0, -prefixes.tables.shape[1] % PAGES_PER_BLOCK)))

    def one_segment(segment: tuple[Array, Array, Array, Array | None]) -> Part:
        queries, table, length, earliest = segment
        first = 0 if earliest is None else earliest.min()

        def add_block(block: Array, so_far: Part) -> Part:
            pages = jax.lax.dynamic_slice_in_dim(table, block * PAGES_PER_BLOCK, PAGES_PER_BLOCK)
            position = block * size + jnp.arange(size)
            valid = (position >= first) & (position < length)
            visible = valid[None] if earliest is None else valid & (position >= earliest[:, None])
            halves = (half.at[prefixes.layer, pages].get(mode="clip") for half in prefixes[:2])
            keys, values = (
                half.view(stored_as or half.dtype).astype(queries.dtype).reshape(size, -1, head_dim)
                for half in halves
            )
            values = jnp.where(valid[:, None, None], values, 0)  # the others may be NaN
            return merge_parts(so_far, _attend(queries, keys, values, visible))

        empty = Part(
            jnp.zeros(queries.shape, jnp.float32),
            jnp.full((kv_heads, queries.shape[1]), MASKED_SCORE, jnp.float32),
        )
        return jax.lax.fori_loop(first // size, -(-length // size), add_block, empty)

    each = (queries, tables, jnp.where(query_counts > 0, prefixes.lengths, 0), prefixes.earliest)
    if device.current().branches_cheaply and jax.sharding.get_abstract_mesh().size <= 1:
        return jax.lax.map(one_segment, each)
    return jax.vmap(one_segment)(each)


def _attend(queries: Array, keys: Array, values: Array, visible: Array) -> Part:
    product = functools.partial(
        jnp.einsum, precision=precision_for(queries.dtype), preferred_element_type=jnp.float32
    )
    scores = product("hqd,khd->hqk", queries, keys) * queries.shape[-1] ** -0.5
    scores = jnp.where(visible, scores, MASKED_SCORE)
    top = scores.max(-1, keepdims=True)
    weights = jnp.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    mixed = product("hqk,khd->hqd", weights.astype(values.dtype), values) / total
    return Part(mixed, (top + jnp.log(total))[..., 0])
