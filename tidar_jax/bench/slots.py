"""The time of a step against its token count. TiDAR lives on the tokens that come free."""

import functools
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array
from tqdm import trange

from tidar_jax.engine import plan
from tidar_jax.engine.model import Model
from tidar_jax.errors import UsageError
from tidar_jax.model import layout as layouts
from tidar_jax.model.cache import Cache
from tidar_jax.model.params import Params

PREFIX_LEN, MAX_TOKENS = 64, 1024
ROUNDS, STEPS_A_ROUND = 15, 8


def measure(model: Model, token_counts: list[int]) -> list[dict[str, Any]]:
    """Full-depth passes with logits for every token, after a short prefix."""
    params, counts = model.params, sorted({1, *token_counts})
    if counts[-1] > MAX_TOKENS:
        raise UsageError(f"--tokens goes up to {MAX_TOKENS}")
    cache = params.empty_cache(1, max(plan.MIN_CAPACITY, PREFIX_LEN + counts[-1]))
    cache = cache.replace(length=cache.length + PREFIX_LEN)
    times: dict[int, list[float]] = {count: [] for count in counts}
    for _ in trange(1 + ROUNDS, desc="Timing"):
        for count in counts:
            start = time.perf_counter()
            cache, _ = jax.block_until_ready(_steps(params, cache, count))
            times[count].append((time.perf_counter() - start) * 1e3 / STEPS_A_ROUND)

    rows = []
    for count in counts:
        # The first round compiles.
        low, median, high = statistics.quantiles(times[count][1:])
        ratio = statistics.median(
            a / b for a, b in zip(times[count][1:], times[1][1:], strict=True)
        )
        spread = f"{low:.2f}-{high:.2f}"
        rows.append({"tokens": count, "ms": median, "quartiles": spread, "times_one_token": ratio})
    return rows


@functools.partial(jax.jit, static_argnames="count", donate_argnames="cache")
def _steps(params: Params, cache: Cache, count: int) -> tuple[Cache, Array]:
    def step(_: Array, carry: tuple[Cache, Array]) -> tuple[Cache | None, Array]:
        cache, tokens = carry
        output = params.forward(tokens, layouts.causal(cache.length, count), cache)
        return output.cache, params.logits(output.hidden).argmax(-1)

    return jax.lax.fori_loop(0, STEPS_A_ROUND, step, (cache, jnp.zeros((1, count), jnp.int32)))
