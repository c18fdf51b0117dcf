"""The programs that the runner launches. Each takes the decode state, and updates it in place."""

import functools
from typing import Any, NamedTuple

import jax

from tidar_jax.decoding import burst as bursting
from tidar_jax.decoding import diffusion, drafting
from tidar_jax.decoding import step as verifying
from tidar_jax.decoding.emitting import Emitted
from tidar_jax.decoding.settings import Features, Plan
from tidar_jax.decoding.state import DecodeState, Draft, put
from tidar_jax.decoding.work import Shape, Work, with_table_updates
from tidar_jax.model.cache import Pool, TextStates
from tidar_jax.model.cache.pages import PAGE_AXES
from tidar_jax.model.cache.spec import ATTENTION, STATES
from tidar_jax.model.params import Params

COMPILER_OPTIONS = {"xla_allow_excess_precision": False}
"""XLA would skip the rounding to bfloat16 between operations that it fuses. Which ones it fuses
depends on the step's shape, and so would a token's bits."""
_model_program = functools.partial(
    jax.jit, donate_argnames="state", compiler_options=COMPILER_OPTIONS
)


@jax.tree_util.register_static
class _Structure:
    """A pytree's structure that is compared by identity, which is quick."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree


_structure_of = functools.cache(_Structure)


class FlatParams(NamedTuple):
    """The weights as a list. Walking their tree at each call would take 5% of a small step."""

    structure: _Structure
    arrays: list[Any]

    @classmethod
    def of(cls, params: Params) -> "FlatParams":
        arrays, tree = jax.tree.flatten(params)
        return cls(_structure_of(tree), arrays)

    @property
    def params(self) -> Params:
        return jax.tree.unflatten(self.structure.tree, self.arrays)


@functools.partial(jax.jit, donate_argnames="state")
def start_row(flat: FlatParams, state: DecodeState, index: Any, row: DecodeState) -> DecodeState:
    """Copies a state of one row, which has no pool, into the batch."""
    rest = put(state.replace(pool=row.pool), index, row)
    return _keep_sharding(flat.params, rest.replace(pool=state.pool))


@functools.partial(_model_program, static_argnames=("plan", "features"))
def draft(
    flat: FlatParams, state: DecodeState, rows: Any, plan: Plan, features: Features
) -> tuple[DecodeState, Draft]:
    """Makes the drafts that these rows' next step will verify."""
    state, drafts = drafting.draft(flat.params, state, rows, plan, features)
    return _keep_sharding(flat.params, state), drafts


@functools.partial(_model_program, static_argnames="shape")
def verify(
    flat: FlatParams, state: DecodeState, work: Work, shape: Shape
) -> tuple[DecodeState, Emitted]:
    """Runs one forward pass over a step's tokens, then samples, accepts drafts and commits."""
    step: Any = diffusion.step if shape.plan.diffusion else verifying.step
    state, emitted = step(flat.params, state, work, shape)
    return _keep_sharding(flat.params, state), emitted


@functools.partial(_model_program, static_argnames=("shape", "plan"))
def burst(
    flat: FlatParams, state: DecodeState, work: Work, burst_plan: Any, shape: Shape, plan: Plan
) -> Any:
    """Runs `draft` and `verify` in a loop, for the rows of one request."""
    state, work = with_table_updates(state, work), work._replace(table_updates=None)
    return bursting.burst(flat.params, state, work, burst_plan, shape, plan)


@functools.partial(jax.jit, static_argnames="pages")
def empty_pool(params: Params, pages: int) -> Pool:
    return params.empty_pool(pages)


@functools.partial(jax.jit, static_argnames="first_layer")
def read_pages(pool: Pool, entries: Any, first_layer: int) -> TextStates:
    keys, values = pool[ATTENTION].read(entries)
    return TextStates(keys[first_layer:], values[first_layer:], *pool[STATES].read(entries))


@functools.partial(jax.jit, static_argnames="layers")
def read_unit(store: Any, unit: Any, layers: int) -> list[Any]:
    """A copy of one page or slot. Every store's arrays are `[layers, units, ...]`."""
    return [array[:layers, unit] for array in jax.tree.leaves(store)]


@functools.partial(jax.jit, donate_argnames="store", static_argnames="sharding")
def write_unit(store: Any, unit: Any, parts: list[Any], sharding: Any) -> Any:
    """The inverse of `read_unit`."""
    arrays, structure = jax.tree.flatten(store)
    arrays = [
        jax.lax.dynamic_update_slice(array, part[:, None], (0, unit, 0, 0))
        for array, part in zip(arrays, parts, strict=True)
    ]
    arrays = jax.lax.with_sharding_constraint(arrays, sharding) if sharding else arrays
    return jax.tree.unflatten(structure, arrays)


def _keep_sharding(params: Params, state: DecodeState) -> DecodeState:
    """On a mesh, a state with another sharding would make the next program compile again."""
    if params.mesh is None:
        return state
    rest = jax.lax.with_sharding_constraint(state.replace(pool={}), params.sharding_of())
    return rest.replace(
        pool=jax.lax.with_sharding_constraint(state.pool, params.sharding_of(*PAGE_AXES))
    )
