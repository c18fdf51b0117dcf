"""Repacks a matrix for the H100's product kernel, in tiles of 64 outputs.

A bfloat16 matrix is only padded with zeros. A quantised one is cut into blocks of 64 outputs by 256
inputs, each of them contiguous in memory. All formats then have one layout, which loses nothing:

    codes        uint32    [bits, 64, 8]
    scales       16 bits   [1, 2 or 8, 64]   GGUF's `d` and `m`
    sub_scales   int8      [8 to 32, 64]     GGUF's `s` and `min`, in the formats that have them

`codes[:, output, lane]` is a little-endian string of 32 codes, for the inputs `lane`, `lane + 8`,
`lane + 16` and so on. The tensor cores want just those inputs in one thread's registers, so a
thread unpacks the words that it loads, and exchanges nothing with the others.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from tidar_jax.kernels.quantized import BLOCK_FORMATS, Quantized, Unpacked

FORMATS = ("bfloat16", *BLOCK_FORMATS)
TILE_OUTPUTS = 64
"""The rows of the left operand of `wgmma`, the tensor cores' instruction."""
SLICE_INPUTS = 64
"""The inputs in one call of `wgmma`: 128 bytes, the width in which shared memory is swizzled."""
BLOCK_INPUTS = 256
LANES = 8
CODES_PER_LANE = BLOCK_INPUTS // LANES


class Tiled(struct.PyTreeNode):
    """An `[outputs, inputs]` matrix, or a stack of them, in the layout of the H100's kernel."""

    arrays: tuple[Any, ...]
    """The padded bfloat16 weights, or the blocks' arrays, each `[*stack, tiles, blocks, ...]`."""
    shape: tuple[int, ...] = struct.field(pytree_node=False)
    format: str = struct.field(pytree_node=False)

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return _padded(self.shape, self.format)

    def __getitem__(self, rows: Int[Array, "*batch"]) -> Float[Array, "*batch inputs"]:
        if self.format == "bfloat16":
            return jnp.asarray(self.arrays[0])[rows, : self.shape[-1]]
        tile, output = jnp.divmod(rows.ravel(), TILE_OUTPUTS)
        words, scales, *sub_scales = (jnp.asarray(a)[tile, :, :, output] for a in self.arrays)
        bits = BLOCK_FORMATS[self.format].bits
        by_lane = [read_code(jnp.unstack(words, axis=2), n, bits) for n in range(CODES_PER_LANE)]
        codes = jnp.stack(by_lane, axis=2).reshape(-1, BLOCK_FORMATS[self.format].weights)
        blocks = Unpacked(
            codes,
            scales.reshape(len(codes), -1),
            sub_scales[0].reshape(len(codes), -1) if sub_scales else None,
        )
        return blocks.dequantize(self.format).reshape(*rows.shape, -1)[..., : self.shape[-1]]


def pack(matrix: np.ndarray | Array | Quantized, where: Any = None) -> Tiled:
    """Puts a matrix or a stack on a device, and repacks it there. Floats become bfloat16."""
    if isinstance(matrix, Quantized):
        return _pack_blocks(jax.device_put(matrix, where))
    padded = matrix.astype(jnp.bfloat16)
    if (shape := _padded(matrix.shape, "bfloat16")) != matrix.shape:
        padded = np.pad(padded, _padding(matrix.shape, shape))
    return Tiled((jax.device_put(padded, where),), matrix.shape, "bfloat16")


def abstract(shape: tuple[int, ...], format: str, sharding: Any = None) -> Tiled:
    """What `pack` returns for such a weight, with a `ShapeDtypeStruct` for each array."""
    if format in BLOCK_FORMATS:
        arrays = _pack_blocks.eval_shape(Quantized.abstract(shape, format)).arrays
    else:
        arrays = (jax.ShapeDtypeStruct(_padded(shape, format), jnp.bfloat16),)
    placed = tuple(jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for a in arrays)
    return Tiled(placed, shape, format)


def read_code(words: Any, index: int, bits: int, to_bit: int = 0) -> Array:
    """Takes one code from a lane's `words`, and returns it shifted left by `to_bit`."""
    word, start = divmod(index * bits, 32)
    code = _shift_left(words[word], to_bit - start)
    if start + bits > 32:
        code |= _shift_left(words[word + 1], to_bit + 32 - start)
    return code & np.uint32((1 << bits) - 1 << to_bit)


def _shift_left(words: Array, by: int) -> Array:
    return words << np.uint32(by) if by >= 0 else words >> np.uint32(-by)


@jax.jit
def _pack_blocks(matrix: Quantized) -> Tiled:
    block = BLOCK_FORMATS[matrix.format]
    *stack, outputs, inputs = _padded(matrix.shape, matrix.format)

    def pad(array: Array) -> Array:  # a block of zero bytes has weights of 0
        shape = (*stack, outputs, inputs // block.weights, array.shape[-1])
        return jnp.pad(array, _padding(array.shape, shape))

    codes, scales, sub_scales = jax.tree.map(pad, matrix).unpack()
    words = _pack_codes(codes.reshape(-1, CODES_PER_LANE, LANES), block.bits)
    by_output = (*stack, outputs // TILE_OUTPUTS, TILE_OUTPUTS, inputs // BLOCK_INPUTS, -1)
    arrays = [words.reshape(*by_output, LANES)]
    arrays += [array.reshape(by_output) for array in (scales, sub_scales) if array is not None]
    moved = tuple(jnp.moveaxis(array, len(stack) + 1, len(stack) + 3) for array in arrays)
    return Tiled(moved, matrix.shape, matrix.format)


def _pack_codes(codes: Array, bits: int) -> Array:
    words: list[list[Array]] = [[] for _ in range(bits)]
    for index in range(CODES_PER_LANE):
        code, (word, start) = codes[:, index].astype(jnp.uint32), divmod(index * bits, 32)
        words[word].append(code << start)
        if start + bits > 32:
            words[word + 1].append(code >> 32 - start)
    return jnp.stack([functools.reduce(jnp.bitwise_or, parts) for parts in words], axis=1)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _padded(shape: tuple[int, ...], format: str) -> tuple[int, ...]:
    *stack, outputs, inputs = shape
    unit = SLICE_INPUTS if format == "bfloat16" else BLOCK_INPUTS
    return (*stack, round_up(outputs, TILE_OUTPUTS), round_up(inputs, unit))


def _padding(shape: tuple[int, ...], padded: tuple[int, ...]) -> list[tuple[int, int]]:
    return [(0, after - before) for before, after in zip(shape, padded, strict=True)]
