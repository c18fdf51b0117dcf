"""The static shapes of a decode: its rows, its cache capacity and its draft length."""

import math
import warnings

import jax.numpy as jnp

from tidar_jax.decoding.prefill import headroom
from tidar_jax.decoding.step import block_len
from tidar_jax.engine import runtime
from tidar_jax.engine.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.model.params import Params

MIN_CAPACITY = 512
# How many tokens a pass holds before arithmetic, and not reading the weights, sets its cost.
FREE_SLOTS_CPU, FREE_SLOTS_ACCELERATOR = 4, 128
MAX_ROWS_CPU, MAX_ROWS_ACCELERATOR = 32, 256


def bucket(size: int) -> int:
    """The next power of two."""
    return 1 << (size - 1).bit_length()


def capacity_for(params: Params, length: int, draft_len: int) -> int:
    """The smallest cache bucket in which a row of this length can go on."""
    room = headroom(params, draft_len)
    whole_context = 8 * math.ceil((params.config.context_len + room) / 8)
    return min(max(MIN_CAPACITY, bucket(length + room)), whole_context)


def slots_in_budget(params: Params) -> int:
    config = params.config
    numbers = 2 * config.layers * config.kv_heads * config.head_dim
    return runtime.cache_budget() // (numbers * jnp.dtype(params.module.dtype).itemsize)


def rows_for(params: Params, prompts: int, longest_text: int, draft_len: int = 1) -> int:
    """A bucket of rows whose cache fits the memory budget even if every row runs to its limit."""
    fitting = slots_in_budget(params) // capacity_for(params, longest_text, draft_len)
    most = MAX_ROWS_CPU if runtime.on_cpu() else MAX_ROWS_ACCELERATOR
    return min(bucket(prompts), max(bucket(fitting + 1) // 2, 1), most)


def draft_len_for(model: Model, options: DecodeOptions, rows: int) -> int:
    """1 for AR. Else the user's K, or the longest trained one that fits the device's free slots."""
    wanted = model.can_draft or options.draft_len or options.layout
    if options.mode == "ar" or not (options.mode or wanted):
        return 1
    if not model.can_draft:
        warnings.warn(
            "this model is not trained to draft: TiDAR mode is still exact, but slower than AR",
            stacklevel=1,  # one place, so that Python shows it once
        )
    if options.draft_len:
        return options.draft_len
    params = model.params
    mask_cost = 1 - params.drafting.entry_layer / params.config.layers
    free = FREE_SLOTS_CPU if runtime.on_cpu() else FREE_SLOTS_ACCELERATOR
    trained = range(2, params.drafting.draft_len + 1)
    fitting = [k for k in trained if rows * k * (1 + mask_cost * block_len(params, k)) <= free]
    return max(fitting, default=2)
