"""When the environment fails, a command prints a one-line error and corrupts nothing."""

import contextlib
import http.server
import os
import resource
import shutil
import socket
import subprocess
import sys
import threading
from unittest.mock import Mock

import jax
import pytest

from tests.support import ROOT, assert_same_run, cut_back
from tidar_jax import files
from tidar_jax.cli import flags
from tidar_jax.cli.main import main
from tidar_jax.engine.loading import runtime
from tidar_jax.files import read_log

STORED = ROOT / "tests" / "formats" / "v1"


def refusal(capsys, *arguments):
    assert main(list(map(str, arguments))) == 2
    [line] = capsys.readouterr().err.splitlines()
    return line


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tidar(*arguments, before="", **environment):
    """Runs in a subprocess, to capture what libraries print at exit too."""
    code = f"import sys; from tidar_jax.cli.main import main; {before}sys.exit(main())"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 2, result.stderr
    return result.stderr.splitlines()


@contextlib.contextmanager
def file_size_limit(size):
    """No file may grow past this size. A write then fails as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", ["model.safetensors", "tidar/drafter.safetensors"])
def test_a_truncated_file(name, tmp_path, capsys):
    path = shutil.copytree(STORED / "export", tmp_path / "export") / name
    path.write_bytes(path.read_bytes()[:-8])
    line = refusal(capsys, "serve", "--model", tmp_path / "export", "--prompt", "a")
    assert f"{path} is damaged or cut short" in line


def test_a_drafter_for_another_backbone(smoke_run, capsys):
    arguments = ["--model", smoke_run, "--drafter", STORED / "drafter_run", "--prompt", "a"]
    assert "another backbone" in refusal(capsys, "serve", *arguments)


@pytest.mark.thorough
def test_an_unknown_model_name(tmp_path):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(401, "Invalid username or password.")

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            [line] = ask_hub(hub.socket, tmp_path)
        finally:
            hub.shutdown()
    assert "'no/model' is not a folder, and Hugging Face has no such model" in line


@pytest.mark.thorough
def test_no_network(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        [line] = ask_hub(deaf, tmp_path)
    assert "cannot be downloaded" in line and "network" in line


def ask_hub(hub, home):
    where = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HOME": str(home)}
    return tidar("serve", "--model", "no/model", "--prompt", "a", HF_HUB_OFFLINE="0", **where)


@pytest.mark.slow
def test_a_full_disk_during_a_checkpoint(smoke_run, tmp_path):
    run = cut_back(smoke_run, tmp_path / "run", 50)
    kept = contents(run / "checkpoints")
    arguments = ["train", "--config", "smoke", "--run-dir", str(run), "--keep_checkpoints", "1"]
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000)); "
    lines = tidar(*arguments, before=limit, PYTHONWARNINGS="ignore")
    progress = ("builtin:stories", "Training on", "Resuming", "Stage")
    assert [line for line in lines if line and not line.startswith(progress)] == [
        f"tidar: error: cannot write a checkpoint in {run / 'checkpoints'}: File too large"
    ]
    assert kept.items() <= contents(run / "checkpoints").items()
    assert main(arguments) == 0
    assert_same_run(run, smoke_run)


@pytest.mark.parametrize("name", ["out", "out.gguf"])
def test_a_full_disk_during_an_export(name, tmp_path, capsys):
    with file_size_limit(10_000):
        line = refusal(capsys, "export", STORED / "export", tmp_path / name)
    assert f"cannot write {tmp_path / name}" in line and not list(tmp_path.iterdir())


@pytest.mark.thorough
def test_a_full_disk_during_a_batch_job(smoke_run, tmp_path, capsys):
    source, whole, cut = (tmp_path / name for name in ("in.txt", "whole.jsonl", "cut.jsonl"))
    source.write_text("One day\n" * 40)
    arguments = f"serve --model {smoke_run} --mode ar --max-new-tokens 4 --input {source}".split()
    assert main([*arguments, "--output", str(whole)]) == 0
    capsys.readouterr()
    with file_size_limit(2_000):
        assert main([*arguments, "--output", str(cut)]) == 2
    assert capsys.readouterr().err.endswith(f"cannot write {cut}: File too large\n")
    assert main([*arguments, "--output", str(cut)]) == 0
    assert read_log(cut) == read_log(whole)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--stages.ar.batch_size 100000000", "stages.ar.batch_size"),
        ("--model.layers 1000000", "model.layers"),
        ("--model.width 4000000", "training this model would take"),
        ("--stages.ar.batch_size 4000000 --data.seq_len 512", "a step of stage ar would take"),
    ],
)
def test_an_absurd_size_in_a_config(flag, cause, tmp_path, capsys):
    if "would take" in cause and jax.default_backend() != "cpu":
        pytest.skip("an accelerator refuses by itself")
    arguments = ["--config", "smoke", "--run-dir", tmp_path, *flag.split()]
    assert main(["train", *map(str, arguments)]) == 2
    said = capsys.readouterr().err
    assert cause in said.splitlines()[-1] and "Traceback" not in said


def test_a_device_with_no_memory_left(monkeypatch, capsys):
    monkeypatch.setattr(flags, "load", lambda *_, **__: jax.numpy.ones(1 << 48).block_until_ready())
    assert "out of memory" in refusal(capsys, "serve", "--model", "huge", "--prompt", "a")


def test_a_cache_folder_that_cannot_be_written_fails_no_request(tmp_path, monkeypatch):
    settings = {}
    monkeypatch.setattr(runtime, "jax", Mock(**{"config.jax_compilation_cache_dir": None}))
    monkeypatch.delenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS")
    runtime.jax.config.update = settings.__setitem__
    monkeypatch.setattr(files, "cache_folder", lambda: tmp_path / "cache")
    (tmp_path / "cache").touch()  # no folder can be made there, even by root
    runtime.keep_compilations()
    assert not settings
    (tmp_path / "cache").unlink()
    with file_size_limit(1000):
        runtime.keep_compilations()
    assert list(settings.values()) == [
        str(tmp_path / "cache/xla"),
        float("inf"),
        "none",
    ]  # only reads
