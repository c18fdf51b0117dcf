"""Repacks a matrix for the CPU kernels, into panels of 16 interleaved outputs."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from tidar_jax.kernels.quantized import BLOCK_FORMATS, Quantized

PANEL_WIDTH = 16
FORMATS = ("float32", "bfloat16", "float16", *BLOCK_FORMATS)
"""In the order of `Format` in cpu/product.h."""
PAIRED = np.arange(PANEL_WIDTH).reshape(2, -1).T.ravel()
"""In bfloat16, outputs j and j + 8 share a 32-bit word, so that a shift or a mask widens either."""
ALIGNMENT = 64
"""XLA uses a host array without copying it if its address is a multiple of this."""


class Packed(struct.PyTreeNode):
    """An `[outputs, inputs]` matrix. Its arrays are `[outputs / 16, ..., 16]`.

    In a stack of matrices, each matrix's panels follow those of the one before.
    """

    arrays: tuple[Any, ...]
    """The bits of the weights or, for a quantised matrix, its words and its scales."""
    shape: tuple[int, ...] = struct.field(pytree_node=False)
    format: str = struct.field(pytree_node=False)

    def __getitem__(self, rows: Int[Array, "*batch"]) -> Float[Array, "*batch inputs"]:
        panel, lane = jnp.divmod(rows, PANEL_WIDTH)
        if self.format == "bfloat16":
            lane = jnp.asarray(np.argsort(PAIRED))[lane]
        taken = [array[panel, ..., lane] for array in self.arrays]
        if self.format in BLOCK_FORMATS:
            return Quantized(taken[0], taken[1], self.format).dequantize()
        return taken[0].view(self.format).astype(jnp.float32)


def pack(matrix: np.ndarray | Quantized) -> Packed:
    """Packs a matrix losslessly. Float32 weights that bfloat16 holds exactly are stored as that."""
    outputs_axis = len(matrix.shape) - 2
    if isinstance(matrix, Quantized):
        arrays = tuple(_in_panels(a, outputs_axis) for a in (matrix.words, matrix.scales))
        return Packed(arrays, matrix.shape, matrix.format)
    if matrix.dtype.itemsize > 2:
        narrow = matrix.astype(jnp.bfloat16)
        matrix = narrow if np.array_equal(narrow, matrix) else matrix.astype("f4", copy=False)
    # As integers, since XLA on a CPU widens a whole bfloat16 array to take a row of it.
    bits, format = matrix.view(f"u{matrix.itemsize}"), matrix.dtype.name
    order = PAIRED if format == "bfloat16" else slice(None)
    return Packed((_in_panels(bits, outputs_axis, order),), matrix.shape, format)


def kernel_arguments(weights: list[Any]) -> tuple[list[Array], np.ndarray]:
    """The arrays of these matrices and float32 vectors, and their formats; -1 stands for None."""
    arrays, formats = [], []
    for weight in weights:
        is_packed = isinstance(weight, Packed)
        formats.append(FORMATS.index(weight.format) if is_packed else -1 if weight is None else 0)
        arrays += jax.tree.leaves(weight)
    return arrays, np.array(formats, np.int32)


def _in_panels(array: np.ndarray, outputs_axis: int, order: Any = slice(None)) -> jax.Array:
    if missing := -array.shape[outputs_axis] % (2 * PANEL_WIDTH):  # panels are read in pairs
        array = np.pad(array, [(0, missing * (axis == outputs_axis)) for axis in range(array.ndim)])
    rows = array.reshape(-1, *array.shape[outputs_axis + 1 :])
    source = rows.reshape(-1, PANEL_WIDTH, *rows.shape[1:])
    panels = aligned_empty((len(source), *rows.shape[1:], PANEL_WIDTH), rows.dtype)
    step = max((1 << 18) // source[0].nbytes, 1)  # a chunk that fits in the CPU's cache
    for at in range(0, len(source), step):
        panels[at : at + step] = np.moveaxis(source[at : at + step, order], 1, -1)
    return jax.device_put(panels)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)
