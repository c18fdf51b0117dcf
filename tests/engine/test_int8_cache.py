"""With an int8 cache a model is another model, and drafting is exact for that model."""

import dataclasses

import jax
import numpy as np
import pytest

import tidar_jax
from tests.families import FOLDER
from tests.support import REFERENCES, TINY, story_prompts
from tidar_jax import decode
from tidar_jax.cli.main import main
from tidar_jax.kernels import int8_cache
from tidar_jax.model.layer import Attention, LayerSpec, attention_stores

OPTIONS = {"max_new_tokens": 24, "temperature": 0.8, "seed": 0, "reuse_cache": False}


def load(source, **more):
    return tidar_jax.load(source, **{"dtype": "float32", "kv_cache_dtype": "int8"} | more)


def test_a_head_is_stored_to_half_a_step_of_its_own_scale():
    heads = np.random.default_rng(0).normal(size=(4, 8)).astype("f4")
    heads *= np.array([1e-6, 1, 1e6, 0], "f4")[:, None]
    stored = np.asarray(jax.jit(int8_cache.quantize)(heads))
    steps = abs(heads).max(-1, keepdims=True) / 127
    np.testing.assert_allclose(stored[:3, 8:].copy().view("f4"), steps[:3], rtol=1e-6)
    assert (abs(jax.jit(int8_cache.dequantize)(stored) - heads) <= 0.501 * steps).all()


def test_layers_of_one_width_in_different_heads_each_get_pages():
    specs = (LayerSpec(), LayerSpec(Attention(kv_heads=1, head_dim=32)))
    config = dataclasses.replace(TINY, layers=2, kv_heads=2, head_dim=16, layer_specs=specs)
    stores = attention_stores(config, np.int8)
    for index, width in enumerate([2 * (16 + 4), 32 + 4]):
        store = stores[specs[index].mixer.store(config)]
        assert store.layers[index] and store.width == width


def test_another_type_is_refused_before_the_model_is_read(capsys):
    with pytest.raises(ValueError, match="kv_cache_dtype must be 'auto' or 'int8', not 'fp8'"):
        load("no/such-model", kv_cache_dtype="fp8")
    assert main(["bench", "ceiling", "--kv-cache-dtype", "int8"]) != 0
    assert "does not take --kv-cache-dtype" in capsys.readouterr().err


@pytest.mark.parametrize(
    "kernels",
    [pytest.param("auto", marks=pytest.mark.thorough), pytest.param("off", marks=pytest.mark.slow)],
)
def test_a_tree_of_drafts_gives_the_text_of_ar(drafter_run, kernels, monkeypatch):
    monkeypatch.setenv("TIDAR_KERNELS", kernels)
    model = load(drafter_run)
    assert model.compute_path.endswith("with an int8 KV cache")
    assert model.params.pool_shapes(1)["attention"].arrays[0].dtype == np.int8
    prompts = story_prompts(model, 4)
    fast = decode(model, prompts, draft_len=6, layout="tree", **OPTIONS)
    slow = decode(model, prompts, mode="ar", **OPTIONS)
    assert [c.token_ids for c in fast] == [c.token_ids for c in slow]
    assert 1.5 * sum(c.steps for c in fast) < sum(c.steps for c in slow)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "more"),
    [
        (FOLDER / "smollm3", {"drafter": REFERENCES / "dflash"}),
        (FOLDER / "smollm3", {"dtype": "bfloat16"}),
        (FOLDER / "gemma4", {}),
        (FOLDER / "qwen3_5", {}),
    ],
    ids=["a drafter's own cache", "bfloat16", "shared keys and two widths", "hybrid"],
)
def test_other_models_stay_close_and_draft_exactly(source, more):
    model, text = load(source, **more), [5, 6, 7, 8, 9] * 8
    ours, exact = (
        tidar_jax.forward(one, text).logits
        for one in (model, load(source, **more, kv_cache_dtype="auto"))
    )
    assert 0 < np.abs(ours - exact).mean() < 0.1 * exact.std()
    [fast], [slow] = (
        decode(model, [text], **how, **OPTIONS) for how in ({"draft_len": 4}, {"mode": "ar"})
    )
    assert fast.token_ids == slow.token_ids
