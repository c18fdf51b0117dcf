"""A lap: some requests decoded together, with the prefill timed apart."""

import dataclasses
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tidar_jax.bench.results import Table
from tidar_jax.bench.timing import quartiles
from tidar_jax.decoding.loop import HISTORY
from tidar_jax.engine import shapes
from tidar_jax.engine.batch import Batch
from tidar_jax.engine.job import Job
from tidar_jax.engine.model import Model
from tidar_jax.engine.options import over_defaults
from tidar_jax.engine.reply import Completion
from tidar_jax.engine.requests import Request
from tidar_jax.text.repetition import repetition


class Lap(NamedTuple):
    completions: list[Completion]
    first_token_seconds: float
    decode_seconds: float
    """From the first token on."""
    plan: str = "-"
    tokens_of_steps: Sequence[int] = ()

    @property
    def tokens(self) -> int:
        return sum(len(completion.token_ids[1:]) for completion in self.completions)


def with_options(request: Request, **changes: Any) -> Request:
    options = over_defaults(request.options.model_dump(exclude_unset=True), changes)
    return dataclasses.replace(request, options=options)


def run_lap(model: Model, changes: dict[str, Any], requests: list[Request]) -> Lap:
    """No cache is reused, so that every lap reads its whole prompts."""
    requests = [with_options(request, **changes, reuse_cache=False) for request in requests]
    jobs = [Job(model, index, request) for index, request in enumerate(requests)]
    batch = Batch(model, jobs[0].choice, shapes.slots_in_budget(model.params))
    start = time.perf_counter()
    for job in jobs:
        job.prefill(max_chunks=model.params.config.context_len)
        batch.add(job)
    plan, chunks = batch.state.plan, batch.advance(1)
    first = time.perf_counter()
    while batch.jobs:
        chunks += batch.advance(HISTORY)
    end = time.perf_counter()

    done = {key: chunk.completion for key, chunk in chunks if chunk.completion}
    counts = [count for job in jobs for count in Counter(job.reply.steps[1:]).values()]
    return Lap([done[job.key] for job in jobs], first - start, end - first, str(plan), counts)


def summarise(laps: dict[str, list[Lap]]) -> Table:
    """A row for each runner. Speed and output are compared with the first runner's."""
    baseline = next(iter(laps.values()))
    return [{"mode": name} | _figures(own, baseline) for name, own in laps.items()]


def speed(laps: list[Lap]) -> float:
    return sum(lap.tokens for lap in laps) / sum(lap.decode_seconds for lap in laps)


def replies(laps: list[Lap]) -> list[list[int]]:
    return [completion.token_ids for lap in laps for completion in lap.completions]


def _figures(laps: list[Lap], baseline: list[Lap]) -> dict[str, Any]:
    steps = sum(completion.steps for lap in laps for completion in lap.completions)
    pairs = zip(laps, baseline, strict=True)
    ratios = [speed([own]) / speed([other]) for own, other in pairs if own.tokens and other.tokens]
    own = replies(laps)
    return {
        "plan": laps[0].plan,
        "tokens_per_step": sum(lap.tokens for lap in laps) / steps if steps else None,
        "tokens/s": speed(laps),
        "speed-up": speed(laps) / speed(baseline) if ratios else None,
        "its_quartiles": quartiles(ratios),
        "first_token_s": quartiles(lap.first_token_seconds for lap in laps)[1],
        "repeated": float(np.mean([repetition(reply) for reply in own])),
        "identical": f"{sum(map(list.__eq__, own, replies(baseline)))}/{len(own)}",
    }
