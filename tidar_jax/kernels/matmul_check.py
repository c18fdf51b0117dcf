"""Checks the CPU kernels' matrix products against NumPy before a model uses them.

Each weight format has its own compiled code for each number of tokens in a tile. A compiler or a
processor may get any one of them wrong, so each is run.
"""

import functools
from collections.abc import Collection, Iterator
from typing import Any

import gguf
import jax
import jax.numpy as jnp
import numpy as np

from tidar_jax.kernels.checking import Check, compare, random_arrays
from tidar_jax.kernels.matmul import project
from tidar_jax.kernels.packing import pack
from tidar_jax.kernels.quantized import BLOCK_FORMATS, Quantized

TOKEN_COUNTS = (*range(1, 13), 25)
"""Every tile height (the tallest is 12, `kMaxRows` in cpu/float_product.h), and several tiles."""
OUTPUTS, INPUTS = 40, 512
"""A full and a partial pair of panels, and two blocks of the largest size."""
TOLERANCE = 1e-5


def checks(instructions: str, block_formats: Collection[str] = BLOCK_FORMATS) -> Iterator[Check]:
    """Yields the checks of the float products, and of the integer products in these formats."""
    yield check(instructions, None)
    for format in sorted(block_formats):
        yield check(instructions, format)


@functools.cache
def check(instructions: str, block_format: str | None) -> Check:
    """Checks one format. It also fails if this JAX rejects the kernels' FFI version."""

    def both() -> tuple[Any, Any]:
        x, matrices, expected = _integer_case(block_format) if block_format else _float_case()
        packed = [pack(matrix) for matrix in matrices]
        # The count is an argument, so that one compiled program reaches every tile height.
        multiply = jax.jit(lambda x, packed, count: project(x, packed, count=count))
        results = {n: jax.device_get(multiply(x, packed, np.int32(n))) for n in TOKEN_COUNTS}
        return (
            [product[:n] for n in TOKEN_COUNTS for product in results[n]],
            [product[:n] for n in TOKEN_COUNTS for product in expected],
        )

    name = f"the CPU kernels' {block_format or 'float'} product ({instructions})"
    return compare(name, both, TOLERANCE)


def _float_case() -> tuple[np.ndarray, list[Any], list[np.ndarray]]:
    """The inputs, the matrices, and their expected products."""
    x, weights = random_arrays(np.float32, (max(TOKEN_COUNTS), INPUTS), (OUTPUTS, INPUTS))
    matrices = [weights.astype(dtype) for dtype in (np.float32, jnp.bfloat16, np.float16)]
    return x, matrices, [_product(x, matrix) for matrix in matrices]


def _integer_case(format: str) -> tuple[np.ndarray, list[Any], list[np.ndarray]]:
    """The same for a block format. Any bytes make a valid block."""
    rng, block = np.random.default_rng(0), BLOCK_FORMATS[format]
    blocks = INPUTS // block.weights
    words = rng.integers(2**32, size=(OUTPUTS, blocks, block.words), dtype=np.uint32)
    scales = block.stored_scales(rng.uniform(0.5, 1, (OUTPUTS, blocks, block.scales)))
    codes = rng.integers(-126, 127, (max(TOKEN_COUNTS), blocks, block.weights))
    # The largest and the smallest codes on both sides give the sums that are nearest to overflow.
    words[:4] = np.array([0xFFFFFFFF, 0, 0x7F7F7F7F, 0x80808080], np.uint32)[:, None, None]
    codes[-2], codes[-1] = 126, -126
    # The kernel quantises each block of inputs to 8 bits. These inputs are far from any rounding
    # tie, and their first value fixes the scale, so they must quantise to `codes`.
    noise = rng.uniform(-0.3, 0.3, codes.shape)
    codes[..., 0], noise[..., 0] = 127, 0
    steps = rng.uniform(0.5, 1, (*codes.shape[:2], 1))
    x, quantized_x = ((values * steps).reshape(-1, INPUTS) for values in (codes + noise, codes))

    matrix = Quantized(words, scales, format)
    weights = gguf.dequantize(matrix.to_bytes(), gguf.GGMLQuantizationType[format])
    return x.astype(np.float32), [matrix], [_product(quantized_x, weights)]


def _product(x: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """The reference product. It avoids BLAS, whose threads would keep spinning beside ours."""
    return np.einsum("ti,oi->to", x.astype(np.float64), matrix.astype(np.float64))
