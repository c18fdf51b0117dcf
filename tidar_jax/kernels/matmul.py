"""Products with weight matrices: plain ones run on XLA, packed ones on the CPU kernel."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from tidar_jax.kernels import native

PANEL_WIDTH = 16
HALF = PANEL_WIDTH // 2


class Packed(struct.PyTreeNode):
    """An `[outputs, inputs]` matrix in the order in which the CPU kernel reads it.

    `panels` is `[outputs / 16, inputs, 16]` in float32. Weights that are exactly bfloat16 take
    half the bytes: `[outputs / 16, inputs, 8]` words, with outputs j and j + 8 in word j.
    `pack_rounded` halves that again: a signed word has those outputs' bytes for two inputs, and a
    panel ends with its 16 scales.
    """

    panels: Any
    shape: tuple[int, ...] = struct.field(pytree_node=False)


Matrix = Float[Array, "_ _"] | Packed


def pack(matrix: np.ndarray) -> Packed:
    """Packs a matrix without rounding any weight."""
    narrow = matrix.astype(jnp.bfloat16, copy=False)
    if narrow is matrix or np.array_equal(narrow.astype(np.float32), matrix):
        panels = _in_words(narrow.view(np.uint16))
    else:
        panels = np.ascontiguousarray(_in_panels(matrix).swapaxes(1, 2), np.float32)
    return Packed(jax.device_put(panels), matrix.shape)


def pack_rounded(matrix: np.ndarray) -> Packed:
    """Packs a matrix in 8 bits, with a scale for each output. It is for drafts alone."""
    if matrix.shape[1] % 2:
        return pack(matrix)
    matrix = matrix.astype(np.float32, order="C", copy=False)
    scales = np.abs(matrix).max(1, keepdims=True, initial=1e-30) / np.float32(127)
    words = _in_words(np.rint(matrix / scales).astype(np.int8).view(np.uint16))
    panels = np.hstack([words, _in_panels(scales).view(np.uint32).reshape(-1, 2, HALF)])
    return Packed(jax.device_put(panels.view(np.int32)), matrix.shape)


def _in_panels(rows: np.ndarray) -> np.ndarray:
    if missing := -len(rows) % (2 * PANEL_WIDTH):  # panels are read in pairs
        rows = np.pad(rows, ((0, missing), (0, 0)))
    return rows.reshape(-1, PANEL_WIDTH, rows.shape[1])


def _in_words(rows: np.ndarray) -> np.ndarray:
    low, high = _in_panels(rows).reshape(-1, 2, HALF, rows.shape[1]).swapaxes(0, 1)
    words = np.left_shift(high, 16, dtype=np.uint32)
    words |= low
    return np.stack(list(words.swapaxes(0, 1)), axis=-1)


def project(
    x: Float[Array, "*batch inputs"], matrices: Sequence[Matrix], dtype: Any = None
) -> list[Float[Array, "*batch _"]]:
    """Returns `x @ matrix.T` for each matrix, in `dtype` or else the type of `x`."""
    if any(matrix.shape[1] != x.shape[-1] for matrix in matrices):
        raise ValueError(f"cannot project {x.shape} with {[matrix.shape for matrix in matrices]}")
    if packed := [matrix for matrix in matrices if isinstance(matrix, Packed)]:
        shapes = [jax.ShapeDtypeStruct((*x.shape[:-1], m.shape[0]), jnp.float32) for m in packed]
        return list(native.kernel("project", shapes)(x, *(matrix.panels for matrix in packed)))
    if x.size == x.shape[-1] and x.dtype == jnp.bfloat16 and jax.default_backend() == "cpu":
        # XLA takes ten times longer over one such row than over two, which would flatter TiDAR.
        return [y[0] for y in project(jnp.stack([x, jnp.zeros_like(x)]), matrices, dtype)]
    # With more axes, XLA on a CPU copies each gradient to transpose it.
    rows = x.reshape(-1, x.shape[-1])
    return [
        jnp.einsum(
            "ri,oi->ro",
            rows,
            jnp.asarray(matrix, x.dtype),
            precision=precision_for(x.dtype),
            preferred_element_type=dtype or x.dtype,
        ).reshape(*x.shape[:-1], matrix.shape[0])
        for matrix in matrices
    ]


def take_rows(matrix: Matrix, rows: Int[Array, "*batch"]) -> Float[Array, "*batch inputs"]:
    """Returns `matrix[rows]`, so that one copy of a tied embedding serves both of its uses."""
    if not isinstance(matrix, Packed):
        return matrix[rows]
    panel, lane = rows // PANEL_WIDTH, rows % PANEL_WIDTH
    if matrix.panels.dtype == jnp.float32:
        return matrix.panels[panel, :, lane]
    words = matrix.panels[panel, :, lane % HALF]
    bits = jnp.where(lane[..., None] < HALF, words, words >> 16) << 16
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def precision_for(dtype: Any) -> jax.lax.Precision | None:
    """float32 is the exact mode, and accelerators would otherwise multiply it in fewer bits."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None
