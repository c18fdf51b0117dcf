"""Sums a loss over chunks of a row, so that the logits of the whole batch never exist."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from tidar_jax import device
from tidar_jax.kernels.matmul import project
from tidar_jax.model import sharding
from tidar_jax.model.transformer import to_logits
from tidar_jax.training.objectives.losses import Metrics

Scored = tuple[Array, Metrics]
"""A loss and its metrics. Both can be summed over chunks."""
Score = Callable[[Any, Array, Any], Scored]


def in_chunks(
    scorer: Score, readout: Any, states: Array, labels: Any, size: int, is_sharded: bool = True
) -> Scored:
    """Computes `scorer(readout, states, labels)` for `size` positions of the second axis at a time.

    Only the loss has a gradient, and only for `readout` and `states`. It is taken while a chunk's
    logits still exist, so that they are neither stored nor computed twice. The last chunk's labels
    are padded with zeros, which `scorer` must give no weight.

    If every device has the whole readout, pass `is_sharded=False`, and no states are exchanged.
    The readout may be a tuple of matrices over the same vocabulary.
    """

    def prepared(matrix: Any) -> tuple[Any, Callable[[Any], Any]]:
        if device.current().has_16_bit_floats and isinstance(matrix, jax.Array):
            matrix = matrix.astype(states.dtype)  # once, and before the devices exchange it
        return sharding.by_vocabulary(matrix) if is_sharded else (matrix, lambda x: x)

    if isinstance(readout, tuple):
        readout, (gathered, *_) = zip(*map(prepared, readout), strict=True)
    else:
        readout, gathered = prepared(readout)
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

    def forward(readout: Any, states: Array, labels: Any) -> tuple[Scored, tuple[Any, Array]]:
        def add_chunk(so_far: Any, chunk: Any) -> tuple[Any, Any]:
            with_gradients = jax.value_and_grad(score, (0, 1), has_aux=True)
            result, (for_readout, for_states) = with_gradients(readout, *chunk)
            return optax.tree.add(so_far, for_readout), (result, for_states)

        zeros = optax.tree.zeros_like(readout, jnp.float32)
        for_readout, (results, for_states) = jax.lax.scan(add_chunk, zeros, (states, labels))
        return added(results), (optax.tree.cast_like(for_readout, readout), for_states)

    def backward(gradients: tuple[Any, Array], cotangents: Any) -> tuple[Any, ...]:
        return (
            *jax.tree.map(lambda each: each * cotangents[0].astype(each.dtype), gradients),
            None,
        )

    total.defvjp(forward, backward)
    return total(readout, *jax.tree.map(split, (states, labels)))


def trained_logits(states: Array, readout: Any) -> Array:
    """Float32 logits whose backward pass runs in the type of `states`, as the layers' does.

    Their float32 gradient would make both of its products float32, which a GPU multiplies at half
    the rate, and would double the bytes of the states' gradient that the devices exchange.
    """
    if device.current().has_16_bit_floats:
        return _logits_with_narrow_gradient(states, readout)
    return to_logits(states, readout)


@jax.custom_vjp
def _logits_with_narrow_gradient(states: Array, readout: Any) -> Array:
    return to_logits(states, readout)


def _logits_forward(states: Array, readout: Array) -> tuple[Array, tuple[Array, Array]]:
    return to_logits(states, readout), (states, readout)


def _logits_backward(inputs: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    logits, backward = jax.vjp(lambda states, readout: project(states, [readout])[0], *inputs)
    return backward(gradient.astype(logits.dtype))


_logits_with_narrow_gradient.defvjp(_logits_forward, _logits_backward)
