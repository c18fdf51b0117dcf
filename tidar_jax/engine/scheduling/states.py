"""The host's side of the recurrent layers' group: each row's slot, and the states that it saves.

A text can be continued only from a state that was saved exactly at its end. So every SAVE_INTERVAL
tokens a row moves on to another slot, and publishes the one that it leaves like a full page. Saving
is optional: with no slot to spare the row stays where it is, and so it is never preempted for one.

A long text would fill the store with its states, so each is marked for eviction once the next one
is saved. The exceptions are where other texts are likely to part from it: the end of its prompt,
the end of what it has in common with an earlier text, and lengths that are powers of two.
The prompt cache gets those, every DISK_INTERVAL tokens' state, and the text's last.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tidar_jax.engine.scheduling.allocator import PageAllocator
from tidar_jax.engine.scheduling.groups import UNREAD_PAGE, PageHashes, Table
from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model.cache.groups import MIN_STEP_PAGES, pages_for

SAVE_INTERVAL = 64
SAVE_PAGES = SAVE_INTERVAL // PAGE_SIZE
FIRST_KEPT_POWER = DISK_INTERVAL = 512
SPARE_SLOTS = 2
"""Saving leaves this many slots free, so that both rows of a guided request get theirs."""


@dataclass
class SavingTable(Table):
    """The table of a row that shares its prefixes. Others stay in one slot."""

    forks: Sequence[int] = ()
    replaceable: Hashable = None
    """The key of the last state that it saved, unless that one is worth keeping."""
    replaceable_page: int = 0
    """The page at whose end it saved that state."""
    is_borrowed: bool = False
    """Whether its last entry is a saved state, which it must not write."""


class StateGroup:
    grows = False

    def __init__(self, allocator: PageAllocator, step_len: int) -> None:
        self.allocator = allocator
        self._step_pages = max(pages_for(step_len) + 1, MIN_STEP_PAGES)

    def longest_shared(self, page_hashes: PageHashes) -> int:
        ends = range(len(page_hashes), 0, -1)
        saved = (end for end in ends if self.allocator.is_published((self, page_hashes[end - 1])))
        return next(saved, 0)

    def needed(self, count: int) -> range:
        return range(max(count - 1, 0), count)

    def share(self, page_hashes: PageHashes, forks: Sequence[int]) -> Table:
        if not (count := len(page_hashes)):
            return SavingTable(forks=forks)
        entries = [UNREAD_PAGE] * (count - 1) + [self.allocator.share((self, page_hashes[-1]))]
        return SavingTable(entries, count - 1, count, forks, is_borrowed=True)

    def missing(self, table: Table, length: int) -> int:
        return int(not table.entries or (isinstance(table, SavingTable) and table.is_borrowed))

    def reserve(self, table: Table, length: int) -> int:
        """Like a window, it reserves only about one step ahead, and so holds few slots at once."""
        end = min(pages_for(length), table.first + 1 + self._step_pages)
        for entry in range(len(table.entries), end):
            saves = isinstance(table, SavingTable) and not entry % SAVE_PAGES
            moves = self.missing(table, length) or (
                saves and self.allocator.available > SPARE_SLOTS
            )
            table.entries.append(self.allocator.take() if moves else table.entries[-1])
            if isinstance(table, SavingTable):
                table.is_borrowed = False
        return len(table.entries) * PAGE_SIZE

    def commit(self, table: Table, length: int, page_hashes: PageHashes) -> Sequence[int]:
        entries, for_disk = table.entries, []
        while table.first < min(pages_for(length), len(entries)) - 1:
            slot, table.first = entries[table.first], table.first + 1
            if slot != entries[table.first]:
                assert isinstance(table, SavingTable)
                self._leave(table, slot, (self, page_hashes[table.first - 1]))
                is_lasting = not (table.replaceable and table.first * PAGE_SIZE % DISK_INTERVAL)
                for_disk += [table.first - 1] * (is_lasting and table.first > table.published)
        return for_disk

    def free(self, table: Table) -> Sequence[int]:
        self.allocator.release(table.held)
        if isinstance(table, SavingTable) and table.replaceable:
            return [table.replaceable_page]
        return []

    def _leave(self, table: SavingTable, slot: int, key: Hashable) -> None:
        """Publishes the slot that holds the state after the table's `first` pages."""
        is_new, length = table.first > table.published, table.first * PAGE_SIZE
        self.allocator.publish(slot, key)
        self.allocator.release([slot])
        self.allocator.evict_first(table.replaceable)
        is_fork = any(length <= fork < length + SAVE_INTERVAL for fork in table.forks)
        is_power = length >= FIRST_KEPT_POWER and length.bit_count() == 1
        table.replaceable = key if is_new and not (is_fork or is_power) else None
        table.replaceable_page = table.first - 1
