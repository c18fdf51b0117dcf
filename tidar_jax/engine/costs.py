"""What a forward pass costs on this device, by its token count. It is measured once, and kept."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import time

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tidar_jax import files
from tidar_jax.decoding.sampling import argmax
from tidar_jax.engine import runtime
from tidar_jax.errors import UsageError
from tidar_jax.kernels import native
from tidar_jax.model import layout as layouts
from tidar_jax.model.cache import Cache
from tidar_jax.model.params import Params

log = logging.getLogger(__name__)
COUNTS_CPU, COUNTS_ACCELERATOR = (1, 3, 6, 12, 24), (1, 64, 512)
PREFIX_LEN, ROUNDS, PASSES_A_ROUND = 256, 5, 2
_known: dict[str, list[float]] = {}


def pass_ms(params: Params, tokens: int | float) -> float:
    """A full-depth pass with logits for each token. Past the last count, it grows in proportion."""
    counts, times = _counts(), measured(params)
    return float(np.interp(tokens, counts, times)) * max(tokens / counts[-1], 1)


def measured(params: Params) -> list[float]:
    if (key := _key(params)) not in _known:
        path = files.cache_folder() / "step_costs" / f"{key}.json"
        try:
            _known[key] = files.read_json(path)["ms"]
        except (OSError, UsageError):
            _known[key] = _measure(params)
            with contextlib.suppress(OSError):  # a home folder may be read-only
                path.parent.mkdir(parents=True, exist_ok=True)
                files.write_json(path, {"tokens": _counts(), "ms": _known[key]})
    return _known[key]


def time_passes(params: Params, cache: Cache, count: int, passes: int) -> tuple[Cache, float]:
    """Milliseconds a pass. `cache` is donated, and comes back with the same lengths."""
    start = time.perf_counter()
    cache, _ = jax.block_until_ready(_passes(params, cache, count, passes))
    return cache, (time.perf_counter() - start) * 1e3 / passes


def _counts() -> tuple[int, ...]:
    return COUNTS_CPU if runtime.on_cpu() else COUNTS_ACCELERATOR


def _measure(params: Params) -> list[float]:
    """The fastest of several rounds, which leaves out compiling and other programs' noise."""
    log.info("Measuring the cost of a step, once for this model and device")
    cache = params.empty_cache(1, PREFIX_LEN + _counts()[-1])
    cache, times = cache.replace(length=cache.length + PREFIX_LEN), np.full(len(_counts()), np.inf)
    for _ in range(ROUNDS):
        for index, count in enumerate(_counts()):
            cache, ms = time_passes(params, cache, count, PASSES_A_ROUND)
            times[index] = min(times[index], ms)
    return np.maximum.accumulate(times).tolist()


def _key(params: Params) -> str:
    module, device = params.module, jax.local_devices()[0]
    config = dataclasses.replace(params.config, context_len=0, end_tokens=())
    kernels = module.cpu_kernels and (native.instruction_set(), native.thread_count())
    storage = jax.tree.leaves(params.readout)[0].dtype
    machine = (runtime.processor(), device.device_kind, jax.__version__, params.mesh, _counts())
    return hashlib.sha256(
        repr((config, module.dtype, kernels, storage, machine)).encode()
    ).hexdigest()[:16]


@functools.partial(jax.jit, static_argnames="count", donate_argnames="cache")
def _passes(params: Params, cache: Cache, count: int, passes: int | Array) -> tuple[Cache, Array]:
    def one(_: Array, carry: tuple[Cache, Array]) -> tuple[Cache | None, Array]:
        cache, tokens = carry
        output = params.forward(tokens, layouts.causal(cache.length, count), cache)
        return output.cache, argmax(params.logits(output.hidden))

    return jax.lax.fori_loop(0, passes, one, (cache, jnp.zeros((1, count), jnp.int32)))
