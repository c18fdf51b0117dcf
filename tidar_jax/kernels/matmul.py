"""Matrix products with weights.

`Packed` matrices run on the CPU kernel, `Tiled` ones on the H100 kernel, and others on XLA.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tidar_jax import device
from tidar_jax.kernels import native
from tidar_jax.kernels.gpu.tiling import Tiled
from tidar_jax.kernels.packing import Packed, kernel_arguments
from tidar_jax.kernels.quantized import Quantized

Matrix = Float[Array, "_ _"] | Quantized | Packed | Tiled
MAX_UNROLLED_TILES = 8
"""Enough for the engine's steps. `decode_tokens` may prefill many more rows at once."""


def project(
    x: Float[Array, "*batch inputs"],
    matrices: Sequence[Matrix],
    dtype: Any = None,
    count: Int[Array, ""] | None = None,
    batch_invariant: bool = False,
) -> list[Float[Array, "*batch _"]]:
    """Returns `x @ matrix.T` for each matrix, in `dtype` or else the type of `x`.

    For a quantised matrix, the CPU kernel first quantises `x` to 8 bits, per token and group of 32.
    The XLA path does not, because its sums vary with the step's shape, and quantising would magnify
    that. Nor does the H100 kernel.

    If `count` is given, only the first `count` rows of the result are defined.

    With `batch_invariant`, a row's result has the same bits whatever the number of rows and its
    place among them, and there is no gradient. The kernels are always batch invariant.
    """
    if any(matrix.shape[1] != x.shape[-1] for matrix in matrices):
        raise ValueError(f"cannot project {x.shape} with {[matrix.shape for matrix in matrices]}")
    if packed := [matrix for matrix in matrices if isinstance(matrix, Packed)]:
        shapes = [jax.ShapeDtypeStruct((*x.shape[:-1], m.shape[0]), jnp.float32) for m in packed]
        arrays, formats = kernel_arguments(packed)
        wanted = np.int32(x.size // x.shape[-1]) if count is None else count.astype(jnp.int32)
        return list(native.kernel("tidar_project", shapes)(x, wanted, *arrays, formats=formats))
    # With more axes, XLA on a CPU copies each gradient to transpose it.
    rows = x.reshape(-1, x.shape[-1])
    floats = {i: _as_floats(m, rows) for i, m in enumerate(matrices) if not isinstance(m, Tiled)}
    multiply = _multiply_in_tiles if batch_invariant and floats else _multiply
    results = dict(zip(floats, multiply(rows, [*floats.values()], dtype or x.dtype), strict=True))
    if tiled := {i: matrix for i, matrix in enumerate(matrices) if isinstance(matrix, Tiled)}:
        from tidar_jax.kernels.gpu import product  # Mosaic GPU is slow to import

        products = product.multiply(rows, [*tiled.values()], dtype or x.dtype)
        results.update(zip(tiled, products, strict=True))
    return [results[i].reshape(*x.shape[:-1], m.shape[0]) for i, m in enumerate(matrices)]


def invariant_tile_rows() -> int:
    """The number of rows in every batch-invariant product that XLA runs."""
    return 16 if device.current().is_host else 128


def _multiply(rows: Array, matrices: list[Array], dtype: Any) -> list[Array]:
    if len(rows) == 1 and rows.dtype == jnp.bfloat16 and not device.current().has_16_bit_floats:
        # XLA is ten times slower on one bfloat16 row than on two, which would penalise AR.
        return [y[:1] for y in _multiply(jnp.pad(rows, ((0, 1), (0, 0))), matrices, dtype)]
    precision = precision_for(rows.dtype)
    return [
        jnp.einsum("ri,oi->ro", rows, matrix, precision=precision, preferred_element_type=dtype)
        for matrix in matrices
    ]


def _multiply_in_tiles(rows: Array, matrices: list[Array], dtype: Any) -> list[Array]:
    """XLA chooses the order of a product's sums by its shape, so all products get one shape."""
    size = invariant_tile_rows()
    tiles = jnp.pad(rows, ((0, -len(rows) % size), (0, 0))).reshape(-1, size, rows.shape[1])
    barrier = jax.lax.optimization_barrier
    if device.current().is_host:

        def run_tile(index: Any, results: list[Array]) -> list[Array]:
            products = _multiply(tiles[index], matrices, dtype)
            return [y.at[index].set(new) for y, new in zip(results, products, strict=True)]

        results = [jnp.zeros((len(tiles), size, len(matrix)), dtype) for matrix in matrices]
        # XLA would inline a loop of one tile, and then round its inputs and results differently.
        results = jax.lax.fori_loop(0, barrier(jnp.int32(len(tiles))), run_tile, results)
    elif len(tiles) > MAX_UNROLLED_TILES:
        results = jax.lax.map(lambda tile: barrier(_multiply(tile, matrices, dtype)), tiles)
    else:
        # A loop would split a CUDA graph. The barriers keep XLA from merging or fusing products.
        operands = (barrier((tile, matrices)) for tile in tiles)
        by_tile = [barrier(_multiply(tile, same, dtype)) for tile, same in operands]
        results = [jnp.stack(products) for products in zip(*by_tile, strict=True)]
    return [y.reshape(-1, y.shape[-1])[: len(rows)] for y in results]


def _as_floats(matrix: Any, x: Array) -> Array:
    if isinstance(matrix, Quantized):
        # Depend on the input, so that XLA cannot dequantise all weights ahead of their use.
        if device.current().is_host:  # on a CPU, XLA removes the barrier too early
            zero = 0 * jnp.nan_to_num(x[:1, :1]).astype(jnp.float32).sum()
            matrix = matrix.replace(scales=matrix.scales + zero)
        matrix = jax.lax.optimization_barrier((matrix, x))[0].dequantize()
    return jnp.asarray(matrix, x.dtype)


def take_rows(matrix: Matrix, rows: Int[Array, "*batch"]) -> Float[Array, "*batch inputs"]:
    """Returns `matrix[rows]`, so that one copy of a tied embedding serves both of its uses."""
    taken = matrix[rows]
    return taken.dequantize() if isinstance(taken, Quantized) else taken


def precision_for(dtype: Any) -> jax.lax.Precision | None:
    """Full precision for float32, which accelerators would otherwise multiply in fewer bits."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def cpu_norm(
    x: Float[Array, "*batch width"], eps: float, scale: Float[Array, " width"]
) -> Float[Array, "*batch width"]:
    """RMS norm on the CPU kernel. A token's result does not depend on the rest of the batch."""
    result = jax.ShapeDtypeStruct(x.shape, jnp.float32)
    return native.kernel("tidar_norm", result)(x, scale, eps=np.float32(eps))


def cpu_argmax(scores: Float[Array, "rows 1 vocab"], count: Int[Array, ""]) -> Int[Array, "rows 1"]:
    """The best token of each of the first `count` rows. XLA takes about ten times as long."""
    result = jax.ShapeDtypeStruct(scores.shape[:-1], jnp.int32)
    return native.kernel("tidar_argmax", result)(scores, count.astype(jnp.int32))
