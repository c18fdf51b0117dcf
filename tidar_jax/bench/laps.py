"""A lap is one timed decode of a batch of requests, with the prefill timed separately."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tidar_jax.bench.results import Table
from tidar_jax.engine.decode import chunks_of
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import over_defaults
from tidar_jax.engine.reply import Completion
from tidar_jax.engine.request import Request
from tidar_jax.engine.shared import shared_engine
from tidar_jax.engine.timing import quartiles
from tidar_jax.text.repetition import repetition


class Lap(NamedTuple):
    completions: list[Completion]
    first_token_seconds: float
    decode_seconds: float
    """The time from the moment that every reply has its first token until the end."""
    plan: str = "-"
    tokens_of_steps: Sequence[int] = ()
    untimed_tokens: int = 0
    """Tokens, other than first tokens, that arrived before `decode_seconds` started counting."""

    @property
    def tokens(self) -> int:
        return sum(len(completion.token_ids[1:]) for completion in self.completions)


def with_options(request: Request, **changes: Any) -> Request:
    options = over_defaults(request.options.model_dump(exclude_unset=True), changes)
    return dataclasses.replace(request, options=options)


def run_lap(model: Model, changes: dict[str, Any], requests: list[Request]) -> Lap:
    """Times one batch. Unless `changes` sets `reuse_cache`, prefix caching and the suffix index are
    off, so that every lap prefills its whole prompts, and drafts nothing from earlier replies."""
    changes = {"reuse_cache": False} | changes
    requests = [with_options(request, **changes) for request in requests]
    start = time.perf_counter()
    engine = shared_engine(model).engine
    engine.scheduler.prompts_first = len(requests) > 1
    first, started, done, counts, untimed = start, set[int](), {}, [], 0
    for index, chunk in chunks_of(model, requests):
        if index in started:
            counts.append(len(chunk.token_ids))
            untimed += len(chunk.token_ids) * (len(started) < len(requests))
        else:
            started.add(index)
            first, untimed = time.perf_counter(), untimed + len(chunk.token_ids[1:])
        done[index] = chunk.completion
    end, engine.scheduler.prompts_first = time.perf_counter(), False

    policy = engine.plans.policy_for(requests[0].options)
    plan = str(policy.plan)
    if not policy.fixed and policy.plan.draft_len > 1:
        plan = f"{policy.plan.layout}, up to {policy.plan.draft_len}"
    completions: Any = [done[index] for index in range(len(requests))]
    return Lap(completions, first - start, end - first, plan, counts, untimed)


def summarise(laps: dict[str, list[Lap]]) -> Table:
    """A row for each runner. Speed and output are compared with the first runner's."""
    baseline = next(iter(laps.values()))
    return [{"mode": name} | _figures(runner_laps, baseline) for name, runner_laps in laps.items()]


def speed(laps: list[Lap]) -> float:
    return sum(lap.tokens - lap.untimed_tokens for lap in laps) / sum(
        lap.decode_seconds for lap in laps
    )


def replies(laps: list[Lap]) -> list[list[int]]:
    return [completion.token_ids for lap in laps for completion in lap.completions]


def _figures(laps: list[Lap], baseline: list[Lap]) -> dict[str, Any]:
    steps = sum(completion.steps for lap in laps for completion in lap.completions)
    pairs = zip(laps, baseline, strict=True)
    ratios = [speed([lap]) / speed([other]) for lap, other in pairs if lap.tokens and other.tokens]
    outputs = replies(laps)
    return {
        "plan": laps[0].plan,
        "tokens_per_step": sum(lap.tokens for lap in laps) / steps if steps else None,
        "tokens/s": speed(laps),
        "speed-up": speed(laps) / speed(baseline) if ratios else None,
        "its_quartiles": quartiles(ratios),
        "first_token_s": quartiles(lap.first_token_seconds for lap in laps)[1],
        "repeated": float(np.mean([repetition(reply) for reply in outputs])),
        "identical": f"{sum(map(list.__eq__, outputs, replies(baseline)))}/{len(outputs)}",
    }
