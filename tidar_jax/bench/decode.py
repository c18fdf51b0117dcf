"""Benchmarks AR against TiDAR on the same prompts."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from tidar_jax.bench.laps import Lap, replies, run_lap, summarise, with_options
from tidar_jax.bench.results import Chart, Results, Table
from tidar_jax.decoding.logprobs import MAX_TOP
from tidar_jax.decoding.sampling import gumbel
from tidar_jax.decoding.settings import Settings
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.request import Request
from tidar_jax.engine.timing import take_turns

Runners = dict[str, tuple[Model, dict[str, Any]]]
"""Maps a name to a model and its option overrides. The first entry is the baseline."""


def race(runners: Runners, requests: list[Request], batch_size: int) -> dict[str, list[Lap]]:
    batches = [requests[at : at + batch_size] for at in range(0, len(requests), batch_size)]
    laps = {name: functools.partial(run_lap, *runner) for name, runner in runners.items()}
    return take_turns(laps, batches)


def report(
    races: list[tuple[dict[str, Any], dict[str, list[Lap]]]],
    categories: Sequence[str],
    diverged: Table,
) -> Results:
    """Builds the tables and charts. Each race is paired with its settings.

    `categories` has one entry per prompt, or is empty. `diverged` holds the rows returned by
    `differences`.
    """
    tables: dict[str, Table] = {
        "results": [],
        "categories": [],
        "acceptance": [],
        "differences": diverged,
    }
    for settings, laps in races:
        label = "".join(f", {name} {value}" for name, value in settings.items())
        laps = {f"{name}{label}": runner_laps for name, runner_laps in laps.items()}
        tables["results"] += summarise(laps)
        tables["acceptance"] += _histograms(laps)
        prompts_by_lap = [len(lap.completions) for lap in next(iter(laps.values()))]
        if prompts_by_lap == [1] * len(categories):
            tables["categories"] += _by_category(laps, categories)
    charts = [
        Chart("mode", "tokens/s"),
        Chart("category", "speed-up", "mode", "categories"),
        Chart("tokens_in_a_step", "share", "mode", "acceptance"),
    ]
    tables = {name: table for name, table in tables.items() if table}
    return Results(tables, [chart for chart in charts if chart.table in tables])


def differences(model: Model, requests: list[Request], laps: dict[str, list[Lap]]) -> Table:
    """For each reply that differs from the baseline's: the first differing token, and the gap
    between the two candidates' scores. Rounding errors can only explain a gap near zero."""
    (_, baseline), *others = ((name, replies(outputs)) for name, outputs in laps.items())
    table = []
    for name, outputs in others:
        for index, (request, ours, theirs) in enumerate(
            zip(requests, outputs, baseline, strict=True)
        ):
            if ours != theirs:
                at = next(i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
                gap = f"{_gap(model, request, at, theirs[at], ours[at]):.1e}"
                table.append({"mode": name, "prompt": index + 1, "token": at + 1, "gap": gap})
    return table


def _gap(model: Model, request: Request, at: int, *tokens: int) -> float:
    """The score gap between two tokens, in logits, including the request's Gumbel noise.

    It is not finite if either token is outside AR's top twenty.
    """
    again = with_options(request, mode="ar", logprobs=MAX_TOP, max_new_tokens=at + 1)
    [reply] = run_lap(model, {}, [again]).completions
    top, seed = dict((reply.logprobs or [])[-1].top), Settings.create(1, seed=request.seed).seed
    noise = gumbel(jnp.asarray(seed), jnp.array([[at]]), jnp.array(tokens))[0, 0].tolist()
    first, second = (
        top.get(token, -math.inf) + request.options.temperature * token_noise
        for token, token_noise in zip(tokens, noise, strict=True)
    )
    return first - second


def _by_category(laps: dict[str, list[Lap]], categories: Sequence[str]) -> Iterator[dict[str, Any]]:
    for category in dict.fromkeys(categories):
        chosen = [index for index, label in enumerate(categories) if label == category]
        for row in summarise(
            {name: [runner_laps[i] for i in chosen] for name, runner_laps in laps.items()}
        )[1:]:
            kept = ("mode", "tokens_per_step", "speed-up", "first_token_s", "repeated")
            yield {"category": category} | {column: row[column] for column in kept}


def _histograms(laps: dict[str, list[Lap]]) -> Iterator[dict[str, Any]]:
    for name, runner_laps in laps.items():
        counts = Counter(count for lap in runner_laps for count in lap.tokens_of_steps)
        for count in sorted(counts) if max(counts, default=1) > 1 else ():
            yield {"mode": name, "tokens_in_a_step": count, "share": counts[count] / counts.total()}
