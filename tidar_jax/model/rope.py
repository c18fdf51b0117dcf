"""Rotary position embedding, in Hugging Face's half-split convention."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tidar_jax.model.config import BackboneConfig

Rotation = Float[Array, "2 batch tokens 1 half_head_dim"]


def rotation(position: Int[Array, "batch tokens"], config: BackboneConfig) -> Rotation:
    """The cosines and sines of each token's angles, which all layers share."""
    angles = position[..., None, None].astype(jnp.float32) * frequencies(config)
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)])


def rotate(
    x: Float[Array, "batch tokens heads head_dim"], by: Rotation
) -> Float[Array, "batch tokens heads head_dim"]:
    cos, sin = by
    halves = x.astype(jnp.float32).reshape(*x.shape[:-1], 2, x.shape[-1] // 2)
    rotated = halves * cos[..., None, :] + halves[..., ::-1, :] * jnp.stack([-sin, sin], axis=-2)
    return rotated.reshape(x.shape).astype(x.dtype)


def frequencies(config: BackboneConfig) -> np.ndarray:
    """The angle by which each pair turns from one position to the next."""
    angles = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    if scaling := config.rope_scaling:
        # Pairs that turn often within the original context keep their speed, those that turn
        # rarely are slowed by the whole factor, and those between are blended.
        turns = scaling.original_context_len * angles / (2 * np.pi)
        kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
        angles = angles * (kept + (1 - kept) / scaling.factor)
    return (angles / (config.rope_divisors or 1)).astype(np.float32)
