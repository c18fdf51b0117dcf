"""Measures the prefill and a step at several prefix lengths, and counts the programs compiled."""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from tidar_jax import device
from tidar_jax.bench import peers
from tidar_jax.bench.laps import Lap, run_lap
from tidar_jax.bench.results import Chart, Results, Table
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.prepare import make_request
from tidar_jax.engine.shared import shared_engine
from tidar_jax.engine.timing import compiling, quartiles, take_turns
from tidar_jax.errors import UsageError

ROUNDS = 3
WARM_UP_TOKENS = 64
OURS = "ours"
NOTE = (
    "The prefixes are random tokens, so this reports the time per step and not per token. Each is "
    "prefilled once. Speed kept is a step's speed over that at the first prefix. The compile time "
    "is that of a cold start only with JAX_ENABLE_COMPILATION_CACHE=false."
)


def measure(
    model: Model,
    prefixes: list[int],
    options: DecodeOptions,
    against: Sequence[str],
    sources: peers.Sources,
) -> Results:
    """A prefix is what the cache holds at the first step: the prompt without its last token."""
    if options.longest_reply < 2 or max(prefixes) + 3 > model.params.config.context_len:
        raise UsageError(
            "timing a step takes a reply of two tokens; raise --max-new-tokens, or shorten --prefix"
        )
    model, rng = model.with_config(end_tokens=()), np.random.default_rng(0)
    texts: dict[tuple[str, int], np.ndarray] = {}

    def random_tokens(count: int) -> np.ndarray:
        return rng.integers(model.params.config.vocab_size, size=count)

    def lap(runner: peers.Runner, text: np.ndarray) -> Lap:
        """Another last token each time keeps a lap from drafting an earlier one's reply."""
        return runner([make_request(model, np.append(text, random_tokens(1)), options, seed=0)])

    def prefill(name: str, size: int) -> Lap:
        texts[name, size] = random_tokens(size)
        return lap(runners[name], texts[name, size])

    ours = functools.partial(run_lap, model, {"reuse_cache": True})
    with tempfile.TemporaryDirectory() as folder:
        others = _peers(model, against, sources, Path(folder), max(prefixes), options)
        runners = {OURS: ours} | others
        cold = {name: functools.partial(prefill, name) for name in runners}
        jax.clear_caches()
        with compiling() as spent:
            # A lap that compiles is repeated, so short ones go first.
            take_turns(cold, [min(max(prefixes), WARM_UP_TOKENS)])
            prefills = take_turns(cold, prefixes)
    count = len(shared_engine(model).engine.runner.compiler.launched)
    # Our steps are timed again, in turn, from the cached prefixes.
    steps = prefills | take_turns({OURS: lambda n: lap(ours, texts[OURS, n])}, prefixes * ROUNDS)

    table = [row for name in runners for row in _rows(name, prefixes, prefills[name], steps[name])]
    for index, row in enumerate(table if others else ()):
        our_row = table[index % len(prefixes)]
        row["our_prefill_over_it"] = row["first_token_s"] / our_row["first_token_s"]
    tables = {
        "results": table,
        "compilations": [{"steps_compiled": count, "seconds": spent.seconds}],
    }
    return Results(tables, [Chart("prefix", "ms_per_step", "engine")], NOTE)


def _peers(
    model: Model,
    names: Sequence[str],
    sources: peers.Sources,
    folder: Path,
    longest_prefix: int,
    options: DecodeOptions,
) -> dict[str, peers.Runner]:
    if names and not device.current().is_host:
        raise UsageError("the peers run on the CPU, and so must we: set JAX_PLATFORMS=cpu")
    runners: dict[str, peers.Runner] = {}
    context_len = longest_prefix + 1 + options.max_new_tokens
    try:
        for name in names:
            runners |= peers.llama_cpp_runners(name, model, sources, folder, context_len, 1)
    except ImportError:
        raise UsageError("--against needs llama.cpp: pip install llama-cpp-python") from None
    return runners


def _rows(engine: str, prefixes: list[int], prefills: list[Lap], steps: list[Lap]) -> Table:
    """`steps` has one or more rounds of laps, each with a lap for each prefix."""
    table: Table = []
    for index, (prefix, prefill) in enumerate(zip(prefixes, prefills, strict=True)):
        low, ms, high = quartiles(
            1e3 * lap.decode_seconds / max(len(lap.tokens_of_steps) or lap.tokens, 1)
            for lap in steps[index :: len(prefixes)]
        )
        table.append(
            {
                "engine": engine,
                "prefix": prefix,
                "plan": prefill.plan,
                "ms_per_step": ms,
                "quartiles": [low, high],
                "speed_kept": table[0]["ms_per_step"] / ms if table else 1.0,
                "first_token_s": prefill.first_token_seconds,
                "prefill_tokens/s": (prefix + 1) / prefill.first_token_seconds,
            }
        )
    return table
