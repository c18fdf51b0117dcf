"""Runs, sweeps and exports in a bucket, which is in memory."""

import contextlib
import json
import shutil
import threading
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from etils import epath

import tidar_jax
from tests import bucket
from tests.support import REFERENCES, losses
from tidar_jax import buckets, files
from tidar_jax.checkpoints.runs import run as checkpoints
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.cli.main import main
from tidar_jax.errors import UsageError
from tidar_jax.training import loop
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.run_folder import lock
from tidar_jax.training.run_folder.folder import RunFolder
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
    monkeypatch.setattr(lock, "SECONDS_BETWEEN_RENEWALS", 0.05)
    yield
    assert not list(Path().iterdir())


def on_another_machine():
    shutil.rmtree(files.cache_folder() / "buckets")


@pytest.mark.slow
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
    baseline = read_model("gs://bucket/run/checkpoints/ar").backbone
    at_its_end = read_model(smoke_run / "checkpoints/30").backbone
    jax.tree.map(np.testing.assert_array_equal, baseline, at_its_end)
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


@contextlib.contextmanager
def job(url, machine="a", **overrides):
    """Yields a claimed run. Each machine has a working copy of its own."""
    run = RunFolder(buckets.working_copy(url, machine), read_config("smoke", overrides))
    with run.claimed():
        run.start(None, {})
        yield run


def killed_job(url, monkeypatch, **written):
    """It neither uploads these files nor gives back its lease. The system drops its file lock."""
    with monkeypatch.context() as patch, job(url) as run:
        patch.setattr(buckets, "push", lambda *_: None)
        patch.setattr(lock.Lock, "_rewrite", lambda *_, **__: None)
        for name, text in written.items():
            (run.path / name).write_text(text)


def test_a_second_machine_cannot_write_a_run(store, monkeypatch, tmp_path, capsys):
    command, statuses = ["train", "--config", "smoke", "--run-dir", "gs://bucket/busy"], []

    def start_another(*_):
        monkeypatch.setattr(loop.Trainer, "run_stage", lambda *_: None)
        with monkeypatch.context() as patch:
            patch.setattr(buckets, "working_copy", lambda url, *_: copy_of(url, "another"))
            statuses.append(main(command))

    copy_of = buckets.working_copy
    monkeypatch.setattr(loop.Trainer, "run_stage", start_another)
    assert main(command) == 0 and statuses == [2]
    assert "is writing gs://bucket/busy" in capsys.readouterr().err
    assert not store.glob("bucket/busy/*.lock")


@pytest.mark.parametrize("place", ["gs://bucket/saves", "saves"])
def test_two_runs_cannot_share_a_checkpoint_dir(place, tmp_path, monkeypatch):
    place = place if buckets.is_url(place) else str(tmp_path / place)
    copy_of = buckets.working_copy
    with job(tmp_path / "one", checkpoint_dir=place):
        monkeypatch.setattr(buckets, "working_copy", lambda url, *_: copy_of(url, "another"))
        refused = pytest.raises(UsageError, match=f"another job.* is writing {place}")
        with refused, job(tmp_path / "two", checkpoint_dir=place):
            pass


def test_jobs_that_wait_for_a_lock_hold_it_one_at_a_time():
    inside, seen = [], []

    def take_turn(machine):
        own = lock.Lock(buckets.working_copy("gs://bucket/turns", machine) / "sweep.lock")
        own.acquire(wait=True)
        inside.append(machine)
        time.sleep(0.15)
        seen.append(list(inside))
        inside.remove(machine)
        own.release()

    threads = [threading.Thread(target=take_turn, args=[machine]) for machine in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(seen) == [["a"], ["b"], ["c"], ["d"]]


def test_a_killed_job_restarts_at_once_and_uploads_what_it_had_left(store, monkeypatch, caplog):
    killed_job("gs://bucket/killed", monkeypatch, notes="an hour of work")
    assert store.exists("bucket/killed/run.lock") and not store.exists("bucket/killed/notes")
    with caplog.at_level("INFO", "tidar_jax"), job("gs://bucket/killed") as run:
        assert (run.path / "notes").read_text() == "an hour of work"
    assert store.cat_file("bucket/killed/notes") == b"an hour of work"
    assert "Waiting" not in caplog.text


def test_files_that_an_outage_kept_back_are_uploaded_by_the_next_job(store, monkeypatch):
    def out_of_reach(*_, **__):
        raise ConnectionError("no route")

    outage = pytest.raises(UsageError, match="cannot reach gs://bucket/outage")
    with monkeypatch.context() as patch, outage, job("gs://bucket/outage") as run:
        patch.setattr(type(buckets.remote_path(run.path)), "copy", out_of_reach)
        (run.path / "notes").write_text("kept")
    with job("gs://bucket/outage"):
        assert store.cat_file("bucket/outage/notes") == b"kept"


def test_another_machine_takes_over_a_killed_job_and_its_files_then_win(store, monkeypatch):
    monkeypatch.setattr(lock, "SECONDS_UNTIL_DEAD", 0.3)
    killed_job("gs://bucket/moved", monkeypatch, notes="older")
    with job("gs://bucket/moved", "b") as run:
        (run.path / "notes").write_text("newer")
    with job("gs://bucket/moved") as run:
        assert (run.path / "notes").read_text() == "newer"
    assert store.cat_file("bucket/moved/notes") == b"newer"


def test_a_job_that_stalled_and_was_taken_over_writes_no_more(store, monkeypatch):
    monkeypatch.setattr(lock, "SECONDS_UNTIL_DEAD", 0.3)
    monkeypatch.setattr(lock.Lock, "_renew", lambda *_: None)
    with pytest.raises(UsageError, match="lost its lock"), job("gs://bucket/stalled") as stalled:
        with job("gs://bucket/stalled", "b") as run:
            (run.path / "notes").write_text("the new job's")
        (stalled.path / "notes").write_text("the old job's")
        stalled.upload()
    assert store.cat_file("bucket/stalled/notes") == b"the new job's"


def test_a_file_is_uploaded_while_the_job_runs(store, monkeypatch):
    monkeypatch.setattr(buckets, "SECONDS_BETWEEN_PUSHES", 0.05)
    with job("gs://bucket/running") as run:
        (run.path / "notes").write_text("so far")
        deadline = time.monotonic() + 20
        while not store.exists("bucket/running/notes"):
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_only_unfinished_saves_are_cleared_from_a_bucket(store):
    store.pipe({"bucket/lab/10/weights/part": b"half", "bucket/lab/2024/notes.txt": b"mine"})
    with pytest.raises(UsageError, match="2024 is not a checkpoint"):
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
        (f"export {REFERENCES / 'qwen2'} gs://bucket/../x", "is not a folder"),
        ("serve --model gs://bucket/none --prompt a", "there is nothing at gs://bucket/none"),
    ],
)
def test_mistakes_are_named(command, cause, capsys):
    assert main(command.split()) == 2 and cause in capsys.readouterr().err
