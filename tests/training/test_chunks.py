"""The loss over chunks, as an accelerator computes it in bfloat16."""

import re

import jax
import jax.numpy as jnp
import numpy as np

from tidar_jax import device
from tidar_jax.training.objectives.chunks import in_chunks, trained_logits
from tidar_jax.training.objectives.losses import cross_entropy

RNG = np.random.default_rng(0)
READOUT = RNG.normal(size=(50, 16)).astype(jnp.bfloat16).astype(np.float32)
STATES, TARGETS = RNG.normal(size=(2, 12, 16)).astype(jnp.bfloat16), RNG.integers(50, size=(2, 12))


def chunked_loss(readout, states):
    def score(readout, states, targets):
        return cross_entropy(trained_logits(states, readout), targets).sum(), {}

    return in_chunks(score, readout, states, jnp.asarray(TARGETS), 4)[0]


def test_an_accelerator_multiplies_only_bfloat16_and_gets_the_exact_gradients_rounded():
    with device.tracing_for("gpu"):
        lowered = jax.jit(jax.value_and_grad(chunked_loss, (0, 1))).lower(READOUT, STATES)
    operands = re.findall(r"dot_general .*: \(tensor<\S*x(\w+)>, \S*x(\w+)>\)", lowered.as_text())
    assert operands == [("bf16", "bf16")] * 3
    loss, gradients = lowered.compile()(READOUT, STATES)

    states, is_target = STATES.astype(np.float64).reshape(-1, 16), np.eye(50)[TARGETS.ravel()]
    probabilities = np.exp(states @ READOUT.T)
    probabilities /= probabilities.sum(-1, keepdims=True)
    np.testing.assert_allclose(loss, -(is_target * np.log(probabilities)).sum(), rtol=1e-5)
    for_logits = probabilities - is_target
    assert [gradient.dtype for gradient in gradients] == [READOUT.dtype, STATES.dtype]
    for ours, exact in zip(gradients, (for_logits.T @ states, for_logits @ READOUT), strict=True):
        ours = np.asarray(ours, np.float32).reshape(exact.shape)
        np.testing.assert_allclose(ours, exact, atol=0.01 * abs(exact).max())
