"""Benchmarks continuous batching against fixed batches that wait for their longest reply."""

import dataclasses
import functools
import time

import numpy as np

from tidar_jax.bench.laps import with_options
from tidar_jax.bench.results import Chart, Results
from tidar_jax.engine.engine import Engine
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.request import Request
from tidar_jax.engine.timing import quartiles, take_turns

SHORTEST = 8
NOTE = "The prefill is included. A fixed batch takes no new request until its longest reply ends."


def measure(model: Model, requests: list[Request], rows: int, rounds: int) -> Results:
    """The token limits are spaced logarithmically from 8 up to the requests' limit."""
    longest = requests[0].options.max_new_tokens
    limits = np.geomspace(min(SHORTEST, longest), longest, len(requests)).round().astype(int)
    mixed = [
        with_options(r, max_new_tokens=int(limit))
        for r, limit in zip(requests, np.random.default_rng(0).permutation(limits), strict=True)
    ]
    engine = Engine(model, max_rows=rows)
    runners = {
        "fixed batches": functools.partial(_speed, engine, rows),
        "refilling": functools.partial(_speed, engine, len(mixed)),
    }
    speeds = take_turns(runners, [mixed] * rounds)
    table = []
    for name, rounds_speeds in speeds.items():
        low, ratio, high = quartiles(np.divide(rounds_speeds, speeds["fixed batches"]).tolist())
        speed = quartiles(rounds_speeds)[1]
        table.append({"mode": name, "tokens/s": speed, "speed-up": ratio, "quartiles": [low, high]})
    return Results({"results": table}, [Chart("mode", "tokens/s")], NOTE)


def _speed(engine: Engine, at_once: int, requests: list[Request]) -> float:
    tokens, start = 0, time.perf_counter()
    for at in range(0, len(requests), at_once):
        for request in requests[at : at + at_once]:
            engine.submit(dataclasses.replace(request))
        while engine.busy:
            for _, chunk in engine.step():
                if chunk.completion and chunk.completion.error:
                    raise chunk.completion.error
                tokens += len(chunk.token_ids)
    return tokens / (time.perf_counter() - start)
