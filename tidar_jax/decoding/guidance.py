"""Classifier-free guidance. A guided request is two rows of the batch, with different contexts.

Both rows compute the same guided scores and hold the same settings, so they pick the same tokens
and need no other synchronisation.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from tidar_jax.decoding.branching import only_if
from tidar_jax.decoding.settings import Features
from tidar_jax.kernels import sums
from tidar_jax.model.arrays import AnyArray

Scores = Float[Array, "batch tokens vocab"]


class Guidance(struct.PyTreeNode):
    """For each row, the two rows of its request. An unguided row points to itself twice."""

    conditional: Int[AnyArray, " batch"]
    unconditional: Int[AnyArray, " batch"]
    scale: Float[AnyArray, " batch"]

    @classmethod
    def off(cls, batch: int) -> "Guidance":
        rows: Any = np.arange(batch, dtype=np.int32)
        return cls(rows, rows.copy(), (0 * rows + 1).astype(np.float32))


def guide(
    logits: Scores, guidance: Guidance, features: Features, among: Array | None = None
) -> Scores:
    """Applies guidance. If `logits` is part of a larger batch, the guidance's row indices refer
    to that batch, which is passed as `among`."""
    if features < Features.ALL:
        return logits
    paired, batch = (
        guidance.conditional != guidance.unconditional,
        logits if among is None else among,
    )

    def guided() -> Scores:
        conditional, unconditional = (
            batch[rows] - sums.logsumexp(batch[rows])
            for rows in (guidance.conditional, guidance.unconditional)
        )
        scores = unconditional + guidance.scale[:, None, None] * (conditional - unconditional)
        return jnp.where(paired[:, None, None], scores, logits)

    return only_if(paired.any(), guided, lambda: logits)
