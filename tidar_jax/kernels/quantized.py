"""Quantised matrices, in GGUF's block formats, so that a file's weights are used unchanged.

A block holds neighbouring inputs of one output: float16 scales, and integer codes packed in bytes.

    format   weights   bytes                                         a weight is
    Q8_0     32        d, 32 signed codes                            d * code
    Q4_0     32        d, 16 of nibbles                              d * (code - 8)
    Q5_0     32        d, 4 of fifth bits, 16 of nibbles             d * (code - 16)
    IQ4_NL   32        d, 16 of nibbles                              d * IQ4_VALUES[code]
    MXFP4    32        one byte e, 16 of nibbles                     2^(e - 128) * FP4_VALUES[code]
    Q2_K     256       16 of s and min, 64 of codes, d, m            d * s * code - m * min
    Q3_K     256       32 of third bits, 64 of low bits, 12 of s, d  d * (s - 32) * (code - 4)
    Q4_K     256       d, m, 12 of s and min, 128 of nibbles         d * s * code - m * min
    Q5_K     256       the same, with 32 of fifth bits               the same
    Q6_K     256       128 of nibbles, 64 of top bits, 16 of s, d    d * s * (code - 32)
    IQ4_XS   256       d, 6 of s, 128 of nibbles                     d * (s - 32) * IQ4_VALUES[code]

`s` and `min` are the scale and the minimum of a sub-block. It has 32 weights in Q4_K, Q5_K and
IQ4_XS, and otherwise 16. They have 6 bits each, except 4 in Q2_K and a signed byte in Q6_K.
`Quantized.dequantize` is the reference implementation of `cpu/blocks.h` and `gpu/unpacking.py`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float

IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""Twice the floats that have a sign, two bits of exponent and one of mantissa."""


class BlockFormat(NamedTuple):
    weights: int
    bits: int
    words: int
    """The size of a block's codes and sub-block scales, in 32-bit words."""
    scales: int
    zero: int
    """The unsigned code that stands for 0. It is 0 in the formats that subtract a minimum."""
    scales_at: int = 0
    words_at: int = 2
    """Where each begins among a block's bytes. IQ4_XS's `d` is also a part of its first word."""
    values: tuple[int, ...] = ()
    """What each code stands for, if the levels are not evenly spaced."""
    scale_type: str = "<f2"

    @property
    def record(self) -> np.dtype:
        """The layout of one block in a GGUF file."""
        formats = [(self.scale_type, (self.scales,)), ("<u4", (self.words,))]
        offsets = [self.scales_at, self.words_at]
        return np.dtype({"names": ["scales", "words"], "formats": formats, "offsets": offsets})

    def stored_scales(self, scales: np.ndarray) -> np.ndarray:
        """Rounds floats to the type in which a block holds its scales."""
        is_exponent = self.scale_type == "u1"
        return (np.log2(abs(scales)).round() + 128 if is_exponent else scales).astype(
            self.scale_type
        )


BLOCK_FORMATS = {
    "Q8_0": BlockFormat(32, 8, 8, 1, zero=128),
    "Q4_0": BlockFormat(32, 4, 4, 1, zero=8),
    "Q5_0": BlockFormat(32, 5, 5, 1, zero=16),
    "IQ4_NL": BlockFormat(32, 4, 4, 1, zero=0, values=IQ4_VALUES),
    "MXFP4": BlockFormat(32, 4, 4, 1, zero=0, words_at=1, values=FP4_VALUES, scale_type="u1"),
    "Q2_K": BlockFormat(256, 2, 20, 2, zero=0, scales_at=80, words_at=0),
    "Q3_K": BlockFormat(256, 3, 27, 1, zero=4, scales_at=108, words_at=0),
    "Q4_K": BlockFormat(256, 4, 35, 2, zero=0, words_at=4),
    "Q5_K": BlockFormat(256, 5, 43, 2, zero=0, words_at=4),
    "Q6_K": BlockFormat(256, 6, 52, 1, zero=32, scales_at=208, words_at=0),
    "IQ4_XS": BlockFormat(256, 4, 34, 1, zero=0, words_at=0, values=IQ4_VALUES),
}


class Unpacked(NamedTuple):
    """Blocks with a byte for each integer, along the last axis of each array."""

    codes: Any
    """Unsigned."""
    scales: Any
    """`d`, and then `m` if the format has it, in 16-bit floats."""
    sub_scales: Any
    """Each sub-block's `s`, and then each one's `min`, in int8. None without sub-blocks."""

    def dequantize(self, format: str) -> Float[Array, "*blocks weights"]:
        blocks, block = self.codes.shape[:-1], BLOCK_FORMATS[format]
        factors = self.scales.astype(jnp.float32)[..., None, None]
        if self.sub_scales is not None:
            factors *= self.sub_scales.reshape(*self.scales.shape, -1, 1).astype(jnp.float32)
        codes = jnp.array(block.values, jnp.int8)[self.codes] if block.values else self.codes
        codes = codes.reshape(*blocks, factors.shape[-2], -1).astype(jnp.float32)
        scale, *minimum = jnp.unstack(factors, axis=-3)
        weights = scale * codes - minimum[0] if minimum else scale * (codes - block.zero)
        return weights.reshape(self.codes.shape)


class Quantized(struct.PyTreeNode):
    """An `[outputs, inputs]` matrix or a stack of them, in NumPy or JAX arrays."""

    words: Any
    """`[outputs, blocks, words]`, in uint32."""
    scales: Any
    """`[outputs, blocks, scales]`, in float16. MXFP4 has an exponent in uint8."""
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
        return cls(words, jax.ShapeDtypeStruct((*blocks, block.scales), block.scale_type), format)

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
        scales = self.scales.reshape(len(codes), -1)
        if self.format == "MXFP4":  # the two smallest exponents give subnormals, here taken as 0
            scales = ((jnp.maximum(scales, 1) - 1).astype(jnp.uint16) << 7).view(jnp.bfloat16)
        return Unpacked(codes, scales, sub_scales)


def _fields(data: Array, bits: int, run: int) -> Array:
    """Unpacks each `run` of bytes: the lowest field of every byte, then the next, and so on."""
    shifts = jnp.arange(0, 8, bits, dtype=jnp.uint8)[:, None]
    fields = data.reshape(len(data), -1, 1, run) >> shifts & (1 << bits) - 1
    return fields.reshape(len(data), -1)


def _q8_0(data: Array) -> tuple[Array, None]:
    return data ^ 128, None


def _nibbles(data: Array) -> tuple[Array, None]:
    return _fields(data, 4, 16), None


def _q5_0(data: Array) -> tuple[Array, None]:
    return _fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) << 4, None


def _q2_k(data: Array) -> tuple[Array, Array]:
    return _fields(data[:, 16:], 2, 32), _fields(data[:, :16], 4, 16).view(jnp.int8)


def _q3_k(data: Array) -> tuple[Array, Array]:
    codes = _fields(data[:, 32:96], 2, 32) | _fields(data[:, :32], 1, 32) << 2
    sub_scales = _fields(data[:, 96:104], 4, 8) | _fields(data[:, 104:], 2, 4) << 4
    return codes, sub_scales.view(jnp.int8) - 32


def _iq4_xs(data: Array) -> tuple[Array, Array]:
    sub_scales = _fields(data[:, 4:8], 4, 1) | _fields(data[:, 2:4], 2, 1) << 4
    return _fields(data[:, 8:], 4, 16), sub_scales.view(jnp.int8) - 32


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
    "Q4_0": _nibbles,
    "Q5_0": _q5_0,
    "IQ4_NL": _nibbles,
    "MXFP4": _nibbles,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _with_minimum,
    "Q5_K": _with_minimum,
    "Q6_K": _q6_k,
    "IQ4_XS": _iq4_xs,
}
