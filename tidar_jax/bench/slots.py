"""Measures step time against token count, to show how many extra tokens are nearly free."""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tidar_jax.bench.results import Chart, Results
from tidar_jax.decoding.sampling import argmax, sample
from tidar_jax.decoding.settings import Settings
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.timing import quartiles, take_turns
from tidar_jax.errors import UsageError
from tidar_jax.kernels.matmul import project
from tidar_jax.model import layout as layouts
from tidar_jax.model.cache import Cache
from tidar_jax.model.layer import specs_of
from tidar_jax.model.params import Params
from tidar_jax.model.parts.part import LayerInputs
from tidar_jax.model.positions import Positions
from tidar_jax.model.stacking import stack_size

MAX_TOKENS, ROUNDS, PASSES = 1024, 9, 4
NOTE = (
    "Milliseconds. A step is a greedy pass with logits for every token. Its MLP and head are timed "
    "alone, and attention is the rest. Sampling at a temperature, with top-p, comes on top."
)


def measure(model: Model, token_counts: list[int], prefixes: list[int]) -> Results:
    params, counts = model.params, sorted({1, *token_counts})
    if counts[-1] > MAX_TOKENS or max(prefixes) > params.config.context_len:
        raise UsageError(
            f"--tokens must be at most {MAX_TOKENS}, and --prefix at most the model's context"
        )
    cache = written(params.empty_cache(1, max(prefixes) + counts[-1]))

    def step(prefix: int, count: int, _: int) -> float:
        nonlocal cache
        cache = cache.replace(length=jnp.full(1, prefix, jnp.int32))
        cache, ms = time_passes(params, cache, count)
        return ms

    runners: dict[Any, Callable[[int], float]] = {"read": lambda _: read_ms(params)}
    for count in counts:
        runners |= {(prefix, count): functools.partial(step, prefix, count) for prefix in prefixes}
        for part in (_mlp, _head, _sampling):
            runners[part, count] = functools.partial(_part_ms, params, part, count)
    times = take_turns(runners, range(ROUNDS))
    median = {name: quartiles(samples)[1] for name, samples in times.items()}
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


def written(cache: Cache) -> Cache:
    """Touches the cache. Untouched memory maps to one page, which would speed attention up."""
    return cache.replace(pool=jax.tree.map(jnp.zeros_like, cache.pool))


def time_passes(params: Params, cache: Cache, count: int) -> tuple[Cache, float]:
    """The milliseconds per pass. `cache` is donated, and is returned with the same lengths."""
    start = time.perf_counter()
    cache, _ = jax.block_until_ready(_passes(params, cache, count))
    return cache, (time.perf_counter() - start) * 1e3 / PASSES


@functools.partial(jax.jit, static_argnames="count", donate_argnames="cache")
def _passes(params: Params, cache: Cache, count: int) -> tuple[Cache, Array]:
    def one(_: Array, carry: tuple[Cache, Array]) -> tuple[Cache | None, Array]:
        cache, tokens = carry
        tokens = (tokens + 97 * jnp.arange(count)) % params.config.vocab_size  # all different
        layout, path = layouts.causal(cache.length, count), jnp.arange(count)[None]
        output = params.forward(tokens, layout.replace(cacheable=path == 0), cache)
        assert output.cache  # a hybrid's commit takes longest when every draft is accepted
        pool = output.cache.commit_path(path, jnp.array([count]), count - 1)
        return cache.replace(pool=pool), argmax(params.logits(output.hidden))

    return jax.lax.fori_loop(0, PASSES, one, (cache, jnp.zeros((1, count), jnp.int32)))


def read_ms(params: Params) -> float:
    """The time to multiply one token by every matrix that it needs: a lower bound for a step."""
    return _part_ms(params, _read, 1)


def _part_ms(params: Params, part: Callable, count: int, _: int = 0) -> float:
    start = time.perf_counter()
    _repeated(params, part, count).block_until_ready()
    return (time.perf_counter() - start) * 1e3 / PASSES


@functools.partial(jax.jit, static_argnames=("part", "count"))
def _repeated(params: Params, part: Callable, count: int) -> Array:
    """Each pass depends on the last, so that XLA can neither skip nor overlap them."""
    # Equal tokens would all choose the same experts.
    x = jax.random.normal(jax.random.key(0), (1, count, params.config.width), params.module.dtype)
    return jax.lax.fori_loop(0, PASSES, lambda _, x: _after(part(params, x), x), x)


def _after(result: Array, x: Array) -> Array:
    return x + (0 * result.sum()).astype(x.dtype)


def _through_layers(
    params: Params, x: Array, function: Callable[[int, Any, Array], Array]
) -> Array:
    for index in range(params.config.layers):
        if layer := params.weights["backbone"].get(f"layer_{index}"):
            if stack_size(layer):
                x = _scanned(functools.partial(function, index), layer, x)
            else:
                x = function(index, layer, x)
    return x


def _scanned(function: Callable[[Any, Array], Array], layers: Any, x: Array) -> Array:
    return jax.lax.scan(lambda x, layer: (function(layer, x), None), x, layers)[0]


def _feed_forward(params: Params, index: int, weights: Any, x: Array) -> Array:
    config, layout = params.config, layouts.causal(jnp.zeros(1, jnp.int32), x.shape[1])
    part = specs_of(config)[index].feed_forward
    inputs = LayerInputs(config, weights, {}, 0, layout, Positions(None, None, None), None, index)
    inputs = inputs._replace(batch_invariant=params.module.batch_invariant)
    on_kernel = params.module.cpu_kernels and not part.why_no_kernel(config)
    return _after(part.run_kernel(x, inputs) if on_kernel else part.run(x, inputs)[0], x)


def _mlp(params: Params, x: Array) -> Array:
    return _through_layers(params, x, functools.partial(_feed_forward, params))


def _head(params: Params, x: Array) -> Array:
    return params.logits(x)


def _sampling(params: Params, x: Array) -> Array:
    vocabulary, index = jnp.arange(params.config.vocab_size), jnp.arange(x.shape[1])[None]
    logits = x[..., :1].astype(jnp.float32) * -jnp.log1p(vocabulary) * 2  # Zipf's distribution
    settings = Settings.create(1, temperature=0.7, top_p=0.9, seed=x[0, 0, 0].astype(jnp.uint32))
    return sample(logits, vocabulary, index, jax.device_put(settings))


def _read(params: Params, x: Array) -> Array:
    def through(index: int, weights: Any, x: Array) -> Array:
        if any(len(weight.shape) == 3 for weight in weights.values()):  # only the chosen experts
            x = _feed_forward(params, index, weights, x)
            mixer = specs_of(params.config)[index].mixer
            weights = {name: weights[name] for name in mixer.weights(params.config)}
        matrices = [weight for weight in weights.values() if len(weight.shape) == 2]
        for inputs in {matrix.shape[1] for matrix in matrices}:
            alike = [matrix for matrix in matrices if matrix.shape[1] == inputs]
            x = _after(jnp.hstack(project(jnp.resize(x, (1, inputs)), alike)), x)
        return x

    return through(0, {"readout": params.readout}, _through_layers(params, x, through))
