"""`Engine`: under everything that decodes. Requests go in, and chunks of replies come out."""

import contextlib
import logging
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from tidar_jax import device
from tidar_jax.decoding.burst import MOST_STEPS
from tidar_jax.engine.grammars.grammar_threads import GrammarThreads
from tidar_jax.engine.grammars.vocabulary import vocabulary_of
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import DecodeOptions, EngineOptions
from tidar_jax.engine.planning.costs import Costs
from tidar_jax.engine.planning.planner import Planner
from tidar_jax.engine.planning.plans import Plans
from tidar_jax.engine.reply import Chunk, Reply
from tidar_jax.engine.requests import PromptTooLongError, Request, one_request
from tidar_jax.engine.running.runner import Runner
from tidar_jax.engine.running.shapes import Sizes
from tidar_jax.engine.running.stepper import Outcome, Stepper
from tidar_jax.engine.scheduling.job import Job, Step, Text
from tidar_jax.engine.scheduling.memory import CacheMemory
from tidar_jax.engine.scheduling.scheduler import PoolTooSmallError, Scheduler
from tidar_jax.errors import UsageError, first_line, validated
from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model.cache import pages_for
from tidar_jax.model.config import MAX_DRAFT_LEN

log = logging.getLogger(__name__)
IDLE_SHARE_ON_HOST = 4
"""A host lends memory as pages are first written, so one part in this many may hold old texts."""
DRAFT_PAGES = 2 * pages_for(MAX_DRAFT_LEN)
"""Beyond `cache_tokens`, for the drafts of a request's rows. So a reply that fills the pool is
as long under every plan."""
TRIAL_TOKENS = 2
"""A job's first token comes without drafts, so it takes two to show that its steps work."""


@dataclass
class Open:
    """What the engine keeps of a request that has not ended."""

    request: Request
    reply: Reply
    saved: Any = None
    steps: int = 0
    """Those that the job's text has taken."""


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
        self.scheduler = self._new_scheduler()
        self.looks_ahead = not device.current().is_host
        """Always launches a step before it reads the last one's results, so that the device never
        waits. On a CPU it is worth more to see a step's drafts, where there is a choice of them."""
        self.watched = True
        """Someone reads each chunk as it comes. If not, a lone request may run in bursts."""
        self._open: dict[Job, Open] = {}
        self._constrained: set[Job] = set()
        """While there are any, each step is read before the next, whose masks depend on it."""
        self._grammars, self._idle = GrammarThreads(), False
        pages = pages_for(self.options.cache_tokens or 0)
        self._longest_text = {n: self.scheduler.memory.longest_text(pages, n) for n in (1, 2)}
        """By a request's number of rows: the tokens that fit in a pool of `cache_tokens`."""
        self._make_pool(pages + DRAFT_PAGES if pages else sizes.default_pages(model.params))

    @property
    def busy(self) -> bool:
        """Whether any request has yet to end."""
        return bool(self._open)

    @property
    def runner(self) -> Runner:
        return self._stepper.runner

    def add(self, prompt: Any, **options: Any) -> Job:
        """Queues a prompt, with the options of `decode`. Returns its handle."""
        return self.submit(one_request(self.model, prompt, validated(DecodeOptions, options)))

    def submit(self, request: Request) -> Job:
        """`add`, for a request that is made already."""
        options = request.options
        job = Job([], self.limit_of(request), self.plans.policy_for(options), options.reuse_cache)
        job.owner = (request.caller, options.cache_salt or "")
        job.shares_pages &= options.prompt_logprobs is None  # shared tokens would go unscored
        self._open[job] = Open(request, Reply(self.model, request))
        if request.constraint:
            job.constraint, job.slow_grammar = request.constraint, request.constraint.slow
            self._constrained.add(job)
        self.sizes.extras |= options.needs_extras
        self._enqueue(job)
        return job

    def limit_of(self, request: Request) -> int:
        """The longest reply that its options, the context and a pool of a given size allow."""
        lengths = [len(context) for context in request.contexts]
        limit = min(
            request.options.longest_reply, self.model.params.config.context_len - max(lengths)
        )
        if not self.options.cache_tokens:
            return limit
        rows = len(lengths)
        size = self._longest_text[rows]
        if (room := (size - sum(lengths)) // rows - 1 - PAGE_SIZE * (rows - 1)) < 1:
            raise PromptTooLongError(
                f"the prompt has {sum(lengths)} tokens, and leaves no room for a reply in a "
                f"pool of {size}; raise cache_tokens"
            )
        return min(limit, room)

    def abort(self, request: Job) -> None:
        """Forgets a request, and frees its pages. One that has ended is no error."""
        self._open.pop(request, None)
        self._constrained.discard(request)
        self._grammars.forget(request)
        self.planner.records.pop(request, None)
        self.scheduler.remove(request)

    def step(self) -> list[tuple[Job, Chunk]]:
        """Takes one step, and returns what each reply gained. A last chunk has the completion.

        A request that fails gets a completion with its `error`, and the others go on.
        """
        chunks: list[tuple[Job, Chunk]] = []
        failed = self._grammars.collect_masks(self._idle)
        try:
            for job, error in failed.items():
                chunks.append((job, self._fail(job, error)))
            for outcome in self._outcomes():
                chunks.append((outcome.job, self._chunk(outcome)))
        except Exception as error:
            if not self._open:
                raise
            chunks += self._recover(error)
        return [(job, chunk) for job, chunk in chunks if chunk.token_ids or chunk.completion]

    def warm_up(self, **options: Any) -> Iterator[None]:
        """Compiles all that requests with this mode, layout and K can need, and the default plan.

        It yields after each program, so that the caller may give up.
        """
        asked = validated(DecodeOptions, options)
        variants, self.sizes.extras = [asked], True
        if asked.mode != "diffusion":
            drafts = asked.model_copy(update={"mode": None if asked.mode == "ar" else asked.mode})
            variants = [drafts, drafts.model_copy(update={"verify": "rejection"})]
        if self.model.tokenizer:
            with contextlib.suppress(UsageError):  # a request for a grammar will say so
                vocabulary_of(self.model)
        return self.runner.warm_up({self.plans.policy_for(own).plan for own in variants})

    def reset(self) -> None:
        """Aborts every request and empties the pool, as after a step that Ctrl-C cut short."""
        for job in list(self._open):
            self.abort(job)
        self._empty_pool()

    def _empty_pool(self) -> None:
        counts, self.scheduler = self.scheduler.counts, self._new_scheduler()
        self.scheduler.counts = counts
        self._make_pool(self._page_count)

    def _enqueue(self, job: Job) -> None:
        """With the reply so far, and nothing on the device."""
        known = self._open[job]
        # Where drafts decide the text, only the same steps from the start can give the same text.
        restarts = known.request.options.drafts_decide_text and not job.constraint
        reply = [] if restarts else known.reply.token_ids
        job.texts = [Text(context.tolist() + reply) for context in known.request.contexts]
        job.reply_len, job.in_flight, job.prefilled, job.can_draft = len(reply), 0, False, False
        if known.request.options.prompt_logprobs is not None:
            job.texts[0].receive_logprobs = known.reply.score_prompt
        known.saved, known.steps = None, known.steps if reply else 0
        self.scheduler.add(job)

    def _recover(self, error: Exception) -> list[tuple[Job, Chunk]]:
        """A step that raised has spoilt the pool, so every job starts again from its text.

        A job that ran alone is at fault. Several join one at a time, the newest first. The one that
        fails on joining is thus the first, and alone, in the next round.
        """
        traceback.clear_frames(error.__traceback__)  # they hold the old pool
        running = list(reversed(self.scheduler.running))
        suspects, failed = running or [next(iter(self.scheduler.waiting or self._open))], []
        if len(suspects) == 1:
            job = suspects.pop()
            failed.append((job, self._fail(job, error)))
        else:
            log.warning("A step failed, so its requests run one by one: %s", first_line(error))
        self._empty_pool()
        for job in dict.fromkeys([*suspects, *self._open]):
            trial = len(self._open[job].reply.token_ids) + TRIAL_TOKENS
            job.on_trial_until = trial if job in suspects else 0
            self._enqueue(job)
        return failed

    def _fail(self, job: Job, error: Exception) -> Chunk:
        chunk = self._open[job].reply.fail(error)
        self.abort(job)
        return chunk

    def _new_scheduler(self) -> Scheduler:
        sizes, params = self.sizes, self.model.params
        memory = CacheMemory(params.cache_spec, 0, sizes.budget)
        return Scheduler(memory, sizes.max_rows, sizes.budget, params.config.short_text_len)

    def _make_pool(self, pages: int) -> None:
        lazy = device.current().is_host and not self.options.cache_tokens
        self.scheduler.memory = CacheMemory(
            self.model.params.cache_spec,
            pages,
            self.sizes.budget,
            IDLE_SHARE_ON_HOST if lazy else None,
        )
        vars(self).pop("_stepper", None)  # so that two pools are never held at once
        runner = Runner(self.model.params, self.sizes, pages)
        self._stepper = Stepper(self.scheduler, self.planner, runner, self._grammars)
        self._page_count = pages

    def _outcomes(self) -> Iterator[Outcome]:
        began, under_way = time.perf_counter(), self._stepper.under_way
        if under_way and (self._constrained or not under_way[-1].read_late):
            return self._stepper.read()
        try:
            step = self.scheduler.schedule(may_preempt=not under_way)
        except PoolTooSmallError:  # only a pool of the default size, which may then grow
            self._make_pool(2 * self.scheduler.memory.pages)
            return iter(())
        if step:
            self._change_rows(step)
        self._idle = not (step and (step.turns or step.chunks))
        self._grammars.others_wait = len(self._open) > 1
        if step and not self._idle:
            alone = self._may_burst(step)
            if alone and not under_way and (job := step.turns[0].job).reply_len and job.can_draft:
                # Stop strings are found on the host, and steps past one are wasted.
                most = MOST_STEPS // (4 if self._open[job].request.options.stop else 1)
                return self._stepper.burst(step, began, most)
            waits = alone or self._constrained
            self._stepper.launch(step, began, ahead=False if waits else self.looks_ahead or None)
            if len(under_way) == 1 and under_way[0].read_late:
                return iter(())
        return self._stepper.read() if under_way else iter(())

    def _may_burst(self, step: Step) -> bool:
        """Only on the CPU kernels, since a burst leaves room for all of a plan's drafts."""
        only_decodes = not (step.admitted or step.preempted or step.chunks)
        alone = len(self._open) == len(step.turns) == 1 and only_decodes
        wanted = alone and not (self.watched or self._constrained) and self.sizes.skips_padding
        return wanted and not step.turns[0].job.policy.plan.diffusion

    def _change_rows(self, step: Step) -> None:
        for job, rows in step.preempted:
            self._open[job].saved = self.runner.save(rows)
        for job in step.admitted:
            own, options = self._open[job], self._open[job].request.options
            if (shared := own.request.constraint) and job.constraint is shared:
                job.constraint = shared.copy()  # only now, since a copy may be large
            settings = own.request.settings(self.model, job.limit, job.policy.plan)
            rules = (settings, own.request.penalties, options.guidance_scale)
            self.runner.start(job, *rules, own.steps, own.saved)
            self.planner.admit(job, options.temperature > 0)

    def _chunk(self, outcome: Outcome) -> Chunk:
        job = outcome.job
        try:
            chunk = self._extend_reply(outcome)
        except Exception as error:  # nothing that other jobs use is touched here
            return self._fail(job, error)
        if chunk.completion:
            self.abort(job)
        elif job.constraint and outcome.tokens:
            self._grammars.start_mask(job, self._open)
        return chunk

    def _extend_reply(self, outcome: Outcome) -> Chunk:
        job, known, logprobs = outcome.job, self._open[outcome.job], None
        tokens, ending, known.steps = outcome.tokens, None, outcome.steps
        # A job that started again first repeats what its caller has already.
        repeated = known.reply.token_ids[job.reply_len - len(tokens) : job.reply_len]
        if tokens[: len(repeated)] != repeated:
            raise RuntimeError("a step failed, and this reply came out otherwise the second time")
        if not (tokens := tokens[len(repeated) :]) and repeated:
            return Chunk("", [], None, [], None)
        if known.request.options.logprobs is not None:
            part = (outcome.line, slice(len(repeated), None))
            logprobs = jax.tree.map(lambda x: np.asarray(x)[part], outcome.logprobs)
        if job.constraint:
            tokens, ending = job.constraint.advance(tokens)
        chunk = known.reply.extend(
            tokens,
            outcome.steps,
            ending=ending or ("length" if outcome.ended else None),
            cached_tokens=job.cached_tokens or 0,
            logprobs=logprobs,
            drafts=outcome.drafts,
        )
        if chunk.completion and (receive := known.request.receive_cache):
            entry_layer = self.model.params.drafting.entry_layer
            receive(self.runner.read(job.texts[0].memory, entry_layer))
        return chunk
