"""Measures the step time at several prefix lengths, and counts the programs compiled for them."""

import functools

import jax
import numpy as np

from tidar_jax.bench.laps import run_lap
from tidar_jax.bench.results import Chart, Results
from tidar_jax.bench.timing import compiling, quartiles, take_turns
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.prepare import make_request
from tidar_jax.engine.shared import shared_engine

ROUNDS = 3
NOTE = (
    "The prefixes are random tokens, so this reports the time per step and not per token. The "
    "compile time is that of a cold start only with JAX_ENABLE_COMPILATION_CACHE=false."
)


def measure(model: Model, prefixes: list[int], options: DecodeOptions) -> Results:
    """A prefix is what the cache holds at the first step: the prompt without its last token."""
    model, rng = model.with_config(end_tokens=()), np.random.default_rng(0)
    prompts = [rng.integers(model.params.config.vocab_size, size=size + 1) for size in prefixes]
    batches = [[make_request(model, prompt, options, seed=0)] for prompt in prompts]
    run = functools.partial(run_lap, model, {})
    jax.clear_caches()
    with compiling() as spent:
        for batch in batches:
            run(batch)
    count = len(shared_engine(model).engine.runner.compiler.launched)

    table, laps = [], take_turns({"paged": run}, batches * ROUNDS)["paged"]
    for index, prefix in enumerate(prefixes):
        prefix_laps = laps[index :: len(prefixes)]
        low, ms, high = quartiles(
            1e3 * lap.decode_seconds / max(len(lap.tokens_of_steps), 1) for lap in prefix_laps
        )
        first = quartiles(lap.first_token_seconds for lap in prefix_laps)[1]
        figures = {"ms_per_step": ms, "quartiles": [low, high], "first_token_s": first}
        table.append({"cache": "paged", "prefix": prefix, "plan": prefix_laps[0].plan} | figures)
    compiled = [{"cache": "paged", "steps_compiled": count, "seconds": spent.seconds}]
    return Results(
        {"results": table, "compilations": compiled}, [Chart("prefix", "ms_per_step")], NOTE
    )
