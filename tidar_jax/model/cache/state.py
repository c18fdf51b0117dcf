"""The cache that a forward pass reads and writes: a pool of stores, and each row's place in it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model.arrays import AnyArray
from tidar_jax.model.cache.pages import NO_PAGE, PageStore, PageTables
from tidar_jax.model.cache.spec import ATTENTION
from tidar_jax.model.layout import Layout

Pool = dict[str, Any]
"""The stores by name. Each is a `PageStore` or a `StateStore`, and commits in its own way."""


class Cache(struct.PyTreeNode):
    pool: Pool
    tables: Int[AnyArray, "batch groups table_len"]
    length: Int[AnyArray, " batch"]
    text_len: Any = None
    """For LongRoPE: the length that selected each row's factors. With None, the pass decides."""

    @classmethod
    def without_pages(cls, batch: int, layers: int, width: int) -> "Cache":
        """A cache that drops all writes, for a kernel that always takes one."""
        arrays = (jnp.zeros((1, 1, PAGE_SIZE, width)),) * 2
        pool = {ATTENTION: PageStore(arrays, ((0, 0),) * layers)}
        return cls(pool, jnp.full((batch, 1, 1), NO_PAGE), jnp.zeros(batch, jnp.int32))

    @property
    def page_tables(self) -> PageTables:
        return PageTables(self.tables, self.length)

    def write(self, store: str, layer: Any, layout: Layout, *new: Array) -> "Cache":
        """Writes one layer's vectors for the real tokens of a pass, from each row's length on."""
        written = self.pool[store].write(self.page_tables, layer, layout, *new)
        return self.replace(pool=self.pool | {store: written})

    def commit(self, layout: Layout) -> "Cache":
        """Keeps all the cacheable tokens of the pass that was just written."""
        pool = {name: store.commit() for name, store in self.pool.items()}
        return self.replace(pool=pool, length=self.length + layout.cacheable.sum(-1))

    def commit_path(
        self, path: Int[Array, "rows tokens"], count: Int[Array, " rows"], max_moves: int
    ) -> Pool:
        """Keeps only the first `count` tokens of each row's `path` through the pass that was just
        written. The caller adds `count` to the lengths. `max_moves` bounds the drafts kept."""
        return {
            name: store.commit_path(self.page_tables, path, count, max_moves)
            for name, store in self.pool.items()
        }

    def as_attention(self, store: str) -> "Cache":
        """The cache for another network, such as a drafter, whose keys are in this store."""
        return self.replace(pool={ATTENTION: self.pool[store]})


class StoredStates(struct.PyTreeNode):
    """What a drafter trains against: a frozen backbone's keys and values, from the entry layer on.
    No pass adds to them, and unlike a pool they let a gradient through."""

    keys_values: Float[Array, "batch layers 2 tokens kv_heads head_dim"]
    text_len: Any = None
    """The same as `Cache.text_len`."""


class TextStates(NamedTuple):
    """One text's part of the cache, which teaching reads. Each is `[layers, tokens, width]`."""

    keys: Any
    values: Any
    states: Any
    """Each token's hidden state at the entry layer, its final one, and the tapped ones."""
