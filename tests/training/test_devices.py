"""Many devices and many processes give one device's run."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.support import ROOT, cut_back, losses
from tidar_jax.cli.main import main
from tidar_jax.files import read_json

MESH = ["--mesh.fsdp", "2", "--mesh.tensor", "2"]
EVALUATION = ["--data.valid", "builtin:stories", "--eval.max_new_tokens", "12"]
SHARDS = [[64, 32]] * 3 + [[4, 64]]  # weights and moments of [128, 64], and a batch of [8, 64]


def start(devices, *flags, event="", **variables):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.training.job", event, *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=environment | variables, cwd=ROOT, **pipes)


def finish(*jobs, status=0):
    """Each job's shard shapes and log."""
    try:
        outputs = [job.communicate(timeout=600) for job in jobs]
    finally:
        for job in jobs:
            job.kill()
    assert [job.returncode for job in jobs] == [status] * len(jobs), outputs
    return [
        ([json.loads(line[7:]) for line in out.splitlines() if line.startswith("shards")], log)
        for out, log in outputs
    ]


def two_processes(*flags, events=("", "")):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = [*flags, "--coordinator", address, "--processes", "2", "--process"]
    return [
        start(2, *flags, str(index), event=event, JAX_COORDINATOR_BIND_ADDRESS=address)
        for index, event in enumerate(events)
    ]


@pytest.mark.thorough
def test_four_devices_shard_the_state_and_train_and_evaluate_as_one(smoke_run, tmp_path):
    run, alone = (cut_back(smoke_run, tmp_path / name, 40) for name in ("run", "alone"))
    frugal = ["--stages.tidar.microbatches", "2", "--loss_chunk", "64"]
    job = start(4, "--run-dir", run, *MESH, *EVALUATION, *frugal)
    assert main(["train", "--config", "smoke", "--run-dir", str(alone), *EVALUATION]) == 0
    [(shards, _)] = finish(job)
    assert shards == [SHARDS]
    np.testing.assert_allclose(losses(run), losses(smoke_run), atol=1e-3)
    scores, expected = (read_json(folder / "eval.json") for folder in (run, alone))
    assert scores["ar_loss"] == pytest.approx(expected["ar_loss"], abs=1e-3)
    assert scores["steps_by_prompt"] == expected["steps_by_prompt"]


@pytest.mark.slow
def test_two_processes_stop_together_and_one_process_resumes(smoke_run, tmp_path):
    jobs = two_processes("--run-dir", tmp_path, *MESH[:2], events=("", "SIGTERM after 12"))
    over_data_and_fsdp = [[128, 32]] * 3 + [[2, 64]]
    assert [shards for shards, _ in finish(*jobs, status=143)] == [[over_data_and_fsdp]] * 2
    assert len(losses(tmp_path)) == 13 and (tmp_path / "checkpoints" / "13").exists()
    assert main(["train", "--config", "smoke", "--run-dir", str(tmp_path)]) == 0
    np.testing.assert_allclose(losses(tmp_path), losses(smoke_run), atol=1e-3)


@pytest.mark.thorough
def test_a_mistake_that_one_process_finds_ends_both(smoke_run, tmp_path):
    run = cut_back(smoke_run, tmp_path / "run", 10)
    (_, first), (_, second) = finish(*two_processes("--run-dir", run, "--seed", "1"), status=2)
    assert "seed was 0" in first and "another host has stopped" in second


@pytest.mark.thorough
def test_a_size_that_does_not_divide_is_replicated_with_a_notice():
    flags = ["--model.kv_heads", "1", "--model.layers", "1", "--stages.ar.steps", "0"]
    [(_, log)] = finish(start(2, "--dry-run", "--mesh.tensor", "2", *flags))
    assert "mesh.tensor 2 does not divide the KV heads (1), so that dimension is replicated" in log
