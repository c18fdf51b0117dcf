"""Sums a loss over chunks of a row, so that the logits of the whole batch never exist."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tidar_jax.model import sharding
from tidar_jax.training.objectives.losses import Metrics

Scored = tuple[Array, Metrics]
"""A loss and its metrics. Both can be summed over chunks."""
Score = Callable[[Any, Array, Any], Scored]


def in_chunks(scorer: Score, readout: Any, states: Array, labels: Any, size: int) -> Scored:
    """Computes `scorer(readout, states, labels)` for `size` positions of the second axis at a time.

    Only the loss has a gradient, and only for `readout` and `states`. It is taken while a chunk's
    logits still exist, so that they are neither stored nor computed twice. The last chunk's labels
    are padded with zeros, which `scorer` must give no weight.
    """
    readout, gathered = sharding.by_vocabulary(readout)
    count = -(-states.shape[1] // size)

    def score(readout: Any, states: Array, labels: Any) -> Scored:
        return scorer(readout, *gathered((states, labels)))

    if count == 1:
        return score(readout, states, labels)

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % count)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(len(x), count, -1, *x.shape[2:]).swapaxes(0, 1)

    def added(results: Scored) -> Scored:
        return jax.tree.map(lambda each: each.sum(0), results)

    @jax.custom_vjp
    def total(readout: Any, states: Array, labels: Any) -> Scored:
        return added(jax.lax.map(lambda chunk: score(readout, *chunk), (states, labels)))

    def forward(readout: Array, states: Array, labels: Any) -> tuple[Scored, tuple[Array, Array]]:
        def add_chunk(so_far: Array, chunk: Any) -> tuple[Array, Any]:
            with_gradients = jax.value_and_grad(score, (0, 1), has_aux=True)
            result, (for_readout, for_states) = with_gradients(readout, *chunk)
            return so_far + for_readout, (result, for_states)

        zeros = jnp.zeros_like(readout)
        for_readout, (results, for_states) = jax.lax.scan(add_chunk, zeros, (states, labels))
        return added(results), (for_readout, for_states)

    def backward(gradients: tuple[Array, Array], cotangents: Any) -> tuple[Any, ...]:
        return (*(gradient * cotangents[0].astype(gradient.dtype) for gradient in gradients), None)

    total.defvjp(forward, backward)
    return total(readout, *jax.tree.map(split, (states, labels)))
