"""The queue before the batch: requests come at any time, each with its own options."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator

from tidar_jax.engine import plan
from tidar_jax.engine.batch import Batch
from tidar_jax.engine.model import Model
from tidar_jax.engine.requests import Completion, Request

LOOKAHEAD = 4 * plan.MAX_ROWS_ACCELERATOR
"""Only this many waiting requests are looked at, so that a long queue costs a step nothing."""


class Scheduler:
    """Runs one batch at a time, and gives each free row to the oldest request that suits it.

    A request suits the batch if it wants its draft length, and if a cache of that many rows could
    hold its longest reply. The others wait until the batch is empty, and get one of their own.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self.batch: Batch | None = None
        self.largest_capacity = 0

    @property
    def busy(self) -> bool:
        return bool(self.waiting or (self.batch and self.batch.running))

    def submit(self, key: int, request: Request) -> None:
        self.waiting[key] = request

    def advance(self) -> list[tuple[int, Completion]]:
        """Decodes for a while, and returns what finished, by key. Call it while `busy`."""
        running = self.batch and self.batch.running
        batch = self.batch if self.batch and running else self._new_batch()
        free, suited = batch.rows - len(batch.running), []
        # A batch that is smaller than the queue now calls for is left to run out.
        if not running or batch.rows >= self._rows():
            suiting = (key for key, request in self._front() if self._suits(request, batch))
            suited = list(itertools.islice(suiting, free + 1))
        for key in suited[:free]:
            batch.add(key, self.waiting.pop(key))
        return batch.advance(refilling=len(suited) > free)

    def _new_batch(self) -> Batch:
        self.batch = None  # its cache must not count against the next one's memory
        params, oldest, rows = self.model.params, next(iter(self.waiting.values())), self._rows()
        self.batch = Batch(self.model, rows, plan.draft_len_for(self.model, oldest.options, rows))
        needed = plan.capacity_for(params, _longest_text(oldest), self.batch.draft_len)
        self.largest_capacity = max(needed, plan.slots_in_budget(params) // rows)
        return self.batch

    def _front(self) -> Iterator[tuple[int, Request]]:
        return itertools.islice(self.waiting.items(), LOOKAHEAD)

    def _rows(self) -> int:
        front = [request for _, request in self._front()]
        longest = max(map(_longest_text, front), default=1)
        draft_len = max((request.options.draft_len or 1 for request in front), default=1)
        return plan.rows_for(self.model.params, max(len(front), 1), longest, draft_len)

    def _suits(self, request: Request, batch: Batch) -> bool:
        capacity = plan.capacity_for(self.model.params, _longest_text(request), batch.draft_len)
        wanted = plan.draft_len_for(self.model, request.options, batch.rows)
        return wanted == batch.draft_len and capacity <= self.largest_capacity


def _longest_text(request: Request) -> int:
    return len(request.prompt) + request.options.max_new_tokens
