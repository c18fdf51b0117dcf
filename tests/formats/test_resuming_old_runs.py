"""Runs and sweeps that a release began, and that were cut short, go on with the same command."""

import json
import os
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from flax import traverse_util

from tests.support import losses
from tidar_jax import files
from tidar_jax.checkpoints.runs import run as checkpoints
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.cli.main import main
from tidar_jax.data import prepared
from tidar_jax.data.cache import READING
from tidar_jax.data.readers import BUILTIN
from tidar_jax.training import loop
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.sweeps.sweep import read_variants

NOTICE, HOUR = "now reads differently", 3600
CHAT_RUNS = [("944258e", "chat_run"), ("278f0c2", "chat_run"), ("278f0c2", "continued_run")]


@pytest.fixture
def use(tmp_path, monkeypatch):
    """Goes into a copy of a release's samples, whose files all have new times."""

    def copy(release):
        monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(release), tmp_path / release))
        now = time.time()
        for path in Path().rglob("*"):
            os.utime(path, (now, now + 3 * (path.name == "chats.jsonl")))  # that was copied last

    monkeypatch.setenv("TIDAR_DATA_CACHE", str(tmp_path / "cache"))
    return copy


@pytest.fixture
def without_steps(monkeypatch):
    """The data is checked before the first step, and a step takes seconds to compile."""
    monkeypatch.setattr(loop.Trainer, "run_stage", lambda *_: None)


def resume(name, *flags):
    return main(["train", "--config", f"{name}.yaml", "--run-dir", name, *flags])


def edit(path, at):
    path.write_text(path.read_text().replace("Why?", "How?"))
    os.utime(path, (at, at))


def progress_of(name):
    folder = checkpoints.saved_folder_of(Path(name))
    return checkpoints.newest_description(folder)[1]["training"]["progress"]


@pytest.mark.thorough
@pytest.mark.parametrize(("release", "name"), CHAT_RUNS)
def test_a_run_whose_chats_were_misread_says_so_once_and_trains_on_the_right_rows(
    use, release, name, capsys
):
    use(release)
    before = progress_of(name)
    assert resume(name) == 0
    said = capsys.readouterr().err
    assert f"Resuming after step {before['step']}" in said and said.count(NOTICE) == 1
    assert len(losses(Path(name))) == 6

    [manifest] = Path(os.environ["TIDAR_DATA_CACHE"]).glob("*/tidar.json")
    data, end = prepared.read(manifest.parent), read_model(name).config.end_tokens[0]
    real = [row["tokens"][row["document"] > 0] for row in data.rows]
    assert sum((tokens == end).sum() for tokens in real) == 3  # one a chat; the spelled one is text
    assert list(progress_of(name)["data"].values()) == [data.digest]
    assert progress_of(name)["reading"] == READING > before.get("reading", 1)

    assert resume(name) == 0 and NOTICE not in capsys.readouterr().err
    edit(Path("chats.jsonl"), at=0)
    assert resume(name) == 2 and "data has changed since step 6" in capsys.readouterr().err


@pytest.mark.parametrize(("release", "name"), [*CHAT_RUNS, ("278f0c2", "chat_drafter_run")])
def test_data_that_was_edited_since_is_refused(use, release, name, capsys):
    use(release)
    stored = {path: path.read_bytes() for path in Path(name).glob("*.jsonl")}
    edit(Path("chats.jsonl"), at=max(time.time(), saved_at(name)) + HOUR)
    assert resume(name) == 2
    said = capsys.readouterr().err
    assert "has changed" in said and NOTICE not in said
    assert {path: path.read_bytes() for path in Path(name).glob("*.jsonl")} == stored


def saved_at(name):
    folder = checkpoints.saved_folder_of(Path(name))
    return checkpoints.times_of(folder, progress_of(name)["step"])[0]


def test_data_that_was_only_copied_resumes_after_the_suggested_command(use, without_steps, capsys):
    use("278f0c2")
    then = saved_at("chat_run")
    for path in Path("chat_run").rglob("*"):  # the run itself has stayed where it was
        os.utime(path, (then, then))
    os.utime("chats.jsonl", (then + 2, then + 2))
    assert resume("chat_run") == 2
    subprocess.run(shlex.split(capsys.readouterr().err.split("run: ")[-1]), check=True)
    assert resume("chat_run") == 0 and NOTICE in capsys.readouterr().err

    edit(Path("chats.jsonl"), at=0)  # from here on the digest decides, before any new checkpoint
    assert resume("chat_run") == 2 and "data has changed" in capsys.readouterr().err


def test_other_text_is_refused_however_old_its_file_is(use, monkeypatch, capsys):
    use("278f0c2")
    (path := Path("stories.txt")).write_text(BUILTIN["builtin:stories"].read_text() + " The end.")
    os.utime(path, (0, 0))
    monkeypatch.setitem(BUILTIN, "builtin:stories", path)
    assert resume("run") == 2 and "data has changed since step 400" in capsys.readouterr().err


@pytest.mark.thorough
def test_a_drafter_keeps_its_config_and_regenerates_for_misread_prompts(use, capsys):
    use("278f0c2")
    run = Path("chat_drafter_run")
    config, before = read_config(run / "config.yaml"), files.read_log(run / "answers.jsonl")
    assert resume(run.name) == 0
    said = capsys.readouterr().err
    assert "1 of 3 answers" in said and "Resuming after step 2" in said
    assert "training changes" not in said and len(losses(run)) == 4

    [outdated] = files.read_log(run / "answers.outdated.jsonl")
    [new] = (row for row in files.read_log(run / "answers.jsonl") if row not in before)
    model = read_model(run)
    end = model.config.end_tokens[0]
    assert outdated in before and end in outdated["prompt"]
    assert new["index"] == outdated["index"] and end not in new["prompt"]
    assert read_config(run / "config.yaml").model_copy(update={"eval": config.eval}) == config
    assert resume(run.name) == 0 and NOTICE not in capsys.readouterr().err


def test_old_defaults_are_those_of_the_release(use):
    use("278f0c2")
    for name, then in files.read_json(Path("configs.json")).items():
        now = traverse_util.flatten_dict(read_config(name, {}, True).model_dump(mode="json"))
        then = traverse_util.flatten_dict(then) | {("eval", "layout"): "quadratic"}
        assert {key: now[key] for key in then} == then, name
    assert read_config("drafter", {"drafter.copy_match": 2}, True).drafter.copy_match == 2


@pytest.mark.thorough
def test_a_new_run_has_todays_defaults_each_time_that_it_starts(use):
    use("278f0c2")
    for _ in range(2):
        command = ["--config", "chat_drafter_run.yaml", "--run-dir", "new", "--prepare-only"]
        assert main(["train", *command]) == 0
        assert read_config("new/config.yaml") == read_config("chat_drafter_run.yaml")


@pytest.mark.parametrize(
    "release",
    [
        pytest.param("944258e", marks=pytest.mark.thorough),
        pytest.param("278f0c2", marks=pytest.mark.slow),
    ],
)
def test_a_sweep_resumes_in_its_folders_with_the_losses_that_it_would_have_had(
    use, release, capsys
):
    use(release)
    then, [trunk] = files.read_json(Path("sweep_losses.json")), Path("sweep/_shared").iterdir()
    assert main(["sweep", "--config", "sweep.yaml", "--run-dir", "sweep"]) == 0
    said = capsys.readouterr().err
    resumed = [line.split()[3] for line in said.splitlines() if line.startswith("Resuming")]
    assert resumed == ["4", "8", "6", "4"] and "WARNING" not in said
    assert list(Path("sweep/_shared").iterdir()) == [trunk]

    names = files.read_json(Path("sweep/sweep.json"))["variants"]
    assert names[:2] == list(then)[:2]
    for name, expected in zip(names, then.values(), strict=True):
        assert losses(Path("sweep", name)) == pytest.approx(expected, abs=1e-3)
    assert main(["report", "sweep"]) == 0
    assert len(files.read_json(Path("sweep/report/table.json"))["runs"]) == 3
    assert read_variants("sweep.yaml", {}, Path("sweep"))[2].config.eval.layout == "quadratic"


@pytest.mark.parametrize("release", ["944258e", "278f0c2"])
def test_a_sweep_finds_its_trunk_by_checkpoints_that_outlived_its_folder(use, release):
    use(release)
    [trunk] = Path("sweep/_shared").iterdir()
    far = Path("far/_shared", trunk.name).resolve()
    shutil.copytree(trunk / "checkpoints", far)
    [variant, *_] = read_variants("sweep.yaml", {"checkpoint_dir": "far"}, Path("lost"))
    assert variant.trunk.config.checkpoint_dir == str(far)


def test_a_config_that_yaml_1_1_read_differently_is_refused_with_advice(use, without_steps, capsys):
    use("944258e")
    text = json.dumps(files.read_json(Path("chat_run.yaml")))
    Path("chat_run.yaml").write_text(text.replace('"width": 8', '"width": 020'))
    assert resume("chat_run") == 2
    assert "its saved config.yaml" in capsys.readouterr().err
    assert main(["train", "--config", "chat_run/config.yaml", "--run-dir", "chat_run"]) == 0
