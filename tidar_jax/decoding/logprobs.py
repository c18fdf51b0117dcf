"""Log-probabilities of the chosen and the likeliest tokens, after guidance but no temperature."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from tidar_jax.decoding.branching import only_if
from tidar_jax.decoding.sampling import top
from tidar_jax.kernels import sums
from tidar_jax.model.arrays import AnyArray

MAX_TOP = 20


class Logprobs(struct.PyTreeNode):
    """Along the last axis: the chosen token, and then the likeliest ones."""

    token_ids: Int[AnyArray, "*batch entries"]
    values: Float[AnyArray, "*batch entries"]

    @classmethod
    def zeros(cls, shape: tuple[int, ...], vocab_size: int) -> "Logprobs":
        zeros: Any = np.zeros((*shape, 1 + min(MAX_TOP, vocab_size)), np.int32)
        return cls(zeros, zeros.astype(np.float32))


def logprobs_of(
    logits: Float[Array, "batch tokens vocab"],
    chosen: Int[Array, "batch tokens"],
    wanted: Bool[Array, " batch"],
) -> Logprobs:
    def compute() -> Logprobs:
        token_ids = jnp.concatenate([chosen[..., None], top(logits, MAX_TOP)[1]], axis=-1)
        values = jnp.take_along_axis(logits, token_ids, axis=-1) - sums.logsumexp(logits)
        return Logprobs(token_ids, values)

    return only_if(wanted.any(), compute, lambda: Logprobs.zeros(chosen.shape, logits.shape[2]))
