"""Dense products on an H100: how they are divided among programs, and the bytes that they move."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from tidar_jax.kernels.gpu.product_kernel import (
    DENSE_NAME,
    GROUPED_NAME,
    MAX_WGMMA_ROWS,
    MULTIPROCESSORS,
    ROW_ALIGNMENT,
    Visits,
    launch,
    max_tile_rows,
)
from tidar_jax.kernels.gpu.tiling import BLOCK_INPUTS, TILE_OUTPUTS, Tiled, round_up

SHORTEST_SPLIT = {"bfloat16": 4096, "quantised": 2048}
"""The fewest inputs in a split. Shorter ones would move too many bytes of partial sums."""


def multiply(
    rows: Float[Array, "rows inputs"], matrices: Sequence[Tiled], dtype: Any
) -> list[Float[Array, "rows _"]]:
    """Returns `rows @ matrix.T` for each matrix. Matrices that are alike share a launch."""
    if not len(rows):
        return [jnp.zeros((0, matrix.shape[0]), dtype) for matrix in matrices]

    def run(alike: list[Tiled]) -> Array:
        splits, tile_rows = count_splits(alike[0]), _tile_rows(len(rows), alike[0].format)
        padded = pad_rows(rows, round_up(len(rows), tile_rows), alike[0])
        stored = jnp.dtype(dtype if splits == 1 else jnp.float32)
        sums = launch(padded, alike, None, tile_rows=tile_rows, splits=splits, dtype=stored)
        total = functools.reduce(jnp.add, sums)  # `sum` would leave the order to XLA
        return total.reshape(len(padded), -1)[: len(rows)].astype(dtype)

    return in_launches(matrices, run)


def in_launches(matrices: Sequence[Tiled], run: Any) -> list[Array]:
    """Calls `run` on each set of matrices that can share a launch, and cuts up its results."""
    launches: dict[tuple[str, int], list[int]] = {}
    for index, matrix in enumerate(matrices):
        launches.setdefault((matrix.format, count_splits(matrix)), []).append(index)
    results = {}
    for indices in launches.values():
        side_by_side, start = run([matrices[index] for index in indices]), 0
        for index in indices:
            results[index] = side_by_side[..., start : start + matrices[index].shape[-2]]
            start += matrices[index].padded_shape[-2]
    return [results[index] for index in range(len(matrices))]


def pad_rows(rows: Array, count: int, matrix: Tiled) -> Array:
    """Pads with zeros, to `count` rows of the matrix's padded width."""
    if rows.dtype != jnp.bfloat16:
        raise ValueError(f"the H100's product takes bfloat16 inputs, not {rows.dtype}")
    return jnp.pad(rows, ((0, count - len(rows)), (0, matrix.padded_shape[-1] - rows.shape[1])))


def count_splits(matrix: Tiled) -> int:
    """The number of programs that share the inputs of one tile of outputs.

    A matrix with few outputs would leave multiprocessors idle. A split changes the order of the
    sums, so it follows from the matrix alone: not from the rows, nor the others in its launch.
    """
    *stack, outputs, inputs = matrix.padded_shape
    if stack:  # the chosen experts make enough programs
        return 1
    # Unpacking takes many instructions, and a second program hides the first one's waits.
    kind, resident = ("bfloat16", 1) if matrix.format == "bfloat16" else ("quantised", 2)
    wanted = resident * MULTIPROCESSORS // (outputs // TILE_OUTPUTS)
    most = min(wanted, inputs // SHORTEST_SPLIT[kind])
    return max((n for n in range(2, most + 1) if inputs % (n * BLOCK_INPUTS) == 0), default=1)


def _tile_rows(rows: int, format: str) -> int:
    """Each tile of rows reads all the weights, so the tiles are as few as can be."""
    size = math.ceil(rows / math.ceil(rows / max_tile_rows(format)))
    return round_up(size, ROW_ALIGNMENT * math.ceil(size / MAX_WGMMA_ROWS))


def bytes_moved(
    name: str, operands: Sequence[Any], result: Any, visits: int | None = None
) -> int | None:
    """The bytes that one launch reads and writes, or None if `name` holds neither kernel's name.

    The operands and the result have `dimensions` and `bytes`. The result's shape gives the grid:
    all the weights are read once for each tile of rows, and one expert's once for each visit. Rows
    are counted once, since they stay in the L2 cache. `visits` is the number that a grouped product
    makes: one for each expert in use, unless its rows overflow a tile. None stands for the most.
    """
    if DENSE_NAME not in name and GROUPED_NAME not in name:
        return None
    rows, *weights = (operand.bytes for operand in operands)
    row_tiles = result.dimensions[1]
    if DENSE_NAME in name:
        return rows + row_tiles * sum(weights) + result.bytes
    tables, experts = len(Visits._fields), operands[1].dimensions[0]
    each_visit = sum(weights[:-tables]) // experts + result.bytes // row_tiles
    return rows + sum(weights[-tables:]) + each_visit * min(visits or row_tiles, row_tiles)
