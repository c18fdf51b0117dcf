"""Rotary position embedding, in Hugging Face's half-split convention, and its scaling methods.

Each method lowers the frequencies of a head's pairs of dimensions, by the factors that `divisors`
returns. Some also scale the result by a `magnitude`.
"""

import math
from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Rotation = Float[Array, "2 batch tokens 1 pairs"]


@dataclass(frozen=True)
class Llama3Scaling:
    """High frequencies, which complete many turns within the original context, are unchanged. Low
    frequencies are divided by the full factor, and those between are interpolated."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context_len: int
    kind: Literal["llama3"] = "llama3"

    def divisors(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        turns = self.original_context_len * frequencies / (2 * np.pi)
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        return 1 / (kept + (1 - kept) / self.factor)


@dataclass(frozen=True)
class LinearScaling:
    factor: float
    kind: Literal["linear"] = "linear"

    def divisors(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        return np.full_like(frequencies, self.factor)


@dataclass(frozen=True)
class Yarn:
    """Like Llama 3's scaling, but interpolated linearly in a pair's index (arXiv 2309.00071)."""

    factor: float
    original_context_len: int
    magnitude: float
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    kind: Literal["yarn"] = "yarn"

    def divisors(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        turns, pairs = np.array([self.beta_fast, self.beta_slow]), len(frequencies)
        fast, slow = pairs * np.log(self.original_context_len / (2 * np.pi * turns)) / np.log(theta)
        if self.truncate:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
        slowed = np.clip((np.arange(pairs) - fast) / (slow - fast or 0.001), 0, 1)
        return 1 / (1 - slowed + slowed / self.factor)


def yarn_magnitude(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


@dataclass(frozen=True)
class LongRope:
    """Switches to `long_divisors` for the whole text once it exceeds the original context."""

    short_divisors: tuple[float, ...]
    long_divisors: tuple[float, ...]
    original_context_len: int
    magnitude: float
    kind: Literal["longrope"] = "longrope"

    def divisors(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        return np.array(self.short_divisors)


@dataclass(frozen=True)
class Proportional:
    """Only a `fraction` of the pairs turn: those with the highest frequencies. Unlike a partial
    rotary embedding, it keeps the pairing and the frequencies of the whole head."""

    fraction: float
    factor: float = 1.0
    kind: Literal["proportional"] = "proportional"

    def divisors(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        turns = np.arange(len(frequencies)) < int(self.fraction * len(frequencies))
        return np.where(turns, self.factor, np.inf)


RopeScaling = Llama3Scaling | LinearScaling | Yarn | LongRope | Proportional


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: RopeScaling | None = None

    def frequencies(self, width: int) -> np.ndarray:
        """Each pair's frequency, in radians per position, before any scaling."""
        return self.theta ** -(np.arange(0, width, 2) / width)

    def divisors(self, width: int) -> np.ndarray:
        frequencies = self.frequencies(width)
        return (
            self.scaling.divisors(frequencies, self.theta)
            if self.scaling
            else np.ones_like(frequencies)
        )


def rotation(
    rope: Rope,
    frequencies: np.ndarray,
    position: Int[Array, "batch tokens"],
    text_len: Int[Array, "batch tokens"] | None,
) -> Rotation:
    """The cosines and sines of each token's angles. Only LongRoPE needs its text's length."""
    scaling, scaled = rope.scaling, jnp.float32(frequencies / rope.divisors(2 * len(frequencies)))
    if isinstance(scaling, LongRope):
        assert text_len is not None
        is_long = text_len[..., None, None] > scaling.original_context_len
        scaled = jnp.where(is_long, jnp.float32(frequencies / scaling.long_divisors), scaled)
    angles = position[..., None, None].astype(jnp.float32) * scaled
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)]) * getattr(scaling, "magnitude", 1)


def rotate(
    x: Float[Array, "batch tokens heads head_dim"], by: Rotation
) -> Float[Array, "batch tokens heads head_dim"]:
    """Applies the rotation. Dimensions beyond its width are unchanged."""
    (cos, sin), width = by, 2 * by.shape[-1]
    halves = x[..., :width].astype(jnp.float32).reshape(*x.shape[:-1], 2, width // 2)
    rotated = halves * cos[..., None, :] + halves[..., ::-1, :] * jnp.stack([-sin, sin], axis=-2)
    rotated = rotated.reshape(*x.shape[:-1], width).astype(x.dtype)
    return rotated if width == x.shape[-1] else jnp.concatenate([rotated, x[..., width:]], axis=-1)
