"""Which kind of drafter `tidar teach` trains, and that a change of kind loses no drafter."""

import dataclasses
import shutil

import numpy as np
import pytest

import tidar_jax
from tests import dspark
from tests.families import FOLDER
from tests.training.test_families import with_tokenizer
from tidar_jax import device
from tidar_jax.checkpoints.drafters import drafter_file, matching, taught
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.drafters.adapters import Adapters
from tidar_jax.errors import UsageError
from tidar_jax.training.recipes.recipe import build_module
from tidar_jax.training.teach import choices
from tidar_jax.training.teach.folder import begin_run, end_run, starting_drafter


@pytest.fixture(autouse=True)
def data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


@pytest.mark.parametrize("where", [device.CPU, device.ACCELERATOR], ids=["cpu", "accelerator"])
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("smollm3", "adapters"),
        ("granitemoe", "adapters"),
        ("qwen3_5", "adapters"),
        ("gemma4", "dspark"),
    ],
)
def test_the_default_kind_can_be_trained(name, kind, where, monkeypatch):
    monkeypatch.setattr(device, "current", lambda: where)
    backbone = read_model(FOLDER / name).config
    kind = "pointer" if where is device.CPU else kind
    assert choices.default_kind(backbone) == kind
    config = choices.teaching_config("any", StoredModel(backbone, {}, None), kind)
    assert build_module(config, backbone).drafter.kind == kind


def test_adapters_are_refused_before_any_work_if_the_model_cannot_take_them(tmp_path):
    with pytest.raises(UsageError, match="--kind pointer or dspark"):
        tidar_jax.teach(FOLDER / "gemma4", kind="adapters")
    assert not (tmp_path / "data").exists()


def test_each_kind_continues_from_its_own_last_drafter(tmp_path):
    spark = dspark.stored().drafter
    model = dataclasses.replace(dspark.stored(), drafter=None)
    masks = {"masks": np.ones((1, model.config.width), np.float32)}
    adapters = StoredDrafter(Adapters(draft_len=4), masks)
    ((folder := taught.folder_for(model)) / "run").mkdir(parents=True)

    def run_without_a_gain(kind, result):
        start = starting_drafter(folder, kind, None)
        begin_run(folder, model, start, None, choices.teaching_config("any", model, kind))
        end_run(folder, matching.file_for(model, result, "any"))
        return start and start.config

    assert run_without_a_gain("dspark", spark) is None
    assert run_without_a_gain("adapters", adapters) is None
    exported = tidar_jax.export(dspark.TARGET, tmp_path / "draft", draft_model=True)
    assert read_model(dspark.TARGET, exported).drafter.config.network == spark.config.network
    assert run_without_a_gain("dspark", spark) == spark.config
    assert run_without_a_gain("adapters", adapters) == adapters.config
    assert taught.with_found_drafter(model).drafter is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
@pytest.mark.usefixtures("few_examples")
def test_a_dspark_drafter_is_taught_and_exported(name, tmp_path):
    source = with_tokenizer(FOLDER / name, tmp_path / "model")
    outcome = tidar_jax.teach(source, kind="dspark")
    assert outcome.speed_test.identical == outcome.speed_test.prompts
    assert drafter_file.read(outcome.run).drafter.config.kind == "dspark"
    shutil.rmtree(outcome.run)
    exported = tidar_jax.export(source, tmp_path / "draft", draft_model=True)
    assert read_model(source, exported).drafter.config.kind == "dspark"
