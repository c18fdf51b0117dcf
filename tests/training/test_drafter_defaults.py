"""The drafter recipe's defaults are those of `tidar teach`, however a config gets to them."""

from unittest.mock import Mock

import pytest

from tidar_jax import device
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.engine.engine import Engine
from tidar_jax.errors import UsageError
from tidar_jax.files import write_log
from tidar_jax.model.config import BackboneConfig
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.distillation import generation
from tidar_jax.training.recipes.recipe import build_module
from tidar_jax.training.teach.choices import teaching_config

SMOLLM2_135M = BackboneConfig(49152, 576, 30, 9, 3, 64, 1536, 8192)
SMOLLM2_1_7B = BackboneConfig(49152, 2048, 24, 32, 32, 64, 8192, 8192)
BARE = "recipe: drafter\nmodel: {pretrained: any}\nstages: {draft: {steps: 100}}\n"


def bare_config(folder, overrides=None):
    (folder / "bare.yaml").write_text(BARE)
    return read_config(folder / "bare.yaml", overrides)


@pytest.mark.parametrize(("backbone", "layers"), [(SMOLLM2_135M, 3), (SMOLLM2_1_7B, 1)])
@pytest.mark.parametrize("name", ["bare", "drafter", "drafter_quick"])
def test_a_config_gets_what_teach_uses(name, backbone, layers, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "current", lambda: device.CPU)
    config = bare_config(tmp_path) if name == "bare" else read_config(name)
    taught = teaching_config("any", StoredModel(backbone, {}, None), "adapters")
    drafter = build_module(config, backbone).drafter
    assert drafter == build_module(taught, backbone).drafter
    assert drafter.training_settings(backbone) == (4, layers, 16, 1024, 4096, 2)
    stage, taught_stage = (
        c.stages["draft"].model_dump(exclude={"steps"}) for c in (config, taught)
    )
    assert stage == taught_stage and stage["learning_rate"] == 2e-3
    assert (config.answers.temperature, config.answers.sampled_share) == (0.7, 0.25)


def test_on_an_accelerator_teach_takes_no_data_from_its_base_config(monkeypatch):
    monkeypatch.setattr(device, "current", lambda: device.ACCELERATOR)
    config = teaching_config("any", StoredModel(SMOLLM2_1_7B, {}, None), "adapters")
    stage = config.stages["draft"]
    assert config.data.train is None and not config.evaluates and not config.answers.store_states
    assert tuple(config.drafter.fitted_to(SMOLLM2_1_7B)) == (8, 6, 32, 1024, 32768, 2)
    assert (stage.blocks, stage.learning_rate, stage.warmup_steps) == (64, 1e-3, 10)


def test_given_keys_win_and_the_joint_recipe_and_later_stages_keep_their_defaults(tmp_path):
    given = {"drafter": {"layers": None, "copy_match": "0"}, "stages.draft.steps": "3"}
    config = bare_config(tmp_path, given | {"stages.more.steps": 5})
    assert tuple(config.drafter.fitted_to(SMOLLM2_135M)) == (4, 30, 16, 1024, 4096, 0)
    assert config.stages["draft"].warmup_steps == 0 and config.stages["more"].learning_rate == 3e-4
    assert tuple(read_config("smoke").drafter.fitted_to(SMOLLM2_135M)) == (4, 30, 0, 0, 0, 0)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"drafter.layers": "few"}, r"drafter\.layers: [^;]*, or be auto$"),
        ({"drafter": 3}, "drafter: "),
        ({"stages.draft": None}, r"stages\.draft: "),
    ],
)
def test_errors_name_the_key(overrides, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        bare_config(tmp_path, overrides)


def test_a_failed_request_gives_no_example(drafter_config, joint_model, monkeypatch):
    def step(engine):
        return [(job, Mock(completion=Mock(token_ids=[5], error=KeyError("the cause"))))]

    job = object()
    monkeypatch.setattr(Engine, "submit", lambda *_: job)
    monkeypatch.setattr(Engine, "step", step)
    with pytest.raises(KeyError, match="the cause"):
        next(generation.generate(joint_model, [(0, [5, 6])], drafter_config))


def test_data_with_only_empty_replies_is_refused(drafter_config, joint_run, tmp_path):
    stored = read_model(joint_run)
    row = {"index": 0, "prompt": [7], "reply": [0], "backbone": stored.fingerprint()[:16]}
    write_log(tmp_path / "answers.jsonl", [row])
    with pytest.raises(UsageError, match="nothing to learn from"):
        generation.generate_examples(
            stored, Mock(), [[7]], drafter_config, tmp_path / "answers.jsonl"
        )
