"""The experts' CPU kernel, against a loop over tokens in NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from tests.support import TINY, rounded_to_8_bits
from tidar_jax.kernels.packing import pack
from tidar_jax.kernels.quantized import BLOCK_FORMATS
from tidar_jax.kernels.quantizer import quantize
from tidar_jax.model import layout as layouts
from tidar_jax.model.host_weights import floats
from tidar_jax.model.parts.experts import EXPERT_WEIGHTS, Experts
from tidar_jax.model.parts.part import LayerInputs
from tidar_jax.model.positions import Positions

pytestmark = pytest.mark.usefixtures("each_kernel_build")
CONFIG = dataclasses.replace(TINY, width=256, residual_scale=0.5)
PART = Experts(count=6, per_token=2, width=96, normalize=False)
FORMATS = {"expert_gate": "Q4_K", "expert_up": "Q6_K", "expert_down": "Q8_0"}


def random_weights(quantized=False):
    rng = np.random.default_rng(0)
    specs = PART.weights(CONFIG)
    weights = {name: rng.normal(0, 0.1, spec.shape).astype("f4") for name, spec in specs.items()}
    if quantized:
        weights |= {name: quantize(weights[name], FORMATS[name]) for name in EXPERT_WEIGHTS}
    return weights


def tokens(count):
    return np.random.default_rng(1).normal(size=(count, CONFIG.width)).astype("f4")


def on_the_kernel(x, weights):
    packed = jax.tree.map(pack, weights, is_leaf=lambda node: not isinstance(node, dict))

    def run(x, packed):
        layout = layouts.causal(jnp.zeros(1, jnp.int32), x.shape[1])
        layer = packed | {"mlp_norm": jnp.ones(CONFIG.width)}
        no_positions = Positions(None, None, None)
        return PART.run_kernel(x, LayerInputs(CONFIG, layer, {}, 0, layout, no_positions, None, 0))

    return np.asarray(jax.jit(run)(x[None], packed)[0])


def token_by_token(x, weights):
    matrices = {name: floats(weight) for name, weight in weights.items()}

    def project(name, expert, vector):
        if block := BLOCK_FORMATS.get(getattr(weights[name], "format", None)):
            vector = rounded_to_8_bits(vector, block.weights)
        return matrices[name][expert] @ vector

    result = x.copy()
    for row, token in enumerate(x / np.sqrt((x * x).mean(1, keepdims=True) + CONFIG.norm_eps)):
        probabilities = special.softmax(matrices["router"] @ token)
        for expert in np.argsort(-probabilities, kind="stable")[: PART.per_token]:
            gate, up = (project(name, expert, token) for name in EXPERT_WEIGHTS[:2])
            output = project("expert_down", expert, gate * special.expit(gate) * up)
            result[row] += CONFIG.residual_scale * probabilities[expert] * output
    return result


def test_quantised_experts_equal_a_loop_and_give_a_token_the_same_bits_alone():
    x, weights = tokens(300), random_weights(quantized=True)  # so many take several batches
    together = on_the_kernel(x, weights)
    errors = np.abs(together - token_by_token(x, weights)).max(1)
    # Now and then, a sum's last bit changes an 8-bit code.
    assert np.median(errors) < 1e-5 and errors.max() < 0.02
    np.testing.assert_array_equal(on_the_kernel(x[7:8], weights), together[7:8])


def test_a_tie_goes_to_the_lower_number_and_other_experts_are_not_read():
    x, weights = tokens(5), random_weights()
    weights["router"][:] = 0
    for name in EXPERT_WEIGHTS:
        weights[name][PART.per_token :] = np.nan
    np.testing.assert_allclose(on_the_kernel(x, weights), token_by_token(x, weights), atol=1e-5)
