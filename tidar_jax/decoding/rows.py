"""Moves rows of keys and values between caches.

These compile for one array and are called for each. A cache's arrays all have one shape, so every
pair of buckets costs one tiny program, and not one that grows with the model's depth.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tidar_jax.model.params import Params

Layers = Any
"""A cache's `layers`."""
Shape = tuple[int, int]
"""A cache's rows and capacity."""


def insert(params: Params, layers: Layers, row: int, single: Layers) -> Layers:
    """Puts a cache of one row, of any capacity, in place. `layers` is donated."""
    where = params.cache_sharding(len(jax.tree.leaves(layers)[0]))
    compiled = _jit(_insert, where, donate_argnums=0)
    return jax.tree.map(lambda old, new: compiled(old, row, new), layers, single)


def select(params: Params, layers: Layers, rows: Sequence[int], capacity: int) -> Layers:
    """A copy of these rows, cut or padded to a capacity."""
    compiled = _jit(_select, params.cache_sharding(len(rows)), static_argnums=2)
    index = np.array(rows, np.int32)
    return jax.tree.map(lambda old: compiled(old, index, capacity), layers)


def compile_between(params: Params, first: Shape, second: Shape) -> None:
    """Compiles every move between caches of these two shapes."""
    for source, target in {(first, second), (second, first)}:
        size = (*source, params.config.kv_heads, params.config.head_dim)
        array = jnp.zeros(size, params.module.cache_dtype, device=params.cache_sharding(source[0]))
        moved = select(params, array, [0] * target[0], target[1])
        if source[0] == 1:
            insert(params, moved, 0, array)


@functools.cache
def _jit(function: Callable, where: Any, **options: Any) -> Callable:
    return jax.jit(function, out_shardings=where, **options)


def _insert(old: Array, row: Array, new: Array) -> Array:
    return jax.lax.dynamic_update_slice(old, new[:, : old.shape[1]], (row, 0, 0, 0))


def _select(old: Array, rows: Array, capacity: int) -> Array:
    kept = old[:, :capacity][rows]
    return jnp.pad(kept, ((0, 0), (0, capacity - kept.shape[1]), (0, 0), (0, 0)))
