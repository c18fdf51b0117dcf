"""The one engine under `decode`, `stream`, batch files and HTTP: prefill, insert, advance."""

import math
from collections import Counter, OrderedDict
from collections.abc import Hashable
from typing import Any

from tidar_jax.decoding.loop import HISTORY
from tidar_jax.decoding.prefill import chunk_len
from tidar_jax.engine import shapes
from tidar_jax.engine.batch import Batch
from tidar_jax.engine.job import Job
from tidar_jax.engine.model import Model
from tidar_jax.engine.planning import Choice
from tidar_jax.engine.reply import Chunk
from tidar_jax.engine.requests import Request

# Stop strings are found on the host. Tokens decoded past one are thrown away.
STEPS_BETWEEN_STOP_CHECKS = 8
CHUNKS_BETWEEN_LIVE_STEPS, CHUNKS_BETWEEN_INTERRUPT_CHECKS = 2, 16


class Scheduler:
    """Admits requests in order, as rows and memory allow. Batches take turns."""

    def __init__(self, model: Model, *, live: bool = False, max_rows: int | None = None) -> None:
        """If someone is watching (`live`), each turn is one step and a little prefill. Otherwise
        the rows are filled first, which is the faster in all."""
        self.model, self.live, self.max_rows = model, live, max_rows or shapes.most_rows()
        self.slots = shapes.slots_in_budget(model.params)
        self.waiting: OrderedDict[Hashable, Request] = OrderedDict()
        self.next: Job | None = None
        """The head of the queue: in its prefill, or waiting for room."""
        self.batches: dict[Choice, Batch] = {}
        self.tokens: Counter[str] = Counter()
        """Of prompts: those `prefilled`, and those `reused`."""

    @property
    def queued(self) -> int:
        return len(self.waiting) + bool(self.next)

    @property
    def rows_in_use(self) -> int:
        return sum(batch.rows_in_use for batch in self.batches.values())

    @property
    def busy(self) -> bool:
        return bool(self.queued or self.batches)

    def submit(self, key: Hashable, request: Request) -> None:
        self.waiting[key] = request

    def cancel(self, key: Hashable) -> None:
        """Forgets a request, wherever it is. One that has ended is no error."""
        self.waiting.pop(key, None)
        if self.next and self.next.key == key:
            self.next = None
        for batch in self.batches.values():
            if key in batch.jobs:
                batch.remove(key)
        self._drop_empty()

    def clear(self) -> None:
        self.waiting, self.next, self.batches = OrderedDict(), None, {}

    def advance(self) -> list[tuple[Any, Chunk]]:
        """Takes a turn, and returns what the replies gained, by key. Call it while `busy`."""
        more_fit = self._admit()
        if more_fit and not self.live:
            return []
        chunks = []
        for batch in self.batches.values():
            has_stops = any(job.options.stop for job in batch.jobs.values())
            steps = 1 if self.live else STEPS_BETWEEN_STOP_CHECKS if has_stops else HISTORY
            chunks += batch.advance(steps, refilling=bool(self.queued))
        self._drop_empty()
        return chunks

    def _admit(self) -> bool:
        """Prefills and inserts for a while. Returns whether there is room to go on."""
        chunks = CHUNKS_BETWEEN_LIVE_STEPS if self.live else CHUNKS_BETWEEN_INTERRUPT_CHECKS
        while self.queued:
            job = self.next = self.next or Job(self.model, *self.waiting.popitem(last=False))
            if not (job.caches or self._fits(job)):
                return False
            if not chunks:
                return True
            read, reused = job.prefill(chunks)
            chunks = max(chunks - math.ceil(read / chunk_len(self.model.params)), 0)
            self.tokens.update(prefilled=read, reused=reused)
            if job.prefilled:
                new = Batch(self.model, job.choice, self.slots)
                self.batches.setdefault(job.choice, new).add(job)
                self.next = None
        return False

    def _fits(self, job: Job) -> bool:
        """Whether the caches would stay in the budget if every reply ran to its limit."""
        if not self.batches:
            return True
        if self.rows_in_use + len(job.contexts) > self.max_rows:
            return False
        own = self.batches.get(job.choice)
        others = [batch for batch in self.batches.values() if batch is not own]
        needed = sum(max(b.state.tokens.size, _slots([*b.jobs.values()])) for b in others)
        return needed + _slots([job, *(own.jobs.values() if own else ())]) <= self.slots

    def _drop_empty(self) -> None:
        self.batches = {choice: b for choice, b in self.batches.items() if b.jobs}


def _slots(jobs: list[Job]) -> int:
    return shapes.bucket(sum(len(job.contexts) for job in jobs)) * max(job.reserved for job in jobs)
