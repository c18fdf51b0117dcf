"""AR against TiDAR on the same prompts, one at a time, with compilation and prefill left out."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from tidar_jax.bench.timing import take_turns
from tidar_jax.decoding.loop import HISTORY
from tidar_jax.engine import plan
from tidar_jax.engine.batch import Batch
from tidar_jax.engine.job import Job
from tidar_jax.engine.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.reply import Completion
from tidar_jax.engine.requests import Request, make_requests
from tidar_jax.errors import validated
from tidar_jax.text.repetition import repetition


class Lap(NamedTuple):
    completion: Completion
    prefill_seconds: float
    decode_seconds: float


Runner = Callable[[Request], Lap]


def race(
    model: Model, prompts: list[Any], options: DecodeOptions, draft_lens: list[int] | None
) -> dict[str, list[Lap]]:
    runners: dict[str, Runner] = {"AR": functools.partial(run_lap, model, 1)}
    for wanted in draft_lens or [0]:
        tidar = validated(DecodeOptions, {"mode": "tidar", "draft_len": wanted or None})
        draft_len = (plan.fixed_plan(model, tidar) or plan.best_plan(model.params, 1)).draft_len
        runners[f"TiDAR K={draft_len}"] = functools.partial(run_lap, model, draft_len)
    return take_turns(runners, make_requests(model, prompts, options))


def run_lap(model: Model, draft_len: int, request: Request) -> Lap:
    """No cache is reused, so that every runner reads the whole prompt."""
    changes = {"mode": "ar" if draft_len == 1 else "tidar", "draft_len": draft_len}
    options = request.options.model_copy(update=changes | {"reuse_cache": False})
    job = Job(model, 0, dataclasses.replace(request, options=options))
    batch = Batch(model, job.fixed_plan, plan.slots_in_budget(model.params))
    start = time.perf_counter()
    job.prefill(max_chunks=model.params.config.context_len)
    batch.add(job)
    [(_, chunk)] = batch.advance(1)
    prefilled = time.perf_counter()
    while not chunk.completion:
        [(_, chunk)] = batch.advance(HISTORY)
    return Lap(chunk.completion, prefilled - start, time.perf_counter() - prefilled)


def summarise(laps: dict[str, list[Lap]]) -> list[dict[str, Any]]:
    """A row for each runner. Speed and output are compared with the first runner's."""
    rows: list[dict[str, Any]] = []
    baseline = [lap.completion.token_ids for lap in next(iter(laps.values()))]
    for name, own in laps.items():
        replies = [lap.completion.token_ids for lap in own]
        tokens = sum(len(reply[1:]) for reply in replies)  # the first comes from the prefill
        steps = max(sum(lap.completion.steps for lap in own), 1)
        seconds = sum(lap.decode_seconds for lap in own)
        speed = tokens / seconds
        first_speed = rows[0]["tokens/s"] if rows else speed
        rows.append(
            {
                "mode": name,
                "tokens_per_step": tokens / steps,
                "ms_per_step": 1e3 * seconds / steps,
                "tokens/s": speed,
                "speed-up": speed / first_speed if first_speed else 1.0,
                "prefill_s": sum(lap.prefill_seconds for lap in own) / len(own),
                "repeated_4-grams": sum(map(repetition, replies)) / len(replies),
                "identical": f"{sum(map(list.__eq__, replies, baseline))}/{len(replies)}",
            }
        )
    return rows
