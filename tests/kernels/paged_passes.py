"""Passes over one text's pages, among NaN, for the tests of each implementation of attention."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model import layout as layouts
from tidar_jax.model.cache.pages import NO_PAGE, PageStore, PageTables, storage_dtype
from tidar_jax.model.cache.readers import OverPages
from tidar_jax.model.cache.spec import ATTENTION

TEXT_LEN = 1700


class Segment(NamedTuple):
    """A tree of tokens after `start` cached ones. Those on the way to its last are the text's."""

    start: int
    parents: tuple[int, ...] = ()

    def path(self, index=None):
        index = len(self.parents) if index is None else index
        return [*self.path(self.parents[index - 1]), index] if index else [0]


def chain(start, size):
    return Segment(start, tuple(range(size - 1)))


@dataclasses.dataclass
class Text:
    """Random queries, keys and values for each position, and an implementation to give them to."""

    kernel: Any
    dtype: str
    heads: int = 6
    kv_heads: int = 2
    head_dim: int = 64
    window: int | None = None
    has_sinks: bool = False

    def __post_init__(self):
        self.rng = np.random.default_rng(0)
        self.vectors = self.random(TEXT_LEN)
        self.sinks = np.linspace(-3, 8, self.heads, dtype="f4") if self.has_sinks else None

    def random(self, *shape):
        vectors = self.rng.normal(size=(*shape, self.heads + 2 * self.kv_heads, self.head_dim))
        vectors[..., : self.heads, :] *= 2
        return vectors.astype(self.dtype)

    def split(self, vectors):
        keys = self.heads + self.kv_heads
        return (
            vectors[..., : self.heads, :],
            vectors[..., self.heads : keys, :],
            vectors[..., keys:, :],
        )

    def run(self, segments, width=None, spare=0, block_len=0, listed=True):
        """Checks one pass against dense attention, and returns the text's results by position.

        `spare` is the padding of the token list and of the tables. With `block_len`, each segment's
        first and last token has a block of masks.
        """
        sizes = np.array([len(segment.parents) + 1 for segment in segments])
        width, starts = width or sizes.max(), np.array([segment.start for segment in segments])
        parents = [[*s.parents, *range(len(s.parents), width - 1)] for s in segments]
        valid = np.arange(width + 2 * block_len) < sizes[:, None]
        valid[:, width:] = True
        entries = (int(sizes.sum()) + spare, (2 * len(sizes) + spare) * block_len)
        layout = _layout(
            starts, np.array(parents, int), sizes, valid, block_len, listed and entries
        )
        vectors = self.random(*valid.shape)
        for row, segment in enumerate(segments):
            path = segment.path()
            vectors[row, path] = self.vectors[segment.start :][: len(path)]
        pool, tables = self._pages(starts, sizes, spare)
        reader = OverPages(tables, layout, jnp.dtype(self.dtype), self.kernel)
        results = np.asarray(
            _attend(reader, *self.split(vectors), pool, self.window, self.sinks), "f4"
        )
        expected = self._dense(
            vectors, starts, np.array(layout.position), np.array(layout.attention_mask)
        )
        tolerance = 2e-5 if self.dtype == "float32" else 0.04
        np.testing.assert_allclose(results[valid], expected[valid], atol=tolerance)
        return [
            (segment.start + depth, results[row, index])
            for row, segment in enumerate(segments)
            for depth, index in enumerate(segment.path())
        ]

    def _pages(self, starts, sizes, spare):
        """Each segment has pages of its own, with NaN wherever no token of it may look."""
        table_len = -(-(starts + sizes).max() // PAGE_SIZE) + spare
        tables = self.rng.permutation(len(starts) * table_len).reshape(len(starts), -1)
        position = np.arange(table_len * PAGE_SIZE)
        cached = (position < starts[:, None]) & (
            position > starts[:, None] - (self.window or TEXT_LEN)
        )
        pool = np.full((2, 2, tables.size, PAGE_SIZE, self.kv_heads * self.head_dim), np.nan, "f4")
        for half, vectors in zip(pool, self.split(self.vectors[position])[1:], strict=True):
            earlier = np.where(cached[..., None, None], vectors.astype("f4"), np.nan)
            half[1, tables] = earlier.reshape(*tables.shape, PAGE_SIZE, -1)
        tables[position[::PAGE_SIZE] >= (starts + sizes)[:, None]] = NO_PAGE
        stored_as = self.dtype if self.kernel else storage_dtype(self.dtype)
        store = PageStore(tuple(pool.astype(self.dtype).view(stored_as)), ((0, 1),))
        return {ATTENTION: store}, PageTables(tables[:, None], starts)

    def _dense(self, vectors, starts, positions, attention_mask):
        results = []
        for row, start in enumerate(starts):
            queries = self.split(vectors[row].astype("f8"))[0]
            _, keys, values = self.split(
                np.vstack([self.vectors[:start], vectors[row]]).astype("f8")
            )
            keys, values = (np.repeat(x, self.heads // self.kv_heads, 1) for x in (keys, values))
            position = np.hstack([np.arange(start), positions[row]])
            visible = np.hstack([np.ones((len(queries), start), bool), attention_mask[row]])
            visible &= position > positions[row][:, None] - (self.window or TEXT_LEN)
            scores = np.einsum("qhd,khd->hqk", queries, keys) / self.head_dim**0.5
            weights = np.exp(scores) * visible
            total = weights.sum(-1) + (np.exp(self.sinks)[:, None] if self.has_sinks else 0)
            results.append(np.einsum("hqk,khd->qhd", weights / total[..., None], values))
        return np.array(results)


def assert_same_bits(*passes):
    """Every position that occurs in the passes has one result, and each pass repeats some."""
    seen = dict(passes[0])
    for results in passes[1:]:
        assert any(position in seen for position, _ in results)
        for position, result in results:
            np.testing.assert_array_equal(result, seen.setdefault(position, result), f"{position=}")


@functools.partial(jax.jit, static_argnums=(4, 5))
def _layout(starts, parents, sizes, valid, block_len, entries):
    layout = layouts.tree(starts, parents)
    if block_len:
        layout = layouts.add_blocks(layout, jnp.stack([0 * sizes, sizes - 1], 1), block_len)
    return layouts.without_padding(layout, valid, *entries) if entries else layout


@jax.jit
def _attend(reader, queries, keys, values, pool, window, sinks):
    used = reader.layout.segment_and_index()[0][..., None, None] >= 0
    flat = (jnp.where(used, reader.layout.flatten(x), jnp.nan) for x in (queries, keys, values))
    return reader.layout.by_segment(reader(*flat, pool, 0, window, sinks)[0])
