"""Tracks which pages of a store are free, held or shared. It never sees their contents.

A full page can be published under a key that identifies the text up to its end. Other rows may
then hold the same page, and no row writes to it again. A published page that no row holds is idle:
it stays in the store until its memory is needed, and the longest idle page is reused first.
"""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable


class PageAllocator:
    def __init__(self, count: int) -> None:
        self.count = self.max_idle = count
        """Once more than `max_idle` pages are idle, they are reused before untouched ones."""
        self.holders: Counter[int] = Counter()
        """For each page in use, the number of rows that hold it."""
        self._free: list[int] = []
        self._touched = 0
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._published: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}

    @property
    def available(self) -> int:
        return self.count - len(self.holders)

    def take(self, keep_idle: int = 0) -> int:
        """Returns a page to write to. The caller has checked that one is available. `keep_idle`
        raises `max_idle`, for a text that is put into the store before any row holds it."""
        if self._free:
            page = self._free.pop()
        elif self._touched < self.count and len(self._idle) <= max(self.max_idle, keep_idle):
            page, self._touched = self._touched, self._touched + 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._published[self._keys.pop(page)]
        self.holders[page] = 1
        return page

    def is_published(self, key: Hashable) -> bool:
        return key in self._published

    def find(self, key: Hashable) -> int | None:
        return self._published.get(key)

    def publish(self, page: int, key: Hashable) -> None:
        """If another page already has this key, this page stays private."""
        if key not in self._published:
            self._published[key], self._keys[page] = page, key

    def share(self, key: Hashable) -> int:
        """Adds a holder to the page that was published under this key, and returns the page."""
        page = self._published[key]
        self.holders[page] += 1
        self._idle.pop(page, None)
        return page

    def evict_first(self, key: Hashable) -> None:
        """If the page with this key is idle, it becomes the next that is reused."""
        if (page := self._published.get(key)) in self._idle:
            self._idle.move_to_end(page, last=False)  # type: ignore[arg-type]

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] -= 1
            if not self.holders[page]:
                del self.holders[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._free.append(page)
