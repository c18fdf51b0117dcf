"""Brings a waiting request's prefix from the folder into the pool. Other requests keep decoding.

The loaded units are published but not held, so they never take memory from a running request. If
the pool reuses one before the request is admitted, those tokens are only prefilled again.
"""

import functools
import time
from collections import deque
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from tidar_jax.engine.prompt_cache.cache import READERS, PromptCache, Unit
from tidar_jax.engine.request import Caller, Request
from tidar_jax.engine.running.runner import Runner
from tidar_jax.engine.scheduling.memory import CacheMemory
from tidar_jax.kernels.packing import aligned_empty
from tidar_jax.kernels.paged import PAGE_SIZE

BYTES_PER_READ, READS_AHEAD = 16 << 20, 4
"""Together they bound a request's memory on the host, and the time that it adds to a step."""
IDLE_WAIT_SECONDS = 0.01
PATIENCE_SECONDS = 15.0
"""A request that the disk has given nothing for this long is prefilled instead."""


@dataclass
class _Load:
    caller: Caller
    texts: list[list[bytes]]
    """The page hashes of each of the request's rows."""
    search: Future | None = None
    unread: deque[Unit] = field(default_factory=deque)
    reads: deque[Future] = field(default_factory=deque)
    damaged: set[Unit] = field(default_factory=set)
    last_progress: float = field(default_factory=time.monotonic)


class Loader:
    def __init__(self, cache: PromptCache, memory: CacheMemory, runner: Runner) -> None:
        self._cache, self._memory, self._runner = cache, memory, runner
        self._loads: dict[Request, _Load] = {}

    def is_loading(self, request: Request) -> bool:
        return request in self._loads

    def start(self, request: Request) -> None:
        """Its rows must have their page hashes. It does nothing if the pool has all the pages."""
        texts = [r.memory.page_hashes[: (len(r.tokens) - 1) // PAGE_SIZE] for r in request.rows]
        groups = self._memory.groups
        if any(group.longest_shared(text) < len(text) for text in texts for group in groups):
            for text in texts:
                self._memory.refresh(text)  # or the loaded units could evict the rest of the prefix
            self._loads[request] = load = _Load(request.caller, texts)
            load.search = READERS.submit(self._search, load)

    def cancel(self, request: Request) -> None:
        self._loads.pop(request, None)

    def advance(self, is_idle: bool) -> None:
        """Copies what has been read into the pool, and starts the next reads."""
        if is_idle and self._loads:
            awaited = [load.search or load.reads[0] for load in self._loads.values()]
            futures.wait(awaited, IDLE_WAIT_SECONDS, futures.FIRST_COMPLETED)
        for request, load in list(self._loads.items()):
            if not self._advance(load):
                del self._loads[request]

    def _advance(self, load: _Load) -> bool:
        """Returns whether there is more to do."""
        while (job := load.search or next(iter(load.reads), None)) and job.done():
            self._cache.report("read", error := job.exception())
            if error:
                return False
            load.last_progress = time.monotonic()
            if load.search:
                load.search, load.unread = None, deque(job.result())
            elif not all(self._publish(load, *read) for read in load.reads.popleft().result()):
                return bool(load.search)
        if time.monotonic() - load.last_progress > PATIENCE_SECONDS:
            self._cache.report("read", TimeoutError("the disk does not answer"))
            return False
        while load.unread and len(load.reads) < READS_AHEAD:
            units, size = [], 0
            while load.unread and size < BYTES_PER_READ:
                units.append(load.unread.popleft())
                size += self._runner.unit_bytes[units[-1].group]
            load.reads.append(READERS.submit(self._read, units))
        return bool(load.search or load.reads)

    def _publish(self, load: _Load, unit: Unit, contents: np.ndarray | None) -> bool:
        """Returns False if the rest of the units are of no use."""
        if contents is None:  # a shorter prefix may need other units, such as an earlier state
            load.damaged.add(unit)
            load.unread.clear()
            load.reads.clear()
            load.search = READERS.submit(self._search, load)
            return False
        allocator, key = self._memory.locate(unit.group, unit.page_hash)
        if allocator.is_published(key):
            return True
        if not allocator.available:
            return False
        place = allocator.take(keep_idle=sum(map(len, load.texts)) * len(self._memory.groups))
        self._runner.write_unit(unit.group, place, contents)
        allocator.publish(place, key)
        allocator.release([place])
        return True

    # On the other threads.

    def _search(self, load: _Load) -> list[Unit]:
        """The units to read for the longest prefixes that the pool and the folder have together.
        The pool may change meanwhile, which can only make a prefix shorter."""

        def is_in_pool(unit: Unit) -> bool:
            allocator, key = self._memory.locate(unit.group, unit.page_hash)
            return allocator.is_published(key)

        @functools.cache
        def is_kept(unit: Unit) -> bool:
            if is_in_pool(unit):
                return True
            name, size = self._cache.name_of(unit), self._runner.unit_bytes[unit.group]
            return unit not in load.damaged and self._cache.folder.has(name, size)

        units = []
        for text in load.texts:
            count = self._memory.longest_kept(
                text, lambda group, page_hash: is_kept(Unit(load.caller, group, page_hash))
            )
            units += [Unit(load.caller, g, text[page]) for page, g in self._memory.needed(count)]
        return [unit for unit in dict.fromkeys(units) if not is_in_pool(unit)]

    def _read(self, units: list[Unit]) -> list[tuple[Unit, np.ndarray | None]]:
        def read(unit: Unit) -> np.ndarray | None:
            contents = aligned_empty((self._runner.unit_bytes[unit.group],), np.dtype(np.uint8))
            is_whole = self._cache.folder.read_into(self._cache.name_of(unit), contents.data)
            return contents if is_whole else None

        return [(unit, read(unit)) for unit in units]
