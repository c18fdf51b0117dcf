"""On XLA's path, a batch-invariant product gives a row the same bits in any batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tidar_jax import device
from tidar_jax.kernels.checking import random_arrays
from tidar_jax.kernels.grouped import apply_experts
from tidar_jax.kernels.matmul import project
from tidar_jax.kernels.quantizer import quantize

BATCHES = [slice(5, 6), slice(3, 19), slice(1, 38)]


def stored(weights, format):
    return quantize(weights, format) if format else jnp.asarray(weights, jnp.bfloat16)


def as_floats(matrix):
    matrix = matrix.dequantize() if hasattr(matrix, "dequantize") else matrix
    return np.asarray(matrix.astype(jnp.bfloat16), np.float64)


@pytest.mark.parametrize("format, platform", [(None, "cpu"), ("Q4_K", "cpu"), (None, "gpu")])
def test_a_row_has_the_same_product_in_any_batch(format, platform):
    x, weights = random_arrays(np.float32, (1100, 1024), (72, 1024))
    x, matrix = jnp.asarray(x, jnp.bfloat16), stored(weights, format)
    # Float32 results show a change in the order of the sums, which bfloat16 would mostly hide.
    multiply = jax.jit(lambda x, m: project(x, [m], jnp.float32, batch_invariant=True)[0])
    with device.tracing_for(platform):
        whole = np.asarray(multiply(x, matrix))
        for rows in (*BATCHES, slice(150)):
            np.testing.assert_array_equal(multiply(x[rows], matrix), whole[rows])
    np.testing.assert_allclose(whole, as_floats(x) @ as_floats(matrix).T, atol=1e-3)


@pytest.mark.parametrize("format", [None, "Q8_0"])
def test_a_token_gets_the_same_from_its_experts_in_any_batch(format):
    shapes = (1, 70, 512), (1, 70, 4), (4, 64, 512), (4, 64, 512), (4, 512, 64)
    x, scores, *stacks = random_arrays(np.float32, *shapes)
    weights, chosen = jax.lax.top_k(scores, 2)
    x, stacks = jnp.asarray(x, jnp.bfloat16), [stored(stack, format) for stack in stacks]
    run = jax.jit(apply_experts, static_argnums=(6, 7))
    whole = np.asarray(run(x, chosen, weights, *stacks, jax.nn.silu, True), np.float32)
    for rows in BATCHES[::2]:
        part = run(x[:, rows], chosen[:, rows], weights[:, rows], *stacks, jax.nn.silu, True)
        np.testing.assert_array_equal(np.asarray(part, np.float32), whole[:, rows])
    usual = np.asarray(run(x, chosen, weights, *stacks, jax.nn.silu, False), np.float32)
    np.testing.assert_allclose(whole, usual, atol=0.01 * abs(usual).max())
