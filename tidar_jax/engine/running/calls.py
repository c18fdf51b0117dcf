"""Turns a step into calls of the device's programs, with their inputs padded to static shapes."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tidar_jax.decoding.burst import BurstPlan
from tidar_jax.decoding.settings import AR, Features, Plan
from tidar_jax.decoding.state import NO_ROW, NO_TOKEN, SOURCES
from tidar_jax.decoding.work import NO_GRAMMAR_MASK, Constrained, Shape, Work
from tidar_jax.engine.grammars.constraint import mask_words
from tidar_jax.engine.grammars.grammar_drafts import GrammarDrafts
from tidar_jax.engine.request import Request, Row
from tidar_jax.engine.running import programs
from tidar_jax.engine.running.compiler import Call, Program
from tidar_jax.engine.running.shapes import EngineSizes, PaddedSizes
from tidar_jax.engine.scheduling.memory import PAGES_PER_STEP
from tidar_jax.engine.scheduling.scheduler import PROMPT_BUDGET_DIVISOR
from tidar_jax.engine.scheduling.step import Step
from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model.params import Params

TOKENS_PER_BURST = 6 * PAGE_SIZE
"""The memory that a request reserves ahead for a burst. A burst that fills it stops early."""
PAGES_PER_BURST = PAGES_PER_STEP + TOKENS_PER_BURST // PAGE_SIZE

DraftsByRequest = Mapping[Request, GrammarDrafts]
IntTable = Sequence[Sequence[int]]


class CallBuilder:
    def __init__(self, params: Params, sizes: EngineSizes) -> None:
        self.params, self.sizes, self._groups = params, sizes, len(params.cache_spec.groups)
        self._no_constraints: dict[PaddedSizes, Constrained] = {}
        """For steps with no grammar. They stay on the device, so that nothing need be sent."""

    def draft(self, plan: Plan, rows: list[int], size: int, features: Features) -> Call:
        padded = np.array(rows + [NO_ROW] * (size - len(rows)), np.int32)
        return Call(Program(programs.draft, (plan, features), size), (padded,))

    def verify(self, step: Step, grammar_drafts: DraftsByRequest) -> Call:
        rows, updates = [], []
        for request, count in step.decoding.items():
            for row in request.rows:
                rows.append((row.index, count, bool(step.masks_of(request))))
                updates.append(row.memory.table_update(row.cached))
        plan = next((r.policy.plan for r in step.decoding if step.masks_of(r)), AR)
        tokens = sum(count for _, count, _ in rows) + step.prompt_tokens
        widest = max(step.decoding.values(), default=1)
        padded_sizes = self.sizes.step(tokens, self.sizes.features_of(step), widest, plan)

        segments, segment_updates, width = [], [], padded_sizes.shape.width
        for _, row, start, size in step.chunks:
            for at in range(start, start + size, width):
                segments.append((row.index, at, min(width, start + size - at)))
                segment_updates.append(row.memory.table_update(at))
        constrained = (
            self._constraints(padded_sizes, step, grammar_drafts) if grammar_drafts else None
        )
        return self._verify(padded_sizes, rows, updates, segments, segment_updates, constrained)

    def burst(
        self, rows: list[Row], count: int, with_masks: bool, plan: Plan, burst_plan: BurstPlan
    ) -> Call:
        """Each step verifies at least `count` real tokens in each row."""
        updates = np.array([r.memory.table_update(r.cached, PAGES_PER_BURST) for r in rows], "i4")
        reserved = [row.memory.reserved for row in rows]
        max_lengths = np.minimum(reserved, (updates[:, 0] + PAGES_PER_BURST) * PAGE_SIZE)
        indices = [row.index for row in rows]
        burst_plan = burst_plan._replace(max_lengths=max_lengths)
        return self._burst(indices, count, with_masks, updates, plan, burst_plan)

    def burst_program(self, plan: Plan, rows: int) -> Program:
        tokens, masks = rows * plan.draft_len, plan.masks_in_pass(self.params.drafter)
        shape = Shape(
            tokens, plan.draft_len, tokens * masks, self._mask_plan(plan), self.sizes.most_features
        )
        return Program(programs.burst, (shape, plan), rows)

    def idle_calls(self, plan: Plan) -> list[Call]:
        """A call that changes nothing, for each program that requests with this plan can need."""
        sizes, calls = self.sizes, list[Call]()
        guided = 2 * plan.draft_len + sizes.budget // PROMPT_BUDGET_DIVISOR  # may exceed the budget
        for features in map(Features, range(sizes.least_features, sizes.most_features + 1)):
            steps = [self.idle_verify(tokens, AR, features) for tokens in sizes.buckets]
            steps += [self.idle_verify(n, plan, features) for n in (*sizes.buckets, guided)]
            calls += {call.program: call for call in steps}.values()
            if plan.draft_len > 1 and not plan.diffusion:
                calls += [self.draft(plan, [], size, features) for size in sizes.draft_rows]
        if sizes.runs_bursts and not plan.diffusion:
            no_steps = BurstPlan(0, False, np.zeros(1), np.ones(SOURCES), False, [0])
            updates = _padded([], 1, 1 + self._groups * PAGES_PER_BURST)
            calls.append(self._burst([NO_ROW], 1, False, updates, plan, no_steps))
        return calls

    def idle_verify(self, tokens: int, plan: Plan, features: Features) -> Call:
        """The call that verifies this many tokens of one row, with no row in it."""
        tokens = max(tokens, plan.draft_len)
        padded_sizes = self.sizes.step(tokens, features, plan.draft_len, self._mask_plan(plan))
        return self._verify(padded_sizes, [], [], [], [], None)

    def _mask_plan(self, plan: Plan) -> Plan:
        """The pass that verifies is the same as AR's, unless the plan puts masks in it."""
        return plan if plan.masks_in_pass(self.params.drafter) else AR

    def _verify(
        self,
        padded_sizes: PaddedSizes,
        rows: IntTable,
        updates: IntTable,
        segments: IntTable,
        segment_updates: IntTable,
        constrained: Constrained | None,
    ) -> Call:
        if padded_sizes.shape.features == Features.ALL and not constrained:
            if padded_sizes not in self._no_constraints:
                self._no_constraints[padded_sizes] = self._constraints(padded_sizes, Step(0), {})
            constrained = self._no_constraints[padded_sizes]
        indices, counts, with_masks = _padded(rows, padded_sizes.rows, 3).T
        columns = 1 + self._groups * PAGES_PER_STEP
        table_updates = np.vstack(
            [
                _padded(updates, padded_sizes.rows, columns),
                _padded(segment_updates, padded_sizes.prompt_segments, columns),
            ]
        )
        chunks = _padded(segments, padded_sizes.prompt_segments, 3)
        work = Work(indices, counts, with_masks > 0, chunks, table_updates, constrained)
        return Call(Program(programs.verify, (padded_sizes.shape,), padded_sizes), (work,))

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
        self, padded_sizes: PaddedSizes, step: Step, grammar_drafts: DraftsByRequest
    ) -> Constrained:
        """The drafts and the token masks of the requests that have a grammar."""
        size, words = (
            (padded_sizes.rows, padded_sizes.shape.width - 1),
            mask_words(self.params.config.vocab_size),
        )
        first_grammar_mask, tokens = (
            np.full(padded_sizes.rows, NO_GRAMMAR_MASK, "i4"),
            np.full(size, NO_TOKEN, "i4"),
        )
        parents, masks = np.zeros(size, "i4"), np.zeros((padded_sizes.shape.tokens, words), "u4")
        batch_index = used = 0
        for request in step.decoding:
            rows, batch_index = (
                slice(batch_index, batch_index + len(request.rows)),
                batch_index + len(request.rows),
            )
            if drafts := grammar_drafts.get(request):
                count = len(drafts.masks)
                first_grammar_mask[rows], masks[used : used + count] = used, drafts.masks
                tokens[rows, : count - 1] = drafts.drafted.tokens[: count - 1]
                parents[rows, : count - 1] = drafts.drafted.parents[: count - 1]
                used += count
        constrained = Constrained(first_grammar_mask, tokens, parents, masks)
        return jax.device_put(constrained, self.params.sharding_of())


def _padded(table_rows: Any, count: int, columns: int) -> np.ndarray:
    """Pads a table to `[count, columns]`. Its padding rows have NO_ROW in column 0."""
    table = np.zeros((count, columns), np.int32)
    table[:, 0] = NO_ROW
    table[: len(table_rows)] = table_rows or 0
    return table
