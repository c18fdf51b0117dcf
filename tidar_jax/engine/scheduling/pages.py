"""Which pages of the pool are free, held or shared. It knows their numbers, and not their contents.

A full page can be published, under its tokens and the page before it. Any text that begins alike
then holds the same page, and nobody writes to it again. A published page that nobody holds stays
until its room is needed.
"""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence

from tidar_jax.kernels.paged import PAGE_SIZE

Name = Hashable
"""A published page's name is a number. Before a text's first page stands a name that the scheduler
chooses, and texts with different ones share nothing."""
Key = tuple[Name, tuple[int, ...]]
"""The name of the page before, and a page's own tokens. Keys are compared whole."""


class Pages:
    def __init__(self, count: int, most_idle: int | None = None) -> None:
        """With more than `most_idle` idle pages, it takes one of them before one never used."""
        self.count, self.most_idle = count, count if most_idle is None else most_idle
        self.holders: Counter[int] = Counter()
        self._free: list[int] = []
        self._used = 0
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._published: dict[Key, tuple[int, int]] = {}
        """A page and its name. Unlike a page's number, a name is never given twice."""
        self._keys: dict[int, Key] = {}
        self._names = itertools.count(1)

    @property
    def available(self) -> int:
        return self.count - self._used + len(self._free) + len(self._idle)

    def take(self) -> int:
        """A page to write. One must be `available`."""
        if self._free:
            page = self._free.pop()
        elif self._used < self.count and len(self._idle) <= self.most_idle:
            page, self._used = self._used, self._used + 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._published[self._keys.pop(page)]
        self.holders[page] = 1
        return page

    def share(self, tokens: Sequence[int], first: Name) -> tuple[list[int], Name]:
        """Holds the published pages that begin this text. Also returns the last one's name."""
        pages, name = [], first
        for start in range(0, len(tokens) - PAGE_SIZE + 1, PAGE_SIZE):
            if not (found := self._published.get((name, tuple(tokens[start : start + PAGE_SIZE])))):
                break
            page, name = found
            pages.append(page)
            self.holders[page] += 1
            self._idle.pop(page, None)
        return pages, name

    def publish(self, page: int, before: Name, tokens: Sequence[int]) -> int:
        """Returns its name. If another page has the same text, this one stays private."""
        if (key := (before, tuple(tokens))) not in self._published:
            self._published[key], self._keys[page] = (page, next(self._names)), key
        return self._published[key][1]

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a text loses its end first
            self.holders[page] -= 1
            if not self.holders[page]:
                del self.holders[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._free.append(page)
