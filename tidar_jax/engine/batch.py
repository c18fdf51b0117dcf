"""The host's side of a decode state: which job is in which rows, and what shape they need."""

import itertools
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from tidar_jax.decoding import loop
from tidar_jax.decoding import rows as moving
from tidar_jax.decoding.emitting import Emitted
from tidar_jax.decoding.guidance import Guidance
from tidar_jax.decoding.state import NO_TOKEN, DecodeState, Plan, Settings, empty_draft
from tidar_jax.engine import runtime, shapes
from tidar_jax.engine.job import Job
from tidar_jax.engine.model import Model
from tidar_jax.engine.planning import Choice, weights_read
from tidar_jax.engine.reply import Chunk
from tidar_jax.model.cache import Cache
from tidar_jax.model.params import Params

WORTH_COMPILING = 10**11
"""Multiply-adds that take a CPU about as long as compiling a step."""


class Batch:
    """Jobs that step together. Keys and values stay on the device; between steps the rest of the
    state is NumPy, which is free to edit."""

    def __init__(self, model: Model, choice: Choice, slots: int) -> None:
        """The plan follows the number of rows. `slots` is the memory budget."""
        self.model, self.choice, self.slots = model, choice, slots
        self.jobs: dict[Hashable, Job] = {}
        self.state: Any = None
        self.layers: moving.Layers = None
        self.wasted = 0
        """Multiply-adds that a narrower batch would have saved. Only a CPU is short of them."""

    @property
    def rows_in_use(self) -> int:
        return sum(len(job.contexts) for job in self.jobs.values())

    def add(self, job: Job) -> None:
        """Inserts a job that is prefilled."""
        self.jobs[job.key] = job
        self._fit(shrink=False)
        state = self.state
        job.rows = np.flatnonzero(state.prompt_len == 0)[: len(job.contexts)].tolist()
        for row, context in zip(job.rows, job.contexts, strict=True):
            self._insert(row, job.caches.pop(0))
            state.tokens[row, : len(context)] = context
            state.prompt_len[row], state.cache.length[row] = len(context), len(context) - 1
        state.active[job.rows] = True
        _assign(state.settings, job.rows, job.settings())
        # A free row drafts too, from nothing.
        _assign(state.draft, job.rows, empty_draft(self.model.params, 1, state.plan))
        self._pair(job)

    def remove(self, key: Hashable) -> None:
        """Frees a job's rows, and keeps their cache for a next turn."""
        job, params, state = self.jobs.pop(key), self.model.params, self.state
        for row in job.rows if job.options.reuse_cache else ():
            capacity = job.capacity(job.plan_alone)
            text = state.tokens[row, : min(state.cache.length[row], capacity)].copy()
            if state.tokens.shape == (1, capacity):  # the whole cache, so it needs no copy
                kept, self.layers = self.layers, None
            else:
                kept = moving.select(params, self.layers, [row], capacity)
            self.model.prefixes.keep(text, kept)
        _assign(state, job.rows, idle_state(params, state.plan, 1, state.capacity))
        state.guidance.conditional[job.rows] = state.guidance.unconditional[job.rows] = job.rows

    def advance(self, max_steps: int, *, refilling: bool = False) -> list[tuple[Hashable, Chunk]]:
        """Decodes for a while or, if `refilling`, until a row ends. Removes the jobs that do."""
        self._fit(shrink=True)
        spare_rows = len(self.state.tokens) - shapes.bucket(self.rows_in_use)
        min_active = self.rows_in_use if refilling else 1
        self.layers, state, emitted = advance_on_device(
            self.model, self.layers, self.state, max_steps, min_active
        )
        if not self.state.settings.logprobs.any():
            emitted = emitted.replace(logprobs=None)
        self.state, emitted = jax.tree.map(np.array, jax.device_get((state, emitted)))

        chunks = [(key, self._chunk(job, emitted)) for key, job in self.jobs.items()]
        for key, chunk in chunks:
            if chunk.completion:
                self.remove(key)
        if runtime.on_cpu():
            steps = int(emitted.count.any(1).sum())
            self.wasted += steps * spare_rows * weights_read(self.model.params.config)
        return [(key, chunk) for key, chunk in chunks if chunk.token_ids or chunk.completion]

    def _insert(self, row: int, single: moving.Layers) -> None:
        params, shape = self.model.params, self.state.tokens.shape
        if jax.tree.leaves(single)[0].shape[:2] == shape and params.mesh is None:
            self.layers = single  # a request that is alone keeps the cache of its prefill
        else:
            layers = self.layers or params.empty_cache(*shape).layers
            self.layers = moving.insert(params, layers, row, single)

    def _chunk(self, job: Job, emitted: Any) -> Chunk:
        row = job.rows[0]
        step, slot = np.nonzero(np.arange(emitted.tokens.shape[2]) < emitted.count[:, row, None])
        drafts = emitted.drafts[step[-1], row].tolist() if len(step) else []
        return job.reply.extend(
            emitted.tokens[step, row, slot].tolist(),
            emitted.steps[step, row].tolist(),
            ended=not self.state.active[row],
            logprobs=jax.tree.map(lambda x: x[step, row, slot], emitted.logprobs),
            drafts=[token for token in drafts if token != NO_TOKEN],
        )

    def _plan(self, rows: int) -> Plan:
        return self.choice.best(self.model, rows)

    def _capacity(self, rows: int) -> int:
        plan = self._plan(rows)
        return max(job.capacity(plan) for job in self.jobs.values())

    def _fit(self, *, shrink: bool) -> None:
        """Grows when it must. It shrinks to shapes that are compiled, and to a new one only when
        that is worth compiling or the budget demands it."""
        rows = shapes.bucket(self.rows_in_use)
        now = self.state.tokens.shape if self.state else (0, 0)
        larger = [rows << shift for shift in range(max(now[0] // rows, 1).bit_length())]
        options = [(size, self._capacity(size)) for size in larger]
        options += [(size, max(capacity, now[1])) for size, capacity in options]
        affordable = [shape for shape in sorted(options) if shape[0] * shape[1] <= self.slots]
        compiled = (s for s in affordable if (self._plan(s[0]), s) in self.model.compiled)
        if shrink and self.wasted >= WORTH_COMPILING:
            shape, self.wasted = options[0], 0
        elif now in affordable:
            shape = next(itertools.chain(compiled, [now])) if shrink else now
        else:
            shape = next(compiled, options[0])
        if shape != now:
            self._reshape(*shape)

    def _reshape(self, rows: int, capacity: int) -> None:
        params, plan, old = self.model.params, self._plan(rows), self.state
        if all(job.options.cache != "exact" for job in self.jobs.values()):
            self.model.meet((rows, capacity))
        self.state = idle_state(params, plan, rows, capacity)
        if not (used := [row for job in self.jobs.values() for row in job.rows]):
            self.layers = None
            return
        self.layers = moving.select(params, self.layers, used + [0] * (rows - len(used)), capacity)
        tokens = np.pad(old.tokens[:, :capacity], ((0, 0), (0, max(capacity - old.capacity, 0))))
        draft = old.draft if plan == old.plan else empty_draft(params, len(tokens), plan)
        moved = jax.tree.map(lambda x: x[used], old.replace(tokens=tokens, draft=draft))
        _assign(self.state, slice(len(used)), moved)
        free = itertools.count()
        for job in (job for job in self.jobs.values() if job.rows):
            job.rows = [next(free) for _ in job.rows]
            self._pair(job)

    def _pair(self, job: Job) -> None:
        guidance = self.state.guidance
        guidance.conditional[job.rows], guidance.unconditional[job.rows] = job.rows[0], job.rows[-1]
        guidance.scale[job.rows] = job.options.guidance_scale


def idle_state(params: Params, plan: Plan, rows: int, capacity: int) -> DecodeState:
    """Rows that are all free, on the host, with no keys and values."""
    lengths: Any = np.zeros(rows, np.int32)
    tokens, cache = np.zeros((rows, capacity), np.int32), Cache((), lengths.copy())
    settings, guidance = Settings.create(rows), Guidance.off(rows)
    return DecodeState.start(params, plan, tokens, lengths, cache, settings, guidance)


def advance_on_device(
    model: Model, layers: moving.Layers, state: DecodeState, max_steps: int, min_active: int
) -> tuple[moving.Layers, DecodeState, Emitted]:
    """Joins the two parts of a state for `advance`, and parts them again. `layers` is donated."""
    whole = state.replace(cache=state.cache.replace(layers=layers))
    whole, emitted = loop.advance(model.params, whole, max_steps, min_active)
    model.compiled.add((state.plan, (len(state.tokens), state.capacity)))
    return whole.cache.layers, whole.replace(cache=whole.cache.replace(layers=())), emitted


def _assign(tree: Any, rows: Any, values: Any) -> None:
    for array, value in zip(jax.tree.leaves(tree), jax.tree.leaves(values), strict=True):
        array[rows] = value
