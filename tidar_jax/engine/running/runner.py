"""The engine's side on the device: the state, and the programs that change it.

No method waits for the device, except those that read from it.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from tidar_jax.decoding import burst as bursting
from tidar_jax.decoding import diffusion, drafting
from tidar_jax.decoding import step as verifying
from tidar_jax.decoding.emitting import Emitted
from tidar_jax.decoding.guidance import Guidance
from tidar_jax.decoding.penalties import Penalties
from tidar_jax.decoding.settings import AR, Plan, Settings
from tidar_jax.decoding.state import NO_ROW, NO_TOKEN, DecodeState, Draft, Rows, put
from tidar_jax.decoding.work import (
    NO_MASK,
    Constrained,
    Shape,
    Work,
    with_table_updates,
)
from tidar_jax.engine.grammars.constraint import mask_words
from tidar_jax.engine.grammars.grammar_drafts import GrammarDrafts
from tidar_jax.engine.running.shapes import Sizes, StepShape
from tidar_jax.engine.scheduling.job import Job, Step, Turn
from tidar_jax.engine.scheduling.memory import PAGES_A_STEP, RowMemory
from tidar_jax.engine.scheduling.scheduler import PROMPTS_SHARE
from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model.attention import POOL_AXES
from tidar_jax.model.cache import Pool
from tidar_jax.model.config import MAX_DRAFT_LEN
from tidar_jax.model.params import Params

PAGES_A_READ = 4
PAGES_A_BURST = 6
"""What a request takes ahead, so that a burst has room."""


@jax.tree_util.register_static
class _Structure:
    """Equal only to itself, which is quick to tell."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree


_structure_of = functools.cache(_Structure)


class FlatParams(NamedTuple):
    """To walk and compare the weights' tree at each call would take a twentieth of a small step."""

    structure: _Structure
    arrays: list[Any]

    @classmethod
    def of(cls, params: Params) -> "FlatParams":
        arrays, tree = jax.tree.flatten(params)
        return cls(_structure_of(tree), arrays)

    @property
    def params(self) -> Params:
        return jax.tree.unflatten(self.structure.tree, self.arrays)


class Runner:
    def __init__(self, params: Params, sizes: Sizes, pages: int) -> None:
        self.params, self.sizes, self._flat = params, sizes, FlatParams.of(params)
        self._groups = len(params.cache_spec.groups)
        self.compiled: set[Any] = set()
        """The shapes that have run. A first run's time says nothing of the next's."""
        state, self._idle_row = (
            DecodeState.idle(
                params, Pool(None, None), rows, sizes.table_len, MAX_DRAFT_LEN
            ).replace(penalties=Penalties.create(rows))
            for rows in (sizes.rows, 1)
        )
        self._unconstrained: dict[StepShape, Constrained] = {}
        """Kept on the device, since most steps send no masks."""
        state = jax.device_put(state, params.sharding_of())
        self.state = state.replace(pool=_empty_pool(params, pages))

    def start(
        self,
        job: Job,
        settings: Settings,
        penalties: Penalties,
        scale: float,
        steps: int,
        saved: Any,
    ) -> None:
        """Gives a job its rows. `saved` is from `save`, if it was preempted."""
        ends = [job.texts[0].row, job.texts[-1].row]
        guidance = Guidance(_ints(ends[0]), _ints(ends[1]), np.array([scale], np.float32))  # type: ignore[arg-type]
        for index, text in enumerate(job.texts):
            row: Any = self._idle_row
            rows = Rows.start(_ints(len(text.tokens) - job.reply_len), settings, guidance).replace(
                length=_ints(len(text.tokens) - 1),
                prefill_len=_ints(len(text.tokens)),
                reply_len=_ints(job.reply_len),
                steps=_ints(steps),
            )
            row = row.replace(
                rows=rows, penalties=penalties, text=row.text.copy(), tables=row.tables.copy()
            )
            row.text[0, : len(text.tokens)] = text.tokens
            text.memory.fill(row.tables[0])
            row = row.replace(**saved[index]) if saved else row
            self.state = _start_row(self._flat, self.state, _ints(text.row), row)

    def save(self, rows: list[int]) -> list[dict[str, Any]]:
        """What these rows have that their tokens do not tell: with it, they go on as they would."""
        kept = {"draft_states": self.state.draft_states, "block": self.state.block}
        kept = jax.tree.map(np.array, kept)
        return [jax.tree.map(lambda x, row=row: x[[row]], kept) for row in rows]

    def draft(self, plan: Plan, rows: list[int], size: int) -> Draft:
        chosen = np.array(rows + [NO_ROW] * (size - len(rows)), np.int32)
        self.compiled.add((plan, size))
        self.state, draft = _draft(self._flat, self.state, chosen, plan)
        return draft

    def verify(self, step: Step, drafts: Mapping[Job, GrammarDrafts]) -> Emitted:
        """Its results have a line for each row of the step's turns, in order."""
        rows, updates = [], []
        for turn in step.turns:
            for text in turn.job.texts:
                rows.append((text.row, turn.count, bool(turn.masks)))
                updates.append(text.memory.table_update(text.cached))
        counts = [count for _, count, _ in rows]
        plan = next((turn.job.policy.plan for turn in step.turns if turn.masks), AR)
        tokens = sum(counts) + sum(chunk.size for chunk in step.chunks)
        shapes = self.sizes.step(tokens, max(counts, default=1), plan)
        width = shapes.shape.width
        chunks, chunk_updates = [], []
        for text, start, size in step.chunks:
            for at in range(start, start + size, width):
                chunks.append((text.row, at, min(width, start + size - at)))
                chunk_updates.append(text.memory.table_update(at))
        constrained = self._constrained(shapes, step.turns, drafts) if drafts else None
        return self._run(shapes, rows, chunks, (updates, chunk_updates), constrained)

    def burst(self, turn: Turn, steps: int, prices: np.ndarray, trust: np.ndarray) -> list[Any]:
        """Waits for up to this many steps of one job, and returns each one's history."""
        texts, plan = turn.job.texts, turn.job.policy.plan
        rows = np.array([text.row for text in texts], np.int32)
        entries = PAGES_A_STEP + PAGES_A_BURST
        updates = np.array([t.memory.table_update(t.cached, entries) for t in texts], np.int32)
        work = Work(rows, rows, np.full(len(rows), bool(turn.masks)), _table([], 0, 3), updates)
        room = np.minimum([t.memory.reserved for t in texts], (updates[:, 0] + entries) * PAGE_SIZE)
        room = room.astype(np.int32)
        terms = bursting.BurstPlan(
            np.int32(steps), np.int32(turn.drafting), room, prices.astype("f4"), trust.astype("f4")
        )
        tokens, masks = len(rows) * plan.draft_len, turn.job.policy.masks
        shape = Shape(
            tokens, plan.draft_len, tokens * masks, plan if masks else AR, self.sizes.extras
        )
        self.compiled.add((shape, plan))
        self.state, results = _burst(self._flat, self.state, work, terms, shape, plan)
        taken, history = jax.tree.map(np.asarray, results)
        arrays, tree = jax.tree.flatten(history)
        return [jax.tree.unflatten(tree, own) for own in zip(*arrays, strict=True)][:taken]

    def read(self, row: RowMemory, first_layer: int) -> Pool:
        """The contents of a row's pages, as `[layers, tokens, width]`, from `first_layer` on."""
        pages = row.tables[0].entries
        padded = np.array(pages + [0] * (-len(pages) % PAGES_A_READ), np.int32)
        parts = [
            _read_pages(self.state.pool, some, first_layer)
            for some in padded.reshape(-1, PAGES_A_READ)
        ]
        pool = jax.tree.map(lambda *some: np.concatenate(some, axis=1), *parts)
        pool = jax.tree.map(lambda x: x.reshape(len(x), len(padded) * PAGE_SIZE, -1), pool)
        keys, values = (x.view(self.params.module.cache_dtype) for x in (pool.keys, pool.values))
        return Pool(keys, values, pool.states.view(self.params.module.dtype))

    def warm_up(self, plans: set[Plan]) -> Iterator[None]:
        """Runs every program that requests with these plans can need. It yields after each."""
        sizes, self.state = (
            self.sizes,
            _start_row(self._flat, self.state, _ints(NO_ROW), self._idle_row),
        )
        steps = {sizes.step(tokens) for tokens in sizes.buckets}
        for plan in sorted(plans):
            masks = plan if plan.masks_in_pass(self.params.drafting) else AR
            guided = 2 * plan.draft_len + sizes.budget // PROMPTS_SHARE  # may pass the budget
            for tokens in (*sizes.buckets, guided):
                steps.add(sizes.step(max(tokens, plan.draft_len), plan.draft_len, masks))
            for size in sizes.draft_rows if plan.draft_len > 1 and not plan.diffusion else ():
                yield jax.block_until_ready(self.draft(plan, [], size)) and None
        for shapes in sorted(steps):
            yield jax.block_until_ready(self._run(shapes, [], [], ([], []))) and None

    def _constrained(
        self, shapes: StepShape, turns: list[Turn], drafts: Mapping[Job, GrammarDrafts]
    ) -> Constrained:
        size, words = (
            (shapes.rows, shapes.shape.width - 1),
            mask_words(self.params.config.vocab_size),
        )
        first_mask, tokens = np.full(shapes.rows, NO_MASK, "i4"), np.full(size, NO_TOKEN, "i4")
        parents, masks = np.zeros(size, "i4"), np.zeros((shapes.shape.tokens, words), "u4")
        line = used = 0
        for turn in turns:
            rows, line = slice(line, line + len(turn.job.texts)), line + len(turn.job.texts)
            if own := drafts.get(turn.job):
                count = len(own.masks)
                first_mask[rows], masks[used : used + count], used = used, own.masks, used + count
                tokens[rows, : count - 1] = own.drafted.tokens[: count - 1]
                parents[rows, : count - 1] = own.drafted.parents[: count - 1]
        constrained = Constrained(first_mask, tokens, parents, masks)
        return jax.device_put(constrained, self.params.sharding_of())

    def _run(
        self,
        shapes: StepShape,
        rows: list,
        chunks: list,
        updates: tuple[list, list],
        constrained: Any = None,
    ) -> Emitted:
        if shapes.shape.extras and not constrained:
            if shapes not in self._unconstrained:
                self._unconstrained[shapes] = self._constrained(shapes, [], {})
            constrained = self._unconstrained[shapes]
        row, counts, with_masks = _table(rows, shapes.rows, 3).T
        columns = 1 + self._groups * PAGES_A_STEP
        work = Work(
            row,
            counts,
            with_masks > 0,
            _table(chunks, shapes.chunks, 3),
            np.vstack(
                [
                    _table(updates[0], shapes.rows, columns),
                    _table(updates[1], shapes.chunks, columns),
                ]
            ),
            constrained,
        )
        self.compiled.add(shapes)
        self.state, emitted = verify(self._flat, self.state, work, shapes.shape)
        return emitted


def _ints(value: int) -> Any:
    return np.array([value], np.int32)


def _table(lines: list, count: int, columns: int) -> np.ndarray:
    table = np.zeros((count, columns), np.int32)
    table[:, 0] = NO_ROW
    table[: len(lines)] = lines or 0
    return table


def _in_place(params: Params, state: DecodeState) -> DecodeState:
    """On a mesh, each program leaves the state split as it found it, or the next would compile."""
    if params.mesh is None:
        return state
    rest = jax.lax.with_sharding_constraint(
        state.replace(pool=Pool(None, None)), params.sharding_of()
    )
    return rest.replace(
        pool=jax.lax.with_sharding_constraint(state.pool, params.sharding_of(*POOL_AXES))
    )


@functools.partial(jax.jit, static_argnames="pages")
def _empty_pool(params: Params, pages: int) -> Pool:
    return params.empty_pool(pages)


@functools.partial(jax.jit, donate_argnames="state")
def _start_row(flat: FlatParams, state: DecodeState, index: Any, row: DecodeState) -> DecodeState:
    rest = put(state.replace(pool=row.pool), index, row)
    return _in_place(flat.params, rest.replace(pool=state.pool))


@functools.partial(jax.jit, static_argnames="plan", donate_argnames="state")
def _draft(
    flat: FlatParams, state: DecodeState, rows: Any, plan: Plan
) -> tuple[DecodeState, Draft]:
    state, draft = drafting.draft(flat.params, state, rows, plan)
    return _in_place(flat.params, state), draft


@functools.partial(jax.jit, static_argnames="shape", donate_argnames="state")
def verify(
    flat: FlatParams, state: DecodeState, work: Work, shape: Shape
) -> tuple[DecodeState, Emitted]:
    step: Any = diffusion.step if shape.plan.diffusion else verifying.step
    state, emitted = step(flat.params, state, work, shape)
    return _in_place(flat.params, state), emitted


@functools.partial(jax.jit, static_argnames=("shape", "plan"), donate_argnames="state")
def _burst(
    flat: FlatParams, state: DecodeState, work: Work, terms: Any, shape: Shape, plan: Plan
) -> Any:
    return bursting.burst(
        flat.params,
        with_table_updates(state, work),
        work._replace(table_updates=None),
        terms,
        shape,
        plan,
    )


@functools.partial(jax.jit, static_argnames="first_layer")
def _read_pages(pool: Pool, pages: Any, first_layer: int) -> Pool:
    pool = jax.tree.map(lambda array: array[:, pages], pool)
    return pool.replace(keys=pool.keys[first_layer:], values=pool.values[first_layer:])
