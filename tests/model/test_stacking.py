"""Scanned layers, as an accelerator has them, against layers that run one by one."""

import dataclasses

import jax
import numpy as np
import pytest

import tidar_jax
from tests.support import GGUF, TINY, causal_logits, cut_back, losses, story_prompts
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.model import stacking
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.train import train


@pytest.fixture
def scanning(monkeypatch):
    monkeypatch.setattr(stacking, "wanted", lambda _: True)
    monkeypatch.setenv("TIDAR_KERNELS", "off")


@pytest.mark.slow
def test_a_scanned_model_with_adapters_decodes_the_same(drafter_run, drafter_model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(stacking, "wanted", lambda _: True)
        patch.setenv("TIDAR_KERNELS", "off")
        model = tidar_jax.load(drafter_run, dtype="float32")
    assert model.params.weights["drafter"]["adapters_1"]["query"].ndim == 3
    options = {"draft_len": 4, "layout": "tree", "max_new_tokens": 20}
    ours, theirs = (
        tidar_jax.decode(m, story_prompts(m, 3), **options) for m in (model, drafter_model)
    )
    assert ours == theirs and sum(reply.steps for reply in ours) < 40


def test_quantised_layers_are_stacked_where_their_formats_agree(scanning, monkeypatch):
    def formats(*names):
        return {f"layer_{i}": {"up": np.zeros((1, 1), name)} for i, name in enumerate(names)}

    assert stacking.stacks_of(
        dataclasses.replace(TINY, layers=5), formats("f4", "f2", "f2", "f2", "f2"), 3, decoding=True
    ) == [
        range(1),
        range(1, 3),
        range(3, 5),
    ]
    stacked = tidar_jax.load(GGUF / "llama-Q4_K_M.gguf", dtype="float32").params
    monkeypatch.setattr(stacking, "wanted", lambda _: False)
    apart = tidar_jax.load(GGUF / "llama-Q4_K_M.gguf", dtype="float32").params
    assert len(stacked.weights["backbone"]["layer_0"]["up"].shape) == 3
    np.testing.assert_allclose(
        *(causal_logits(p, np.arange(9)) for p in (stacked, apart)), atol=1e-4
    )


@pytest.mark.thorough
def test_a_run_resumes_scanned_and_saves_its_layers_separately(smoke_run, scanning, tmp_path):
    run = cut_back(smoke_run, tmp_path / "run", 50)
    train(read_config("smoke", {"keep_checkpoints": 10, "remat": True}), run)
    np.testing.assert_allclose(losses(run), losses(smoke_run), rtol=1e-4)
    ours, theirs = (read_model(path).backbone for path in (run, smoke_run))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), ours, theirs)


@pytest.mark.slow
def test_a_drafter_trains_scanned(drafter_config, joint_run, tmp_path, monkeypatch):
    """Its data is generated on scanned layers too, with the states of a layer in their middle."""
    monkeypatch.setenv("TIDAR_KERNELS", "off")
    values = drafter_config.model_dump(mode="json")
    values["drafter"]["layers"], values["answers"]["count"], values["log_every"] = 1, 4, 1
    values["stages"]["draft"] |= {"steps": 4, "warmup_steps": 1}
    for name, wanted in (("apart", False), ("scanned", True)):
        monkeypatch.setattr(stacking, "wanted", lambda _, wanted=wanted: wanted)
        train(type(drafter_config).model_validate(values), tmp_path / name)
    np.testing.assert_allclose(losses(tmp_path / "scanned"), losses(tmp_path / "apart"), rtol=1e-3)
    ours, theirs = (read_model(tmp_path / name).drafter.weights for name in ("scanned", "apart"))
    assert jax.tree.map(np.shape, ours) == jax.tree.map(np.shape, theirs)
