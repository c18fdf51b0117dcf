"""The host's side of a cache group: which units of memory each row holds in it.

`Group` is all that `CacheMemory` knows of a group. A row's `Table` is copied to the device, and
the group's store there gives it its meaning. For attention it lists pages, and for recurrent
layers the slots of `model/cache/recurrent.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from tidar_jax.engine.scheduling.allocator import PageAllocator
from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model.cache.groups import PagedKind, pages_for

PageHashes = Sequence[bytes]
"""A digest of a row's text up to the end of each of its full pages."""
UNREAD_PAGE = 0
"""Fills a table before the row's window. It must be a page of the store, and is never used."""


@dataclass
class Table:
    """What one row holds in one group."""

    entries: list[int] = field(default_factory=list)
    first: int = 0
    """The row no longer holds the entries before this one."""
    published: int = 0
    """The entries before this one have been offered for sharing."""

    @property
    def held(self) -> list[int]:
        return list(dict.fromkeys(self.entries[self.first :]))


@runtime_checkable
class Group(Protocol):
    allocator: PageAllocator
    grows: bool
    """Whether a row needs more memory as its text grows."""

    def longest_shared(self, page_hashes: PageHashes) -> int:
        """The number of pages of the longest of these prefixes that a row could continue from."""

    def needed(self, count: int) -> range:
        """The pages whose units a row needs, to continue from a prefix of `count` pages."""

    def share(self, page_hashes: PageHashes, forks: Sequence[int]) -> Table:
        """Returns the table of a row that continues from the last of these prefixes. `forks` are
        the lengths at which later texts are likely to part from the row's."""

    def missing(self, table: Table, length: int) -> int:
        """The number of units that `reserve` would take from the allocator."""

    def reserve(self, table: Table, length: int) -> int:
        """Prepares for the row to grow to `length`. Returns how far it may be written now."""

    def commit(self, table: Table, length: int, page_hashes: PageHashes) -> Sequence[int]:
        """Records that the row's first `length` tokens are final, and publishes its prefixes.
        Returns the pages whose units have become worth keeping on a disk."""

    def free(self, table: Table) -> Sequence[int]:
        """Releases all that the row holds. It returns pages as `commit` does."""


class PagedGroup:
    """Full attention or a sliding window. They differ only in which pages a row must hold."""

    grows = True

    def __init__(self, kind: PagedKind, allocator: PageAllocator, step_len: int) -> None:
        self.kind, self.allocator, self.step_len = kind, allocator, step_len

    def longest_shared(self, page_hashes: PageHashes) -> int:
        longest = run_start = 0
        for end, page_hash in enumerate(page_hashes, 1):
            if not self.allocator.is_published((self, page_hash)):
                run_start = end
            elif run_start <= self.kind.first_page(end * PAGE_SIZE):
                longest = end
        return longest

    def needed(self, count: int) -> range:
        return range(self.kind.first_page(count * PAGE_SIZE), count)

    def share(self, page_hashes: PageHashes, forks: Sequence[int]) -> Table:
        first = self.kind.first_page(len(page_hashes) * PAGE_SIZE)
        pages = [self.allocator.share((self, page_hash)) for page_hash in page_hashes[first:]]
        return Table([UNREAD_PAGE] * first + pages, first, len(page_hashes))

    def missing(self, table: Table, length: int) -> int:
        wanted = self.kind.pages_held(pages_for(length) - table.first, self.step_len)
        return max(table.first + wanted - len(table.entries), 0)

    def reserve(self, table: Table, length: int) -> int:
        table.entries += [self.allocator.take() for _ in range(self.missing(table, length))]
        return len(table.entries) * PAGE_SIZE

    def commit(self, table: Table, length: int, page_hashes: PageHashes) -> Sequence[int]:
        """Only pages that are full of committed tokens are published, so none holds a draft."""
        start = table.published
        while table.published < min(length // PAGE_SIZE, len(page_hashes)):
            key = (self, page_hashes[table.published])
            self.allocator.publish(table.entries[table.published], key)
            table.published += 1
        if (first := self.kind.first_page(length)) > table.first:
            self.allocator.release(table.entries[table.first : first])
            table.first = first
        return range(start, table.published)

    def free(self, table: Table) -> Sequence[int]:
        self.allocator.release(reversed(table.held))  # so that a text's end is evicted first
        return ()
