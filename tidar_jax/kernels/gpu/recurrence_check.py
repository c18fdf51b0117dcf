"""Says which recurrences the H100's kernel takes, and checks it before a model uses it."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tidar_jax.kernels.checking import Check, compare, random_arrays
from tidar_jax.kernels.recurrence import (
    Recurrence,
    UpdateMatrices,
    Updates,
    Walk,
    update_matrices,
)

COLUMNS = 32
"""The columns of a head's matrix that one program holds."""
MAX_KEY_DIM = 128
"""Longer columns would not fit in its registers."""
TOLERANCE = 1e-4
SLOTS = NO_SLOT = 6
EXAMPLE = [  # each token's parent, source and target
    # A prompt that begins, and leaves its state behind on the way.
    *[(-1, NO_SLOT, NO_SLOT), (0, NO_SLOT, 4), (1, NO_SLOT, 1)],
    # An anchor, and a tree of drafts in which the last has to replay two ancestors.
    *[(-1, 2, 2), *((parent, NO_SLOT, NO_SLOT) for parent in (3, 4, 3, 4, 5))],
    # A token that moves on to another slot.
    (-1, 0, 3),
]
USUAL = (Recurrence("delta", 0, 4, 32, 16, 128, 128), Recurrence("mamba", 0, 4, 64, 1, 128, 64))
"""The heads of Qwen3.5-9B and of granite-4.0-h-micro."""


def kernel() -> UpdateMatrices:
    """The kernel is imported only when needed, since Pallas takes a while to import."""
    return importlib.import_module("tidar_jax.kernels.gpu.recurrence").update_matrices


def supported(recurrence: Recurrence) -> bool:
    rows, columns = recurrence.key_dim, recurrence.value_dim
    return rows % 16 == 0 and rows <= MAX_KEY_DIM and columns % COLUMNS == 0


@functools.cache
def check(recurrence: Recurrence) -> Check:
    """Compares the outputs and the slots with the reference implementation's."""

    @jax.jit
    def both(*arguments: Any) -> Any:
        return [version(recurrence, *arguments, 1) for version in (kernel(), update_matrices)]

    walk = padded_walk(EXAMPLE, len(EXAMPLE) + 2)
    updates, matrices = random_inputs(recurrence, len(walk.used))
    name = f"the H100's kernel for the {recurrence.rule} recurrence"
    return compare(name, lambda: both(updates, walk, matrices), TOLERANCE)


def padded_walk(tokens: Sequence[tuple[int, int, int]], entries: int) -> Walk:
    """From each used token's parent, source and target."""
    unused = [(-1, NO_SLOT, NO_SLOT)] * (entries - len(tokens))
    return Walk(np.arange(entries) < len(tokens), *np.array([*tokens, *unused], np.int32).T)


def random_inputs(recurrence: Recurrence, tokens: int) -> tuple[Updates, np.ndarray]:
    """Updates of the sizes that a model's have, and the slots of two layers."""
    heads, key_dim, value_dim = recurrence.heads, recurrence.key_dim, recurrence.value_dim
    vectors, values, gates, matrices = random_arrays(
        np.float32,
        (2, tokens, recurrence.key_heads, key_dim),
        (tokens, heads, value_dim),
        (2, tokens, heads),
        (2, SLOTS, heads * key_dim, value_dim),
    )
    (queries, keys), (decay, strength) = vectors * key_dim**-0.5, 1 / (1 + np.exp(-1 - gates))
    return Updates(queries, keys, values, decay, strength), matrices
