"""Turns a block of quantised weights in shared memory into `wgmma`'s left operand, in registers.

`tiling.py` describes the block. The arithmetic is float32, and only the weight is rounded.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from tidar_jax.kernels.gpu.tiling import BLOCK_INPUTS, LANES, SLICE_INPUTS, TILE_OUTPUTS, read_code
from tidar_jax.kernels.quantized import BLOCK_FORMATS


def dequantize(format: str, codes: Any, scales: Any, sub_scales: Any = None) -> Iterator[Array]:
    """Yields the weights in bfloat16, a slice at a time: one is multiplied as the next is made."""
    block, layout = BLOCK_FORMATS[format], plgpu.Layout.WGMMA
    words = [plgpu.layout_cast(codes[i], layout) for i in range(block.bits)]

    def read(factors: Any, index: int) -> Array:
        return plgpu.layout_cast(factors[index], layout.reduce(1)).astype(jnp.float32)

    def for_each_input(by_output: Array) -> Array:
        spread = jax.lax.broadcast_in_dim(by_output, (TILE_OUTPUTS, LANES), (0,))
        return plgpu.layout_cast(spread, layout)

    factors = [read(scales, index) for index in range(scales.shape[0])]
    groups = len(factors) if sub_scales is None else sub_scales.shape[0] // block.scales
    codes_per_group = BLOCK_INPUTS // groups // LANES
    bits, zero = (8, 128) if block.values else (block.bits, block.zero)
    # Converting an integer is slow. Under this exponent, a code reads as the float 2^bits + code.
    exponent = np.float32(1 << bits).view(np.uint32)

    def in_mantissa(index: int) -> Array:
        if not block.values:
            return read_code(words, index, bits, to_bit=23 - bits)
        return _look_up(block.values, read_code(words, index, block.bits)) << np.uint32(23 - bits)

    columns = []
    for group in range(groups):
        scale = factors[group] if sub_scales is None else factors[0] * read(sub_scales, group)
        offset = scale * float((1 << bits) + zero)
        if block.scales == 2:  # the format has a minimum
            offset += factors[1] * read(sub_scales, groups + group)
        scale, offset = for_each_input(scale), for_each_input(offset)
        for index in range(group * codes_per_group, (group + 1) * codes_per_group):
            code = in_mantissa(index) | exponent
            weights = jax.lax.bitcast_convert_type(code, jnp.float32) * scale - offset
            columns.append(weights.astype(jnp.bfloat16))
        if len(columns) * LANES == SLICE_INPUTS:
            yield jnp.concatenate(columns, axis=1)
            columns = []


def _look_up(values: tuple[int, ...], codes: Array) -> Array:
    """`values[codes] + 128`, from a table in four words: a gather would go through memory."""
    table = (np.array(values) + 128).astype(np.uint8).view("<u4")
    is_odd, is_high = (codes & np.uint32(bit) != 0 for bit in (4, 8))
    low, high = (jnp.where(is_odd, table[first + 1], table[first]) for first in (0, 2))
    shift = (codes & np.uint32(3)) << np.uint32(3)
    return jnp.where(is_high, high, low) >> shift & np.uint32(255)
