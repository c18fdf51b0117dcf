"""Chooses the replica for each request: the one that has its prefix, or else the least loaded.

The router never reads an engine, which another thread may be stepping. It remembers the pages of
the texts that it has sent to each replica, as many as the pool holds. If the engine has evicted one
sooner, the request only prefills it again.
"""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tidar_jax.engine.request import Request
from tidar_jax.kernels.paged import PAGE_SIZE

COMMON_AFTER = 2
"""A conversation's prefix grows with each turn. A prefix at which this many requests have already
left the cached text is common to many, as a system prompt is, and so is worth having everywhere."""
TOKENS_PER_ROW = 256
"""A common prefix is prefilled on another replica once that has one row less of load for each this
many of its tokens."""


@dataclass(eq=False)
class _Replica:
    load: int = 0
    """The rows of its unfinished requests, whether they run or wait."""
    last_chosen: int = 0
    pages: OrderedDict[int, int] = field(default_factory=OrderedDict)
    """By a page's hash, the requests whose cached prefix ended there. The oldest page is first."""

    def shared_pages(self, hashes: list[int]) -> int:
        return sum(1 for _ in itertools.takewhile(self.pages.__contains__, hashes))


class Router:
    """Use it from one thread. `max_rows` and `pool_pages` are the sizes of one replica."""

    def __init__(self, replicas: int, max_rows: int, pool_pages: int) -> None:
        self._replicas = [_Replica() for _ in range(replicas)]
        self._max_rows, self._pool_pages = max_rows, pool_pages
        self._assigned: dict[Request, _Replica] = {}
        self._clock = itertools.count(1)

    def assign(self, request: Request) -> int:
        """Returns the index of its replica. The request counts as load there until `release`."""
        hashes = _page_hashes(request, ())
        self._assigned[request] = replica = self._choose(hashes)
        replica.load += len(request.prompts)
        replica.last_chosen = next(self._clock)
        if shared := replica.shared_pages(hashes):
            replica.pages[hashes[shared - 1]] += 1
        self._remember(replica, hashes)
        return self._replicas.index(replica)

    def replica_of(self, request: Request) -> int:
        return self._replicas.index(self._assigned[request])

    def release(self, request: Request, reply: Sequence[int] = ()) -> None:
        """Notes that a request has ended. Its conversation's next turn will repeat the reply."""
        replica = self._assigned.pop(request)
        replica.load -= len(request.prompts)
        if reply:
            self._remember(replica, _page_hashes(request, reply))

    def _choose(self, hashes: list[int]) -> _Replica:
        by_load = sorted(self._replicas, key=lambda replica: (replica.load, replica.last_chosen))
        shared = {replica: replica.shared_pages(hashes) for replica in by_load}
        idlest, home = by_load[0], max(by_load, key=shared.__getitem__)
        if home is idlest:
            return home
        excess, pages = home.load - idlest.load, shared[home]
        if home.load >= self._max_rows and excess > self._max_rows // 2:
            return idlest  # waiting for a row would take longer than prefilling again
        if not excess and pages == len(hashes):
            return home  # the whole prompt is cached there, and it is no busier
        is_common = sum(r.pages.get(hashes[pages - 1], 0) for r in by_load) >= COMMON_AFTER
        return idlest if is_common and excess >= pages * PAGE_SIZE // TOKENS_PER_ROW else home

    def _remember(self, replica: _Replica, hashes: list[int]) -> None:
        for page in reversed(hashes):  # like the pool, it forgets a text's end first
            replica.pages[page] = replica.pages.pop(page, 0)
        while len(replica.pages) > self._pool_pages:
            replica.pages.popitem(last=False)


def _page_hashes(request: Request, reply: Sequence[int]) -> list[int]:
    """A hash of the caller and the text up to the end of each page that an engine could share."""
    if not request.shares_cache:
        return []
    # The last token is never in the cache: the next step reads it.
    text = np.concatenate([request.prompt, np.array(reply, np.int32)], dtype=np.int32)[:-1]
    pages = text[: len(text) - len(text) % PAGE_SIZE].reshape(-1, PAGE_SIZE)
    hashes = [hash(request.caller)]
    for page in pages:
        hashes.append(hash((hashes[-1], page.tobytes())))
    return hashes[1:]
