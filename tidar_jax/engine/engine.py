"""`Engine`: under everything that decodes. A step is schedule, draft, plan, verify, read."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from tidar_jax.decoding.burst import MOST_STEPS
from tidar_jax.decoding.emitting import Emitted
from tidar_jax.decoding.state import NO_TOKEN, Draft
from tidar_jax.engine import runtime
from tidar_jax.engine.costs import Costs, Load
from tidar_jax.engine.job import Job, Step, Text, Turn
from tidar_jax.engine.model import Model
from tidar_jax.engine.options import DecodeOptions, EngineOptions
from tidar_jax.engine.pages import Pages
from tidar_jax.engine.planner import DraftCall, Planner
from tidar_jax.engine.plans import Plans
from tidar_jax.engine.reply import Chunk, Reply
from tidar_jax.engine.requests import PromptTooLongError, Request, one_request
from tidar_jax.engine.runner import PAGES_A_BURST, Runner
from tidar_jax.engine.scheduler import PoolTooSmallError, Scheduler
from tidar_jax.engine.shapes import Sizes
from tidar_jax.errors import validated
from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model.cache import pages_for

IDLE_SHARE_ON_HOST = 4
"""A host lends memory as pages are first written, so one part in this many may hold old texts."""


@dataclass
class Open:
    """What the engine keeps of a request that has not ended."""

    request: Request
    reply: Reply
    saved: Any = None


class Launched(NamedTuple):
    step: Step
    drafts: list[tuple[DraftCall, Draft]]
    emitted: Emitted
    load: Load
    untimed_drafts: list[DraftCall]
    at: float | None
    """None if something compiled."""
    read_late: bool
    overlaps: bool
    """With the step before it or the one after, so that its end may pass unseen."""


class Engine:
    """Decodes requests that come and go, in shared steps. Use it from one thread at a time.

    Args:
        model: From `load`.
        max_rows: Rows that decode at once: 32 on a CPU, else 256. A guided request is two.
        cache_tokens: The size of the pool of pages. By default it follows the device's memory.
        token_budget: The most tokens in a step, which bounds the pause that a new prompt causes.
    """

    def __init__(
        self,
        model: Model,
        *,
        max_rows: int | None = None,
        cache_tokens: int | None = None,
        token_budget: int | None = None,
    ) -> None:
        given = {"max_rows": max_rows, "cache_tokens": cache_tokens, "token_budget": token_budget}
        self.model, self.options = model, validated(EngineOptions, given)
        self.sizes = sizes = Sizes(model.params, self.options)
        self.plans, self.planner = Plans(model), Planner(Costs(model.params), sizes)
        self.scheduler = Scheduler(Pages(0), sizes.max_rows, sizes.budget)
        self.looks_ahead = not runtime.on_cpu()
        """Always launches a step before it reads the last one's results, so that the device never
        waits. On a CPU it is worth more to see a step's drafts, where there is a choice of them."""
        self.watched = True
        """Someone reads each chunk as it comes. If not, a lone request may run in bursts."""
        self._open: dict[Job, Open] = {}
        self._under_way: deque[Launched] = deque()
        self._last_end: float | None = 0.0
        self._make_pool(
            pages_for(self.options.cache_tokens or 0) or sizes.default_pages(model.params)
        )

    @property
    def busy(self) -> bool:
        """Whether any request has yet to end."""
        return bool(self._open)

    def add(self, prompt: Any, **options: Any) -> Job:
        """Queues a prompt, with the options of `decode`. Returns its handle."""
        return self.submit(one_request(self.model, prompt, validated(DecodeOptions, options)))

    def submit(self, request: Request) -> Job:
        """`add`, for a request that is made already."""
        options, texts = request.options, [Text(own.tolist()) for own in request.contexts]
        job = Job(
            texts, self.limit_of(request), self.plans.policy_for(options), options.reuse_cache
        )
        self._open[job] = Open(request, Reply(self.model, options))
        self.sizes.rejection |= options.verify == "rejection"
        self.scheduler.add(job)
        return job

    def limit_of(self, request: Request) -> int:
        """The longest reply that its options, the context and a pool of a given size allow."""
        lengths = [len(context) for context in request.contexts]
        limit = min(
            request.options.max_new_tokens, self.model.params.config.context_len - max(lengths)
        )
        if not self.options.cache_tokens:
            return limit
        size = self.scheduler.pages.count * PAGE_SIZE
        headroom = self.plans.policy_for(request.options).plan.draft_len + PAGE_SIZE * (
            len(lengths) - 1
        )
        if (room := (size - sum(lengths)) // len(lengths) - headroom) < 1:
            raise PromptTooLongError(
                f"the prompt has {sum(lengths)} tokens, and leaves no room for a reply in a "
                f"pool of {size}; raise cache_tokens"
            )
        return min(limit, room)

    def abort(self, request: Job) -> None:
        """Forgets a request, and frees its pages. One that has ended is no error."""
        self._open.pop(request, None)
        self.planner.records.pop(request, None)
        self.scheduler.remove(request)

    def step(self) -> list[tuple[Job, Chunk]]:
        """Takes one step, and returns what each reply gained. A last chunk has the completion."""
        began = time.perf_counter()
        if self._under_way and not self._under_way[-1].read_late:
            return self._read(self._under_way.popleft())
        try:
            step = self.scheduler.schedule(may_preempt=not self._under_way)
        except PoolTooSmallError:  # only a pool of the default size, which may then grow
            self._make_pool(2 * self.scheduler.pages.count)
            return []
        if step and self._may_burst(step) and not self._under_way:
            job = step.turns[0].job
            if job.reply_len and job.can_draft:
                return self._burst(step, began)
        launched = step is not None and self._launch(step, began)
        if len(self._under_way) > (launched and self._under_way[-1].read_late):
            return self._read(self._under_way.popleft())
        return []

    def warm_up(self, **options: Any) -> Iterator[None]:
        """Compiles all that requests with this mode, layout and K can need, and the default plan.

        It yields after each program, so that the caller may give up.
        """
        asked = validated(DecodeOptions, options)
        variants, self.sizes.rejection = [asked], True
        if asked.mode != "diffusion":
            drafts = asked.model_copy(update={"mode": None if asked.mode == "ar" else asked.mode})
            variants = [drafts, drafts.model_copy(update={"verify": "rejection"})]
        return self.runner.warm_up({self.plans.policy_for(own).plan for own in variants})

    def reset(self) -> None:
        """Aborts every request and empties the pool, as a step that has raised calls for."""
        self._open, self.planner.records = {}, {}
        pages = self.scheduler.pages.count
        self.scheduler = Scheduler(Pages(0), self.sizes.max_rows, self.sizes.budget)
        self._make_pool(pages)

    def _make_pool(self, pages: int) -> None:
        lazy = runtime.on_cpu() and not self.options.cache_tokens
        self.scheduler.pages = Pages(pages, pages // IDLE_SHARE_ON_HOST if lazy else None)
        self._under_way.clear()
        vars(self).pop("runner", None)  # so that two pools are never held at once
        self.runner = Runner(self.model.params, self.sizes, pages)

    def _may_burst(self, step: Step) -> bool:
        """Only on the CPU kernels, since a burst leaves room for all of a plan's drafts."""
        alone = len(self._open) == len(step.turns) == 1 and not (step.admitted or step.preempted)
        wanted = alone and not self.watched and self.sizes.skips_padding
        return wanted and not step.turns[0].job.policy.plan.diffusion

    def _burst(self, step: Step, began: float) -> list[tuple[Job, Chunk]]:
        [turn], planner, programs = step.turns, self.planner, len(self.runner.compiled)
        job, calls = turn.job, [(call.plan, call.size) for call in planner.choose_rows(step)]
        self.scheduler.take_ahead(job, PAGES_A_BURST)
        # Stop strings are found on the host, and steps past one are wasted.
        most = MOST_STEPS // (4 if self._open[job].request.options.stop else 1)
        steps = self.runner.burst(turn, *planner.terms_for_burst(step, most))
        ms, chunks, loads = 1e3 * (time.perf_counter() - began), [], []
        for emitted, count, *draft in steps:
            turn.count = int(count)
            loads.append(planner.load_of(step))
            self.scheduler.launched(step)
            chunks.append((job, self._record(turn, _as_lists(emitted), 0, calls and draft)))
            if job not in self._open:
                break
        if len(self.runner.compiled) == programs and len(loads) == len(steps):
            planner.costs.learn(ms, loads, calls * len(loads))
        return chunks

    def _launch(self, step: Step, began: float) -> bool:
        runner, planner, programs = self.runner, self.planner, len(self.runner.compiled)
        for job, rows in step.preempted:
            self._open[job].saved = runner.save(rows)
        for job in step.admitted:
            own, options = self._open[job], self._open[job].request.options
            settings = own.request.settings(self.model, job.limit, job.policy.plan)
            runner.start(job, settings, options.guidance_scale, own.reply.steps, own.saved)
            planner.admit(job, options.temperature > 0)
        if not (step.turns or step.chunks):
            return False

        calls, start = planner.choose_rows(step), time.perf_counter()
        drafts, chances = [(call, runner.draft(*call)) for call in calls], {}
        choosing = any(turn.drafting and turn.job.policy.flexible for turn in step.turns)
        read_late = self.looks_ahead or not (
            choosing or step.chunks or step.admitted or self._may_burst(step)
        )
        if calls and not read_late:
            jax.block_until_ready(drafts[-1][1].chance)
            seconds = time.perf_counter() - start
            if len(runner.compiled) == programs and not self._under_way:
                planner.costs.learn(1e3 * seconds, [], [(c.plan, c.size) for c in calls])
            own_drafts, calls, began = _by_row(drafts), [], began + seconds
            for job in (turn.job for turn in step.turns if turn.has_drafts):
                chances[job] = planner.records[job].acceptance.chances(
                    *own_drafts[job.texts[0].row]
                )
        planner.choose_drafts(step, chances)
        emitted, load = runner.verify(step), planner.load_of(step)
        self.scheduler.launched(step)
        usual = len(runner.compiled) == programs and not step.admitted and not step.preempted
        self._under_way.append(
            Launched(
                step,
                drafts,
                emitted,
                load,
                calls,
                began if usual else None,
                read_late,
                read_late or bool(self._under_way),
            )
        )
        return True

    def _read(self, launched: Launched) -> list[tuple[Job, Chunk]]:
        self._time(launched)
        emitted = _as_lists(launched.emitted)
        drafts, chunks, line = _by_row(launched.drafts), [], 0
        for turn in launched.step.turns:
            if turn.job in self._open:  # it may have ended in the step before, or been aborted
                chunk = self._record(turn, emitted, line, drafts.get(turn.job.texts[0].row))
                chunks += [(turn.job, chunk)] if chunk.token_ids or chunk.completion else []
            line += len(turn.job.texts)
        return chunks

    def _time(self, launched: Launched) -> None:
        """Waits for a step. Its time is known only if we saw both it and the one before it end."""
        late = launched.overlaps and launched.emitted.count.is_ready()
        launched.emitted.count.block_until_ready()
        end, last_end = time.perf_counter(), self._last_end
        self._last_end = None if late and self._under_way else end
        if not late and launched.at is not None and last_end is not None:
            calls = [(call.plan, call.size) for call in launched.untimed_drafts]
            self.planner.costs.learn(
                1e3 * (end - max(launched.at, last_end)), [launched.load], calls
            )

    def _record(self, turn: Turn, emitted: Emitted, line: int, draft: Any) -> Chunk:
        job, own = turn.job, self._open[turn.job]
        tokens, parents = emitted.tokens[line][: emitted.count[line]], emitted.parents[line]
        self.scheduler.record(turn, tokens, emitted.length[line : line + len(job.texts)])
        stood, onward = _branch(parents[: turn.count - 1], emitted.last[line])
        if draft and not job.policy.fixed:
            self.planner.records[job].acceptance.learn(draft[0], draft[1], turn.count - 1, stood)
        logprobs = None
        if own.request.options.logprobs is not None:
            logprobs = jax.tree.map(lambda x: np.asarray(x)[line], emitted.logprobs)
        shown = (emitted.drafts[line][index] for index in stood + onward)
        chunk = own.reply.extend(
            tokens,
            emitted.steps[line],
            ended=not emitted.active[line],
            cached_tokens=job.cached_tokens or 0,
            logprobs=logprobs,
            drafts=[token for token in shown if token != NO_TOKEN],
        )
        if chunk.completion:
            if receive := own.request.receive_cache:
                receive(
                    self.runner.read(job.texts[0].pages, self.model.params.drafting.entry_layer)
                )
            self.abort(job)
        return chunk


def _as_lists(emitted: Emitted) -> Emitted:
    """But for the log-probabilities, which are read only if someone asked."""
    return Emitted(*(x if x is emitted.logprobs else np.asarray(x).tolist() for x in emitted))


def _by_row(drafts: list[tuple[DraftCall, Draft]]) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """The drafter's chances, and which drafts are copies."""
    return {
        row: own
        for call, draft in drafts
        for row, own in zip(
            call.rows,
            zip(np.asarray(draft.chance), np.asarray(draft.copied), strict=True),
            strict=False,
        )
    }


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
