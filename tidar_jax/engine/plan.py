"""The static shapes of a decode: its plan, its rows and its cache's capacity."""

import warnings

import jax.numpy as jnp

from tidar_jax.decoding.loop import headroom
from tidar_jax.decoding.state import Plan
from tidar_jax.decoding.step import block_len
from tidar_jax.engine import runtime
from tidar_jax.engine.model import Model
from tidar_jax.engine.options import CachePolicy, DecodeOptions
from tidar_jax.model.params import Params

MIN_CAPACITY = 512
# How many tokens a pass holds before arithmetic, and not reading the weights, sets its cost.
FREE_SLOTS_CPU, FREE_SLOTS_ACCELERATOR = 4, 128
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
    return runtime.cache_budget() // (numbers * jnp.dtype(params.module.dtype).itemsize)


def most_rows() -> int:
    return MAX_ROWS_CPU if runtime.on_cpu() else MAX_ROWS_ACCELERATOR


def fixed_plan(model: Model, options: DecodeOptions) -> Plan | None:
    """The plan that a request must have, or None if its text is the same under any."""
    if options.mode == "diffusion":
        trained = model.params.drafting.draft_len
        return Plan(options.block_len or options.draft_len or trained, diffusion=True)
    wanted = model.can_draft or options.draft_len or options.layout
    if options.mode == "ar" or not (options.mode or wanted):
        return Plan(1)
    if not model.can_draft:
        warnings.warn(
            "this model is not trained to draft: TiDAR mode is still exact, but slower than AR",
            stacklevel=1,  # one place, so that Python shows it once
        )
    if options.draft_len:
        return Plan(options.draft_len)
    if options.verify == "rejection" or options.ar_weight < 1:
        return best_plan(model.params, rows=1)  # its text must not depend on its neighbours
    return None


def best_plan(params: Params, rows: int) -> Plan:
    """The longest trained K that fits the device's free slots."""
    mask_cost = 1 - params.drafting.entry_layer / params.config.layers
    free = FREE_SLOTS_CPU if runtime.on_cpu() else FREE_SLOTS_ACCELERATOR
    trained = range(2, params.drafting.draft_len + 1)
    fitting = [k for k in trained if rows * k * (1 + mask_cost * block_len(params, k)) <= free]
    return Plan(max(fitting, default=2))


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
