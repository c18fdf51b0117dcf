"""The static shapes of a decode: its rows and its cache's capacity."""

import jax.numpy as jnp

from tidar_jax.decoding.loop import headroom
from tidar_jax.decoding.state import Plan
from tidar_jax.engine import runtime
from tidar_jax.engine.options import CachePolicy
from tidar_jax.model.params import Params

MIN_CAPACITY = 512
MAX_ROWS_CPU, MAX_ROWS_ACCELERATOR = 32, 256


def bucket(size: int) -> int:
    """The next power of two."""
    return 1 << (size - 1).bit_length()


def capacity_for(params: Params, plan: Plan, policy: CachePolicy, length: int, longest: int) -> int:
    """The cache for a text that has `length` tokens now, and may come to have `longest`."""
    room, context = headroom(params, plan), params.config.context_len
    whole = _round_up(context + room, 64)  # so that most plans share their prefill's program
    if policy == "exact":
        return _round_up(min(longest, context) + room, 8)  # fused attention wants it round
    size = max(MIN_CAPACITY, bucket(length + room))
    return size if policy == "bucketed" and size < context else whole


def slots_in_budget(params: Params) -> int:
    config = params.config
    shape = (1, 1, config.kv_heads, config.head_dim)
    where = params.cache_sharding(1)
    heads = where.shard_shape(shape)[2] if where else config.kv_heads
    numbers = 2 * config.layers * heads * config.head_dim
    return runtime.cache_budget() // (numbers * jnp.dtype(params.module.cache_dtype).itemsize)


def most_rows() -> int:
    return MAX_ROWS_CPU if runtime.on_cpu() else MAX_ROWS_ACCELERATOR


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
