"""The cache's memory as the scheduler sees it: one interface over all of a model's groups.

A row shares a prefix when it is admitted, reserves memory before each step, commits the tokens
that the step accepted, and frees everything when it ends or is preempted. Lengths are in tokens.
"""

import hashlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tidar_jax.engine.scheduling.allocator import PageAllocator
from tidar_jax.engine.scheduling.groups import Group, PagedGroup, PageHashes, Table
from tidar_jax.engine.scheduling.states import StateGroup
from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model.cache import NO_PAGE
from tidar_jax.model.cache.groups import MIN_STEP_PAGES, RecurrentState
from tidar_jax.model.cache.spec import CacheSpec

PAGES_PER_STEP = MIN_STEP_PAGES - 1
"""The entries of a row's tables that are sent with a step, from the row's committed length on."""
GENERATION_PROMPT_LEN = 8
"""A chat's next turn may part from this one this many tokens before the prompt's end, since
templates leave the opening of the reasoning out of earlier turns."""


@dataclass(eq=False)
class RowMemory:
    """What one row holds in the cache."""

    tables: list[Table] = field(default_factory=list)
    """One for each group, or none while the row holds nothing."""
    reserved: int = 0
    """A step may write the positions before this one."""
    namespace: bytes | None = None
    """Rows share pages only within one namespace. A row without one shares nothing."""
    page_hashes: list[bytes] = field(default_factory=list)
    """The SHA-256 digest of the namespace and the text, up to the end of each full page. Unlike a
    link to the page before, a digest still identifies a page after a window has freed that one."""

    def table_update(self, position: int, count: int = PAGES_PER_STEP) -> list[int]:
        """A row of `Work.table_updates`: `count` entries of each table, from `position` on."""
        table_row = [first := position // PAGE_SIZE]
        for table in self.tables:
            entries = table.entries[first : first + count]
            table_row += entries + [NO_PAGE] * (count - len(entries))
        return table_row

    def fill(self, tables: np.ndarray) -> None:
        """Writes the row's whole tables into a `[groups, entries]` array."""
        for table_row, table in zip(tables, self.tables, strict=True):
            table_row[: len(table.entries)] = table.entries

    def digest(self, tokens: Sequence[int], length: int) -> None:
        """Extends `page_hashes` over the full pages among the first `length` tokens."""
        if self.namespace is None:
            return
        for start in range(len(self.page_hashes) * PAGE_SIZE, length - PAGE_SIZE + 1, PAGE_SIZE):
            before = self.page_hashes[-1] if self.page_hashes else self.namespace
            page = array("q", tokens[start : start + PAGE_SIZE]).tobytes()
            self.page_hashes.append(hashlib.sha256(before + page).digest())


class CacheMemory:
    def __init__(
        self, spec: CacheSpec, pages: int, step_len: int, idle_pages: int | None = None
    ) -> None:
        """`pages` is the pool's size for each group, and `step_len` the token budget of a step."""
        self.spec, self.pages = spec, pages
        self.allocators = {name: PageAllocator(n) for name, n in spec.store_pages(pages).items()}
        self.limit_idle(pages if idle_pages is None else idle_pages)
        self.groups: list[Group] = [
            StateGroup(self.allocators[name], step_len)
            if isinstance(kind, RecurrentState)
            else PagedGroup(kind, self.allocators[name], step_len)
            for name, kind in spec.groups
        ]
        self.on_publish: Callable[[RowMemory, int, Sequence[int]], None] | None = None
        """Is given a row, a group's number, and the pages whose units are worth saving."""

    @property
    def held(self) -> int:
        """The number of pages that rows hold, over all groups."""
        return sum(len(allocator.holders) for allocator in self.allocators.values())

    @property
    def usage(self) -> float:
        """The fraction of the fullest store that rows hold."""
        return max(len(store.holders) / store.count for store in self.allocators.values())

    def limit_idle(self, pages: int) -> None:
        """Lets the units that no row holds fill about as much as a pool of `pages`, at most."""
        for name, count in self.spec.store_pages(pages).items():
            self.allocators[name].max_idle = count

    def share(self, row: RowMemory, tokens: Sequence[int], namespace: object) -> int:
        """Gives an empty row the longest prefix of `tokens` that every group still has, and returns
        its length. The namespace is made of strings and numbers, and is known by its `repr`."""
        if (seed := hashlib.sha256(repr(namespace).encode()).digest()) != row.namespace:
            row.namespace, row.page_hashes = seed, []
        row.digest(tokens, len(tokens))
        page_hashes = row.page_hashes[: len(tokens) // PAGE_SIZE]
        seen_before = max(group.longest_shared(page_hashes) for group in self.groups) * PAGE_SIZE
        # A window that has a long prefix may lack a shorter one, so all groups are asked again.
        while (count := min(g.longest_shared(page_hashes) for g in self.groups)) < len(page_hashes):
            del page_hashes[count:]
        forks = (seen_before, len(tokens) - GENERATION_PROMPT_LEN)
        row.tables = [group.share(page_hashes, forks) for group in self.groups]
        return count * PAGE_SIZE

    def locate(self, group: int, page_hash: bytes) -> tuple[PageAllocator, Any]:
        """The allocator and the key under which a group publishes its unit for this prefix."""
        return self.groups[group].allocator, (self.groups[group], page_hash)

    def refresh(self, page_hashes: PageHashes) -> None:
        """Makes this text's published units the most recently used."""
        for page_hash in reversed(page_hashes):
            for group in range(len(self.groups)):
                allocator, key = self.locate(group, page_hash)
                if allocator.is_published(key):
                    allocator.release([allocator.share(key)])

    def needed(self, count: int) -> list[tuple[int, int]]:
        """The page and group of each unit that a prefix of `count` pages needs, in that order."""
        groups = enumerate(self.groups)
        return sorted((page, number) for number, group in groups for page in group.needed(count))

    def longest_kept(self, page_hashes: PageHashes, is_kept: Callable[[int, bytes], bool]) -> int:
        """The pages of the longest of these prefixes for which every needed unit is kept."""
        count, before = len(page_hashes), None
        while count != before:
            before = count
            for number, group in enumerate(self.groups):
                # Every prefix that ends between a missing page and `count` needs that page too.
                missing = (p for p in group.needed(count) if not is_kept(number, page_hashes[p]))
                count = next(missing, count)
        return count

    def fits(
        self,
        lengths: Iterable[tuple[RowMemory, int]],
        growing_rows: int = 0,
        freed: Iterable[RowMemory] = (),
    ) -> bool:
        """Whether these rows can all reserve their lengths, and leave one more page in each group
        for each of `growing_rows` other rows. The memory of the rows `freed` counts as free."""
        missing: Counter[PageAllocator] = Counter()
        for group in self.groups:
            missing[group.allocator] += growing_rows * group.grows
        for row, length in lengths:
            for group, table in self._tables(row):
                missing[group.allocator] += group.missing(table, length)
        released = Counter(
            (group.allocator, page)
            for row in freed
            for group, table in self._tables(row)
            for page in table.held
        )
        for (allocator, page), holders in released.items():
            missing[allocator] -= holders == allocator.holders[page]
        return all(count <= allocator.available for allocator, count in missing.items())

    def reserve(self, row: RowMemory, length: int) -> bool:
        """Takes the memory for a row to grow to `length`, or takes nothing and returns False.

        A window reserves only about one step ahead, so `row.reserved` may stay below `length`.
        """
        if length <= row.reserved:
            return True
        if not self.fits([(row, length)]):
            return False
        row.reserved = min(group.reserve(table, length) for group, table in self._tables(row))
        return True

    def commit(self, row: RowMemory, tokens: Sequence[int], length: int) -> None:
        """Makes the first `length` tokens final: publishes full pages, and frees those behind a
        window. Every step that reads the row at a shorter length must have been launched."""
        row.digest(tokens, length)
        self._report(row, [g.commit(t, length, row.page_hashes) for g, t in self._tables(row)])

    def free(self, row: RowMemory) -> None:
        self._report(row, [group.free(table) for group, table in self._tables(row)])
        row.tables, row.reserved = [], 0

    def _report(self, row: RowMemory, pages_by_group: list[Sequence[int]]) -> None:
        for group, pages in enumerate(pages_by_group):
            if pages and self.on_publish:
                self.on_publish(row, group, pages)

    def _tables(self, row: RowMemory) -> Iterable[tuple[Group, Table]]:
        row.tables = row.tables or [Table() for _ in self.groups]
        return zip(self.groups, row.tables, strict=True)
