"""The one decode state, with its settings held per row."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from tidar_jax.model.cache import Cache


class Settings(struct.PyTreeNode):
    """One value a row. They are all traced, so changing them never recompiles."""

    max_new_tokens: Int[Array, " batch"]
    temperature: Float[Array, " batch"]
    """0 is greedy."""
    top_k: Int[Array, " batch"]
    """0 is off."""
    top_p: Float[Array, " batch"]
    """1 is off."""
    seed: UInt32[Array, " batch"]

    @classmethod
    def create(
        cls,
        batch: int,
        *,
        max_new_tokens: ArrayLike | list = 256,
        temperature: ArrayLike | list = 0.0,
        top_k: ArrayLike | list = 0,
        top_p: ArrayLike | list = 1.0,
        seed: ArrayLike | list = 0,
    ) -> "Settings":
        """Each argument is one value, or one a row. A single seed s gives row i the seed s + i."""

        def per_row(value: Any, dtype: Any) -> Array:
            return jnp.broadcast_to(jnp.asarray(value, dtype), (batch,))

        wrapped = jax.tree.map(lambda s: s % 2**32 if isinstance(s, int) else s, seed)
        seeds = jnp.asarray(wrapped, jnp.uint32)
        return cls(
            max_new_tokens=per_row(max_new_tokens, jnp.int32),
            temperature=per_row(temperature, jnp.float32),
            top_k=per_row(top_k, jnp.int32),
            top_p=per_row(top_p, jnp.float32),
            seed=seeds if seeds.ndim else seeds + np.arange(batch, dtype=np.uint32),
        )


class DecodeState(struct.PyTreeNode):
    """With n = `cache.length`: the cache holds positions 0 to n - 1, and `tokens[n]` is the anchor.

    The anchor was sampled by the AR side, so it is part of the reply and needs no check.
    """

    tokens: Int[Array, "batch slots"]
    """The prompt, then the reply."""
    step_of_token: Int[Array, "batch slots"]
    """The step that emitted each token of the reply; the prefill is step 0."""
    cache: Cache
    drafts: Int[Array, "batch drafts"]
    """Guesses at the K - 1 tokens after the anchor. AR is the case with none."""
    prompt_len: Int[Array, " batch"]
    reply_len: Int[Array, " batch"]
    steps: Int[Array, " batch"]
    active: Bool[Array, " batch"]
    settings: Settings

    @property
    def draft_len(self) -> int:
        return self.drafts.shape[1] + 1

    @property
    def capacity(self) -> int:
        return self.tokens.shape[1]
