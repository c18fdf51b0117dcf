"""Writes the units that the cache groups publish to the folder, while the engine goes on.

A unit is copied out of the pool only when the writer is nearly ready for it. A slow disk therefore
costs neither time nor memory, and a unit that the pool has reused by then is left out.
"""

import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tidar_jax.engine.prompt_cache.cache import PromptCache, Unit
from tidar_jax.engine.prompt_cache.identity import bytes_of
from tidar_jax.engine.request import Caller, Request
from tidar_jax.engine.running.runner import Runner
from tidar_jax.engine.scheduling.memory import CacheMemory, RowMemory
from tidar_jax.kernels.paged import PAGE_SIZE

_WRITER = ThreadPoolExecutor(1, "tidar-cache-write")
BYTES_PER_STEP, MAX_COPIED_BYTES = 64 << 20, 192 << 20
MAX_JOBS = 256
"""With this many jobs unfinished, the disk is stuck, and uses of a prefix go unrecorded."""
FLUSH_SECONDS = 20.0
NS_PER_PAGE = 1000
"""Each page counts as used this much earlier than the one before, so a text's end goes first."""

Uses = dict[Unit, int]
"""Units, each with the time of its last use in nanoseconds."""


class Saver:
    def __init__(self, cache: PromptCache, memory: CacheMemory, runner: Runner) -> None:
        self._cache, self._memory, self._runner = cache, memory, runner
        self._admissions = weakref.WeakKeyDictionary[RowMemory, tuple[Caller, int]]()
        self._unsaved = OrderedDict[Unit, int]()
        self._max_unsaved = 2 * sum(allocator.count for allocator in memory.allocators.values())
        self._jobs: deque[tuple[Future, int]] = deque()
        """The writer's jobs, with the bytes that each holds. A job returns the units to save."""

    def admitted(self, request: Request) -> None:
        """Its cached prefix becomes the most recently used, and is saved if the folder lacks it."""
        for row in request.rows if request.shares_cache else ():
            self._admissions[row.memory] = request.caller, time.time_ns()
            uses = self._uses(row.memory, self._memory.needed(row.cached // PAGE_SIZE))
            if uses and len(self._jobs) < MAX_JOBS:
                self._jobs.append((_WRITER.submit(self._touch, uses), 0))

    def published(self, row: RowMemory, group: int, pages: Sequence[int]) -> None:
        self._add(self._uses(row, [(page, group) for page in pages]))

    def advance(self) -> None:
        """Hands the writer its next units."""
        while self._jobs and self._jobs[0][0].done():
            job, size = self._jobs.popleft()
            if (error := job.exception()) or size:
                self._cache.report("write", error)
            self._add({} if error else job.result())
        room = min(BYTES_PER_STEP, MAX_COPIED_BYTES - sum(size for _, size in self._jobs))
        copies, size = [], 0
        while self._unsaved and size < room:
            unit, used_ns = self._unsaved.popitem(last=False)
            allocator, key = self._memory.locate(unit.group, unit.page_hash)
            if (place := allocator.find(key)) is not None:
                copies.append((unit, used_ns, self._runner.read_unit(unit.group, place)))
                size += self._runner.unit_bytes[unit.group]
        if copies:
            self._jobs.append((_WRITER.submit(self._write, copies), size))

    def flush(self) -> None:
        """Waits until everything is written, but not for a disk that hangs."""
        deadline = time.monotonic() + FLUSH_SECONDS
        self.advance()
        while self._jobs and (left := deadline - time.monotonic()) > 0:
            futures.wait([self._jobs[0][0]], left)
            self.advance()
        while self._jobs:
            self._jobs.pop()[0].cancel()

    def _uses(self, row: RowMemory, pages: list[tuple[int, int]]) -> Uses:
        caller, admitted_ns = self._admissions[row]
        return {
            Unit(caller, group, row.page_hashes[page]): admitted_ns - page * NS_PER_PAGE
            for page, group in pages
        }

    def _add(self, uses: Uses) -> None:
        self._unsaved.update(uses)
        while len(self._unsaved) > self._max_unsaved:
            self._unsaved.popitem(last=False)

    # On the writer's thread.

    def _touch(self, uses: Uses) -> Uses:
        cache, sizes = self._cache, self._runner.unit_bytes
        return {
            unit: used_ns
            for unit, used_ns in uses.items()
            if not cache.folder.touch(cache.name_of(unit), sizes[unit.group], used_ns)
        }

    def _write(self, copies: list[tuple[Unit, int, list[Any]]]) -> Uses:
        for unit, used_ns, arrays in copies:
            self._cache.folder.write(self._cache.name_of(unit), [*map(bytes_of, arrays)], used_ns)
        return {}
