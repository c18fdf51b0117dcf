"""AR against TiDAR on the same prompts."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from tidar_jax.bench.laps import Lap, replies, run_lap, summarise, with_options
from tidar_jax.bench.results import Chart, Results, Table
from tidar_jax.bench.timing import take_turns
from tidar_jax.decoding.logprobs import MAX_TOP
from tidar_jax.decoding.sampling import gumbel
from tidar_jax.decoding.settings import Settings
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.requests import Request

Runners = dict[str, tuple[Model, dict[str, Any]]]
"""By name: a model, and the options that it changes. The first is the baseline."""


def race(runners: Runners, requests: list[Request], batch_size: int) -> dict[str, list[Lap]]:
    batches = [requests[at : at + batch_size] for at in range(0, len(requests), batch_size)]
    laps = {name: functools.partial(run_lap, *runner) for name, runner in runners.items()}
    return take_turns(laps, batches)


def report(
    races: list[tuple[dict[str, Any], dict[str, list[Lap]]]],
    categories: Sequence[str],
    parted: Table,
) -> Results:
    """Each race comes with its settings. `categories` has one for each prompt, or is empty.
    `parted` has the rows of `differences`."""
    tables: dict[str, Table] = {
        "results": [],
        "categories": [],
        "acceptance": [],
        "differences": parted,
    }
    for settings, laps in races:
        label = "".join(f", {name} {value}" for name, value in settings.items())
        laps = {f"{name}{label}": own for name, own in laps.items()}
        tables["results"] += summarise(laps)
        tables["acceptance"] += _histograms(laps)
        if len(categories) == len(next(iter(laps.values()))):  # a lap is one prompt
            tables["categories"] += _by_category(laps, categories)
    charts = [
        Chart("mode", "tokens/s"),
        Chart("category", "speed-up", "mode", "categories"),
        Chart("tokens_in_a_step", "share", "mode", "acceptance"),
    ]
    tables = {name: table for name, table in tables.items() if table}
    return Results(tables, [chart for chart in charts if chart.table in tables])


def differences(model: Model, requests: list[Request], laps: dict[str, list[Lap]]) -> Table:
    """Where a reply first parts from the baseline's, and by how much the two tokens' scores differ
    there. Rounding can part them only at a tie."""
    (_, baseline), *others = ((name, replies(own)) for name, own in laps.items())
    table = []
    for name, own in others:
        for index, (request, ours, theirs) in enumerate(zip(requests, own, baseline, strict=True)):
            if ours != theirs:
                at = next(i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
                gap = f"{_gap(model, request, at, theirs[at], ours[at]):.1e}"
                table.append({"mode": name, "prompt": index + 1, "token": at + 1, "gap": gap})
    return table


def _gap(model: Model, request: Request, at: int, *tokens: int) -> float:
    """In logits, with the request's noise. It is not finite if one is outside AR's top twenty."""
    again = with_options(request, mode="ar", logprobs=MAX_TOP, max_new_tokens=at + 1)
    [reply] = run_lap(model, {}, [again]).completions
    top, seed = dict((reply.logprobs or [])[-1].top), Settings.create(1, seed=request.seed).seed
    noise = gumbel(jnp.asarray(seed), jnp.array([[at]]), jnp.array(tokens))[0, 0].tolist()
    first, second = (
        top.get(token, -math.inf) + request.options.temperature * own
        for token, own in zip(tokens, noise, strict=True)
    )
    return first - second


def _by_category(laps: dict[str, list[Lap]], categories: Sequence[str]) -> Iterator[dict[str, Any]]:
    for category in dict.fromkeys(categories):
        chosen = [index for index, own in enumerate(categories) if own == category]
        for row in summarise({name: [own[i] for i in chosen] for name, own in laps.items()})[1:]:
            kept = ("mode", "tokens_per_step", "speed-up", "first_token_s", "repeated")
            yield {"category": category} | {column: row[column] for column in kept}


def _histograms(laps: dict[str, list[Lap]]) -> Iterator[dict[str, Any]]:
    for name, own in laps.items():
        counts = Counter(count for lap in own for count in lap.tokens_of_steps)
        for count in sorted(counts) if max(counts, default=1) > 1 else ():
            yield {"mode": name, "tokens_in_a_step": count, "share": counts[count] / counts.total()}
