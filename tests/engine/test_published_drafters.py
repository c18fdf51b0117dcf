"""DFlash and Nemotron-Labs-Diffusion against their makers' passes; see record_drafters.py."""

import json
import shutil

import huggingface_hub.constants
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import tidar_jax
from tests.families import FOLDER
from tests.support import REFERENCES, advance, causal_logits, prefilled
from tidar_jax.checkpoints.export import export
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.decoding.prefill import prefill
from tidar_jax.decoding.settings import Plan
from tidar_jax.errors import UsageError
from tidar_jax.files import read_json, write_json
from tidar_jax.model import stacking

DFLASH, NEMOTRON, TARGET = REFERENCES / "dflash", REFERENCES / "nemotron", FOLDER / "smollm3"
RECORDED = {name: load_file(REFERENCES / f"{name}.safetensors") for name in ("dflash", "nemotron")}


def with_dflash(**options):
    return tidar_jax.load(TARGET, drafter=DFLASH, **{"dtype": "float32"} | options)


def assert_drafts_as_recorded(params, recorded, key):
    state = prefilled(
        params, [recorded["prompt"]], tidar_jax.Settings.create(1), Plan(4, "linear"), 40
    )
    for expected in recorded[key]:
        state, _ = advance(params, state, Plan(4, "linear"))
        np.testing.assert_allclose(params.logits(state.draft_states[0, :3]), expected, atol=2e-4)
        assert state.draft.tokens[0].tolist() == expected.argmax(-1).tolist()
    reply = state.text[0, len(recorded["prompt"]) :][: int(state.rows.reply_len[0])][:24]
    assert len(reply) > 16 and reply.tolist() == recorded["reply"][: len(reply)].tolist()


@pytest.mark.parametrize("path", ["kernels", pytest.param("scanned", marks=pytest.mark.thorough)])
def test_dflash_drafts_what_its_makers_code_drafts(path, monkeypatch):
    monkeypatch.setenv("TIDAR_KERNELS", "auto" if path == "kernels" else "off")
    monkeypatch.setattr(stacking, "wanted", lambda _: path == "scanned")
    assert_drafts_as_recorded(with_dflash().params, RECORDED["dflash"], "draft_logits")


@pytest.mark.thorough
def test_after_a_trees_branches_its_pages_hold_what_a_prefill_gives():
    params, plan = with_dflash().params, Plan(12, "tree")
    prompts = np.random.default_rng(0).integers(64, size=(8, 21))
    state, moved = prefilled(params, prompts, tidar_jax.Settings.create(8), plan, 60), False
    for _ in range(20):
        first, length = state.draft.tokens[:, 0], state.rows.length
        state, counts = advance(params, state, plan)
        moved |= ((counts > 1) & (state.text[jnp.arange(8), length + 1] != first)).any()
    empty = params.empty_cache(8, state.text.shape[1])
    expected = jax.jit(prefill)(params, empty, state.text, state.rows.length).pool
    valid = np.arange(state.text.shape[1]) < state.rows.length[:, None]
    ours, theirs = (
        pool["drafter"].arrays[0].reshape(2, *valid.shape, -1)[:, valid]
        for pool in (state.pool, expected)
    )
    assert moved
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "how",
    [
        {},
        *(
            pytest.param(own, marks=pytest.mark.slow)
            for own in ({"quantize": "int8"}, {"mesh": {"tensor": 1}})
        ),
    ],
)
def test_with_dflash_the_engine_gives_the_text_of_ar(how):
    model, prompts = with_dflash(**how), [RECORDED["dflash"]["prompt"], [7]]
    options = {"max_new_tokens": 30, "temperature": 0.6, "seed": 3}
    expected = [reply.token_ids for reply in tidar_jax.decode(model, prompts, mode="ar", **options)]
    for plan in ({"mode": "tidar"}, {"layout": "quadratic", "draft_len": 4}):
        replies = tidar_jax.decode(model, prompts, **options, **plan)
        assert model.can_draft and [reply.token_ids for reply in replies] == expected
    with pytest.raises(UsageError, match="joint recipe"):
        tidar_jax.decode(model, prompts, ar_mix=0.5)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_target_layers": 5}, "num_target_layers is 5"),
        ({"architectures": ["DFlash2DraftModel"]}, "DFlash2DraftModel"),
        ({"dflash_config": {"mask_token_id": 5, "conv_kernel_size": 2}}, "conv_kernel_size"),
        (
            {"dflash_config": {"mask_token_id": 5, "target_layer_ids": [0, 2, 4]}},
            "target_layer_ids",
        ),
        ({"dflash_config": {"mask_token_id": 5}}, "fc.weight"),
        ({"dflash_config": {}}, "mask_token_id"),
        ({"is_causal": True}, "is_causal"),
        (
            {
                "layer_types": ["sliding_attention"] * 2,
                "sliding_window": 8,
                "use_sliding_window": True,
            },
            "sliding_attention",
        ),
    ],
)
def test_a_dflash_that_does_not_fit_is_refused_by_name(changes, cause, tmp_path):
    folder = shutil.copytree(DFLASH, tmp_path / "drafter")
    write_json(folder / "config.json", read_json(folder / "config.json") | changes)
    with pytest.raises(UsageError, match=cause):
        read_model(TARGET, folder)


def test_drafters_are_found_by_name(drafter_run, joint_run, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name, folder in (("ours", drafter_run / "upload"), ("theirs", DFLASH)):
        shutil.copytree(folder, tmp_path / f"models--owner--{name}" / "snapshots" / "abc")
    assert (
        read_model(joint_run, "owner/ours").drafter.config == read_model(drafter_run).drafter.config
    )
    assert read_model(TARGET, "owner/theirs").drafter.config.kind == "dflash"
    with pytest.raises(UsageError, match="'owner/none' is not a folder"):
        read_model(TARGET, "owner/none")
    card = huggingface_hub.ModelCard.load(drafter_run / "upload" / "README.md")
    assert card.data.library_name == "tidar-jax" and "8 tokens a step" in card.text
    uploaded = (path.read_text("latin-1") for path in (drafter_run / "upload").iterdir())
    assert not any(str(joint_run.parent) in text for text in uploaded)


@pytest.mark.parametrize("with_lora", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_nemotrons_logits_are_those_of_its_makers_code(with_lora, tmp_path, monkeypatch):
    monkeypatch.setenv("TIDAR_KERNELS", "auto" if with_lora else "off")
    ignored = shutil.ignore_patterns("" if with_lora else "linear_spec_lora")
    folder, recorded = (
        shutil.copytree(NEMOTRON, tmp_path / "model", ignore=ignored),
        RECORDED["nemotron"],
    )
    for module, _ in (
        name.split(".") for name in read_json(folder / "config.json")["auto_map"].values()
    ):
        (folder / f"{module}.py").write_text("raise SystemExit('a checkpoint has run its code')")
    params = tidar_jax.load(folder, dtype="float32").params
    np.testing.assert_allclose(
        causal_logits(params, recorded["prompt"]), recorded["logits"], atol=1e-4
    )
    assert_drafts_as_recorded(
        params, recorded, "draft_logits_with_lora" if with_lora else "draft_logits"
    )


@pytest.mark.thorough
def test_nemotron_decodes_in_all_three_modes_and_exports_with_its_drafter(tmp_path):
    model, recorded = (
        tidar_jax.load(export(NEMOTRON, tmp_path), dtype="float32"),
        RECORDED["nemotron"],
    )
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "ministral3"
    assert model.params.drafter == read_model(NEMOTRON).drafter.config

    def reply(**options):
        return tidar_jax.decode(model, [recorded["prompt"]], max_new_tokens=24, **options)[
            0
        ].token_ids

    for options in ({"mode": "ar"}, {"mode": "tidar"}, {"layout": "quadratic", "draft_len": 3}):
        assert reply(**options) == recorded["reply"].tolist()
    # As theirs with no threshold: the anchor from a causal pass, and then all the rest at once.
    assert reply(mode="diffusion", entropy_bound=1000) == recorded["by_diffusion"].tolist()
