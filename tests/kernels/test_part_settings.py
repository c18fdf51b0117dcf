"""The settings of the parts that Qwen3.5, LFM2, gpt-oss and Gemma 4 need.

tests/checkpoints holds these families against transformers. Here, the CPU kernels are held against
plain JAX, and passes over the cache against one pass without it.
"""

import dataclasses
import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.test_layer import filled, forward
from tests.support import ROOT, TINY, random_params
from tidar_jax.drafters.adapters import Adapters
from tidar_jax.engine.planning.costs import Costs
from tidar_jax.errors import UsageError
from tidar_jax.kernels import native, paged
from tidar_jax.model import layout as layouts
from tidar_jax.model import sharding, stacking
from tidar_jax.model.cache import StoredStates
from tidar_jax.model.layer import Attention, Experts, ExpertsBesideMlp, LayerSpec, Mlp
from tidar_jax.model.placing import for_decoding
from tidar_jax.model.quantization import quantized
from tidar_jax.model.rope import Proportional, Rope

NEAR = Attention(window=5, scaled=False, value_norm=True)
FAR = dataclasses.replace(
    NEAR,
    window=None,
    head_dim=24,
    kv_heads=1,
    keys_as_values=True,
    rope=Rope(1e3, Proportional(0.25)),
)
SIGMOID = Experts(6, 2, 20, scoring="sigmoid", selection_bias=True, routed_scale=1.5)
VARIANTS = {
    "gates and sinks": {
        "query_key_norm": True,
        "unrotated": 4,
        "biases": ("query", "output"),
        "layer_specs": (
            LayerSpec(Attention(window=5, sinks=True), Experts(6, 2, 20, biased=True, clamp=1.0)),
            LayerSpec(
                Attention(gated=True, sinks=True),
                dataclasses.replace(SIGMOID, shared_width=12, shared_gated=True),
            ),
        ),
    },
    "shared keys": {
        **{"layers": 5, "query_key_norm": True, "output_norms": True, "activation": "gelu"},
        **{"scaled_layers": True, "layer_embedding_width": 12, "logit_cap": 2.0},
        "layer_specs": (
            LayerSpec(NEAR),
            LayerSpec(FAR, ExpertsBesideMlp(5, 2, 20)),
            *[LayerSpec(dataclasses.replace(NEAR, kv_layer=0), Mlp(64))] * 2,
            LayerSpec(dataclasses.replace(FAR, kv_layer=1)),
        ),
    },
    "other routers": {
        "scaled_layers": True,
        "layer_specs": (
            LayerSpec(
                feed_forward=dataclasses.replace(SIGMOID, normalize=False, selection_bias=False)
            ),
            LayerSpec(feed_forward=dataclasses.replace(SIGMOID, scoring="softmax")),
        ),
    },
}
FAMILIES = ["gates and sinks", "shared keys"]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
needs_kernels = pytest.mark.skipif(not native.instruction_set(), reason="no CPU kernels")


@functools.cache
def plain(variant):
    # The masks enter between the two layers whose keys are shared.
    drafter = Adapters(draft_len=3, entry_layer=1, adapter_rank=5)
    return random_params(drafter, dataclasses.replace(TINY, **VARIANTS[variant]))


@functools.cache
def fast(variant):
    params = plain(variant)
    return for_decoding(params.module.clone(cpu_kernels=True), jax.device_get(params.weights))


def whole_text(params, tokens):
    return forward(params, tokens, layouts.causal(jnp.zeros(1, jnp.int32), tokens.shape[1])).hidden


def in_chunks(params, tokens, size):
    cache, hidden = params.empty_cache(1, 64), []
    for chunk in jnp.split(tokens, tokens.shape[1] // size, axis=1):
        layout = layouts.causal(cache.length, size)
        output = forward(params, chunk, layout, cache)
        cache, hidden = output.cache.commit(layout), [*hidden, output.hidden]
    return jnp.hstack(hidden)


@needs_kernels
@pytest.mark.parametrize("variant", ["gates and sinks", slow("shared keys"), slow("other routers")])
@pytest.mark.thorough
def test_a_step_with_masks_equals_its_reference_implementation(variant):
    cache = filled(plain(variant), [0, 37])
    step = (jnp.arange(18).reshape(2, 9), layouts.quadratic(cache.length, 3, 2), cache)
    ours, theirs = (forward(p(variant), *step).replace(routing=None) for p in (fast, plain))
    for found, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@needs_kernels
@pytest.mark.parametrize("variant", FAMILIES)
def test_on_the_kernels_a_token_has_the_same_bits_alone_and_in_a_whole_text(variant):
    tokens = jnp.arange(20)[None]
    np.testing.assert_array_equal(
        in_chunks(fast(variant), tokens, 1), whole_text(fast(variant), tokens)
    )


@pytest.mark.slow
@pytest.mark.parametrize("variant", FAMILIES)
def test_passes_over_the_pages_equal_one_pass_without_a_cache(variant, monkeypatch):
    params, tokens = plain(variant), jnp.arange(48)[None]
    expected = whole_text(params, tokens)
    np.testing.assert_allclose(in_chunks(params, tokens, 12), expected, atol=1e-4)

    monkeypatch.setattr(stacking, "wanted", lambda decoding: True)
    stacked = for_decoding(params.module, jax.device_get(params.weights))
    assert any(
        map(
            stacking.stack_size,
            (
                stacked.weights["backbone"][f"layer_{i}"]
                for i in (1, 2)
                if f"layer_{i}" in stacked.weights["backbone"]
            ),
        )
    )
    np.testing.assert_allclose(in_chunks(stacked, tokens, 12), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("variant", FAMILIES)
def test_in_bfloat16_a_token_has_the_same_bits_in_passes_of_any_size(variant):
    params, tokens = plain(variant), jnp.arange(40)[None]
    narrow = for_decoding(params.module.clone(dtype=jnp.bfloat16), jax.device_get(params.weights))
    np.testing.assert_array_equal(in_chunks(narrow, tokens, 1), in_chunks(narrow, tokens, 20))


@pytest.mark.slow
def test_tokens_over_stored_states_equal_one_pass_over_the_whole_text():
    params, tokens = plain("gates and sinks"), jnp.arange(16)[None]
    params = params.replace(
        module=params.module.clone(drafter=Adapters(draft_len=3, entry_layer=0))
    )
    *_, keys_values = params.states(tokens[:, :10], layouts.causal(jnp.zeros(1, jnp.int32), 10))
    later = forward(
        params, tokens[:, 10:], layouts.causal(jnp.full(1, 10), 6), StoredStates(keys_values)
    )
    np.testing.assert_allclose(later.hidden, whole_text(params, tokens)[:, 10:], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("variant", FAMILIES)
def test_each_weights_gradient_predicts_a_small_change_of_the_loss(variant):
    params, tokens = plain(variant), jnp.arange(12)[None]
    params = params.replace(module=params.module.clone(remat=True))
    layout = layouts.packed(jnp.zeros((1, 12), jnp.int32))

    @jax.jit
    def loss(backbone):
        model = params.replace(weights=params.weights | {"backbone": backbone})
        return jax.nn.log_softmax(model.logits(model.forward(tokens, layout).hidden))[..., 0].mean()

    weights, tree = jax.tree.flatten(params.weights["backbone"])
    gradients = jax.tree.leaves_with_path(jax.jit(jax.grad(loss))(params.weights["backbone"]))
    for at, (path, gradient) in enumerate(gradients):
        size = float(jnp.linalg.norm(gradient.ravel()))
        assert size > 0 or path[-1].key == "selection_bias", path
        step = 1e-3 * gradient / (size or 1)
        ahead, behind = (
            loss(tree.unflatten([*weights[:at], weights[at] + sign * step, *weights[at + 1 :]]))
            for sign in (1, -1)
        )
        assert (ahead - behind) / 2e-3 == pytest.approx(size, rel=0.05, abs=2e-3), path


@needs_kernels
@pytest.mark.slow
@pytest.mark.parametrize("variant", FAMILIES)
def test_a_quantised_model_is_close_and_has_the_same_bits_in_passes_of_any_size(variant):
    changes = {"layer_embedding_width": 32} if variant == "shared keys" else {}
    params = random_params(
        plain(variant).drafter, dataclasses.replace(plain(variant).config, **changes)
    )
    weights, tokens = jax.device_get(params.weights), jnp.arange(20)[None]
    with pytest.warns(UserWarning, match="stay in full precision"):
        weights["backbone"] = quantized(weights["backbone"], params.config, "int8")
    small = for_decoding(params.module.clone(cpu_kernels=True, half_cache=True), weights)
    assert not changes or small.weights["backbone"]["layer_embedding"].format == "Q8_0"
    alone = in_chunks(small, tokens, 1)
    np.testing.assert_array_equal(alone, in_chunks(small, tokens, 10))
    assert 1e-4 < np.median(abs(alone - whole_text(params, tokens))) < 0.05


@pytest.mark.slow
def test_a_mesh_gives_the_results_of_one_device():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.kernels.test_part_settings"]
    errors = subprocess.check_output(command, env=environment, cwd=ROOT).split()
    assert len(errors) == len(FAMILIES) and all(float(error) < 1e-4 for error in errors)


def test_the_planner_does_not_count_the_table_of_per_layer_embeddings():
    params = plain("shared keys")
    backbone = params.weights["backbone"] | {"layer_embedding": np.empty((10**5, 60), "f4")}
    larger = params.replace(weights=params.weights | {"backbone": backbone})
    assert Costs(larger)._read_ms == Costs(params)._read_ms


def test_the_logits_are_capped():
    params, hidden = plain("shared keys"), jnp.ones((1, TINY.width))
    uncapped = hidden @ params.readout.T
    np.testing.assert_allclose(params.logits(hidden), 2 * np.tanh(uncapped / 2), atol=1e-5)


def test_layers_that_share_keys_have_no_pages_and_each_width_has_a_store():
    stores = plain("shared keys").cache_spec.stores
    layers = {s.width: [i for i, kind in enumerate(s.layers) if kind] for s in stores.values()}
    assert layers == {16: [0], 24: [1]}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_settings_survive_being_stored(variant):
    specs = VARIANTS[variant]["layer_specs"]
    assert tuple(LayerSpec.from_json(spec.to_json()) for spec in specs) == specs


@pytest.mark.parametrize(
    ("reader", "message"),
    [
        (Attention(kv_layer=1), "which has none for it"),
        (Attention(window=3, kv_layer=0), "window or heads differ"),
    ],
)
def test_keys_that_cannot_be_shared_are_refused(reader, message):
    config = dataclasses.replace(TINY, layer_specs=(LayerSpec(), LayerSpec(reader)))
    with pytest.raises(UsageError, match=message):
        random_params(Adapters(draft_len=3, entry_layer=1), config)


def test_teaching_is_refused_where_the_keys_do_not_fit_one_array():
    params = plain("shared keys")
    with pytest.raises(UsageError, match="share their keys and values"):
        params.replace(module=params.module.clone(keeps_states=True)).empty_pool(1)


if __name__ == "__main__":
    for model in map(plain, FAMILIES):
        mesh, text = sharding.make_mesh(fsdp=1, tensor=2, expert=2), jnp.arange(16)[None]
        module = model.module.clone(attention_kernel=paged.attention)  # each device runs it alone
        split = for_decoding(module, jax.device_get(model.weights), mesh)
        print(
            abs(np.asarray(in_chunks(split, text, 8)) - np.asarray(whole_text(model, text))).max()
        )
