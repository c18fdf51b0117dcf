"""Checks the H100's products against NumPy, and for batch invariance, before a model uses them."""

import functools
from typing import Any

import gguf
import jax
import jax.numpy as jnp
import numpy as np

from tidar_jax.kernels.checking import Check, compare, random_arrays
from tidar_jax.kernels.gpu.tiling import TILE_OUTPUTS, pack
from tidar_jax.kernels.grouped import apply_experts
from tidar_jax.kernels.matmul import project
from tidar_jax.kernels.quantized import BLOCK_FORMATS, Quantized

TOLERANCE = 2e-3
"""The kernel's last bits in float32 may round an occasional weight to the next bfloat16."""
EXPERTS_TOLERANCE = 2e-2
"""The hidden values between an expert's products are rounded to bfloat16."""
ROWS, FEW_ROWS = 272, slice(131, 140)
"""The most rows need two instructions or two tiles. The few need the smallest kernel."""
INPUTS = 1024
"""More steps than the pipeline has stages."""
SPLIT_INPUTS = 8192


@functools.cache
def check(format: str) -> Check:
    """Checks the dense product in one format."""

    def both() -> tuple[Any, Any]:
        from tidar_jax.kernels.gpu.product_kernel import MULTIPROCESSORS  # its import may fail too

        # Enough tiles of outputs that two warpgroups share the rows. The last one is partial.
        outputs = 2 * MULTIPROCESSORS * TILE_OUTPUTS - 10
        [x] = random_arrays(jnp.bfloat16, (ROWS, INPUTS))
        matrix, weights = random_weights((outputs, INPUTS), format)
        multiply = jax.jit(lambda x, matrix: project(x, [matrix], jnp.float32)[0])
        tiled = pack(matrix)
        result = np.asarray(multiply(x, tiled))
        _require_same_bits(multiply(x[FEW_ROWS], tiled), result[FEW_ROWS])

        # Narrow matrices share a launch, and their long inputs are split among programs.
        [long] = random_arrays(jnp.bfloat16, (8, SPLIT_INPUTS))
        narrow = [random_weights((n, SPLIT_INPUTS), format, seed=n) for n in (TILE_OUTPUTS, 10)]
        together = project(jnp.asarray(long), [pack(matrix) for matrix, _ in narrow], jnp.float32)
        expected = [long.astype(np.float32) @ floats.T for _, floats in narrow]
        return [result, *together], [x.astype(np.float32) @ weights.T, *expected]

    return compare(f"the H100's {format} product", both, TOLERANCE)


@functools.cache
def check_experts(format: str) -> Check:
    """Checks the grouped product in one format. One expert overflows a tile, and one is unused."""

    def both() -> tuple[Any, Any]:
        tokens, experts, width = 40, 8, max(getattr(BLOCK_FORMATS.get(format), "weights", 0), 64)
        x, weights = random_arrays(jnp.bfloat16, (1, tokens, width), (1, tokens, 2))
        chosen = np.stack([np.full(tokens, 4), np.arange(tokens) % 3], axis=-1)[None].astype("i4")
        cases = [random_weights((experts, width, width), format, seed) for seed in range(3)]
        stacks = [pack(stack) for stack, _ in cases]
        mix = jax.jit(functools.partial(apply_experts, activation=jnp.tanh))
        arguments = x, chosen, weights.astype(np.float32)
        result = np.asarray(mix(*arguments, *stacks))
        alone = mix(*(array[:, -1:] for array in arguments), *stacks)
        _require_same_bits(alone, result[:, -1:])

        gate, up, down = (floats[chosen[0]] for _, floats in cases)
        gated, linear = (np.einsum("ti,tehi->teh", x[0].astype("f4"), m) for m in (gate, up))
        hidden = np.tanh(gated) * linear * weights[0, ..., None].astype("f4")
        return result[0], np.einsum("teh,teoh->to", hidden, down)

    return compare(f"the H100's grouped {format} product", both, EXPERTS_TOLERANCE)


def random_weights(shape: tuple[int, ...], format: str, seed: int = 0) -> tuple[Any, np.ndarray]:
    """Returns a weight in this format, and its values as the tensor cores get them, in float32."""
    rng, size = np.random.default_rng(seed), shape[-1] ** -0.5
    if format == "bfloat16":
        matrix = rng.normal(0, size, shape).astype(jnp.bfloat16)
        return matrix, matrix.astype(np.float32)
    block = BLOCK_FORMATS[format]
    blocks = (*shape[:-1], shape[-1] // block.weights)
    words = rng.integers(2**32, size=(*blocks, block.words), dtype=np.uint32)  # all bits are valid
    size /= max((2**block.bits, *block.values)) * (1 if block.weights == 32 else 16)
    scales = block.stored_scales(size * rng.uniform(-2, 2, (*blocks, block.scales)))
    quantized = Quantized(words, scales, format)
    floats = gguf.dequantize(quantized.to_bytes(), gguf.GGMLQuantizationType[format])
    return quantized, floats.astype(jnp.bfloat16).astype(np.float32)


def _require_same_bits(in_small_batch: Any, in_large_batch: np.ndarray) -> None:
    if np.asarray(in_small_batch).tobytes() != in_large_batch.tobytes():
        raise ArithmeticError("a row's result depends on the rest of the batch")
