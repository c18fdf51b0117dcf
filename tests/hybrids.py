"""Tiny hybrids with random weights: two recurrent layers, and then one of attention."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

import tidar_jax
from tests.support import TINY, random_params
from tidar_jax.drafters.lookup import PROMPT_LOOKUP_ONLY
from tidar_jax.kernels import native
from tidar_jax.model.layer import GatedDeltaNet, LayerSpec, Mamba2, ShortConvolution
from tidar_jax.model.placing import for_decoding

MIXERS = {  # 75 columns take each width of vector in the CPU kernel
    "delta": GatedDeltaNet(heads=4, key_heads=2, key_dim=12, value_dim=75),
    "tiled": GatedDeltaNet(heads=4, key_heads=2, key_dim=8, value_dim=8, tiled_heads=True),
    "mamba": Mamba2(heads=4, key_heads=2, key_dim=8, value_dim=16, projection_bias=True),
    "convolution": ShortConvolution(bias=True),
}


@functools.cache
def hybrid(kind, kernels=True, dtype=jnp.float32, drafter=PROMPT_LOOKUP_ONLY):
    """The reference weights, and a model of them."""
    specs = (LayerSpec(MIXERS[kind]), LayerSpec(MIXERS[kind]), LayerSpec())
    config = dataclasses.replace(TINY, layers=3, layer_specs=specs, context_len=512)
    plain = random_params(drafter, config)
    for layer in plain.weights["backbone"].values():
        if isinstance(layer, dict) and "decay_rate" in layer:  # so that a state lasts long
            layer["decay_rate"] *= -0.02
    module = plain.module.clone(cpu_kernels=kernels and bool(native.instruction_set()), dtype=dtype)
    params = for_decoding(module, jax.device_get(plain.weights))
    return plain, tidar_jax.Model(params, None, True, "", "")
