"""Whatever ends a run, the same command finishes it as if nothing had."""

import json
import os
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

import tidar_jax
from tests.support import ROOT, assert_same_run, cut_back, losses
from tidar_jax.cli.main import main
from tidar_jax.data.readers import BUILTIN
from tidar_jax.errors import UsageError
from tidar_jax.files import read_log
from tidar_jax.training import loop
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.run_folder.records import Records
from tidar_jax.training.train import train


def smoke(run, *flags):
    return main(["train", "--config", "smoke", "--run-dir", str(run), *flags])


def saved_steps(run):
    return sorted(int(path.name) for path in run.glob("checkpoints/*") if path.name.isdigit())


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(smoke_run, tmp_path):
    def kill(when):
        command = [
            sys.executable,
            "-m",
            "tests.training.job",
            f"SIGKILL {when}",
            "--run-dir",
            tmp_path,
        ]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert result.returncode == -signal.SIGKILL, result.stderr

    kill("after 7")
    assert saved_steps(tmp_path) == [] and len(losses(tmp_path)) == 7
    kill("saving 30")
    assert saved_steps(tmp_path) == [10, 20] and list(tmp_path.glob("checkpoints/30?*"))
    kill("after 49")
    assert saved_steps(tmp_path)[-1] in (30, 40)
    assert smoke(tmp_path) == 0
    assert_same_run(tmp_path, smoke_run)
    assert sorted(path.name for path in tmp_path.glob("checkpoints/*")) == ["30", "40", "50", "60"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_a_signal_saves_and_stops(smoke_run, tmp_path, monkeypatch, number):
    run, log, handler = (
        cut_back(smoke_run, tmp_path / "run", 30),
        Records.log,
        signal.getsignal(number),
    )

    def log_and_signal(records, row):
        log(records, row)
        if row["step"] == 42:
            os.kill(os.getpid(), number)

    monkeypatch.setattr(Records, "log", log_and_signal)
    assert smoke(run) == 128 + number
    assert saved_steps(run)[-1] == len(losses(run)) == 43 and signal.getsignal(number) == handler
    assert smoke(run, "--log_every", "1") == 0
    assert_same_run(run, smoke_run)


@pytest.mark.thorough
def test_damaged_checkpoints_fall_back_loudly_and_are_kept(smoke_run, tmp_path, capsys):
    run = cut_back(smoke_run, tmp_path / "run", 60)

    def largest(step, item):
        inside = [path for path in (run / "checkpoints" / step / item).rglob("*") if path.is_file()]
        return max(inside, key=lambda path: path.stat().st_size)

    (run / "checkpoints/60/description/metadata").write_text('{"format')
    os.truncate(largest("50", "optimizer"), 100)
    with largest("40", "weights").open("r+b") as file:
        file.seek(largest("40", "weights").stat().st_size // 2)
        file.write(b"\x55" * 4)
    assert smoke(run) == 0
    warnings = capsys.readouterr().err
    assert all(f"WARNING: checkpoint {step} " in warnings for step in (60, 50, 40))
    assert (
        "Resuming after step 30" in warnings and len(list(run.glob("checkpoints/damaged-*"))) == 3
    )
    assert_same_run(run, smoke_run)


def test_running_out_of_memory_is_not_mistaken_for_damage(smoke_run, tmp_path, monkeypatch):
    def restore(*arguments, **keywords):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    run = cut_back(smoke_run, tmp_path / "run", 20)
    monkeypatch.setattr("orbax.checkpoint.StandardCheckpointHandler.restore", restore)
    with pytest.raises(UsageError, match=r"checkpoint 20 .* may be intact.*Out of memory"):
        train(read_config("smoke"), run)
    assert saved_steps(run) == [10, 20]


def test_numbers_that_differ_from_those_saved_count_as_damage(smoke_run, tmp_path):
    run = cut_back(smoke_run, tmp_path / "run", 10)
    path = run / "checkpoints/10/description/metadata"
    description = json.loads(path.read_text())
    description["checksums"]["weights"] ^= 1
    path.write_text(json.dumps(description))
    for read in (tidar_jax.load, lambda run: train(read_config("smoke"), run)):
        with pytest.raises(UsageError, match=r"every checkpoint .* is damaged"):
            read(run)
    assert saved_steps(run) == [10]


def test_a_step_that_is_not_finite_is_skipped_and_a_run_of_them_ends_the_job(tmp_path, monkeypatch):
    compile_step, poisoned = loop.compile_step, {3, 10, *range(18, 99)}

    spoil = jax.jit(lambda state: jax.tree.map(lambda x: x * np.inf if x.ndim else x + 0, state))

    def compile_faulty(*arguments):
        compiled = compile_step(*arguments)

        def step(state, frozen, batch, number, rate):
            if number not in poisoned:
                return compiled(state, frozen, batch, number, rate)
            return state, compiled(spoil(state), frozen, batch, number, rate)[1]

        return step

    monkeypatch.setattr(loop, "compile_step", compile_faulty)
    monkeypatch.setattr(loop, "memory_needed", lambda _: 0)
    with pytest.raises(UsageError, match="not finite in 10 steps in a row, up to step 27"):
        train(read_config("smoke"), tmp_path)
    rows = read_log(tmp_path / "metrics.jsonl")
    assert rows[2]["loss"] is None and rows[16]["skipped_steps"] == 2
    assert saved_steps(tmp_path) == [11]  # a save waits for a step that works


@pytest.mark.thorough
def test_weights_that_are_not_finite_are_never_saved_and_the_rate_can_be_corrected(tmp_path):
    one_stage = {"stages.tidar.steps": 0}
    overflowing = {"stages.ar": {"learning_rate": 1e39, "warmup_steps": 0}, "checkpoint_every": 1}
    with np.errstate(over="ignore"), pytest.raises(UsageError, match="were not saved"):
        train(read_config("smoke", one_stage | overflowing), tmp_path)
    with pytest.raises(UsageError, match="no checkpoint"):
        tidar_jax.load(tmp_path)
    train(read_config("smoke", one_stage), tmp_path)
    assert len(losses(tmp_path)) == 30


@pytest.mark.parametrize(
    ("overrides", "difference"),
    [
        ({"model.width": 32}, r"model\.width was 64 and is now 32"),
        ({"stages.ar.steps": 5}, r"stages\.ar\.steps was 30 and is now 5"),
        ({"stages.ar.batch_size": 4}, "batch_size was 8 and is now 4"),
        ({"data.train": str(BUILTIN["builtin:stories"])}, r"data\.train was .*builtin:stories"),
        ({"checkpoint_dir": "nowhere"}, "this run's checkpoints are in"),
    ],
)
def test_another_config_is_refused_with_the_difference(smoke_run, tmp_path, overrides, difference):
    run = cut_back(smoke_run, tmp_path / "run", 10)
    with pytest.raises(UsageError, match=difference):
        train(read_config("smoke", overrides), run)
    assert (run / "config.yaml").read_text() == (smoke_run / "config.yaml").read_text()


def test_a_longer_first_stage_is_the_only_difference_reported(smoke_run, tmp_path):
    run = cut_back(smoke_run, tmp_path / "run", 50)
    with pytest.raises(UsageError, match=r"\(stages\.ar\.steps was 30 and is now 900\)"):
        train(read_config("smoke", {"stages.ar.steps": 900}), run)


@pytest.mark.thorough
def test_the_stage_under_way_may_change_its_schedule(smoke_run, tmp_path, capsys):
    run = cut_back(smoke_run, tmp_path / "run", 50)
    assert smoke(run, "--stages.ar.learning_rate", "1e-4") == 2
    assert smoke(run, "--stages.tidar.learning_rate", "1e-4", "--stages.tidar.steps", "22") == 0
    said = capsys.readouterr().err
    assert "From step 51 on, training changes: stages.tidar.steps was 30" in said
    *_, last = rows = read_log(run / "metrics.jsonl")
    assert len(rows) == 52 and last["learning_rate"] < 1e-4
    assert f"Finished at step 52: loss {last['loss']:.3f}" in said


def test_other_text_in_the_same_file_is_refused(smoke_run, tmp_path, monkeypatch):
    run, edited = cut_back(smoke_run, tmp_path / "run", 10), tmp_path / "stories.txt"
    edited.write_text(BUILTIN["builtin:stories"].read_text() + " The end.")
    monkeypatch.setitem(BUILTIN, "builtin:stories", edited)
    with pytest.raises(UsageError, match="data has changed since step 10: builtin:stories"):
        train(read_config("smoke"), run)
    train(read_config("smoke"), run, prepare_only=True)
    assert (run / "origin.json").read_text() == (smoke_run / "origin.json").read_text()


@pytest.mark.thorough
def test_checkpoints_kept_elsewhere_outlive_the_run_folder(smoke_run, tmp_path):
    far = cut_back(smoke_run, tmp_path / "old", 50) / "checkpoints"
    with pytest.raises(UsageError, match="seed was 0"):
        train(read_config("smoke", {"checkpoint_dir": str(far), "seed": 1}), tmp_path / "new")
    (far / "notes").mkdir()
    train(read_config("smoke", {"checkpoint_dir": str(far)}), tmp_path / "new")
    assert (far / "notes").exists()
    assert losses(tmp_path / "new") == losses(smoke_run)[50:]


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    for name in ("config.json", "config.yaml", "tokenizer.json"):
        (tmp_path / name).write_text("{}")
        with pytest.raises(UsageError, match=f"not a run folder, but has {name}"):
            train(read_config("smoke"), tmp_path)
        (tmp_path / name).unlink()


def test_a_second_job_cannot_write_the_folder(smoke_run, tmp_path, monkeypatch):
    run, refusals = cut_back(smoke_run, tmp_path / "run", 50), []

    def start_another(trainer, phase):
        with pytest.raises(UsageError, match="another job is writing") as refusal:
            train(read_config("smoke"), run)
        refusals.append(refusal)

    monkeypatch.setattr(loop.Trainer, "run_stage", start_another)
    train(read_config("smoke"), run)
    assert refusals
