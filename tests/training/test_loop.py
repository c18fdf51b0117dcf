import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

import tidar_jax
from tests.support import ROOT
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.errors import UsageError
from tidar_jax.files import read_log
from tidar_jax.training.config_file import read_config
from tidar_jax.training.loop import train

KEEP_ALL = {"keep_checkpoints": 10}


def losses(run):
    return [row["loss"] for row in read_log(run / "metrics.jsonl")]


def cut_back(run, copy, step):
    """A copy of a run, as if it was killed some steps after this checkpoint."""
    shutil.copytree(run, copy)
    for checkpoint in (copy / "checkpoints").iterdir():
        if int(checkpoint.name) > step:
            shutil.rmtree(checkpoint)
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6')
    return copy


@pytest.fixture(scope="module")
def smoke_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smoke")
    train(read_config("smoke", KEEP_ALL), folder)
    return folder


def test_smoke_logs_every_step_and_learns_in_both_stages(smoke_run):
    rows = read_log(smoke_run / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, 61))
    assert rows[29]["ar"] < rows[0]["ar"] - 1
    assert rows[59]["diffusion"] < rows[30]["diffusion"] - 0.5
    assert sorted(int(path.name) for path in smoke_run.glob("checkpoints/*")) == [
        *range(10, 61, 10)
    ]


@pytest.mark.parametrize("step", [30, 40], ids=["between stages", "within a stage"])
def test_resuming_gives_the_unbroken_run(smoke_run, tmp_path, step):
    run = cut_back(smoke_run, tmp_path / "run", step)
    assert tidar_jax.load(run).can_draft == (step > 30)
    train(read_config("smoke", KEEP_ALL), run)
    assert losses(run) == losses(smoke_run)
    jax.tree.map(np.testing.assert_array_equal, *(read_model(r).backbone for r in (run, smoke_run)))


def test_another_config_or_another_folder_is_refused_untouched(smoke_run, tmp_path):
    before = (smoke_run / "config.yaml").read_text()
    with pytest.raises(UsageError, match=r"model\.width was 64 and is now 32"):
        train(read_config("smoke", {"model.width": 32}), smoke_run)
    assert (smoke_run / "config.yaml").read_text() == before
    with pytest.raises(UsageError, match=r"stages\.ar\.steps was 30 and is now 40"):
        train(read_config("smoke", {"stages.ar.steps": 40}), smoke_run)
    for name in ("config.json", "config.yaml", "tokenizer.json"):
        (tmp_path / name).write_text("{}")
        with pytest.raises(UsageError, match=f"not a run folder, but has {name}"):
            train(read_config("smoke"), tmp_path)
        (tmp_path / name).unlink()


def test_a_pretrained_model_trains_on_in_bfloat16(joint_run, tmp_path):
    (tmp_path / "more.yaml").write_text(
        f"""
        dtype: bfloat16
        model: {{pretrained: {joint_run}}}
        data: {{train: "builtin:stories", seq_len: 64}}
        stages: {{tidar: {{steps: 20, learning_rate: 3e-3, loss: {{ar: 0.5, diffusion: 0.5}}}}}}
        log_every: 1
        """
    )
    train(read_config(tmp_path / "more.yaml"), tmp_path / "run")
    first, *_, last = read_log(tmp_path / "run" / "metrics.jsonl")
    assert first["ar"] < 1 and last["loss"] < first["loss"]
    assert first["diffusion"] < 4  # it kept its trained mask: a new one scores over 6
    assert read_model(tmp_path / "run").backbone["embedding"].dtype == np.float32


def test_a_run_that_diverges_saves_nothing_and_can_be_corrected(tmp_path):
    with pytest.raises(UsageError, match="not finite"):
        train(read_config("smoke", {"stages.ar.learning_rate": 1e30, "log_every": 100}), tmp_path)
    with pytest.raises(UsageError, match="no checkpoint"):
        tidar_jax.load(tmp_path)
    train(read_config("smoke", {"stages.tidar.steps": 0}), tmp_path)
    assert len(losses(tmp_path)) == 30


ON_FOUR_DEVICES = """
import sys
from pathlib import Path
from tidar_jax.training import config_file, loop

def spy(module, objective, stage, seed, state, make_step=loop.make_step):
    moments = state.optimizer[1][0].mu
    for tree in (state.weights, moments):
        print(tree["backbone"]["layer_0"]["up"].addressable_shards[0].data.shape)
    return make_step(module, objective, stage, seed, state)

loop.make_step = spy
loop.train(config_file.read_config("smoke", {"mesh.fsdp": 2, "mesh.tensor": 2}), Path(sys.argv[1]))
"""


def test_a_mesh_shards_the_weights_and_gives_the_same_losses(smoke_run, tmp_path):
    run = cut_back(smoke_run, tmp_path / "run", 50)
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", ON_FOUR_DEVICES, run]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["(64, 32)"] * 2, result.stderr  # of (128, 64)
    np.testing.assert_allclose(losses(run), losses(smoke_run), atol=1e-3)
    assert tidar_jax.load(run).can_draft
