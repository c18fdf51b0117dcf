"""Takes a scheduled step through the planner and the runner, and tells both what came of it."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from tidar_jax.decoding.emitting import Emitted
from tidar_jax.decoding.state import NO_TOKEN, Draft
from tidar_jax.engine.costs import Load
from tidar_jax.engine.job import Job, Step, Turn
from tidar_jax.engine.planner import DraftCall, Planner
from tidar_jax.engine.runner import PAGES_A_BURST, Runner
from tidar_jax.engine.scheduler import Scheduler

Drafted = list[tuple[DraftCall, Draft]]


class Outcome(NamedTuple):
    """What a step did for a job."""

    job: Job
    tokens: list[int]
    steps: int
    ended: bool
    drafts: list[int]
    """Those that stood, and the likeliest that went on from them."""
    logprobs: Any
    """The whole step's, still on the device. This job's are at `line`."""
    line: int


class Launched(NamedTuple):
    step: Step
    drafted: Drafted
    emitted: Emitted
    load: Load
    untimed_drafts: list[DraftCall]
    began: float | None
    """None if its time says nothing, as when it compiled."""
    read_late: bool
    """Only once the next has been launched."""
    overlaps: bool
    """With the step before it or the one after, so that its end may pass unseen."""


class Stepper:
    def __init__(self, scheduler: Scheduler, planner: Planner, runner: Runner) -> None:
        self.scheduler, self.planner, self.runner = scheduler, planner, runner
        self.under_way: deque[Launched] = deque()
        self._last_end: float | None = 0.0

    def launch(self, step: Step, began: float, *, ahead: bool | None) -> None:
        """`ahead` is whether the next step goes before this one is read. With None it does, unless
        there are drafts to choose from or a prompt to read."""
        runner, planner, programs = self.runner, self.planner, len(self.runner.compiled)
        calls, start, chances = planner.choose_rows(step), time.perf_counter(), {}
        drafted = [(call, runner.draft(*call)) for call in calls]
        if ahead is None:
            choosing = any(turn.drafting and turn.job.policy.flexible for turn in step.turns)
            ahead = not (choosing or step.chunks or step.admitted)
        if calls and not ahead:
            chances, seconds = self._chances(step, drafted), time.perf_counter() - start
            if len(runner.compiled) == programs and not self.under_way:
                planner.costs.learn(1e3 * seconds, [], _sizes(calls))
            calls, began = [], began + seconds
        planner.choose_drafts(step, chances)
        emitted, load = runner.verify(step), planner.load_of(step)
        self.scheduler.launched(step)
        usual = len(runner.compiled) == programs and not (step.admitted or step.preempted)
        start_time, overlaps = began if usual else None, ahead or bool(self.under_way)
        self.under_way.append(
            Launched(step, drafted, emitted, load, calls, start_time, ahead, overlaps)
        )

    def read(self) -> Iterator[Outcome]:
        """Of the oldest step under way."""
        self._wait(launched := self.under_way.popleft())
        emitted, drafts, line = _as_lists(launched.emitted), _by_row(launched.drafted), 0
        for turn in launched.step.turns:
            if turn.job in self.scheduler.running:  # unless it has ended, or been aborted
                yield self._record(turn, emitted, line, drafts.get(turn.job.texts[0].row))
            line += len(turn.job.texts)

    def burst(self, step: Step, began: float, most_steps: int) -> Iterator[Outcome]:
        """Several steps of a job that is alone. It stops if the caller removes the job."""
        [turn], planner, programs = step.turns, self.planner, len(self.runner.compiled)
        calls, loads = _sizes(planner.choose_rows(step)), []
        self.scheduler.take_ahead(turn.job, PAGES_A_BURST)
        history = self.runner.burst(turn, *planner.terms_for_burst(step, most_steps))
        ms = 1e3 * (time.perf_counter() - began)
        for emitted, count, chance, copied in history:
            if turn.job not in self.scheduler.running:
                return
            turn.count = int(count)
            loads.append(planner.load_of(step))
            self.scheduler.launched(step)
            yield self._record(turn, _as_lists(emitted), 0, (chance, copied) if calls else None)
        if len(self.runner.compiled) == programs:
            planner.costs.learn(ms, loads, calls * len(loads))

    def _chances(self, step: Step, drafted: Drafted) -> dict[Job, np.ndarray]:
        """Waits for the drafts."""
        own, records = _by_row(drafted), self.planner.records
        jobs = (turn.job for turn in step.turns if turn.has_drafts)
        return {job: records[job].acceptance.chances(*own[job.texts[0].row]) for job in jobs}

    def _wait(self, launched: Launched) -> None:
        """A step's time is known only if we saw both it and the one before it end."""
        late = launched.overlaps and launched.emitted.count.is_ready()
        jax.block_until_ready(launched.emitted.count)
        end, last_end = time.perf_counter(), self._last_end
        self._last_end = None if late and self.under_way else end
        if not late and launched.began is not None and last_end is not None:
            ms = 1e3 * (end - max(launched.began, last_end))
            self.planner.costs.learn(ms, [launched.load], _sizes(launched.untimed_drafts))

    def _record(self, turn: Turn, emitted: Emitted, line: int, draft: Any) -> Outcome:
        job, tokens = turn.job, emitted.tokens[line][: emitted.count[line]]
        self.scheduler.record(turn, tokens, emitted.length[line : line + len(job.texts)])
        stood, onward = _branch(emitted.parents[line][: turn.count - 1], emitted.last[line])
        if draft and job.policy.flexible:
            self.planner.records[job].acceptance.learn(draft[0], draft[1], turn.count - 1, stood)
        shown = (emitted.drafts[line][index] for index in stood + onward)
        drafts, ended = [token for token in shown if token != NO_TOKEN], not emitted.active[line]
        return Outcome(job, tokens, emitted.steps[line], ended, drafts, emitted.logprobs, line)


def _sizes(calls: list[DraftCall]) -> list[Any]:
    return [(call.plan, call.size) for call in calls]


def _as_lists(emitted: Emitted) -> Emitted:
    """But for the log-probabilities, which are read only if someone asked."""
    return Emitted(*(x if x is emitted.logprobs else np.asarray(x).tolist() for x in emitted))


def _by_row(drafted: Drafted) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """The drafter's chances, and which drafts are copies."""
    found = {}
    for call, draft in drafted:
        chance, copied = np.asarray(draft.chance), np.asarray(draft.copied)
        found |= {row: (chance[line], copied[line]) for line, row in enumerate(call.rows)}
    return found


def _branch(parents: list[int], last: int) -> tuple[list[int], list[int]]:
    """The indices of the drafts that stood, and of the likeliest that went on from them."""
    stood, onward, token = list[int](), list[int](), last
    while token:
        stood.insert(0, token - 1)
        token = parents[token - 1]
    while last in parents:
        onward.append(parents.index(last))
        last = onward[-1] + 1
    return stood, onward
