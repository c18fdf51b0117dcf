"""What a forward pass costs on this device, by its token count.

Measuring that takes seconds, so a first reply never waits for it: until the costs are measured and
kept, they are estimated.
"""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import time
from pathlib import Path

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
COUNTS_CPU, COUNTS_ACCELERATOR = (1, 3, 4, 6, 12, 24), (1, 64, 512)
PREFIX_LEN, ROUNDS, PASSES_A_ROUND = 256, 5, 2
FREE_TOKENS = {"dotprod": 4, "avx2": 4.4, "avxvnni": 6, "avx512": 7, "avx512vnni": 7}
"""By instruction set, the tokens whose arithmetic takes about as long as reading the weights."""
FREE_TOKENS_OTHER_CPU, FREE_TOKENS_ACCELERATOR = 2, 128
BYTES_A_MS_CPU, BYTES_A_MS_ACCELERATOR = 2e7, 1e9
_known: dict[str, list[float]] = {}


def pass_ms(params: Params, tokens: int | float, *, estimate: bool = False) -> float:
    """A full-depth pass with logits for each token. Past the last count, it grows in proportion."""
    counts, times = _counts(), (not estimate and measured(params)) or _estimated(params)
    return float(np.interp(tokens, counts, times)) * max(tokens / counts[-1], 1)


def measured(params: Params) -> list[float] | None:
    """By this process or an earlier one, if either has."""
    if (key := _key(params)) not in _known:
        with contextlib.suppress(OSError, KeyError, TypeError, ValueError):  # missing or damaged
            _known[key] = np.reshape(files.read_json(_path(key))["ms"], len(_counts())).tolist()
    return _known.get(key)


def measure_once(params: Params) -> None:
    if measured(params) is None:
        key = _key(params)
        _known[key] = _measure(params)
        with contextlib.suppress(OSError, UsageError):  # the folder may be read-only, or full
            _path(key).parent.mkdir(parents=True, exist_ok=True)
            files.write_json(_path(key), {"tokens": _counts(), "ms": _known[key]})


def time_passes(params: Params, cache: Cache, count: int, passes: int) -> tuple[Cache, float]:
    """Milliseconds a pass. `cache` is donated, and comes back with the same lengths."""
    start = time.perf_counter()
    cache, _ = jax.block_until_ready(_passes(params, cache, count, passes))
    return cache, (time.perf_counter() - start) * 1e3 / passes


def _counts() -> tuple[int, ...]:
    return COUNTS_CPU if runtime.on_cpu() else COUNTS_ACCELERATOR


def _estimated(params: Params) -> list[float]:
    """The longer of the reading and the arithmetic, with the corner between them rounded."""
    free: float = FREE_TOKENS_ACCELERATOR
    rate = BYTES_A_MS_ACCELERATOR
    if runtime.on_cpu():
        kernels = params.module.cpu_kernels and native.instruction_set()
        free, rate = FREE_TOKENS.get(str(kernels), FREE_TOKENS_OTHER_CPU), BYTES_A_MS_CPU
    return [params.backbone_bytes / rate * (1 + (n / free) ** 4) ** 0.25 for n in _counts()]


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
    machine = (runtime.processor(), device.device_kind, jax.__version__, params.mesh, _counts())
    return hashlib.sha256(
        repr((config, module.dtype, kernels, params.backbone_bytes, machine)).encode()
    ).hexdigest()[:16]


def _path(key: str) -> Path:
    return files.cache_folder() / "step_costs" / f"{key}.json"


@functools.partial(jax.jit, static_argnames="count", donate_argnames="cache")
def _passes(params: Params, cache: Cache, count: int, passes: int | Array) -> tuple[Cache, Array]:
    def one(_: Array, carry: tuple[Cache, Array]) -> tuple[Cache | None, Array]:
        cache, tokens = carry
        output = params.forward(tokens, layouts.causal(cache.length, count), cache)
        return output.cache, argmax(params.logits(output.hidden))

    return jax.lax.fori_loop(0, passes, one, (cache, jnp.zeros((1, count), jnp.int32)))
