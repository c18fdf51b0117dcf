"""Decides which requests are running, and which of their tokens go into each step.

- A request is admitted with cache memory for its prompt alone, and takes more as its reply grows.
- Callers share the rows: the caller that holds the fewest is admitted next, and may preempt a
  request of a caller that holds more than its share. Each caller's requests start in order.
- When memory runs out, the newest request of the caller with the most requests is preempted.
- A preempted request waits at the front of its caller's queue, and is prefilled again later.
- With a prompt cache, a request whose turn has come first waits while its prefix is loaded.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from tidar_jax.engine.request import Caller, Request, Status
from tidar_jax.engine.scheduling.filling import add_decoding, add_prompt_chunks, length_needed
from tidar_jax.engine.scheduling.memory import CacheMemory
from tidar_jax.engine.scheduling.queue import WaitingQueue
from tidar_jax.engine.scheduling.step import Step
from tidar_jax.kernels.paged import PAGE_SIZE

PROMPT_BUDGET_DIVISOR = 4
"""While prompts are being prefilled, decoding leaves them 1/4 of the token budget."""


class PoolTooSmallError(Exception):
    """One request needs more memory than the whole pool has."""

    def __init__(self, request: Request) -> None:
        self.request = request


@runtime_checkable
class StoredPrefixes(Protocol):
    """What the scheduler needs of a prompt cache."""

    def needs_search(self, request: Request) -> bool: ...

    def start_loading(self, request: Request) -> None: ...

    def is_loading(self, request: Request) -> bool: ...

    def admitted(self, request: Request) -> None: ...


class Scheduler:
    def __init__(
        self,
        memory: CacheMemory,
        max_rows: int,
        budget: int,
        longrope_switch_len: int | None = None,
    ) -> None:
        """`budget` is the most tokens in a step."""
        self.memory, self.max_rows, self.budget = memory, max_rows, budget
        self.longrope_switch_len = longrope_switch_len or math.inf
        self.waiting = WaitingQueue()
        self.running: dict[Request, None] = {}
        """In the order of admission."""
        self.counts: Counter[str] = Counter()
        """The prompt tokens that were `prefilled` and `reused`, and the requests `preempted`."""
        self.prompts_first = False
        """If set, no row decodes while a prompt is prefilled, so each can be timed alone."""
        self.stored: StoredPrefixes | None = None
        self._free_rows = list(reversed(range(max(max_rows, 2))))  # a guided request needs two
        self._step_numbers = itertools.count(1)

    @property
    def rows_in_use(self) -> int:
        return max(self.max_rows, 2) - len(self._free_rows)

    def add(self, request: Request) -> None:
        request.status = Status.WAITING
        self.waiting.add(request)

    def finish(self, request: Request) -> None:
        """Frees whatever the request holds, whether it is waiting, running or already finished."""
        self.waiting.discard(request)
        if request in self.running:
            self._release(request)
        request.status = Status.FINISHED

    def clear(self) -> None:
        """Forgets every request without freeing its memory, for a pool that is being replaced."""
        self.waiting, self.running = WaitingQueue(), {}
        self._free_rows = list(reversed(range(max(self.max_rows, 2))))

    def schedule(self, may_preempt: bool = True) -> Step | None:
        """Returns the next step, with the fewest drafts that each request allows.

        A request cannot be preempted while a launched step holds it. So without `may_preempt`, this
        returns None if it needs to preempt: `record` the launched steps, and call it again.
        """
        step = Step(self.budget)
        if not (self._grow(step, may_preempt) and self._admit_waiting(step, may_preempt)):
            return None
        prefilling = [request for request in self.running if not request.prefilled]
        for_prompts = self.budget // PROMPT_BUDGET_DIVISOR if prefilling else 0
        if not (prefilling and self.prompts_first):
            ready = [request for request in self.running if request.prefilled]
            ready.sort(key=lambda request: request.last_step)
            add_decoding(step, ready, for_prompts, self.rows_in_use)
        if prefilling:
            add_prompt_chunks(step, prefilling, max(step.spare, for_prompts))
            self.counts["prefilled"] += step.prompt_tokens
        # A step lists its decoding rows before its prompts, so an anchor would precede its prompt.
        ready_at_once = not (self.prompts_first or self.memory.spec.reads_in_order)
        if prefilling and ready_at_once:
            # A preempted request drafts from its cache, so it waits until all of that is written.
            done = [r for r in prefilling if r.prefilled and not r.has_draft_states]
            add_decoding(step, done, 0, self.rows_in_use)
        return step

    def reserve_ahead(self, request: Request, tokens: int) -> None:
        """Reserves up to this many tokens more than the next step needs, if memory allows."""
        left = request.max_reply_len - request.reply_len
        for row in request.rows:
            self.memory.reserve(row.memory, length_needed(request, row) + min(tokens, left))

    def launched(self, step: Step) -> None:
        """Notes that the device has the step, with the drafts that the planner chose."""
        number = next(self._step_numbers)
        for request, count in step.decoding.items():
            request.last_step, request.in_flight = number, request.in_flight + count
            has_states = request in step.drafting or not request.policy.masks
            request.has_draft_states = has_states and not request.policy.plan.diffusion
        for _, row, start, size in step.chunks:  # the device runs steps in order
            self.memory.commit(row.memory, row.tokens, start + size)

    def record(
        self, step: Step, request: Request, tokens: list[int], lengths: Sequence[int]
    ) -> None:
        """Notes the tokens that a step added to a running request, and its rows' cached lengths."""
        request.in_flight -= step.decoding[request]
        request.reply_len += len(tokens)
        for row, length in zip(request.rows, lengths, strict=True):
            row.tokens += tokens
            row.cached = length
            self.memory.commit(row.memory, row.tokens, length)

    # Memory for the running requests.

    def _grow(self, step: Step, may_preempt: bool) -> bool:
        """Reserves memory for the next step. Returns False if it must but may not preempt."""
        for request in list(self.running):
            while request in self.running:
                if self._has_become_long(request):
                    victim = request
                elif self._reserve(request):
                    break
                else:
                    requests = Counter(running.caller for running in self.running)
                    victim = max(reversed(self.running), key=lambda r: requests[r.caller])
                if not may_preempt:
                    return False
                self._preempt(victim, step)
        return True

    def _reserve(self, request: Request) -> bool:
        return all(
            self.memory.reserve(row.memory, length_needed(request, row)) for row in request.rows
        )

    def _has_become_long(self, request: Request) -> bool:
        """LongRoPE switches to its long-context factors for the whole text once that exceeds the
        original context, so the text must be prefilled again. Launched steps count too."""
        return any(
            not row.is_long and len(row.tokens) + request.in_flight > self.longrope_switch_len
            for row in request.rows
        )

    def _preempt(self, request: Request, step: Step) -> None:
        step.preempted[request] = [row.index for row in request.rows]
        self.counts["preempted"] += 1
        self._release(request)
        request.status = Status.WAITING
        self.waiting.put_back(request)

    def _release(self, request: Request) -> None:
        del self.running[request]
        self._free_rows += [row.index for row in request.rows]
        self._free_memory(request)
        request.prefilled = False

    def _free_memory(self, request: Request) -> None:
        for row in request.rows:
            self.memory.free(row.memory)
            row.cached = 0

    # Admission.

    def _admit_waiting(self, step: Step, may_preempt: bool) -> bool:
        """Admits requests while they fit. Returns False if it must but may not preempt."""
        if step.preempted:  # memory has just run out
            return True
        while self.waiting and not any(r.reply_len < r.on_trial_until for r in self.running):
            rows_held = self._rows_by_caller()
            if not (request := self._next_in_line(rows_held)):
                break
            if self.stored and self.stored.needs_search(request) and self._may_start(request, step):
                self.stored.start_loading(request)
            elif self._admit(request):
                step.admitted.append(request)
            elif not (victims := self._victims_for(request, step)):
                break
            elif may_preempt:
                self._preempt(victims[0], step)
            else:  # the admitted requests must start now, so the next call preempts
                return bool(step.admitted)
        return True

    def _may_start(self, request: Request, step: Step) -> bool:
        """A prefix that was loaded any earlier could be evicted while its request waits."""
        has_room = self._has_room(request)
        self._free_memory(request)
        return has_room or bool(self.running and self._victims_for(request, step))

    def _rows_by_caller(self) -> Counter[Caller]:
        return Counter(request.caller for request in self.running for _ in request.rows)

    def _next_in_line(self, rows_held: Counter[Caller]) -> Request | None:
        """Requests with slow grammars leave their rows mostly idle, so they get half at most."""
        slow_rows = sum(len(request.rows) for request in self.running if request.slow_grammar)
        admits_slow = 2 * slow_rows < self.max_rows
        candidates = self.waiting.first_of_each_caller(
            lambda request: (
                not request.awaits_programs and (admits_slow or not request.slow_grammar)
            )
        )
        candidates.sort(key=lambda request: (rows_held[request.caller], request.arrival))
        return next((request for request in candidates if not self._awaits_prefix(request)), None)

    def _victims_for(self, request: Request, step: Step) -> list[Request]:
        """The requests that may be preempted for this one, in order. Empty if even that is too few.

        Each is the newest request of the caller with the most rows, provided that this caller keeps
        as many as the newcomer's caller gets. The two then never preempt each other in turn.
        """
        rows_held, victims = self._rows_by_caller(), list[Request]()
        fair_share = rows_held[request.caller] + len(request.rows)
        by_caller: dict[Caller, list[Request]] = {}
        for running in self.running:
            by_caller.setdefault(running.caller, []).append(running)
        while True:
            victim = by_caller[caller := max(by_caller, key=rows_held.__getitem__)].pop()
            rows_held[caller] -= len(victim.rows)
            if rows_held[caller] < fair_share or victim in step.admitted:
                break
            victims.append(victim)
        would_fit = victims and self._has_room(request, without=victims)
        self._free_memory(request)
        return victims if would_fit else []

    def _awaits_prefix(self, request: Request) -> bool:
        """Whether more of its prefix is being loaded, or prefilled for another prompt."""
        if self.stored and self.stored.is_loading(request):
            return True
        others = [
            row
            for other in self.running
            if not other.prefilled and other.shares_cache and other.caller == request.caller
            for row in other.rows
        ]
        for row, other in itertools.product(request.rows, others) if request.shares_cache else ():
            end = (other.cached // PAGE_SIZE + 1) * PAGE_SIZE  # of the page that it fills next
            both_go_on = end < min(len(row.tokens), len(other.tokens))
            if both_go_on and other.tokens[:end] == row.tokens[:end]:
                return True
        return False

    def _has_room(self, request: Request, without: Sequence[Request] = ()) -> bool:
        """Whether the request would fit if the requests `without` were gone. It takes its shared
        prefix to find out, so the caller must either admit it or free its memory."""
        freed = [row.memory for other in without for row in other.rows]
        other_rows = self.rows_in_use - len(freed)
        if other_rows and other_rows + len(request.rows) > self.max_rows:
            return False
        for row in request.rows:
            row.is_long = len(row.tokens) > self.longrope_switch_len
            if request.shares_cache:
                namespace = (request.caller, row.is_long)  # LongRoPE gives a long text other keys
                row.cached = self.memory.share(row.memory, row.tokens[:-1], namespace)
        # The running rows keep some memory to grow into, or the newcomer would soon be preempted.
        lengths = [(row.memory, length_needed(request, row)) for row in request.rows]
        return self.memory.fits(lengths, growing_rows=other_rows, freed=freed)

    def _admit(self, request: Request) -> bool:
        """Gives a request its rows and memory, or returns False if they are not free."""
        if not self._has_room(request):
            self._free_memory(request)
            if not self.running:
                raise PoolTooSmallError(request)
            return False
        self._reserve(request)
        for row in request.rows:
            row.index = self._free_rows.pop()
        if request.cached_tokens is None:
            request.cached_tokens = request.rows[0].cached
            self.counts["reused"] += sum(row.cached for row in request.rows)
        if self.stored:
            self.stored.admitted(request)
        self.waiting.discard(request)
        self.running[request], request.status = None, Status.RUNNING
        request.prefilled = not any(row.tokens_to_prefill for row in request.rows)
        return True
