"""A request inside the engine: its prefill, and then its rows of a batch."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from tidar_jax.decoding import rows as moving
from tidar_jax.decoding.prefill import chunk_len, prefill
from tidar_jax.decoding.state import DEFAULT_ENTROPY_BOUND, NO_LIMIT, Plan, Settings
from tidar_jax.engine import shapes
from tidar_jax.engine.model import Model
from tidar_jax.engine.planning import choice_for
from tidar_jax.engine.reply import Reply
from tidar_jax.engine.requests import Request
from tidar_jax.model.cache import Cache
from tidar_jax.model.params import Params


class Job:
    def __init__(self, model: Model, key: Hashable, request: Request) -> None:
        self.model, self.key, self.options, self.seed = model, key, request.options, request.seed
        self.contexts = [c for c in (request.prompt, request.unconditional) if c is not None]
        self.choice = choice_for(model, request.options)
        self.reply = Reply(model, request.options)
        self.rows: list[int] = []
        """One for each context, once it is in a batch."""
        self.caches: list[moving.Layers] = []
        """One for each context, until then."""
        self._cached: list[int] = []
        self.reserved = self.capacity(self.plan_alone, at_most=True)

    @property
    def plan_alone(self) -> Plan:
        return self.choice.best(self.model, rows=1)

    def capacity(self, plan: Plan, *, at_most: bool = False) -> int:
        """The cache that it needs now, or `at_most`."""
        prompt_len = max(map(len, self.contexts))
        longest = prompt_len + self.options.max_new_tokens
        length = longest if at_most else prompt_len + len(self.reply.token_ids)
        return shapes.capacity_for(self.model.params, plan, self.options.cache, length, longest)

    def settings(self) -> Settings:
        options, config = self.options, self.model.params.config
        bound = DEFAULT_ENTROPY_BOUND if options.entropy_bound is None else options.entropy_bound
        return Settings.create(
            1,
            max_new_tokens=min(options.max_new_tokens, config.context_len),
            temperature=options.temperature,
            top_k=min(options.top_k or 0, config.vocab_size),
            top_p=options.top_p or 1.0,
            seed=self.seed,
            rejection=options.verify == "rejection",
            ar_mix=options.ar_mix,
            logprobs=options.logprobs is not None,
            entropy_bound=min(bound, 1e30),
            max_passes=min(options.max_passes or NO_LIMIT, NO_LIMIT),
        )

    @property
    def prefilled(self) -> bool:
        return self._cached == [len(context) - 1 for context in self.contexts]

    def prefill(self, max_chunks: int) -> tuple[int, int]:
        """Reads on, alone, to pay for no other prompt. Returns the tokens read and reused."""
        params, capacity = self.model.params, self.capacity(self.plan_alone)
        reused = 0 if self.caches else sum(self._open(c[:-1], capacity) for c in self.contexts)
        before, chunk = sum(self._cached), chunk_len(params)
        for index, context in enumerate(self.contexts):
            start = self._cached[index]
            until = min(len(context) - 1, start + max_chunks * chunk)
            if until > start:
                tokens = np.pad(context, (0, capacity - len(context)))
                self.caches[index] = read(params, self.caches[index], tokens, start, until)
                self._cached[index] = until
                max_chunks -= math.ceil((until - start) / chunk)
        return sum(self._cached) - before, reused

    def _open(self, tokens: np.ndarray, capacity: int) -> int:
        params = self.model.params
        if self.options.cache != "exact":  # that has no end of shapes
            self.model.meet((1, capacity))
        count, kept = self.model.prefixes.longest(tokens) if self.options.reuse_cache else (0, None)
        if count:
            self.caches.append(moving.select(params, kept, [0], capacity))
        else:
            self.caches.append(params.empty_cache(1, capacity).layers)
        self._cached.append(count)
        return count


def read(
    params: Params, layers: moving.Layers, tokens: np.ndarray, start: int, until: int
) -> moving.Layers:
    """`prefill` for one row, from the host. `layers` is donated."""
    bounds: Any = np.array([[start], [until]], np.int32)
    return prefill(params, Cache(layers, bounds[0]), tokens[None], bounds[1]).layers
