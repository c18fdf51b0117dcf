"""The runner holds the decode state on the device, launches programs, and reads their results.

Launching does not wait for the device. The methods that do wait say so.
"""

import functools
import logging
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, Future
from typing import Any

import jax
import numpy as np

from tidar_jax.decoding.burst import BurstPlan, History
from tidar_jax.decoding.emitting import Emitted
from tidar_jax.decoding.guidance import Guidance
from tidar_jax.decoding.penalties import Penalties
from tidar_jax.decoding.settings import DEFAULT_ENTROPY_BOUND, NO_LIMIT, Features, Plan, Settings
from tidar_jax.decoding.state import NO_ROW, NO_TOKEN, DecodeState, Draft, Rows
from tidar_jax.engine.references import no_references
from tidar_jax.engine.request import Request, Row
from tidar_jax.engine.running import programs
from tidar_jax.engine.running.calls import CallBuilder, DraftsByRequest
from tidar_jax.engine.running.compiler import Call, Compiler
from tidar_jax.engine.running.shapes import EngineSizes
from tidar_jax.engine.scheduling.step import Step
from tidar_jax.model.cache import TextStates
from tidar_jax.model.cache.pages import PAGE_AXES
from tidar_jax.model.cache.spec import PageSpec
from tidar_jax.model.config import MAX_DRAFT_LEN
from tidar_jax.model.params import Params

log = logging.getLogger(__name__)
PAGES_PER_READ = 4


class Runner:
    def __init__(self, params: Params, sizes: EngineSizes, pages: int) -> None:
        self.params, self.sizes, self.calls = params, sizes, CallBuilder(params, sizes)
        self.compiler, self._pages = Compiler(params), pages
        self._idle_row = self._idle_state(1)
        self.reset(pages)

    def reset(self, pages: int) -> None:
        """Replaces the state by one with no rows in use, and an empty pool of this many pages."""
        if pages != self._pages:
            self.compiler, self._pages = Compiler(self.params), pages
        # Dropping the old state first means that two pools are never held at once.
        self.state = jax.device_put(self._idle_state(self.sizes.rows), self.params.sharding_of())
        self.state = self.state.replace(pool=programs.empty_pool(self.params, pages))
        self._references = no_references(self.sizes.rows)
        """The host's copy of `state.reference`."""

    # Rows.

    def start(self, request: Request) -> None:
        """Copies a request that has just been admitted into its rows."""
        options, pair = request.options, (request.rows[0].index, request.rows[-1].index)
        scale: Any = np.array([options.guidance_scale], np.float32)
        guidance = Guidance(_one_int(pair[0]), _one_int(pair[1]), scale)
        settings = _settings(request, self.params.config.vocab_size)
        weights = (options.repetition_penalty, options.frequency_penalty, options.presence_penalty)
        penalties = Penalties.create(1, *weights, options.min_tokens, options.logit_bias)
        for number, row in enumerate(request.rows):
            length, idle = len(row.tokens), self._idle_row
            rows = Rows.start(_one_int(length - request.reply_len), settings, guidance).replace(
                length=_one_int(length - 1),
                prefill_len=_one_int(length),
                reply_len=_one_int(request.reply_len),
                steps=_one_int(request.steps),
            )
            text, tables = np.array(idle.text), np.array(idle.tables)
            text[0, :length] = row.tokens
            row.memory.fill(tables[0])
            saved = request.saved_state[number] if request.saved_state else {}
            state = idle.replace(rows=rows, penalties=penalties, text=text, tables=tables, **saved)
            self._start_row(row.index, state)
            self._references[row.index] = NO_TOKEN

    def set_references(self, by_row: Mapping[int, np.ndarray]) -> None:
        """Sends the references of all rows, which takes no program."""
        for index, tokens in by_row.items():
            self._references[index] = tokens
        # An array that is placed otherwise than the old one would make the programs compile again.
        old: Any = self.state.reference
        new = jax.device_put(self._references.copy(), old.sharding if old.committed else None)
        self.state = self.state.replace(reference=new)

    def save(self, rows: list[int]) -> list[dict[str, Any]]:
        """Waits for these rows' drafting state. With it, a preempted request drafts as before."""
        kept = {"draft_states": self.state.draft_states, "block": self.state.block}
        kept = jax.tree.map(np.array, kept)
        return [jax.tree.map(lambda x, row=row: x[[row]], kept) for row in rows]

    def read_cache(self, row: Row) -> TextStates:
        """Waits for a row's cache, as `[layers, tokens, width]`, from the drafter's entry layer."""
        entries = np.array([table.entries for table in row.memory.tables], np.int32)
        entries = np.pad(entries, ((0, 0), (0, -entries.shape[1] % PAGES_PER_READ)))
        parts = [
            programs.read_pages(self.state.pool, some, self.params.drafter.entry_layer)
            for some in np.hsplit(entries, entries.shape[1] // PAGES_PER_READ)
        ]
        keys, values, states = (np.concatenate(x, axis=1) for x in zip(*parts, strict=True))
        cache_dtype, dtype = self.params.module.cache_dtype, self.params.module.dtype
        return TextStates(keys.view(cache_dtype), values.view(cache_dtype), states.view(dtype))

    # Units of the cache: one page of a group, or one slot of recurrent state.

    def read_unit(self, group: int, unit: int) -> list[Any]:
        """Copies it on the device, as it will be once the launched steps have run."""
        store, shapes = self._units[group]
        return programs.read_unit(self.state.pool[store], np.int32(unit), shapes[0].shape[0])

    def write_unit(self, group: int, unit: int, contents: np.ndarray) -> None:
        """`contents` holds the bytes of the arrays from `read_unit`, one after another."""
        store, shapes = self._units[group]
        ends = np.cumsum([shape.size * shape.dtype.itemsize for shape in shapes])
        parts = [
            part.view(shape.dtype).reshape(shape.shape)
            for part, shape in zip(np.split(contents, ends[:-1]), shapes, strict=True)
        ]
        sharding = self.params.mesh and self.params.sharding_of(*PAGE_AXES)
        written = programs.write_unit(self.state.pool[store], np.int32(unit), parts, sharding)
        self.state = self.state.replace(pool=self.state.pool | {store: written})

    def warm_up_units(self) -> None:
        """Compiles the two programs above. No unit may be in use or published."""
        for group, size in enumerate(self.unit_bytes):
            self.write_unit(group, 0, np.zeros(size, np.uint8))
            jax.block_until_ready(self.read_unit(group, 0))

    @functools.cached_property
    def unit_bytes(self) -> list[int]:
        """For each group."""
        return [sum(s.size * s.dtype.itemsize for s in shapes) for _, shapes in self._units]

    @functools.cached_property
    def _units(self) -> list[tuple[str, list[jax.ShapeDtypeStruct]]]:
        """Each group's store, and the shapes of a unit. They leave out the layers of a page that
        the group does not use, which could hold another caller's keys."""
        units = []
        for name, spec in self.params.cache_spec.stores.items():
            arrays = jax.tree.leaves(spec.shapes(1, 0, None))
            for group in range(len(spec.groups)):
                layers = arrays[0].shape[0]
                if isinstance(spec, PageSpec):
                    layers = 1 + max(at for g, at in spec.grouping.places if g == group)
                shapes = [jax.ShapeDtypeStruct((layers, *x.shape[2:]), x.dtype) for x in arrays]
                units.append((name, shapes))
        return units

    # Steps.

    def draft(self, plan: Plan, rows: list[int], size: int, features: Features) -> Draft:
        return self._launch(self.calls.draft(plan, rows, size, features))

    def verify(self, step: Step, grammar_drafts: DraftsByRequest) -> Emitted:
        """The results have a line for each row of the step's decoding requests, in order."""
        return self._launch(self.calls.verify(step, grammar_drafts))

    def burst(self, step: Step, plan: Plan, burst_plan: BurstPlan) -> list[History]:
        """Waits for a burst of the step's only request, and returns what each of its steps did."""
        [(request, count)] = step.decoding.items()
        call = self.calls.burst(request.rows, count, bool(step.masks_of(request)), plan, burst_plan)
        taken, history = jax.tree.map(np.asarray, self._launch(call))
        arrays, structure = jax.tree.flatten(history)
        return [jax.tree.unflatten(structure, [x[at] for x in arrays]) for at in range(taken)]

    @staticmethod
    def has_finished(emitted: Emitted) -> bool:
        return emitted.count.is_ready()

    @staticmethod
    def wait_for(emitted: Emitted) -> None:
        jax.block_until_ready(emitted.count)

    @staticmethod
    def fetch(results: Any, part: Any = ...) -> Any:
        """Waits for a pytree of results, and returns this part of each array, on the host."""
        return jax.tree.map(lambda array: np.asarray(array)[part], results)

    @staticmethod
    def fetch_as_lists(emitted: Emitted) -> Emitted:
        """The log-probabilities are left as they are, since few requests ask for them."""
        kept = (emitted.logprobs, emitted.prompt_logprobs)
        return Emitted(
            *(x if x is kept[0] or x is kept[1] else np.asarray(x).tolist() for x in emitted)
        )

    # Compiling.

    def warm_up(self, calls: list[Call], burst_thread: Executor | None) -> Iterator[None]:
        """Compiles and runs the programs of these idle calls. Yields as it goes."""
        self._start_row(NO_ROW, self._idle_row)
        first = _without_bursts(calls) if burst_thread else calls
        yield from self.compiler.compile_all(first, self.state)
        for call in first:
            if call.program not in self.compiler.launched:
                jax.block_until_ready(self._launch(call))
        for call in calls:
            if burst_thread and not self.compiler.is_compiled(call.program):
                compilation = self.compiler.compile_in_background([call], self.state, burst_thread)
                compilation.add_done_callback(_log_any_error)

    def compile_in_background(self, plan: Plan) -> Future | None:
        """Returns None if a request with this plan can run already."""
        calls = self.calls.idle_calls(plan)
        if all(self.compiler.is_compiled(call.program) for call in _without_bursts(calls)):
            return None
        return self.compiler.compile_in_background(calls, self.state)

    def _launch(self, call: Call) -> Any:
        self.state, results = self.compiler.run(call, self.state)
        return results

    def _start_row(self, index: int, row: DecodeState) -> None:
        self.state = programs.start_row(self.compiler.params, self.state, _one_int(index), row)

    def _idle_state(self, rows: int) -> DecodeState:
        """A state on the host, with no pool."""
        table_len = self.sizes.table_len
        state = DecodeState.idle(self.params, {}, rows, table_len, MAX_DRAFT_LEN)
        return state.replace(penalties=Penalties.create(rows), reference=no_references(rows))


def _without_bursts(calls: list[Call]) -> list[Call]:
    """Single steps do a burst's work for as long as its program is missing."""
    return [call for call in calls if call.program.function is not programs.burst]


def _log_any_error(compilation: Future) -> None:
    if not compilation.cancelled() and (error := compilation.exception()):
        log.error("A burst did not compile, so replies take single steps", exc_info=error)


def _one_int(value: int) -> Any:
    return np.array([value], np.int32)


def _settings(request: Request, vocab_size: int) -> Settings:
    options = request.options
    drafts_are_sampled = request.policy.plan.layout != "tree" and not request.grammar
    bound = DEFAULT_ENTROPY_BOUND if options.entropy_bound is None else options.entropy_bound
    return Settings.create(
        1,
        max_new_tokens=request.max_reply_len,
        temperature=options.temperature,
        top_k=min(max(options.top_k or 0, 0), vocab_size),
        top_p=options.top_p or 1.0,
        seed=request.seed,
        rejection=options.verify == "rejection" and drafts_are_sampled,
        ar_mix=options.ar_mix,
        logprobs=options.logprobs is not None,
        entropy_bound=min(bound, 1e30),
        max_passes=min(options.max_passes or NO_LIMIT, NO_LIMIT),
        min_p=options.min_p,
        ignore_eos=options.ignore_eos,
        prompt_logprobs=options.prompt_logprobs is not None,
    )
