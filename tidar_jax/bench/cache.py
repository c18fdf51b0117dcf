"""The three cache policies: their speed over prefixes of many lengths, and what they compile."""

import dataclasses
import functools
from typing import get_args

import jax
import numpy as np

from tidar_jax.bench.laps import run_lap
from tidar_jax.bench.results import Chart, Results
from tidar_jax.bench.timing import compiling, quartiles, take_turns
from tidar_jax.engine.model import Model
from tidar_jax.engine.options import CachePolicy, DecodeOptions
from tidar_jax.engine.requests import make_request

ROUNDS = 3
NOTE = (
    "The prefixes are random tokens, so steps are timed and not tokens. The seconds are those of "
    "a first compilation only with JAX_ENABLE_COMPILATION_CACHE=false."
)


def measure(model: Model, prefixes: list[int], options: DecodeOptions) -> Results:
    """A prefix is what the cache holds at the first step: all of a prompt but its last token."""
    model, rng = model.with_config(end_tokens=()), np.random.default_rng(0)
    prompts = [rng.integers(model.params.config.vocab_size, size=size + 1) for size in prefixes]
    batches = [[make_request(model, prompt, options, seed=0)] for prompt in prompts]
    runners = {p: functools.partial(run_lap, model, {"cache": p}) for p in get_args(CachePolicy)}
    run_lap(model, {"max_new_tokens": 1}, batches[0])  # measures the step costs, if it has to

    compiled = []
    for policy in runners:
        jax.clear_caches()
        fresh = dataclasses.replace(model)
        with compiling() as spent:
            for batch in batches:
                run_lap(fresh, {"cache": policy}, batch)
        compiled.append(
            {"cache": policy, "steps_compiled": len(fresh.compiled), "seconds": spent.seconds}
        )

    table = []
    for policy, laps in take_turns(runners, batches * ROUNDS).items():
        for index, prefix in enumerate(prefixes):
            own = laps[index :: len(prefixes)]
            low, ms, high = quartiles(
                1e3 * lap.decode_seconds / max(len(lap.tokens_of_steps), 1) for lap in own
            )
            first = quartiles(lap.first_token_seconds for lap in own)[1]
            figures = {"ms_per_step": ms, "quartiles": [low, high], "first_token_s": first}
            table.append({"cache": policy, "prefix": prefix, "plan": own[0].plan} | figures)
    tables = {"results": table, "compilations": compiled}
    return Results(tables, [Chart("prefix", "ms_per_step", "cache")], NOTE)
