"""`Engine`: requests go in, and chunks of replies come out. Everything that decodes uses it.

It keeps the requests and their replies. In each step, the `Stepper` runs three parts in turn:

    scheduler   which requests have rows and memory, and which tokens the step must hold
    planner     which requests draft, and how many drafts are worth verifying
    runner      the state on the device, and the programs that advance it
"""

import contextlib
import itertools
import logging
import traceback
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any

from tidar_jax.decoding.settings import AR, Features
from tidar_jax.engine.grammars.grammar_threads import GrammarThreads
from tidar_jax.engine.grammars.vocabulary import vocabulary_of
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import DecodeOptions, EngineOptions
from tidar_jax.engine.planning.costs import Costs
from tidar_jax.engine.planning.planner import Planner
from tidar_jax.engine.planning.plans import Plans
from tidar_jax.engine.prepare import one_request
from tidar_jax.engine.prompt_cache.cache import PromptCache
from tidar_jax.engine.prompt_cache.prefixes import DiskPrefixes
from tidar_jax.engine.reply import Chunk, Reply
from tidar_jax.engine.request import Request
from tidar_jax.engine.running.new_plans import NewPlans
from tidar_jax.engine.running.runner import Runner
from tidar_jax.engine.running.shapes import EngineSizes
from tidar_jax.engine.scheduling.pool_limits import PoolLimits
from tidar_jax.engine.scheduling.scheduler import PoolTooSmallError, Scheduler
from tidar_jax.engine.stepper import Outcome, Stepper
from tidar_jax.errors import UsageError, first_line, validated

log = logging.getLogger(__name__)
TRIAL_TOKENS = 2
"""After a failed step, each suspect must generate this many tokens before another request is
admitted. It is two because a reply's first token uses no drafts."""


class Engine:
    """Decodes requests that come and go, in shared steps. Use it from one thread at a time.

    Args:
        model: From `load`.
        max_rows: The most rows that decode at once: 32 on a CPU, else 256. A guided request needs
            two.
        cache_tokens: The size of the KV cache's pool. By default it follows the device's memory.
        token_budget: The most tokens in a step, which bounds the pause that a new prompt causes.
        idle_tokens: About how much of the pool finished texts may fill. The server sets it.
        prompt_cache: This model's cache on a disk, which `tidar serve --prompt-cache` sets.
    """

    def __init__(
        self,
        model: Model,
        *,
        max_rows: int | None = None,
        cache_tokens: int | None = None,
        token_budget: int | None = None,
        idle_tokens: int | None = None,
        prompt_cache: PromptCache | None = None,
    ) -> None:
        given = {"max_rows": max_rows, "cache_tokens": cache_tokens, "token_budget": token_budget}
        self.model, self.options = model, validated(EngineOptions, given)
        params = model.params
        self.sizes, self.plans = EngineSizes(params, self.options), Plans(model)
        rows, budget = self.sizes.max_rows, self.sizes.budget
        self._limits = PoolLimits(params, budget, self.options.cache_tokens, idle_tokens)
        pages = self._limits.fixed_pages or self.sizes.default_pages(params)
        self.scheduler = Scheduler(
            self._limits.new_memory(pages), rows, budget, params.config.longrope_switch_len
        )
        self.planner = Planner(Costs(params), self.sizes)
        self.runner = Runner(params, self.sizes, pages)
        self._prompt_cache, self._disk = prompt_cache, self._link_to(prompt_cache)
        self._grammars, self._new_plans = GrammarThreads(), NewPlans(self.runner)
        self.stepper = Stepper(self.scheduler, self.planner, self.runner, self._grammars)
        self.interactive = True
        """Whether someone reads chunks as they come. If not, `step` may take longer to return."""
        self._requests: dict[Request, None] = {}
        """Those that have not finished, in the order of arrival."""
        self._is_warm = False
        self._growing_for: Request | None = None
        """While the pool grows, the request that is at fault if that fails."""

    @property
    def busy(self) -> bool:
        """Whether any request has not finished yet."""
        return bool(self._requests)

    def with_model(self, model: Model) -> "Engine":
        """A new engine with the same settings, such as for this model with another drafter."""
        cache = PromptCache(self._prompt_cache.folder, model) if self._prompt_cache else None
        sizes = self.options.model_dump()
        return Engine(model, **sizes, idle_tokens=self._limits.idle_tokens, prompt_cache=cache)

    def add(self, prompt: Any, **options: Any) -> Request:
        """Queues a prompt, with the options of `decode`. Returns the request, as its handle."""
        return self.submit(one_request(self.model, prompt, validated(DecodeOptions, options)))

    def submit(self, request: Request) -> Request:
        """Queues a request that has already been made, and returns it."""
        if request.rows:
            raise UsageError("this request has been submitted before")
        request.max_reply_len = self.max_reply_len(request)
        request.policy = self.plans.policy_for(request.options)
        request.reply = Reply(self.model, request)
        request.slow_grammar = bool(request.grammar and request.grammar.slow)
        self.sizes.expect(request.options.features)
        self._limits.expect(request, self.scheduler.memory)
        self._new_plans.check(request, in_background=self._is_warm or bool(self.scheduler.running))
        self._requests[request] = None
        self._enqueue(request)
        return request

    def max_reply_len(self, request: Request) -> int:
        """The longest reply that its options, the context and `cache_tokens` allow."""
        return self._limits.max_reply_len(request)

    def step(self) -> list[tuple[Request, Chunk]]:
        """Takes one step, and returns what each reply gained. A last chunk has the completion.

        A request that fails gets a completion with its `error`, and the others continue.
        """
        chunks: list[tuple[Request, Chunk]] = []
        is_idle = self.stepper.is_idle
        failed = self._grammars.collect_masks(is_idle) | self._new_plans.collect(is_idle)
        try:
            for request, error in failed.items():
                chunks.append((request, self._fail(request, error)))
            if self._disk:
                self._disk.loader.advance(is_idle)
            for outcome in self._outcomes():
                chunks.append((outcome.request, self._chunk_for(outcome)))
            if self._disk:
                self._disk.saver.advance()
        except Exception as error:
            if not self._requests:
                raise
            chunks += self._recover(error)
        return [
            (request, chunk) for request, chunk in chunks if chunk.token_ids or chunk.completion
        ]

    def abort(self, request: Request) -> None:
        """Finishes a request now, and frees its memory. It may have finished already."""
        self._finish(request)

    def flush(self) -> None:
        """Waits until the prompt cache, if there is one, has all that the pool has published."""
        if self._disk:
            self._disk.saver.flush()

    def _finish(self, request: Request) -> None:
        if self._disk:
            self._disk.forget(request)
        self._requests.pop(request, None)
        self._grammars.forget(request)
        self._new_plans.forget(request)
        self.planner.forget(request)
        self.stepper.references.finish(request)
        self.scheduler.finish(request)
        request.constraint = request.saved_state = None

    def warm_up(self, *, burst_thread: Executor | None = None, **options: Any) -> Iterator[None]:
        """Compiles every program that AR, and requests with these options' plan, can need.

        It yields as it goes, so that the caller can give up. From then on, a request with
        another plan waits while another thread compiles its programs. With a
        `burst_thread` it ends sooner: the bursts compile there afterwards, and no request waits.
        """
        asked, calls = validated(DecodeOptions, options), self.runner.calls
        self.sizes.expect(Features.ALL)
        self._is_warm, self.stepper.may_compile_bursts = True, False
        usual = asked.model_copy(update={"mode": None if asked.mode == "ar" else asked.mode})
        idle_calls = [calls.idle_calls(plan) for plan in (AR, self.plans.policy_for(usual).plan)]
        if self.model.tokenizer:
            with contextlib.suppress(UsageError):  # a request with a grammar will get this error
                vocabulary_of(self.model)
        return self.runner.warm_up(list(itertools.chain(*idle_calls)), burst_thread)

    def reset(self) -> None:
        """Aborts every request, and empties the pool and the suffix index, as is needed after
        Ctrl-C during a step."""
        self.stepper.references.clear()
        for request in list(self._requests):
            self.abort(request)
        self.scheduler.clear()
        self._replace_pool(self.scheduler.memory.pages)

    def _outcomes(self) -> Iterator[Outcome]:
        try:
            return self.stepper.step(self.interactive)
        except PoolTooSmallError as too_small:  # only a pool of the default size, which may grow
            self._grow_pool(too_small.request)
            return iter(())

    # Replies.

    def _chunk_for(self, outcome: Outcome) -> Chunk:
        request = outcome.request
        try:
            chunk = self._extend_reply(outcome)
        except Exception as error:  # it has touched nothing that other requests use
            return self._fail(request, error)
        if chunk.completion:
            self._finish(request)
        elif request.constraint and outcome.tokens:
            self._grammars.start_mask(request, self._requests)
        return chunk

    def _extend_reply(self, outcome: Outcome) -> Chunk:
        request, tokens, logprobs, ending = outcome.request, outcome.tokens, outcome.logprobs, None
        # A request that has restarted from its prompt first repeats what its caller already has.
        if repeated := request.reply.token_ids[request.reply_len - len(tokens) : request.reply_len]:
            if tokens[: len(repeated)] != repeated:
                raise RuntimeError("a step failed, and this reply differed when it was repeated")
            if not (tokens := tokens[len(repeated) :]):
                return Chunk("", [], None, [], None)
            logprobs = self.runner.fetch(logprobs, slice(len(repeated), None))
        if request.constraint:
            tokens, ending = request.constraint.advance(tokens)
        chunk = request.reply.extend(
            tokens,
            request.steps,
            ending=ending or ("length" if outcome.reached_end else None),
            cached_tokens=request.cached_tokens or 0,
            logprobs=logprobs,
            drafts=outcome.drafts,
        )
        if chunk.completion and request.receive_cache:
            request.receive_cache(self.runner.read_cache(request.rows[0]))
        return chunk

    def _fail(self, request: Request, error: Exception) -> Chunk:
        chunk = request.reply.fail(error)
        self._finish(request)
        return chunk

    # Starting and restarting.

    def _enqueue(self, request: Request) -> None:
        """Queues a request with its reply so far, and nothing on the device."""
        # With rejection sampling or `ar_mix` the text depends on the drafts, so only a restart
        # from the prompt reproduces it.
        restarts = request.options.drafts_decide_text and not request.grammar
        request.start_from([] if restarts else request.reply.token_ids)
        self.scheduler.add(request)

    def _recover(self, error: Exception) -> list[tuple[Request, Chunk]]:
        """A step that raised has destroyed the device's state, so every request is queued again.

        If one request was running, it is at fault. If several were, they are admitted one by one,
        the newest first. One that makes a step fail again is then the newest, so in the next round
        it runs first and alone.
        """
        traceback.clear_frames(error.__traceback__)  # they hold the old pool
        suspects, failed = list(reversed(self.scheduler.running)), []
        if not suspects:
            suspects = [self._growing_for or next(iter(self.scheduler.waiting or self._requests))]
        self._growing_for = None
        if len(suspects) == 1:
            request = suspects.pop()
            failed.append((request, self._fail(request, error)))
        else:
            log.warning("A step failed, so its requests run one by one: %s", first_line(error))
        self.scheduler.clear()
        self._replace_pool(self.scheduler.memory.pages)
        for request in dict.fromkeys([*suspects, *self._requests]):
            trial_end = len(request.reply.token_ids) + TRIAL_TOKENS
            request.on_trial_until = trial_end if request in suspects else 0
            self._enqueue(request)
        return failed

    def _grow_pool(self, request: Request) -> None:
        """Doubles the pool for a request. Its programs then have to be compiled again."""
        self._growing_for = request
        self._replace_pool(2 * self.scheduler.memory.pages)
        self._growing_for, self.stepper.may_compile_bursts = None, True

    def _replace_pool(self, pages: int) -> None:
        """Replaces the pool by an empty one of this size. No request may be running."""
        self.stepper.in_flight.clear()
        self.runner.reset(pages)
        self.scheduler.memory = self._limits.new_memory(pages)
        self._disk = self._link_to(self._prompt_cache)

    def _link_to(self, cache: PromptCache | None) -> DiskPrefixes | None:
        """For a pool that is still empty."""
        if not cache:
            return None
        self.runner.warm_up_units()
        self.scheduler.stored = disk = DiskPrefixes(cache, self.scheduler.memory, self.runner)
        return disk
