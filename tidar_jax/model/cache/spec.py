"""What a model's cache consists of, and how much of it a text needs.

The pool is a dictionary of stores. A store is a set of arrays with one page size, and the groups
of a store take their pages from one free list. A pool's size is given in pages for each group,
so a pool of `n` pages has the memory for `n * PAGE_SIZE` tokens in every layer. The
recurrent states of a hybrid take about as much memory again.
"""

import bisect
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model.cache.groups import (
    Grouping,
    GroupKind,
    PagedKind,
    RecurrentState,
    group_layers,
    pages_for,
)
from tidar_jax.model.cache.pages import PageStore, storage_dtype
from tidar_jax.model.cache.recurrent import StateSpec

ATTENTION = "attention"
"""The name of the store for the keys and values of the network that is being run."""
RECURRENT = "recurrent"
"""The name of the store for the states of recurrent layers."""
STATES = "states"
"""The name of the store for the hidden states that a drafter is taught from."""
SLOTS_PER_ROW, MIN_SLOTS = 3, 6
"""A row has a slot of recurrent state, and at times holds two saved states beside it."""
MIN_PAGES_PER_SLOT = 4
MAX_TEXT_PAGES = 2**26
"""The upper bound in the search for the longest text, which sliding windows do not limit."""


@dataclass(frozen=True)
class PageSpec:
    """A store of pages. It has `arrays` vectors of `width` numbers for each layer and position."""

    layers: tuple[PagedKind | None, ...]
    """None for a layer that has no pages in this store."""
    width: int
    dtype: Any
    arrays: int = 2
    """Attention has two: keys and values."""

    @property
    def grouping(self) -> Grouping:
        return group_layers(self.layers)

    @property
    def groups(self) -> tuple[PagedKind, ...]:
        return self.grouping.groups

    def shapes(self, pages: int, first_group: int, sharding: Any) -> PageStore:
        """Returns the store's shapes. `first_group` is the index of its first table in a row."""
        depth, _, places = self.grouping
        shape = (depth, pages, PAGE_SIZE, self.width)
        array = jax.ShapeDtypeStruct(shape, storage_dtype(self.dtype), sharding=sharding)
        return PageStore((array,) * self.arrays, tuple((first_group + g, i) for g, i in places))


@dataclass(frozen=True)
class CacheSpec:
    stores: Mapping[str, PageSpec | StateSpec]

    @property
    def groups(self) -> list[tuple[str, GroupKind]]:
        """Each group's store and kind, in the order of a row's page tables."""
        return [(name, kind) for name, spec in self.stores.items() for kind in spec.groups]

    @property
    def reads_in_order(self) -> bool:
        """Whether a row's tokens must be listed in the order of its text within a pass."""
        return RECURRENT in self.stores

    def store_pages(self, pages: int) -> dict[str, int]:
        """The pages or slots in each store, for a pool of `pages` pages for each group."""
        sizes = {name: pages * len(spec.groups) for name, spec in self.stores.items()}
        if RECURRENT in sizes:
            sizes[RECURRENT] = MIN_SLOTS + pages // self._pages_per_slot
        return sizes

    @functools.cached_property
    def _pages_per_slot(self) -> int:
        def size(name: str, count: int) -> int:
            arrays = jax.tree.leaves(self.stores[name].shapes(count, 0, None))
            return sum(array.size * array.dtype.itemsize for array in arrays)

        page = sum(size(n, len(self.stores[n].groups)) for n in self.stores if n != RECURRENT)
        return max(size(RECURRENT, 1) // page, MIN_PAGES_PER_SLOT)

    def shapes(self, store_pages: Mapping[str, int], sharding: Any) -> dict[str, Any]:
        """The pool, with shapes in place of its arrays."""
        names = [name for name, _ in self.groups]
        return {
            name: spec.shapes(store_pages[name], names.index(name), sharding)
            for name, spec in self.stores.items()
        }

    def fixed_tables(
        self, rows: int, capacity: int, step_len: int
    ) -> tuple[np.ndarray, dict[str, int]]:
        """Page tables for decoding without a scheduler, and the pages that each store then needs.

        Each row gets separate pages for `capacity` tokens. A window's table cycles through a ring
        of pages, which is long enough for passes of up to `step_len` tokens.
        """
        entry, tables, used = np.arange(pages_for(capacity)), [], dict.fromkeys(self.stores, 0)
        for name, kind in self.groups:
            ring = 1  # a recurrent state stays in one slot
            if not isinstance(kind, RecurrentState):
                # The extra page is for a window that begins in the middle of a page.
                ring = min(kind.pages_held(len(entry), step_len) + 1, len(entry))
            tables.append(used[name] + ring * np.arange(rows)[:, None] + entry % ring)
            used[name] += rows * ring
        return np.stack(tables, axis=1, dtype=np.int32), used

    def pages_needed(self, tokens: int, rows: int, step_len: int) -> int:
        """The size of the smallest pool that holds `rows` rows with `tokens` tokens in total."""

        def needed(spec: PageSpec | StateSpec) -> int:
            if isinstance(spec, StateSpec):
                return (rows * SLOTS_PER_ROW - MIN_SLOTS) * self._pages_per_slot
            held = sum(kind.pages_held(pages_for(tokens), step_len, rows) for kind in spec.groups)
            return -(-held // len(spec.groups))

        return max(map(needed, self.stores.values()))

    def longest_text(self, pages: int, rows: int, step_len: int) -> int:
        """The inverse of `pages_needed`. With windows, it exceeds `pages * PAGE_SIZE`."""
        lengths = range(PAGE_SIZE, MAX_TEXT_PAGES * PAGE_SIZE, PAGE_SIZE)
        return PAGE_SIZE * bisect.bisect_right(
            lengths, pages, key=lambda tokens: self.pages_needed(tokens, rows, step_len)
        )
