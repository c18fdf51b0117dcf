import dataclasses
import json
from unittest.mock import Mock

import pytest

from tests.support import TINY
from tidar_jax import device
from tidar_jax.bench import ceiling, check
from tidar_jax.cli.main import main
from tidar_jax.engine.loading import runtime


@pytest.mark.slow
def test_it_passes_here_with_no_download(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(ceiling.SHAPES, "135M", dataclasses.replace(TINY, context_len=256))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    assert main(["check"]) == 0, [s for s in capsys.readouterr().out.split("\n") if "FAILED" in s]
    report = json.loads((tmp_path / "tidar-check.json").read_text())
    names = " ".join(entry["check"] for entry in report["checks"])
    assert report["passed"] and report["devices"] and "jax" in report["packages"]
    assert all(part in names for part in ("devices", "against AR", "training step", "free slots"))


def test_an_unused_gpu_fails_the_check_and_a_crash_does_not_stop_the_other_checks(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(runtime, "GPU_FILES", [tmp_path])
    monkeypatch.setattr(runtime, "jax", Mock())
    monkeypatch.setattr(device, "current", lambda: device.CPU)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(check, "_fast_paths", Mock(side_effect=RuntimeError("no kernel image")))
    for part in ("_decoding", "_training", "_free_slots"):
        monkeypatch.setattr(check, part, lambda *_: [check.Finding("later", True, "")])
    assert main(["check", "--report", str(tmp_path / "report.json")]) == 1
    said = capsys.readouterr().out
    assert "FAILED  devices: this machine has a GPU" in said and "cuda12" in said
    assert "no kernel image" in said and "2 of 5 checks FAILED" in said
    assert not json.loads((tmp_path / "report.json").read_text())["passed"]

    runtime.jax.config.jax_platforms = "cpu"  # the user's own choice
    assert not runtime.gpu_unused()
