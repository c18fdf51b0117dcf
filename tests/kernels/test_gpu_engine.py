"""A model as `load` places it on an H100, with its kernels run by the interpreter."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.engine.test_engine import drain
from tests.kernels.gpu_interpreter import interpreting, needs_interpreter
from tests.support import random_params
from tidar_jax import Engine, device
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.drafters.adapters import Adapters
from tidar_jax.engine.loading.model import place
from tidar_jax.engine.loading.paths import choose_path
from tidar_jax.kernels.checking import Check
from tidar_jax.kernels.gpu import product_check, recurrence_check
from tidar_jax.kernels.recurrence import Kernels, convolve, update_matrices
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.layer import Experts, GatedDeltaNet, LayerSpec
from tidar_jax.model.placing import shapes_for_decoding
from tidar_jax.model.quantization import quantized

H100 = dataclasses.replace(device.ACCELERATOR, compute_capability=(9, 0), is_present=False)
SPECS = (LayerSpec(feed_forward=Experts(4, 2, 64)), LayerSpec())
CONFIG = BackboneConfig(64, 64, 2, 2, 1, 64, 64, 64, layer_specs=SPECS)
DRAFTER = Adapters(3, mask_embeddings=2, entry_layer=1, adapter_rank=4, head_width=16)
KERNELS = Kernels(convolve, update_matrices)


@pytest.fixture
def pretend(monkeypatch):
    def be(**changes):
        monkeypatch.setattr(device, "current", lambda: dataclasses.replace(H100, **changes))

    yield be
    jax.clear_caches()  # later tests must not get programs that were traced for a GPU


@functools.cache
def stored_model(config):
    weights = jax.device_get(random_params(DRAFTER, config).weights)
    drafter = StoredDrafter(DRAFTER, weights["drafter"])
    return StoredModel(config, weights["backbone"], None, drafter)


@pytest.mark.parametrize(
    ("capability", "dtype", "version", "reason"),
    [
        ((8, 0), jnp.bfloat16, (0, 12, 1), "need an H100"),
        ((10, 0), jnp.bfloat16, (0, 12, 1), "need an H100"),
        ((9, 0), jnp.float32, (0, 12, 1), "bfloat16 only"),
        ((9, 0), jnp.bfloat16, (0, 10, 2), "jax 0.11.2"),
    ],
)
def test_the_plain_path_says_why_it_runs(capability, dtype, version, reason, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", version)
    with device.tracing_for("gpu", capability):
        path = choose_path(dtype, None, CONFIG, DRAFTER, [])
    assert reason in path.description and not path.gpu_products and not path.attention_kernel


def test_an_int8_cache_goes_without_the_attention_kernel_and_says_so(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 1))
    with device.tracing_for("gpu", (9, 0)):
        path = choose_path(jnp.bfloat16, None, CONFIG, DRAFTER, [], int8_cache=True)
    assert path.int8_cache and path.gpu_products and not path.attention_kernel
    assert "no attention kernel reads an int8 cache" in path.description


def test_a_product_that_fails_its_check_on_the_card_is_not_used(monkeypatch):
    card = dataclasses.replace(H100, is_present=True)
    monkeypatch.setattr(device, "current", lambda: card)
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 1))
    monkeypatch.setattr(product_check, "check", lambda _: Check("dense", 0.0, 1.0, None))
    monkeypatch.setattr(product_check, "check_experts", lambda _: Check("experts", 2.0, 1.0, "no"))
    config = dataclasses.replace(CONFIG, head_dim=32)  # too narrow for the attention kernel
    with pytest.warns(UserWarning, match="experts failed its check"):
        assert not choose_path(jnp.bfloat16, None, config, DRAFTER, []).gpu_products
    dense = dataclasses.replace(config, layer_specs=())
    assert choose_path(jnp.bfloat16, None, dense, DRAFTER, []).gpu_products


def hybrid(value_dim=64):
    mixer = GatedDeltaNet(heads=2, key_heads=1, key_dim=128, value_dim=value_dim)
    return dataclasses.replace(CONFIG, layer_specs=(LayerSpec(mixer), LayerSpec()))


def test_the_recurrence_needs_a_shape_that_its_kernel_takes_and_a_passed_check(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 1))
    monkeypatch.setattr(recurrence_check, "kernels", lambda: KERNELS)
    with device.tracing_for("gpu", (9, 0)):
        taken, odd = (choose_path(jnp.bfloat16, None, hybrid(n), DRAFTER, []) for n in (64, 48))
    assert taken.module(hybrid(), DRAFTER, jnp.bfloat16, False).recurrence_kernel is KERNELS
    assert not odd.recurrence_kernel and "states of 128 x 48" in odd.description

    monkeypatch.setattr(device, "current", lambda: dataclasses.replace(H100, is_present=True))
    monkeypatch.setattr(recurrence_check, "check", lambda *_: Check("delta", 2.0, 1.0, "no"))
    with pytest.warns(UserWarning, match="delta failed its check"):
        assert not choose_path(jnp.float32, None, hybrid(), DRAFTER, []).recurrence_kernel


@needs_interpreter
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_compile_check_has_the_shapes_that_load_places(quantize, pretend):
    stored = stored_model(CONFIG)
    pretend()
    params = place(stored, jnp.bfloat16, quantize=quantize).params
    backbone = quantized(stored.backbone, CONFIG, quantize)
    weights = {"backbone": backbone, "drafter": stored.drafter.weights}
    assert params.module.gpu_products and params.quantized == bool(quantize)
    described = [
        jax.tree.map(lambda array: (array.shape, array.dtype), one.weights)
        for one in (params, shapes_for_decoding(params.module, weights))
    ]
    assert described[0] == described[1]


@needs_interpreter
@pytest.mark.parametrize(
    ("config", "kernels"),
    [
        pytest.param(CONFIG, "attention and products", marks=pytest.mark.thorough),
        pytest.param(hybrid(), "attention, products and recurrence", marks=pytest.mark.slow),
    ],
)
def test_the_engine_gives_ars_bits_under_drafts_and_the_plain_paths_logits(
    config, kernels, pretend
):
    stored = stored_model(config)

    def reply(model, **options):
        engine = Engine(model, max_rows=2, token_budget=32, cache_tokens=64)
        engine.sizes.buckets = [4, 32]
        request = engine.add([5, 9, 2, 7, 1], max_new_tokens=3, logprobs=0, **options)
        done = drain(engine)[request]
        return done.token_ids, [entry.logprob for entry in done.logprobs]

    tokens, logprobs = reply(place(stored, jnp.bfloat16), mode="ar")
    pretend()
    model = place(stored, jnp.bfloat16)
    assert f"Pallas {kernels}" in model.compute_path
    with interpreting():
        ar = reply(model, mode="ar")
        assert reply(model, mode="tidar", layout="tree", draft_len=6) == ar
    assert ar[0] == tokens
    np.testing.assert_allclose(ar[1], logprobs, atol=0.1)
