"""Says which recurrences the H100's kernels take, and checks them before a model uses them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tidar_jax.kernels.checking import Check, compare, random_arrays
from tidar_jax.kernels.recurrence import (
    Kernels,
    Recurrence,
    RecurrenceWeights,
    States,
    Walk,
    advance,
)

WARPGROUP_THREADS = 128
COLUMNS = 32
"""The columns of a head's matrix that one program holds."""
TILE_ROWS = 16
"""A warp holds this many rows at once, and then the next so many."""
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
USUAL = (
    Recurrence("delta", 8192, 4, heads=32, key_heads=16, key_dim=128, value_dim=128),
    Recurrence("mamba", 4352, 4, heads=64, key_heads=1, key_dim=128, value_dim=64),
    Recurrence("convolution", 2048, 3),
)
"""Those of Qwen3.5-9B, granite-4.0-h-micro and LFM2-1.2B."""


def kernels() -> Kernels:
    from tidar_jax.kernels.gpu import convolution, recurrence  # Mosaic GPU is slow to import

    return Kernels(convolution.convolve, recurrence.update_matrices)


def why_unsupported(recurrence: Recurrence) -> str | None:
    rows, columns = recurrence.key_dim, recurrence.value_dim
    if rows % TILE_ROWS or rows > MAX_KEY_DIM or columns % COLUMNS:
        return f"no kernel takes recurrent states of {rows} x {columns}"
    if any(width % WARPGROUP_THREADS for width in recurrence.widths):
        return (
            f"no kernel takes a convolution of {' + '.join(map(str, recurrence.widths))} channels"
        )
    return None


@functools.cache
def check(recurrence: Recurrence, dtype: Any) -> Check:
    """Compares the outputs and the slots with the reference implementation's."""
    walk = padded_walk(EXAMPLE, len(EXAMPLE) + 2)
    weights, inputs, states = random_case(recurrence, len(walk.used), dtype)

    @jax.jit
    def both(weights: Any, inputs: Any, walk: Any, states: Any) -> Any:
        run = functools.partial(advance, recurrence, weights, inputs, walk, states, 1)
        return run(kernels()), run(None)

    name = f"the H100's {recurrence.rule} recurrence"
    return compare(name, lambda: both(weights, inputs, walk, states), TOLERANCE)


def padded_walk(tokens: Sequence[tuple[int, int, int]], entries: int) -> Walk:
    """From each used token's parent, source and target."""
    unused = [(-1, NO_SLOT, NO_SLOT)] * (entries - len(tokens))
    return Walk(np.arange(entries) < len(tokens), *np.array([*tokens, *unused], np.int32).T)


def random_case(
    recurrence: Recurrence, tokens: int, dtype: Any = jnp.bfloat16
) -> tuple[RecurrenceWeights, np.ndarray, States]:
    """Weights, the tokens' inputs, and the slots of two layers."""
    channels, taps, heads = recurrence.channels, recurrence.taps, recurrence.heads
    convolution, bias, (offset, rate, skip), inputs, tails, matrices = random_arrays(
        np.float32,
        (taps * channels,),
        (channels,),
        (3, heads),
        (tokens, channels + heads * (1 + (recurrence.rule == "delta"))),
        (2, SLOTS, taps - 1, channels),
        (2, SLOTS, heads * recurrence.key_dim, recurrence.value_dim),
    )
    weights = RecurrenceWeights(convolution / taps, bias, offset, -0.2 * abs(rate), skip)
    if recurrence.rule != "mamba":
        weights = weights._replace(convolution_bias=None, skip=None)
    return weights, inputs.astype(dtype), States(tails, matrices if heads else None)
