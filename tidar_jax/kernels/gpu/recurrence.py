"""The H100's kernel for `recurrence.update_matrices`, which is its reference implementation.

A run is a token that continues from a slot, and the tokens up to the next such one, which must be
its descendants. No run may write a slot that another reads, so they need no order. A program takes
one run and COLUMNS columns of one head's matrix, which stay in its registers from token to token.

There is no room for the matrix of each draft in a tree. So a program also keeps the matrix after
the trunk, the tokens from which all the rest descend, and replays a draft's ancestors from there:

    a - b - c - e       the list   a b c d e
         \\             steps      a b c d c e      d and the second c start from b's matrix
          d

Every step runs the same instructions, so a token's result is the same bits in any pass.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from tidar_jax.kernels.gpu.attention_blocks import ENOUGH_PROGRAMS
from tidar_jax.kernels.gpu.attention_softmax import launch, load_as, program_index, store
from tidar_jax.kernels.gpu.recurrence_check import COLUMNS, TILE_ROWS
from tidar_jax.kernels.recurrence import Recurrence, Updates, Walk

NAME = "tidar_recurrence"


class _Work(NamedTuple):
    runs: Any
    """`[1]`: the number of runs."""
    roots: Any
    """Each run's first token."""
    parent: Any
    """With one more entry, of -1, which ends the last run."""
    in_trunk: Any
    source: Any
    target: Any


class _Step(NamedTuple):
    """What a program holds before a step."""

    token: Array
    """The next token whose output is wanted, or -1 after the run."""
    applied: Array
    """The token that the step applies: that one, or one of its ancestors."""
    updates: Updates
    """The applied token's. They are read a step ahead, which hides the wait for them."""
    matrix: Array
    trunk_end: Array
    trunk_matrix: Array


@functools.partial(jax.jit, static_argnums=0)  # all layers share one trace and lowering
def update_matrices(
    recurrence: Recurrence, updates: Updates, walk: Walk, matrices: Array, layer: Any
) -> tuple[Array, Array]:
    """A `recurrence.UpdateMatrices`."""
    programs = recurrence.heads * recurrence.value_dim // COLUMNS
    stride = min(len(walk.used), pl.cdiv(ENOUGH_PROGRAMS, programs))
    in_place = jax.new_ref(matrices)
    outputs = launch(
        functools.partial(_program, recurrence, stride),
        NAME,
        slices=1,
        programs=stride * programs,
        out_type=jax.ShapeDtypeStruct(updates.values.shape, jnp.float32),
    )(updates, _work(walk), jnp.reshape(layer, 1), in_place)
    return outputs, jax.freeze(in_place)


def bytes_moved(name: str, recurrence: Recurrence, tokens: int) -> int | None:
    """The same as `convolution.bytes_moved`."""
    if NAME not in name:
        return None
    heads, key_dim, value_dim = recurrence.heads, recurrence.key_dim, recurrence.value_dim
    each_token = 2 * (recurrence.key_heads * key_dim + heads * (value_dim + 1))
    return 4 * (tokens * each_token + (tokens > 0) * 2 * heads * key_dim * value_dim)


def _work(walk: Walk) -> _Work:
    count = len(walk.used)
    token, is_root = jnp.arange(count), walk.used & (walk.parent < 0)
    run = jnp.where(is_root, jnp.cumsum(is_root) - 1, count + token)
    roots = jnp.zeros_like(token).at[run].set(token, mode="drop", unique_indices=True)
    parent = jnp.append(jnp.where(walk.used, walk.parent, -1), -1)
    earliest_needed = jax.lax.cummin(jnp.where(parent < 0, count, parent)[1:], reverse=True)
    in_trunk = (earliest_needed >= token).astype(jnp.int32)
    return _Work(is_root.sum(keepdims=True), roots, parent, in_trunk, walk.source, walk.target)


def _program(
    recurrence: Recurrence,
    stride: int,
    updates: Updates,
    work: _Work,
    layer: Any,
    matrices: Any,
    outputs: Any,
) -> None:
    heads, key_heads, key_dim = recurrence.heads, recurrence.key_heads, recurrence.key_dim
    first_run, head, part = program_index(heads, recurrence.value_dim // COLUMNS)
    columns, slots = pl.ds(part * COLUMNS, COLUMNS), matrices.shape[1]
    if recurrence.tiled_heads:
        key_head = jax.lax.rem(head, key_heads)
    else:
        key_head = jax.lax.div(head * key_heads, heads)

    def in_slot(slot: Array) -> Any:
        return matrices.at[layer[0], slot, pl.ds(head * key_dim, key_dim), columns]

    def read(token: Array) -> Updates:
        return Updates(
            load_as(updates.queries.at[token, key_head], _layout().reduce(1)),
            load_as(updates.keys.at[token, key_head], _layout().reduce(1)),
            load_as(updates.values.at[token, head, columns], _layout().reduce(0)),
            updates.decay[token, head],
            updates.strength[token, head],
            None if updates.skip is None else updates.skip[head],
        )

    def one_step(step: _Step) -> _Step:
        arrives = step.applied == step.token
        extends_trunk = arrives & (work.in_trunk[step.token] > 0)
        trunk_end = jnp.where(extends_trunk, step.token, step.trunk_end)
        token = jnp.where(arrives, step.token + 1, step.token)
        parent = work.parent[token]
        turns_back = arrives & (parent != step.token)
        held = jnp.where(turns_back, trunk_end, step.applied)
        following = _child_towards(work.parent, held, jnp.where(parent < 0, step.token, token))
        next_updates = read(following)

        matrix, output = _apply(recurrence, step.matrix, step.updates)

        @pl.when(arrives)
        def _() -> None:
            store(outputs.at[step.token, head, columns], output)
            target = work.target[step.token]
            pl.when(target < slots)(lambda: store(in_slot(target), matrix))

        trunk_matrix = jnp.where(extends_trunk, matrix, step.trunk_matrix)
        matrix = jnp.where(turns_back, trunk_matrix, matrix)
        token = jnp.where(parent < 0, -1, token)
        return _Step(token, following, next_updates, matrix, trunk_end, trunk_matrix)

    @pl.loop(0, jax.lax.div(work.runs[0] - first_run + stride - 1, stride))
    def one_run(turn: Array) -> None:
        root = work.roots[first_run + turn * stride]
        source = work.source[root]
        matrix = jax.lax.cond(
            source < slots,
            lambda: load_as(in_slot(source), _layout()),
            lambda: plgpu.layout_cast(jnp.zeros((key_dim, COLUMNS), jnp.float32), _layout()),
        )
        first = _Step(root, root, read(root), matrix, root, matrix)
        jax.lax.while_loop(lambda step: step.token >= 0, one_step, first)


def _child_towards(parents: Any, ancestor: Array, token: Array) -> Array:
    """The first token after `ancestor` on the path to `token`."""
    return jax.lax.while_loop(
        lambda pair: pair[1] > ancestor,
        lambda pair: (pair[1], parents[pair[1]]),
        (token, parents[token]),
    )[0]


def _apply(recurrence: Recurrence, matrix: Array, updates: Updates) -> tuple[Array, Array]:
    """Returns the matrix after a token, and the token's output."""

    def spread(vector: Array, axis: int) -> Array:
        return plgpu.layout_cast(jax.lax.broadcast_in_dim(vector, matrix.shape, (axis,)), _layout())

    query, key, value = spread(updates.queries, 0), spread(updates.keys, 0), updates.values
    matrix *= updates.decay
    if recurrence.rule == "delta":
        value -= (key * matrix).sum(0)
    matrix += key * spread(updates.strength * value, 1)
    output = (query * matrix).sum(0)
    return matrix, output if updates.skip is None else output + updates.skip * updates.values


def _layout() -> Any:
    """Each warp has 8 whole columns, a sector of memory wide, so no sum passes between warps."""
    tiling = plgpu.Tiling(((TILE_ROWS, COLUMNS), (8,), (4,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-4, -2), vector_dim=-1)
