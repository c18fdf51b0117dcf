"""What each released format version stored must open, whole. See record.py."""

import dataclasses
import hashlib
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import tidar_jax
from tidar_jax import files
from tidar_jax.bench import report
from tidar_jax.checkpoints.drafters import drafter_file, taught
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import open_safetensors
from tidar_jax.cli.main import main
from tidar_jax.data import prepared
from tidar_jax.data.packing import COLUMNS
from tidar_jax.model.host_weights import floats

VERSIONS = [Path(__file__).with_name(name) for name in ("v1", "278f0c2")]
only_278f0c2 = pytest.mark.parametrize("in_a_copy", VERSIONS[1:], ids=["278f0c2"], indirect=True)


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name, autouse=True)
def in_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))


@pytest.mark.parametrize("name", ["run", "export", "drafter_run"])
def test_a_model_writes_and_drafts_as_it_did(name):
    assert_decodes_as_it_did(name)


@only_278f0c2
def test_a_gguf_export_writes_and_drafts_as_it_did():
    assert_decodes_as_it_did("export.gguf")


def assert_decodes_as_it_did(name):
    then = files.read_json(Path("replies.json"))[name]
    [now] = tidar_jax.decode(tidar_jax.load(name, dtype="float32"), "One day", **then["options"])
    assert (now.text, now.steps) == (then["text"], then["steps"])
    assert sum(token.logprob for token in now.logprobs) == pytest.approx(then["logprob"], abs=1e-3)
    assert now.steps < len(now.token_ids) - 1


@only_278f0c2
def test_a_taught_drafter_is_found_for_its_model_and_for_a_copy(monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(Path("taught").resolve()))
    stored = drafter_file.read(Path("drafter_run")).drafter
    model = dataclasses.replace(read_model("export"), drafter=None)
    weights = jax.tree.map(floats, model.backbone)
    backbone = jax.tree.map(lambda weight: weight * (1.01 if weight.ndim > 1 else 1), weights)
    copy = dataclasses.replace(model, backbone=backbone)  # only the record can tell that it is one
    assert taught.folder_for(model).exists() and not taught.folder_for(copy).exists()
    for found in (taught.with_found_drafter(one).drafter for one in (model, copy)):
        assert found.config == stored.config
        jax.tree.map(np.testing.assert_array_equal, found.weights, stored.weights)


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "term"), [("run", "diffusion"), ("drafter_run", "greedy")])
def test_a_run_trains_on_from_its_own_config(name, term, capsys):
    before = files.read_log(Path(name, "metrics.jsonl"))
    more = json.dumps({"steps": 1, "blocks": 4, "batch_size": 32})
    arguments = ["--run-dir", name, "--stages.more", more, "--data.valid", "null"]
    assert main(["train", "--config", f"{name}/config.yaml", *arguments]) == 0
    said = capsys.readouterr().err
    assert f"Resuming after step {before[-1]['step']}" in said and "WARNING" not in said
    *kept, new = files.read_log(Path(name, "metrics.jsonl"))
    assert kept == before
    assert new[term] == pytest.approx(before[-1][term], abs=0.5)


def test_a_report_reads_the_evaluation():
    [row] = report.compare(report.read_runs([Path("run")]))
    assert row["ar_loss"] == files.read_log(Path("run/metrics.jsonl"))[-1]["eval_ar_loss"]


@only_278f0c2
def test_a_report_reads_an_evaluations_own_file():
    [row], stored = report.compare(report.read_runs([Path("eval.json")])), Path("eval.json")
    for score in ("ar_loss", "tokens_per_step"):
        assert row[score] == pytest.approx(files.read_json(stored)[score])


def test_prepared_data_has_every_row():
    data = prepared.read(Path("prepared"))
    stored = b"".join(np.asarray(row[name]).tobytes() for row in data.rows for name in COLUMNS)
    assert hashlib.sha256(stored).hexdigest() == data.digest


@pytest.mark.parametrize(
    ("pattern", "command"),
    [
        ("run/checkpoints/*/description/metadata", "serve --model run --prompt a"),
        ("run/config.yaml", "serve --model run --prompt a"),
        ("run/config.yaml", "train --config run/config.yaml --run-dir run"),
        ("run/eval.json", "report run"),
        ("export/config.json", "serve --model export --prompt a"),
        ("drafter_run/drafter.safetensors", "serve --model drafter_run --prompt a"),
    ],
)
def test_a_newer_version_is_refused(pattern, command, capsys):
    [path] = Path().glob(pattern)
    make_newer(path)
    assert main(command.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "format version 99" in line and line.endswith("upgrade tidar-jax")


def test_newer_prepared_data_is_refused():
    make_newer(Path("prepared/tidar.json"))
    with pytest.raises(ValueError, match=r"format version 99.*upgrade tidar-jax"):
        prepared.read(Path("prepared"))


def make_newer(path):
    if path.suffix == ".safetensors":
        tensors, metadata = safetensors.numpy.load_file(path), open_safetensors(path)[1]
        description = json.dumps({"format_version": 99, "all else": "may change"})
        safetensors.numpy.save_file(tensors, path, metadata | {"drafter": description})
    else:
        values = files.read_yaml(path)
        [key] = (key for key in values if key.endswith("format_version"))
        path.write_text(json.dumps(values | {key: 99}))
