"""Refilling a row as soon as it ends, against batches that wait for their longest reply."""

import functools
import time

import numpy as np

from tidar_jax.bench.laps import run_lap, with_options
from tidar_jax.bench.results import Chart, Results
from tidar_jax.bench.timing import quartiles, take_turns
from tidar_jax.engine.model import Model
from tidar_jax.engine.requests import Request
from tidar_jax.engine.scheduler import Scheduler

SHORTEST = 8
NOTE = "The prefill is included. A fixed batch takes no new request until its longest reply ends."


def measure(model: Model, requests: list[Request], rows: int, rounds: int) -> Results:
    """Token limits are spread from 8 up to the requests' own, evenly in their logarithm."""
    longest = requests[0].options.max_new_tokens
    limits = np.geomspace(min(SHORTEST, longest), longest, len(requests)).round().astype(int)
    mixed = [
        with_options(r, max_new_tokens=int(limit))
        for r, limit in zip(requests, np.random.default_rng(0).permutation(limits), strict=True)
    ]
    runners = {
        "fixed batches": functools.partial(_in_batches, model, rows),
        "refilling": functools.partial(_refilling, model, rows),
    }
    speeds = take_turns(runners, [mixed] * rounds)
    table = []
    for name, own in speeds.items():
        low, ratio, high = quartiles(np.divide(own, speeds["fixed batches"]).tolist())
        speed = quartiles(own)[1]
        table.append({"mode": name, "tokens/s": speed, "speed-up": ratio, "quartiles": [low, high]})
    return Results({"results": table}, [Chart("mode", "tokens/s")], NOTE)


def _in_batches(model: Model, rows: int, requests: list[Request]) -> float:
    tokens, start = 0, time.perf_counter()
    for at in range(0, len(requests), rows):
        lap = run_lap(model, {}, requests[at : at + rows])
        tokens += sum(len(completion.token_ids) for completion in lap.completions)
    return tokens / (time.perf_counter() - start)


def _refilling(model: Model, rows: int, requests: list[Request]) -> float:
    scheduler, tokens, start = Scheduler(model, max_rows=rows), 0, time.perf_counter()
    for index, request in enumerate(requests):
        scheduler.submit(index, request)
    while scheduler.busy:
        tokens += sum(len(chunk.token_ids) for _, chunk in scheduler.advance())
    return tokens / (time.perf_counter() - start)
