"""The time of a step against its token count. TiDAR lives on the tokens that come free."""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array

from tidar_jax.bench.results import Chart, Results
from tidar_jax.bench.timing import quartiles, take_turns
from tidar_jax.decoding.sampling import sample
from tidar_jax.decoding.state import Settings
from tidar_jax.engine import costs, shapes
from tidar_jax.engine.model import Model
from tidar_jax.errors import UsageError
from tidar_jax.kernels.matmul import project
from tidar_jax.model.params import Params

MAX_TOKENS, ROUNDS, PASSES = 1024, 9, 4
NOTE = (
    "Milliseconds. A step is a greedy pass with logits for every token. Its MLP and head are timed "
    "alone, and attention is the rest. Sampling at a temperature, with top-p, comes on top."
)


def measure(model: Model, token_counts: list[int], prefixes: list[int]) -> Results:
    params, counts = model.params, sorted({1, *token_counts})
    if counts[-1] > MAX_TOKENS or max(prefixes) > params.config.context_len:
        raise UsageError(f"--tokens goes up to {MAX_TOKENS}, and --prefix to the model's context")
    # Ones, since memory that was never written reads as a single page of zeros.
    empty = params.empty_cache(1, shapes.bucket(max(prefixes) + counts[-1]))
    cache = jax.tree.map(jnp.ones_like, empty)

    def step(prefix: int, count: int, _: int) -> float:
        nonlocal cache
        cache = cache.replace(length=jnp.full(1, prefix, jnp.int32))
        cache, ms = costs.time_passes(params, cache, count, PASSES)
        return ms

    runners: dict[Any, Callable[[int], float]] = {"read": lambda _: read_ms(params)}
    for count in counts:
        runners |= {(prefix, count): functools.partial(step, prefix, count) for prefix in prefixes}
        for part in (_mlp, _head, _sampling):
            runners[part, count] = functools.partial(_part_ms, params, part, count)
    times = take_turns(runners, range(ROUNDS))
    median = {name: quartiles(own)[1] for name, own in times.items()}
    table = [
        {
            "prefix": prefix,
            "tokens": count,
            "step": median[prefix, count],
            "quartiles": quartiles(times[prefix, count])[::2],
            "times_one_token": quartiles(
                np.divide(times[prefix, count], times[prefix, 1]).tolist()
            )[1],
            "attention": median[prefix, count] - median[_mlp, count] - median[_head, count],
            **{part.__name__[1:]: median[part, count] for part in (_mlp, _head, _sampling)},
            "reading_the_weights": median["read"],
        }
        for prefix, count in itertools.product(prefixes, counts)
    ]
    return Results({"results": table}, [Chart("tokens", "step", "prefix")], NOTE)


def read_ms(params: Params) -> float:
    """One row through every matrix and nothing else: the floor of a step."""
    return _part_ms(params, _read, 1)


def _part_ms(params: Params, part: Callable, count: int, _: int = 0) -> float:
    start = time.perf_counter()
    _repeated(params, part, count).block_until_ready()
    return (time.perf_counter() - start) * 1e3 / PASSES


@functools.partial(jax.jit, static_argnames=("part", "count"))
def _repeated(params: Params, part: Callable, count: int) -> Array:
    """Each pass takes in a trace of the last, so that none can be left out or run beside it."""
    x = jnp.ones((1, count, params.config.width), params.module.dtype)
    return jax.lax.fori_loop(0, PASSES, lambda _, x: _after(part(params, x), x), x)


def _after(result: Array, x: Array) -> Array:
    return x + (0 * result.sum()).astype(x.dtype)


def _mlp(params: Params, x: Array) -> Array:
    for index in range(params.config.layers):
        layer = params.weights["backbone"][f"layer_{index}"]
        gate, up = project(x, [layer["gate"], layer["up"]])
        x = x + 0 * project(gate * up, [layer["down"]])[0]
    return x


def _head(params: Params, x: Array) -> Array:
    return params.logits(x)


def _sampling(params: Params, x: Array) -> Array:
    vocabulary, index = jnp.arange(params.config.vocab_size), jnp.arange(x.shape[1])[None]
    logits = x[..., :1].astype(jnp.float32) * -jnp.log1p(vocabulary) * 2  # a Zipf law
    settings = Settings.create(1, temperature=0.7, top_p=0.9, seed=x[0, 0, 0].astype(jnp.uint32))
    return sample(logits, vocabulary, index, jax.device_put(settings))


def _read(params: Params, x: Array) -> Array:
    weights = flatten_dict(params.weights["backbone"]) | {
        ("embedding",): None,
        ("readout",): params.readout,
    }
    matrices = [w for w in weights.values() if w is not None and len(w.shape) == 2]
    for inputs in {matrix.shape[1] for matrix in matrices}:
        alike = [matrix for matrix in matrices if matrix.shape[1] == inputs]
        x = _after(jnp.hstack(project(jnp.resize(x, (1, inputs)), alike)), x)
    return x
