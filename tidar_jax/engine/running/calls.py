"""Turns a step into calls of the device's programs, with their inputs padded to static shapes."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tidar_jax.decoding.burst import BurstPlan
from tidar_jax.decoding.settings import AR, Plan
from tidar_jax.decoding.state import NO_ROW, NO_TOKEN
from tidar_jax.decoding.work import NO_MASK, Constrained, Shape, Work
from tidar_jax.engine.grammars.constraint import mask_words
from tidar_jax.engine.grammars.grammar_drafts import GrammarDrafts
from tidar_jax.engine.planning.acceptance import SOURCES
from tidar_jax.engine.request import Request, Row
from tidar_jax.engine.running import programs
from tidar_jax.engine.running.compiler import Call, Program
from tidar_jax.engine.running.shapes import Sizes, StepShape
from tidar_jax.engine.scheduling.memory import PAGES_A_STEP
from tidar_jax.engine.scheduling.scheduler import PROMPTS_SHARE
from tidar_jax.engine.scheduling.step import Step
from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model.params import Params

TOKENS_A_BURST = 6 * PAGE_SIZE
"""The memory that a request reserves ahead for a burst. A burst that fills it stops early."""
PAGES_A_BURST = PAGES_A_STEP + TOKENS_A_BURST // PAGE_SIZE

DraftsByRequest = Mapping[Request, GrammarDrafts]
Lines = Sequence[Sequence[int]]


class CallBuilder:
    def __init__(self, params: Params, sizes: Sizes) -> None:
        self.params, self.sizes, self._groups = params, sizes, len(params.cache_spec.groups)
        self._no_constraints: dict[StepShape, Constrained] = {}
        """For steps with no grammar. They stay on the device, so that nothing need be sent."""

    def draft(self, plan: Plan, rows: list[int], size: int) -> Call:
        padded = np.array(rows + [NO_ROW] * (size - len(rows)), np.int32)
        return Call(Program(programs.draft, (plan,), size), (padded,))

    def verify(self, step: Step, grammar_drafts: DraftsByRequest) -> Call:
        rows, updates = [], []
        for request, count in step.decoding.items():
            for row in request.rows:
                rows.append((row.index, count, bool(step.masks_of(request))))
                updates.append(row.memory.table_update(row.cached))
        plan = next((r.policy.plan for r in step.decoding if step.masks_of(r)), AR)
        tokens = sum(count for _, count, _ in rows) + step.prompt_tokens
        shapes = self.sizes.step(tokens, max(step.decoding.values(), default=1), plan)

        segments, segment_updates, width = [], [], shapes.shape.width
        for _, row, start, size in step.chunks:
            for at in range(start, start + size, width):
                segments.append((row.index, at, min(width, start + size - at)))
                segment_updates.append(row.memory.table_update(at))
        constrained = self._constraints(shapes, step, grammar_drafts) if grammar_drafts else None
        return self._verify(shapes, rows, updates, segments, segment_updates, constrained)

    def burst(
        self, rows: list[Row], count: int, with_masks: bool, plan: Plan, burst_plan: BurstPlan
    ) -> Call:
        """Each step verifies at least `count` real tokens in each row."""
        updates = np.array([r.memory.table_update(r.cached, PAGES_A_BURST) for r in rows], "i4")
        reserved = [row.memory.reserved for row in rows]
        max_lengths = np.minimum(reserved, (updates[:, 0] + PAGES_A_BURST) * PAGE_SIZE)
        indices = [row.index for row in rows]
        burst_plan = burst_plan._replace(max_lengths=max_lengths)
        return self._burst(indices, count, with_masks, updates, plan, burst_plan)

    def burst_program(self, plan: Plan, rows: int) -> Program:
        tokens, masks = rows * plan.draft_len, plan.masks_in_pass(self.params.drafting)
        shape = Shape(
            tokens, plan.draft_len, tokens * masks, self._mask_plan(plan), self.sizes.extras
        )
        return Program(programs.burst, (shape, plan), rows)

    def idle_calls(self, plan: Plan) -> list[Call]:
        """A call that changes nothing, for each program that requests with this plan can need."""
        sizes = self.sizes
        steps = {sizes.step(tokens) for tokens in sizes.buckets}
        guided = 2 * plan.draft_len + sizes.budget // PROMPTS_SHARE  # this may exceed the budget
        for tokens in (*sizes.buckets, guided):
            steps.add(
                sizes.step(max(tokens, plan.draft_len), plan.draft_len, self._mask_plan(plan))
            )
        calls = [self._verify(shapes, [], [], [], [], None) for shapes in sorted(steps)]
        if plan.diffusion:
            return calls
        if plan.draft_len > 1:
            calls += [self.draft(plan, [], size) for size in sizes.draft_rows]
        if sizes.runs_bursts:
            no_steps = BurstPlan(0, False, np.zeros(1), np.ones(SOURCES), False, [0])
            updates = _padded([], 1, 1 + self._groups * PAGES_A_BURST)
            calls.append(self._burst([NO_ROW], 1, False, updates, plan, no_steps))
        return calls

    def _mask_plan(self, plan: Plan) -> Plan:
        """The pass that verifies is the same as AR's, unless the plan puts masks in it."""
        return plan if plan.masks_in_pass(self.params.drafting) else AR

    def _verify(
        self,
        shapes: StepShape,
        rows: Lines,
        updates: Lines,
        segments: Lines,
        segment_updates: Lines,
        constrained: Constrained | None,
    ) -> Call:
        if shapes.shape.extras and not constrained:
            if shapes not in self._no_constraints:
                self._no_constraints[shapes] = self._constraints(shapes, Step(0), {})
            constrained = self._no_constraints[shapes]
        indices, counts, with_masks = _padded(rows, shapes.rows, 3).T
        columns = 1 + self._groups * PAGES_A_STEP
        table_updates = np.vstack(
            [
                _padded(updates, shapes.rows, columns),
                _padded(segment_updates, shapes.chunks, columns),
            ]
        )
        chunks = _padded(segments, shapes.chunks, 3)
        work = Work(indices, counts, with_masks > 0, chunks, table_updates, constrained)
        return Call(Program(programs.verify, (shapes.shape,), shapes), (work,))

    def _burst(
        self,
        indices: list[int],
        count: int,
        with_masks: bool,
        updates: np.ndarray,
        plan: Plan,
        burst_plan: BurstPlan,
    ) -> Call:
        rows, prices = len(indices), np.full(plan.draft_len, np.inf)
        prices[: len(burst_plan.prices)] = burst_plan.prices
        dtypes = BurstPlan("i4", "i4", "f4", "f4", "i4", "i4")
        burst_plan = BurstPlan(*map(np.asarray, burst_plan._replace(prices=prices), dtypes))
        counts, masks = np.full(rows, count, "i4"), np.full(rows, with_masks)
        work = Work(np.array(indices, "i4"), counts, masks, _padded([], 0, 3), updates)
        return Call(self.burst_program(plan, rows), (work, burst_plan))

    def _constraints(
        self, shapes: StepShape, step: Step, grammar_drafts: DraftsByRequest
    ) -> Constrained:
        """The drafts and the token masks of the requests that have a grammar."""
        size, words = (
            (shapes.rows, shapes.shape.width - 1),
            mask_words(self.params.config.vocab_size),
        )
        first_mask, tokens = np.full(shapes.rows, NO_MASK, "i4"), np.full(size, NO_TOKEN, "i4")
        parents, masks = np.zeros(size, "i4"), np.zeros((shapes.shape.tokens, words), "u4")
        line = used = 0
        for request in step.decoding:
            rows, line = slice(line, line + len(request.rows)), line + len(request.rows)
            if drafts := grammar_drafts.get(request):
                count = len(drafts.masks)
                first_mask[rows], masks[used : used + count] = used, drafts.masks
                tokens[rows, : count - 1] = drafts.drafted.tokens[: count - 1]
                parents[rows, : count - 1] = drafts.drafted.parents[: count - 1]
                used += count
        constrained = Constrained(first_mask, tokens, parents, masks)
        return jax.device_put(constrained, self.params.sharding_of())


def _padded(lines: Any, count: int, columns: int) -> np.ndarray:
    """A table of `count` lines. Those that are only padding begin with NO_ROW."""
    table = np.zeros((count, columns), np.int32)
    table[:, 0] = NO_ROW
    table[: len(lines)] = lines or 0
    return table
