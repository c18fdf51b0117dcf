"""Runs, sweeps and exports in a bucket, which is in memory."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from etils import epath

import tidar_jax
from tests import bucket
from tests.support import REFERENCES, losses
from tidar_jax import buckets, files
from tidar_jax.checkpoints import run as checkpoints
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.cli.main import main
from tidar_jax.errors import UsageError
from tidar_jax.training.run_folder.records import Records


@pytest.fixture(scope="module")
def store():
    with bucket.in_memory() as own:
        yield own


@pytest.fixture(autouse=True)
def leaves_nothing_here(store, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield
    assert not list(Path().iterdir())


def on_another_machine():
    shutil.rmtree(files.cache_folder() / "buckets")


@pytest.mark.thorough
def test_a_run_is_killed_resumes_elsewhere_and_exports(store, smoke_run, monkeypatch, capsys):
    command, log = ["train", "--config", "smoke", "--run-dir", "gs://bucket/run"], Records.log

    def log_and_die(records, row):
        log(records, row)
        if row["step"] == 47:
            patch.setattr(buckets, "push", lambda *_: None)  # a kill leaves no time for that
            raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Records, "log", log_and_die)
        main(command)
    on_another_machine()
    assert main(command) == 0
    printed, said = capsys.readouterr()
    assert printed == "gs://bucket/run\n" and "Resuming after step 40" in said
    rows = store.cat_file("bucket/run/metrics.jsonl").splitlines()
    assert [json.loads(row)["loss"] for row in rows] == losses(smoke_run)
    assert checkpoints.steps(epath.Path("gs://bucket/run/checkpoints")) == [60, 50, 40, 30]

    on_another_machine()
    for name in ("gs://bucket/model", "gs://bucket/model.gguf"):
        assert (
            main(["export", "gs://bucket/run", name]) == 0
            and capsys.readouterr().out == f"{name}\n"
        )
        ours, theirs = read_model(name), read_model(smoke_run)
        jax.tree.map(np.testing.assert_array_equal, ours.drafter.weights, theirs.drafter.weights)
        assert (
            main(["export", "gs://bucket/run", name]) == 2 and "already" in capsys.readouterr().err
        )
    exported = read_model("gs://bucket/model").backbone
    jax.tree.map(np.testing.assert_array_equal, exported, theirs.backbone)
    assert main([*command, "--seed", "1"]) == 2
    assert "gs://bucket/run holds a run with another config" in capsys.readouterr().err


@pytest.mark.slow
def test_a_sweep_of_drafters_shares_its_answers_and_is_reported(store, joint_run, tmp_path):
    (tmp_path / "sweep.yaml").write_text(
        f"base: drafter\nmodel.pretrained: {joint_run}\ndata.seq_len: 32\n"
        "drafter: {layers: 1, head_width: 16, shortlist_size: 64}\n"
        "answers: {count: 4, max_new_tokens: 8}\n"
        "stages: {draft: {steps: 2, warmup_steps: 0}, more: {steps: 2}}\n"
        "sweep: {variants: {a: , b: {stages.more.learning_rate: 0.1}}}"
    )
    command = ["sweep", "--config", str(tmp_path / "sweep.yaml"), "--run-dir", "gs://bucket/sweep"]
    for only in "ab":
        assert main([*command, "--only", only]) == 0
        on_another_machine()
    assert len(store.glob("bucket/sweep/**/answers.jsonl")) == 1 and not store.glob(
        "bucket/sweep/**/states"
    )
    assert main(["report", "gs://bucket/sweep"]) == 0
    assert len(json.loads(store.cat_file("bucket/sweep/report/table.json"))["runs"]) == 2
    assert tidar_jax.load("gs://bucket/sweep/b").can_draft


def test_only_unfinished_saves_are_cleared_from_a_bucket(store):
    store.pipe({"bucket/lab/10/weights/part": b"half", "bucket/lab/2024/notes.txt": b"mine"})
    with pytest.raises(UsageError, match="2024 is no checkpoint"):
        checkpoints.clear_after(epath.Path("gs://bucket/lab"), 0)
    assert store.cat_file("bucket/lab/2024/notes.txt") == b"mine"
    store.rm("bucket/lab/2024", recursive=True)
    checkpoints.clear_after(epath.Path("gs://bucket/lab"), 0)
    assert not store.exists("bucket/lab/10/weights/part")


def test_the_copy_of_a_deleted_run_keeps_nothing():
    (copy := buckets.working_copy("gs://bucket/deleted")).joinpath("states").mkdir(parents=True)
    for name in ("config.yaml", "states/one"):
        (copy / name).touch()
    buckets.pull(copy)
    assert not list(copy.iterdir())


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train --config smoke --run-dir s3://b/run", "must be a local path, or begin with gs://"),
        (f"export {REFERENCES / 'qwen2'} gs://bucket/../x", "names no folder"),
        ("serve --model gs://bucket/none --prompt a", "there is nothing at gs://bucket/none"),
    ],
)
def test_mistakes_are_named(command, cause, capsys):
    assert main(command.split()) == 2 and cause in capsys.readouterr().err
