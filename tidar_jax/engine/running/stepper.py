"""Takes a scheduled step through the planner and the runner, and tells both what came of it."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from tidar_jax.decoding.emitting import Emitted
from tidar_jax.decoding.state import NO_TOKEN, Draft
from tidar_jax.engine.grammars.grammar_drafts import Drafted, GrammarDrafts
from tidar_jax.engine.grammars.grammar_threads import GrammarThreads
from tidar_jax.engine.planning.costs import Load
from tidar_jax.engine.planning.planner import DraftCall, Planner
from tidar_jax.engine.running.runner import PAGES_A_BURST, Runner
from tidar_jax.engine.scheduling.job import Job, Step, Turn
from tidar_jax.engine.scheduling.scheduler import Scheduler

Calls = list[tuple[DraftCall, Draft]]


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
    drafted: Calls
    by_grammar: dict[Job, GrammarDrafts]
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
    def __init__(
        self, scheduler: Scheduler, planner: Planner, runner: Runner, grammars: GrammarThreads
    ) -> None:
        self.scheduler, self.planner, self.runner = scheduler, planner, runner
        self.grammars = grammars
        self.under_way: deque[Launched] = deque()
        self._last_end: float | None = 0.0

    def launch(self, step: Step, began: float, *, ahead: bool | None) -> None:
        """`ahead` is whether the next step goes before this one is read. With None it does, unless
        there are drafts to choose from or a prompt to read. With a grammar it must not."""
        runner, planner, programs = self.runner, self.planner, len(self.runner.compiled)
        calls, start, own = planner.choose_rows(step), time.perf_counter(), {}
        drafted = [(call, runner.draft(*call)) for call in calls]
        if ahead is None:
            choosing = any(turn.drafting and turn.job.policy.flexible for turn in step.turns)
            ahead = not (choosing or step.chunks or step.admitted)
        if calls and not ahead:
            own, seconds = _by_job(step, drafted), time.perf_counter() - start
            if len(runner.compiled) == programs and not self.under_way:
                planner.costs.learn(1e3 * seconds, [], _sizes(calls))
            calls, began = [], began + seconds
        constrained = [turn for turn in step.turns if turn.job.constraint]
        by_grammar = {t.job: self.grammars.drafts(t.job, own.get(t.job)) for t in constrained}
        own |= {job: drafts.drafted for job, drafts in by_grammar.items()}
        probabilities = {
            job: planner.records[job].acceptance.probabilities(drafts.probability, drafts.source)
            for job, drafts in own.items()
        }
        planner.choose_drafts(step, probabilities)
        for turn in constrained:
            self.grammars.add_masks(turn.job, by_grammar[turn.job], turn.count - 1)
        emitted, load = runner.verify(step, by_grammar), planner.load_of(step)
        self.scheduler.launched(step)
        usual = len(runner.compiled) == programs and not (step.admitted or step.preempted)
        start_time, overlaps = began if usual else None, ahead or bool(self.under_way)
        self.under_way.append(
            Launched(step, drafted, by_grammar, emitted, load, calls, start_time, ahead, overlaps)
        )

    def read(self) -> Iterator[Outcome]:
        """Of the oldest step under way."""
        self._wait(launched := self.under_way.popleft())
        _pass_on_prompt_logprobs(launched)
        emitted, line = _as_lists(launched.emitted), 0
        drafts = _by_job(launched.step, launched.drafted)
        drafts |= {job: own.drafted for job, own in launched.by_grammar.items()}
        for turn in launched.step.turns:
            if turn.job in self.scheduler.running:  # unless it has ended, or been aborted
                yield self._record(turn, emitted, line, drafts.get(turn.job))
            line += len(turn.job.texts)

    def burst(self, step: Step, began: float, most_steps: int) -> Iterator[Outcome]:
        """Several steps of a job that is alone. It stops if the caller removes the job."""
        [turn], planner, programs = step.turns, self.planner, len(self.runner.compiled)
        calls, loads = _sizes(planner.choose_rows(step)), []
        self.scheduler.take_ahead(turn.job, PAGES_A_BURST)
        history = self.runner.burst(turn, *planner.terms_for_burst(step, most_steps))
        ms = 1e3 * (time.perf_counter() - began)
        for emitted, count, probability, copied in history:
            if turn.job not in self.scheduler.running:
                return
            turn.count = int(count)
            loads.append(planner.load_of(step))
            self.scheduler.launched(step)
            drafts = Drafted(None, None, probability, copied) if calls else None
            yield self._record(turn, _as_lists(emitted), 0, drafts)
        if len(self.runner.compiled) == programs:
            planner.costs.learn(ms, loads, calls * len(loads))

    def _wait(self, launched: Launched) -> None:
        """A step's time is known only if we saw both it and the one before it end."""
        late = launched.overlaps and launched.emitted.count.is_ready()
        jax.block_until_ready(launched.emitted.count)
        end, last_end = time.perf_counter(), self._last_end
        self._last_end = None if late and self.under_way else end
        if not late and launched.began is not None and last_end is not None:
            ms = 1e3 * (end - max(launched.began, last_end))
            self.planner.costs.learn(ms, [launched.load], _sizes(launched.untimed_drafts))

    def _record(self, turn: Turn, emitted: Emitted, line: int, draft: Drafted | None) -> Outcome:
        job, tokens = turn.job, emitted.tokens[line][: emitted.count[line]]
        self.scheduler.record(turn, tokens, emitted.length[line : line + len(job.texts)])
        stood, onward = _branch(emitted.parents[line][: turn.count - 1], emitted.last[line])
        if draft and turn.drafting and job.policy.flexible:
            self.planner.records[job].acceptance.learn(
                draft.probability, draft.source, turn.count - 1, stood
            )
        shown = (emitted.drafts[line][index] for index in stood + onward)
        drafts, ended = [token for token in shown if token != NO_TOKEN], not emitted.active[line]
        return Outcome(job, tokens, emitted.steps[line], ended, drafts, emitted.logprobs, line)


def _sizes(calls: list[DraftCall]) -> list[Any]:
    return [(call.plan, call.size) for call in calls]


def _as_lists(emitted: Emitted) -> Emitted:
    """But for the log-probabilities, which are read only if someone asked."""
    kept = (emitted.logprobs, emitted.prompt_logprobs)
    return Emitted(
        *(x if x is kept[0] or x is kept[1] else np.asarray(x).tolist() for x in emitted)
    )


def _pass_on_prompt_logprobs(launched: Launched) -> None:
    first = 0
    for text, start, size in launched.step.chunks:
        part, first = slice(first, first + size), first + size
        if text.receive_logprobs:
            scored = launched.emitted.prompt_logprobs
            text.receive_logprobs(start, jax.tree.map(lambda x, at=part: np.asarray(x)[at], scored))


def _by_job(step: Step, calls: Calls) -> dict[Job, Drafted]:
    """Waits for the drafts. Their tokens are read only where a grammar needs them."""
    jobs, found = {turn.job.texts[0].row: turn.job for turn in step.turns}, {}
    for call, draft in calls:
        probability, copied = np.asarray(draft.probability), np.asarray(draft.copied)
        for line, job in enumerate(map(jobs.get, call.rows)):
            if job:
                tree = (draft.tokens, draft.parents)
                tokens, parents = (np.asarray(x)[line] if job.constraint else None for x in tree)
                found[job] = Drafted(tokens, parents, probability[line], copied[line])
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
