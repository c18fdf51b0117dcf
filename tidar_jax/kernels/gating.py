"""How a gated MLP combines its gate and up projections."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array


@dataclass(frozen=True)
class ClampedSwiglu:
    """The form in gpt-oss: both projections are clamped, and 1 is added to the up projection."""

    limit: float
    sharpness: float


Activation = Callable[[Array], Array] | ClampedSwiglu


def gated(activation: Activation, gate: Array, up: Array) -> Array:
    if not isinstance(activation, ClampedSwiglu):
        return activation(gate) * up
    gate, up = (
        jnp.minimum(gate, activation.limit),
        jnp.clip(up, -activation.limit, activation.limit),
    )
    return gate * jax.nn.sigmoid(activation.sharpness * gate) * (up + 1)
