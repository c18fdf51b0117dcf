"""Takes one step: the scheduler fills it, the planner adds drafts, and the runner launches it.

A step's results are read either at once, or after the next step has been launched, so that the
device need not wait for the host. A request that is alone runs a burst of several steps instead.
"""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from tidar_jax import device
from tidar_jax.decoding.burst import MAX_BURST_STEPS, BurstPlan
from tidar_jax.decoding.emitting import Emitted
from tidar_jax.decoding.settings import AR, Plan
from tidar_jax.decoding.state import PREDICTION, Draft
from tidar_jax.engine.draft_counts import StepDrafts, accepted_branch
from tidar_jax.engine.grammars.grammar_drafts import Drafted, GrammarDrafts
from tidar_jax.engine.grammars.grammar_threads import GrammarThreads
from tidar_jax.engine.planning.costs import Load
from tidar_jax.engine.planning.planner import Decision, DraftCall, Planner
from tidar_jax.engine.references import References
from tidar_jax.engine.request import Request, Status
from tidar_jax.engine.running.calls import TOKENS_PER_BURST
from tidar_jax.engine.running.runner import Runner
from tidar_jax.engine.scheduling.scheduler import Scheduler
from tidar_jax.engine.scheduling.step import Step

SHORT_BURST_STEPS, SHORT_BURST_MS = 8, 50
"""The limits of a burst while someone waits for its chunks. The host also sees new requests and
aborts only between bursts."""
TOKENS_NEAR_PREDICTION = 32
"""A reply runs no bursts until it has left its prediction for this many tokens, and then only short
ones. Only the host can find its place again."""

DraftResults = list[tuple[DraftCall, Draft]]


class Outcome(NamedTuple):
    """What one step added to one request."""

    request: Request
    tokens: list[int]
    reached_end: bool
    """Whether the device ended the reply, at an end token or at its longest length."""
    drafts: StepDrafts
    logprobs: Any
    """The log-probabilities of `tokens`, if the request asked for them."""


class Launched(NamedTuple):
    """A step whose results have not been read yet."""

    step: Step
    drafts: DraftResults
    grammar_drafts: dict[Request, GrammarDrafts]
    emitted: Emitted
    load: Load
    timed_drafting: list[DraftCall]
    """The drafting calls whose time is part of this step's."""
    start_time: float | None
    """None if its time is not typical, as when it compiled a program."""
    read_after_next: bool
    overlaps: bool
    """Whether another step is in flight too. It may then end unobserved, and cannot be timed."""


class Stepper:
    def __init__(
        self, scheduler: Scheduler, planner: Planner, runner: Runner, grammars: GrammarThreads
    ) -> None:
        self.scheduler, self.planner, self.runner = scheduler, planner, runner
        self.grammars, self.references = grammars, References(runner.params.drafter)
        self.looks_ahead = not device.current().is_host
        """Whether it always launches a step before it reads the previous one. A CPU gains more from
        seeing each step's drafts, so it looks ahead only when there are none to choose from."""
        self.may_compile_bursts = True
        self.is_idle = False
        """Whether the last step found no work, though some requests may be waiting."""
        self.in_flight: deque[Launched] = deque()
        self._last_end_time: float | None = 0.0
        self._recording_seconds = 0.0
        """How long the device waited while the host recorded the last step's results."""

    def step(self, interactive: bool) -> Iterator[Outcome]:
        """The outcomes are recorded as they are iterated over, so that a request which the caller
        finishes in the middle of a burst gets no further tokens."""
        start_time, scheduler = time.perf_counter(), self.scheduler
        # A grammar's next mask depends on the latest tokens, so no step may be launched ahead.
        if self.in_flight and (self._has_grammars() or not self.in_flight[-1].read_after_next):
            return self._read()
        if step := scheduler.schedule(may_preempt=not self.in_flight):
            self._move_rows(step)
        self.is_idle = not (step and step.has_work)
        if step and step.has_work:
            self._foresee_predictions(step)
            burst_steps = self._burst_steps(step, interactive)
            drafts_wait_for_host = burst_steps <= 1 and self._only_ar_looks_ahead(step)
            decision = self.planner.decide(step, drafts_wait_for_host)
            with_drafts = list(filter(step.has_drafts, step.decoding))
            if references := dict(self.references.renew(with_drafts)):
                self.runner.set_references(references)
            if burst_steps > 1 and (plan := self._burst_plan(step, decision)):
                return self._burst(step, decision, plan, burst_steps, start_time)
            read_after_next = burst_steps <= 1 and self._can_look_ahead(step)
            self._launch(step, decision, start_time, read_after_next)
            if len(self.in_flight) == 1 and read_after_next:
                return iter(())
        return self._read() if self.in_flight else iter(())

    def _has_grammars(self) -> bool:
        return any(request.constraint for request in self.scheduler.running)

    def _move_rows(self, step: Step) -> None:
        """Saves the rows of the preempted requests, and then starts those of the admitted ones."""
        for request, rows in step.preempted.items():
            request.saved_state = self.runner.save(rows)
        for request in step.admitted:
            if request.grammar and not request.constraint:
                request.constraint = request.grammar.copy()  # only now, since a copy may be large
            self.runner.start(request)
            self.planner.admit(request)
            self.references.admit(request)

    def _foresee_predictions(self, step: Step) -> None:
        """Tells the planner which replies are following their predictions."""
        for request in step.decoding:
            if follower := self.references.follower_of(request):
                size = request.policy.plan.draft_len - 1
                chain = follower.probabilities(size) if follower.is_sure else None
                self.planner.acceptance[request].foresee(chain, PREDICTION)

    # Single steps.

    def _only_ar_looks_ahead(self, step: Step) -> bool:
        """Whether AR would hide the host's work behind the last pass, and drafting would not."""
        return not (self.looks_ahead or self._has_grammars() or step.chunks or step.admitted)

    def _can_look_ahead(self, step: Step) -> bool:
        if self.looks_ahead:
            return not self._has_grammars()
        has_choice = any(r.policy.flexible or r.reply.follower for r in step.drafting)
        return self._only_ar_looks_ahead(step) and not has_choice

    def _launch(
        self, step: Step, decision: Decision, start_time: float, read_after_next: bool
    ) -> None:
        runner, planner, programs = self.runner, self.planner, self._programs_launched()
        drafting_start, features = time.perf_counter(), runner.sizes.features_of(step)
        results = [(call, runner.draft(*call, features)) for call in decision.calls]
        waits_for_drafts = bool(results) and not read_after_next  # the planner chooses among them
        drafts: dict[Request, Drafted] = {}
        if waits_for_drafts:
            drafts = self._fetch_drafts(step, results)
            drafting_seconds = time.perf_counter() - drafting_start
            if self._programs_launched() == programs and not self.in_flight:
                planner.costs.learn(1e3 * drafting_seconds, [], _call_sizes(decision.calls))
            start_time += drafting_seconds

        self.grammars.others_wait = not self._has_one_request()
        grammar_drafts = {
            request: self.grammars.drafts(request, drafts.get(request))
            for request in step.decoding
            if request.constraint
        }
        drafts |= {request: allowed.drafted for request, allowed in grammar_drafts.items()}
        probabilities = {
            request: planner.acceptance[request].probabilities(drafted.probability, drafted.source)
            for request, drafted in drafts.items()
        }
        planner.add_drafts(step, decision, probabilities)
        for request, allowed in grammar_drafts.items():
            self.grammars.add_masks(request, allowed, step.decoding[request] - 1)

        emitted = runner.verify(step, grammar_drafts)
        is_typical = self._programs_launched() == programs and not (step.admitted or step.preempted)
        # Where a launch waits for its pass, as in a process that trains, AR hides nothing either.
        may_hide_host = waits_for_drafts and not runner.has_finished(emitted)
        if may_hide_host and self._only_ar_looks_ahead(step):
            host_seconds = time.perf_counter() - start_time
            if is_typical and not self.in_flight:
                ms = 1e3 * (host_seconds + self._recording_seconds)
                planner.costs.learn_host(ms, len(step.decoding))
            start_time += host_seconds
        load = planner.launched(step)
        self.scheduler.launched(step)
        self.in_flight.append(
            Launched(
                step,
                results,
                grammar_drafts,
                emitted,
                load,
                timed_drafting=[] if waits_for_drafts else decision.calls,
                start_time=start_time if is_typical else None,
                read_after_next=read_after_next,
                overlaps=read_after_next or bool(self.in_flight),
            )
        )

    def _read(self) -> Iterator[Outcome]:
        """Waits for the oldest step in flight, and records its results."""
        end_time = self._wait_and_time(launched := self.in_flight.popleft())
        self._record_prompt_logprobs(launched)
        step, emitted, batch_index = launched.step, self.runner.fetch_as_lists(launched.emitted), 0
        drafts = self._fetch_drafts(step, launched.drafts)
        drafts |= {request: allowed.drafted for request, allowed in launched.grammar_drafts.items()}
        for request in step.decoding:
            if request.status is Status.RUNNING:  # it may have ended or been aborted meanwhile
                yield self._record(step, request, emitted, batch_index, drafts.get(request))
            batch_index += len(request.rows)
        self._recording_seconds = 0 if self.in_flight else time.perf_counter() - end_time

    def _wait_and_time(self, launched: Launched) -> float:
        """Returns the time at which the wait ended. A step's own time is known only if the host saw
        both its end and the previous step's."""
        missed_end = launched.overlaps and self.runner.has_finished(launched.emitted)
        self.runner.wait_for(launched.emitted)
        end_time, last_end_time = time.perf_counter(), self._last_end_time
        self._last_end_time = None if missed_end and self.in_flight else end_time
        if not missed_end and launched.start_time is not None and last_end_time is not None:
            ms = 1e3 * (end_time - max(launched.start_time, last_end_time))
            self.planner.costs.learn(ms, [launched.load], _call_sizes(launched.timed_drafting))
        return end_time

    # Bursts.

    def _has_one_request(self) -> bool:
        return len(self.scheduler.running) == 1 and not self.scheduler.waiting

    def _burst_steps(self, step: Step, interactive: bool) -> int:
        """How many steps a burst may take. Only a request that is alone gets more than one."""
        only_decodes = not (step.admitted or step.preempted or step.chunks)
        if not (self.runner.sizes.runs_bursts and only_decodes and self._has_one_request()):
            return 1
        [request] = step.decoding
        if request.constraint or request.policy.plan.diffusion:
            return 1
        if not (self.may_compile_bursts or self._has_burst_program(request, request.policy.plan)):
            return 1
        follower = self.references.follower_of(request)
        if follower and follower.tokens_since_exit < TOKENS_NEAR_PREDICTION:
            return 1
        if interactive:
            step_ms = self.planner.costs.verify_ms(self.planner.load_of(step))
            return min(int(SHORT_BURST_MS / step_ms), SHORT_BURST_STEPS)
        # Only the host finds a stop string, so the steps of a burst after one are wasted.
        return SHORT_BURST_STEPS if request.options.stop or follower else MAX_BURST_STEPS

    def _burst_plan(self, step: Step, decision: Decision) -> Plan | None:
        """The plan whose program runs the burst, or None if a single step must come first."""
        [request] = step.decoding
        if self.in_flight or not request.reply_len:
            return None
        if request in step.drafting:
            return request.policy.plan if request.has_draft_states else None
        # AR's burst program is a little quicker, but is not compiled just for a short timing probe.
        may_use_ar = self.may_compile_bursts or self._has_burst_program(request, AR)
        return AR if may_use_ar and not decision.tries_ar else request.policy.plan

    def _has_burst_program(self, request: Request, plan: Plan) -> bool:
        program = self.runner.calls.burst_program(plan, len(request.rows))
        return self.runner.compiler.is_compiled(program)

    def _burst(
        self, step: Step, decision: Decision, plan: Plan, steps: int, start_time: float
    ) -> Iterator[Outcome]:
        [request], planner, programs = step.decoding, self.planner, self._programs_launched()
        self.scheduler.reserve_ahead(request, TOKENS_PER_BURST)
        burst_plan = BurstPlan(
            steps=min(steps, decision.max_steps),
            should_draft=request in step.drafting,
            prices=planner.price_drafts(step, decision, {})[1],
            calibration=planner.acceptance[request].calibration,
            tries_more_drafts=decision.tries_more_drafts,
        )
        history, loads = self.runner.burst(step, plan, burst_plan), []
        ms = 1e3 * (time.perf_counter() - start_time)
        for emitted, count, probability, source in history:
            if request.status is not Status.RUNNING:
                return
            step.decoding[request] = int(count)
            loads.append(planner.launched(step))
            self.scheduler.launched(step)
            drafted = Drafted(None, None, probability, source) if decision.calls else None
            yield self._record(step, request, self.runner.fetch_as_lists(emitted), 0, drafted)
        if loads and self._programs_launched() == programs:
            planner.costs.learn(ms, loads, _call_sizes(decision.calls) * len(loads))

    # Results.

    def _record(
        self,
        step: Step,
        request: Request,
        emitted: Emitted,
        batch_index: int,
        drafted: Drafted | None,
    ) -> Outcome:
        """Tells the scheduler and the planner what a step did for one request."""
        tokens, verified = (
            emitted.tokens[batch_index][: emitted.count[batch_index]],
            step.decoding[request] - 1,
        )
        self.scheduler.record(
            step, request, tokens, emitted.length[batch_index : batch_index + len(request.rows)]
        )
        request.steps = emitted.steps[batch_index]
        accepted, rejected = accepted_branch(
            emitted.parents[batch_index][:verified], emitted.last[batch_index]
        )
        if drafted and request in step.drafting and request.policy.flexible:
            record = self.planner.acceptance[request]
            record.learn(drafted.probability, drafted.source, verified, accepted)
        drafts, logprobs = StepDrafts(), None
        if drafted:
            given, start = emitted.drafts[batch_index][:verified], request.reply_len - len(tokens)
            drafts = StepDrafts.of(given, drafted.source.tolist(), accepted, rejected, start)
        if request.options.logprobs is not None:
            logprobs = self.runner.fetch(emitted.logprobs, batch_index)
        return Outcome(request, tokens, not emitted.active[batch_index], drafts, logprobs)

    def _record_prompt_logprobs(self, launched: Launched) -> None:
        end = 0
        for request, row, start, size in launched.step.chunks:
            end += size
            if request.options.prompt_logprobs is not None and row is request.rows[0]:
                logprobs = self.runner.fetch(
                    launched.emitted.prompt_logprobs, slice(end - size, end)
                )
                request.reply.score_prompt(start, logprobs)

    def _fetch_drafts(self, step: Step, results: DraftResults) -> dict[Request, Drafted]:
        """Waits for the drafts. Their tokens are fetched only for a request with a grammar."""
        by_row, drafts = {request.rows[0].index: request for request in step.decoding}, {}
        for call, draft in results:
            probability, source = self.runner.fetch((draft.probability, draft.source))
            for at, row in enumerate(call.rows):
                if request := by_row.get(row):
                    tokens = parents = None
                    if request.constraint:
                        tokens, parents = self.runner.fetch((draft.tokens, draft.parents), at)
                    drafts[request] = Drafted(tokens, parents, probability[at], source[at])
        return drafts

    def _programs_launched(self) -> int:
        return len(self.runner.compiler.launched)


def _call_sizes(calls: list[DraftCall]) -> list[Any]:
    return [(call.plan, call.size) for call in calls]
