"""Quantises a matrix to one of the block formats of `quantized.py`.

Each group of weights tries a few candidate scales. A candidate determines the codes, least squares
then gives the best scale for those codes, and the group keeps the result with the least error.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tidar_jax.kernels.quantized import BLOCK_FORMATS, Quantized

CHUNK = 1 << 16
"""The weights per call. One size compiles once for all matrices, and fits the CPU's cache."""
STRETCHES = (-0.8, -0.4, 0.0, 0.4, 0.8)
"""The candidate scales, as the number of quantisation levels added to a group's range."""


def quantize(matrix: np.ndarray, format: str) -> Quantized:
    """The matrix's width must be a multiple of the format's block."""
    block, flat = BLOCK_FORMATS[format], matrix.reshape(-1)
    result = np.empty(flat.size // block.weights, block.record)
    for start in range(0, flat.size, CHUNK):
        part = flat[start : start + CHUNK]
        whole = np.pad(part, (0, CHUNK - part.size)) if part.size < CHUNK else part
        data, scales = _quantize_blocks(whole.reshape(-1, block.weights), format)
        target = result[start // block.weights :][: part.size // block.weights]
        target["words"] = np.asarray(data).view("<u4")[: len(target)]
        target["scales"] = np.asarray(scales)[: len(target)]
    return Quantized.from_bytes(result.reshape(*matrix.shape[:-1], -1).view(np.uint8), format)


@functools.partial(jax.jit, static_argnames="format")
def _quantize_blocks(blocks: Array, format: str) -> tuple[Array, Array]:
    """Returns each block's packed codes and its scales."""
    parts, scales = QUANTIZERS[format](blocks.astype(jnp.float32))
    data = jnp.hstack([part.astype(jnp.int32).astype(jnp.uint8) for part in parts])
    return data, jnp.hstack(scales).astype(jnp.float16)


def _q8_0(x: Array) -> tuple[list[Array], list[Array]]:
    d = _as_stored(jnp.abs(x).max(1, keepdims=True) / 127)
    return [_codes(x, d, -127, 127)], [d]


def _q5_0(x: Array) -> tuple[list[Array], list[Array]]:
    d = _as_stored(_fit_symmetric(x.T, 16)[:, None])
    codes = (_codes(x, d, -16, 15) + 16).astype(jnp.int32)
    return [_in_bytes(codes >> 4, 1, 1), _in_bytes(codes & 15, 4, 16)], [d]


def _q6_k(x: Array) -> tuple[list[Array], list[Array]]:
    wanted = _fit_symmetric(x.reshape(-1, 16).T, 32).reshape(len(x), -1)
    d = _as_stored(_extreme(wanted.T)[:, None] / -128)
    steps = _codes(wanted, d, -128, 127)
    codes = (_codes(x, jnp.repeat(d * steps, 16, axis=1), -32, 31) + 32).astype(jnp.int32)
    return [_in_bytes(codes & 15, 4, 64), _in_bytes(codes >> 4, 2, 32), steps], [d]


def _q4_k(x: Array) -> tuple[list[Array], list[Array]]:
    wanted = jnp.stack(_fit_with_minimum(x.reshape(-1, 32).T, 15)).reshape(2, len(x), -1)
    units = _as_stored(wanted.max(2, keepdims=True) / 63)
    counts = _codes(wanted, units, 0, 63)
    scale, minimum = jnp.repeat(units * counts, 32, axis=2)
    codes = _codes(x + minimum, scale, 0, 15).astype(jnp.int32)
    first, last = jnp.split(counts.astype(jnp.int32), 2, axis=2)
    nibbles = last[0] & 15 | (last[1] & 15) << 4
    return [*(first | last >> 4 << 6), nibbles, _in_bytes(codes, 4, 32)], list(units)


def _fit_symmetric(x: Array, half: int) -> Array:
    """Fits a scale per column, for codes from `-half`. The largest weight maps to that end."""
    extreme, importance = _extreme(x), _importance(x)

    def fit(stretch: Array) -> tuple[Array, Array]:
        codes = _codes(x, extreme / -(half + stretch), -half, half - 1)
        along = (importance * codes * x).sum(0)
        scale = _ratio(along, (importance * codes * codes).sum(0))
        return scale * along, scale

    return _best(fit)[0]


def _fit_with_minimum(x: Array, top: int) -> tuple[Array, ...]:
    """For each column, a scale and a minimum of 0 or more: a weight is `scale * code - minimum`."""
    importance = _importance(x)
    importance /= importance.sum(0)
    low, high, mean = jnp.minimum(x.min(0), 0), x.max(0), (importance * x).sum(0)

    def fit(stretch: Array) -> tuple[Array, Array, Array]:
        codes = _codes(x - low, (high - low) / (top + stretch), 0, top)
        first, second, along = ((importance * codes * term).sum(0) for term in (1, codes, x))
        slope = _ratio(along - first * mean, second - first * first)
        minimum = jnp.maximum(slope * first - mean, 0)
        scale = _ratio(along + minimum * first, second)
        return scale * (along + minimum * first) - minimum * (2 * mean + minimum), scale, minimum

    return _best(fit)


def _best(fit: Any) -> tuple[Array, ...]:
    """Picks the best stretch. `fit` returns its reduction in squared error, then its parameters."""
    gain, *found = jax.lax.map(fit, jnp.array(STRETCHES))
    return tuple(jnp.take_along_axis(values, gain.argmax(0)[None], 0)[0] for values in found)


def _importance(x: Array) -> Array:
    """Weights for the squared error, since an error in a large weight matters more."""
    return jnp.sqrt(jnp.mean(x * x, axis=0)) + jnp.abs(x) + 1e-20


def _extreme(x: Array) -> Array:
    low, high = x.min(0), x.max(0)
    return jnp.where(-low > high, low, high)


def _ratio(numerator: Any, denominator: Array) -> Array:
    return jnp.where(denominator == 0, 0, numerator / denominator)


def _codes(x: Array, scale: Array, low: int, high: int) -> Array:
    return jnp.clip(jnp.rint(x * _ratio(1, scale)), low, high)


def _as_stored(scale: Array) -> Array:
    # Without the barrier, XLA may drop a conversion that is undone at once.
    return jax.lax.optimization_barrier(scale.astype(jnp.float16)).astype(jnp.float32)


def _in_bytes(fields: Array, bits: int, run: int) -> Array:
    """The inverse of `quantized._fields`."""
    shifted = fields.reshape(len(fields), -1, 8 // bits, run) << jnp.arange(0, 8, bits)[:, None]
    return functools.reduce(jnp.bitwise_or, jnp.unstack(shifted, axis=2)).reshape(len(fields), -1)


QUANTIZERS = {"Q8_0": _q8_0, "Q5_0": _q5_0, "Q4_K": _q4_k, "Q6_K": _q6_k}
