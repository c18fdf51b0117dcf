"""Quantised matrices, in GGUF's block formats, so that a file's weights are used unchanged.

A block holds neighbouring inputs of one output: float16 scales, and integer codes packed in bytes.

    format   weights   bytes                                         a weight is
    Q8_0     32        d, 32 signed codes                            d * code
    Q4_0     32        d, 16 of nibbles                              d * (code - 8)
    Q5_0     32        d, 4 of fifth bits, 16 of nibbles             d * (code - 16)
    Q4_K     256       d, m, 12 of s and min, 128 of nibbles         d * s * code - m * min
    Q5_K     256       the same, with 32 of fifth bits               the same
    Q6_K     256       128 of nibbles, 64 of top bits, 16 of s, d    d * s * (code - 32)

`s` and `min` are the scale and the minimum of a sub-block. In Q4_K and Q5_K they have 6 bits each,
for 32 weights. In Q6_K, `s` is a signed byte for 16 weights.
`Quantized.dequantize` is the reference implementation of `cpu/blocks.h`, and runs on accelerators.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float


class BlockFormat(NamedTuple):
    weights: int
    bits: int
    words: int
    """The size of a block without its scales, in 32-bit words."""
    scales: int
    zero: int
    """The unsigned code that stands for 0. It is 0 in the formats that subtract a minimum."""
    scales_last: bool = False

    @property
    def record(self) -> np.dtype:
        """The layout of one block in a GGUF file."""
        fields = [("scales", "<f2", (self.scales,)), ("words", "<u4", (self.words,))]
        return np.dtype(fields[::-1] if self.scales_last else fields)


BLOCK_FORMATS = {
    "Q8_0": BlockFormat(32, 8, 8, 1, zero=128),
    "Q4_0": BlockFormat(32, 4, 4, 1, zero=8),
    "Q5_0": BlockFormat(32, 5, 5, 1, zero=16),
    "Q4_K": BlockFormat(256, 4, 35, 2, zero=0),
    "Q5_K": BlockFormat(256, 5, 43, 2, zero=0),
    "Q6_K": BlockFormat(256, 6, 52, 1, zero=32, scales_last=True),
}


class Unpacked(NamedTuple):
    """Blocks with a byte for each integer, along the last axis of each array."""

    codes: Any
    """Unsigned."""
    scales: Any
    """`d`, and then `m` if the format has it."""
    sub_scales: Any
    """Each sub-block's `s`, and then each one's `min`, in int8. None without sub-blocks."""

    def dequantize(self, format: str) -> Float[Array, "*blocks weights"]:
        blocks, zero = self.codes.shape[:-1], BLOCK_FORMATS[format].zero
        factors = self.scales.astype(jnp.float32)[..., None, None]
        if self.sub_scales is not None:
            factors *= self.sub_scales.reshape(*self.scales.shape, -1, 1).astype(jnp.float32)
        codes = self.codes.reshape(*blocks, factors.shape[-2], -1).astype(jnp.float32)
        scale, *minimum = jnp.unstack(factors, axis=-3)
        weights = scale * codes - minimum[0] if minimum else scale * (codes - zero)
        return weights.reshape(self.codes.shape)


class Quantized(struct.PyTreeNode):
    """An `[outputs, inputs]` matrix or a stack of them, in NumPy or JAX arrays."""

    words: Any
    """`[outputs, blocks, words]`, in uint32."""
    scales: Any
    """`[outputs, blocks, scales]`, in float16."""
    format: str = struct.field(pytree_node=False)

    @classmethod
    def from_bytes(cls, rows: np.ndarray, format: str) -> "Quantized":
        """Views `[outputs, bytes]` of GGUF blocks as a matrix, without copying."""
        blocks = rows.view(BLOCK_FORMATS[format].record)
        return cls(blocks["words"], blocks["scales"], format)

    @classmethod
    def abstract(cls, shape: tuple[int, ...], format: str) -> "Quantized":
        """A matrix of this shape, with a `ShapeDtypeStruct` for each array."""
        block = BLOCK_FORMATS[format]
        blocks = (*shape[:-1], shape[-1] // block.weights)
        words = jax.ShapeDtypeStruct((*blocks, block.words), jnp.uint32)
        return cls(words, jax.ShapeDtypeStruct((*blocks, block.scales), jnp.float16), format)

    def to_bytes(self) -> np.ndarray:
        blocks = np.empty(self.words.shape[:-1], BLOCK_FORMATS[self.format].record)
        blocks["words"], blocks["scales"] = self.words, self.scales
        return blocks.view(np.uint8)

    @property
    def shape(self) -> tuple[int, ...]:
        *outputs, blocks, _ = self.words.shape
        return (*outputs, blocks * BLOCK_FORMATS[self.format].weights)

    def __getitem__(self, rows: Any) -> "Quantized":
        return Quantized(self.words[rows], self.scales[rows], self.format)

    @jax.jit
    def dequantize(self) -> Float[Array, "*outputs inputs"]:
        """Dequantises the matrix to float32."""
        return self.unpack().dequantize(self.format).reshape(self.shape)

    def unpack(self) -> Unpacked:
        """Returns all the blocks, in one axis."""
        data = jax.lax.bitcast_convert_type(self.words, jnp.uint8)
        codes, sub_scales = _UNPACK[self.format](data.reshape(-1, 4 * self.words.shape[-1]))
        return Unpacked(codes, self.scales.reshape(len(codes), -1), sub_scales)


def _fields(data: Array, bits: int, run: int) -> Array:
    """Unpacks each `run` of bytes: the lowest field of every byte, then the next, and so on."""
    shifts = jnp.arange(0, 8, bits, dtype=jnp.uint8)[:, None]
    fields = data.reshape(len(data), -1, 1, run) >> shifts & (1 << bits) - 1
    return fields.reshape(len(data), -1)


def _q8_0(data: Array) -> tuple[Array, None]:
    return data ^ 128, None


def _q4_0(data: Array) -> tuple[Array, None]:
    return _fields(data, 4, 16), None


def _q5_0(data: Array) -> tuple[Array, None]:
    return _fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) << 4, None


def _with_minimum(data: Array) -> tuple[Array, Array]:
    # The first four scales and minimums have a byte each, whose top bits belong to the last four.
    first, nibbles = data[:, :8].reshape(-1, 2, 4), _fields(data[:, 8:12], 4, 4).reshape(-1, 2, 4)
    both = jnp.concatenate([first & 63, nibbles | first >> 6 << 4], axis=2)
    codes = _fields(data[:, -128:], 4, 32)
    if (fifth_bits := data[:, 12:-128]).size:
        codes |= _fields(fifth_bits, 1, 32) << 4
    return codes, both.reshape(len(data), -1).view(jnp.int8)


def _q6_k(data: Array) -> tuple[Array, Array]:
    codes = _fields(data[:, :128], 4, 64) | _fields(data[:, 128:192], 2, 32) << 4
    return codes, data[:, 192:].view(jnp.int8)


_UNPACK: dict[str, Any] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q5_0": _q5_0,
    "Q4_K": _with_minimum,
    "Q5_K": _with_minimum,
    "Q6_K": _q6_k,
}
