"""What runs a decode state: `insert` a prefilled row, `advance` all rows, `resize` the batch."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool

from tidar_jax.decoding.state import DecodeState
from tidar_jax.decoding.step import step, step_len
from tidar_jax.model.params import Params


@functools.partial(jax.jit, donate_argnames="state")
def insert(state: DecodeState, row: ArrayLike, prefilled: DecodeState) -> DecodeState:
    """Puts prefilled rows in place from `row` on. Their capacity may be the smaller."""
    return jax.tree.map(
        lambda old, new: jax.lax.dynamic_update_slice(old, new, (row, *[0] * (old.ndim - 1))),
        state,
        prefilled,
    )


@functools.partial(jax.jit, donate_argnames="state")
def advance(
    params: Params, state: DecodeState, max_steps: ArrayLike, min_active: ArrayLike = 1
) -> DecodeState:
    """Takes steps on the device, with the cache updated in place.

    It returns after `max_steps`, once fewer than `min_active` rows are left, or when a row has no
    room for another step.
    """

    def go_on(carry: tuple[Array, DecodeState]) -> Array:
        taken, state = carry
        wanted = (taken < max_steps) & (state.active.sum() >= min_active)
        return wanted & ~out_of_room(params, state)

    def take_step(carry: tuple[Array, DecodeState]) -> tuple[Array, DecodeState]:
        return carry[0] + 1, step(params, carry[1])

    return jax.lax.while_loop(go_on, take_step, (jnp.int32(0), state))[1]


def out_of_room(params: Params, state: DecodeState) -> Bool[Array, ""]:
    needed = state.cache.length + step_len(params, state.draft_len) + 1
    return (state.active & (needed > state.capacity)).any()


@functools.partial(jax.jit, static_argnames=("batch", "capacity"))
def resize(state: DecodeState, batch: int, capacity: int) -> DecodeState:
    """A copy with more rows, all inactive, or with more slots."""

    def pad(array: Array, *sizes: int) -> Array:
        shape = (*sizes, *array.shape[len(sizes) :])
        return jnp.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])

    tokens, step_of_token, layers = jax.tree.map(
        lambda array: pad(array, len(array), capacity),
        (state.tokens, state.step_of_token, state.cache.layers),
    )
    cache = state.cache.replace(layers=layers)
    longer = state.replace(tokens=tokens, step_of_token=step_of_token, cache=cache)
    return jax.tree.map(lambda array: pad(array, batch), longer)
