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
    # Converting an integer is slow. Under this exponent, a code reads as the float 2^bits + code.
    exponent = np.float32(1 << block.bits).view(np.uint32)
    columns = []
    for group in range(groups):
        scale = factors[group] if sub_scales is None else factors[0] * read(sub_scales, group)
        offset = scale * float((1 << block.bits) + block.zero)
        if block.scales == 2:  # the format has a minimum
            offset += factors[1] * read(sub_scales, groups + group)
        scale, offset = for_each_input(scale), for_each_input(offset)
        for index in range(group * codes_per_group, (group + 1) * codes_per_group):
            code = read_code(words, index, block.bits, to_bit=23 - block.bits) | exponent
            weights = jax.lax.bitcast_convert_type(code, jnp.float32) * scale - offset
            columns.append(weights.astype(jnp.bfloat16))
        if len(columns) * LANES == SLICE_INPUTS:
            yield jnp.concatenate(columns, axis=1)
            columns = []
