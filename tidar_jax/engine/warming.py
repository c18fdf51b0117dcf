"""Compiles, ahead of the first request, every program that a scheduler can come to need."""

import itertools
from collections.abc import Iterator

import jax
import numpy as np

from tidar_jax.decoding.rows import Shape
from tidar_jax.decoding.state import Plan
from tidar_jax.engine import shapes
from tidar_jax.engine.batch import advance_on_device, idle_state
from tidar_jax.engine.job import read
from tidar_jax.engine.options import CachePolicy, DecodeOptions
from tidar_jax.engine.planning import choice_for, prepare_plans
from tidar_jax.engine.scheduler import Scheduler
from tidar_jax.errors import UsageError
from tidar_jax.model.params import Params
from tidar_jax.progress import progress


def warming(scheduler: Scheduler, options: DecodeOptions) -> Iterator[None]:
    """For requests of any length and settings, with this mode, draft length and cache policy.

    It yields after each program, so that the caller may give up.
    """
    model, params = scheduler.model, scheduler.model.params
    for plan, shape in progress(_programs(scheduler, options), "Warming up", None):
        model.meet(shape)
        layers = params.empty_cache(*shape).layers
        if plan:
            done = advance_on_device(model, layers, idle_state(params, plan, *shape), 0, 1)
        else:
            done = read(params, layers, np.zeros(shape[1], np.int32), 0, 0)
        jax.block_until_ready(done)
        yield


def check_warmable(options: DecodeOptions) -> None:
    if options.cache == "exact":
        raise UsageError("cache: exact compiles for each length, so it cannot be warmed up")


def _programs(scheduler: Scheduler, options: DecodeOptions) -> list[tuple[Plan | None, Shape]]:
    """The plan and shape of each `advance` and, with no plan, of each `prefill`."""
    check_warmable(options)
    model, params = scheduler.model, scheduler.model.params
    # A request for rejection keeps one plan, which may be another than the server's.
    variants = (
        [options]
        if options.mode == "diffusion"
        else [options, options.model_copy(update={"verify": "rejection"})]
    )
    prepare_plans(model, options)
    choices = [choice_for(model, variant) for variant in variants]
    alone = choices[0].best(model, rows=1)
    programs = [(None, (1, size)) for size in _capacities(params, alone, options.cache)]
    steps: list[tuple[Plan | None, Shape]] = []
    for shift in range(shapes.bucket(max(scheduler.max_rows, 2)).bit_length()):
        rows = 1 << shift
        for plan in sorted({choice.best(model, rows) for choice in choices}):
            sizes = _capacities(params, plan, options.cache)
            fitting = [size for size in sizes if rows <= 2 or rows * size <= scheduler.slots]
            steps += zip(itertools.repeat(plan), ((rows, size) for size in fitting))
    return [*programs, *steps]


def _capacities(params: Params, plan: Plan, policy: CachePolicy) -> list[int]:
    lengths = range(1, params.config.context_len + 1)
    return sorted({shapes.capacity_for(params, plan, policy, length, length) for length in lengths})
