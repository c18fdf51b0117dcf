"""`tidar teach`, on a tiny model with no drafter."""

import dataclasses
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tidar_jax
from tests.checkpoints.test_lora import random_lora
from tests.support import story_prompts
from tidar_jax.checkpoints import drafter_file, drafters, taught
from tidar_jax.checkpoints.export import export
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import StoredDrafter
from tidar_jax.cli.main import main
from tidar_jax.engine.model import Model
from tidar_jax.files import read_log, write_log
from tidar_jax.model.config import COPYING_ALONE
from tidar_jax.training import loop
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.config.stages import Loss, Stage
from tidar_jax.training.teach import choices, judging, writing


@pytest.fixture
def model(joint_run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    shutil.rmtree(export(joint_run, tmp_path / "model") / "tidar")
    return tmp_path / "model"


@pytest.fixture
def few_answers(monkeypatch):
    """A lesson then ends long before its time, so no timing counts."""
    answer = writing.answer
    monkeypatch.setattr(
        writing, "answer", lambda m, asked, *rest: answer(m, itertools.islice(asked, 24), *rest)
    )


def found(source):
    return taught.with_found_drafter(read_model(source)).drafter


def test_a_stored_drafter_is_found_for_copies_and_loras_and_for_no_other(
    model, drafter_run, tmp_path, caplog, monkeypatch
):
    def store(source, acceptance):
        stored, file = read_model(source), drafter_file.read(drafter_run)
        config = dataclasses.replace(file.drafter.config, acceptance=acceptance)
        taught.folder_for(stored).mkdir(parents=True)
        return taught.store(
            stored, file._replace(drafter=dataclasses.replace(file.drafter, config=config))
        )

    (tmp_path / "lora").mkdir()
    lora, rounded = (
        random_lora(tmp_path / "lora", model, 64),
        export(model, tmp_path / "q.gguf", "int4"),
    )
    other = shutil.copytree(model, tmp_path / "other") / "model.safetensors"
    save_file({k: np.roll(w, w.ndim - 1) for k, w in load_file(other).items()}, other)
    assert not found(model)
    path = store(model, 0.1)
    assert [found(source).config.acceptance for source in (model, rounded, lora)] == [0.1] * 3
    assert not found(other.parent) and tidar_jax.load(model, quantize="int8").can_draft
    store(lora, 0.2)
    assert [found(source).config.acceptance for source in (model, rounded, lora)] == [0.1, 0.1, 0.2]
    with monkeypatch.context() as patch:
        patch.setattr(drafters, "shipped_for", lambda _: drafter_run)
        assert [found(source).config.acceptance == 0.1 for source in (model, rounded)] == [1, 0]
    path.write_bytes(path.read_bytes()[:99])
    assert not found(model) and "is not used" in caplog.text


def test_a_deadline_shortens_the_stage_to_the_steps_that_fit(monkeypatch):
    stage = Stage(steps=1000, warmup_steps=30, loss=Loss(greedy=1))
    monkeypatch.setattr(time, "monotonic", lambda: 10.0)
    paced = [loop._paced(stage, 20, 0.0, deadline) for deadline in (5.0, 30.0, 9999.0)]
    assert [(own.steps, own.warmup_steps) for own in paced] == [(21, 20), (60, 30), (1000, 30)]


def test_held_out_prompts_are_never_answered(model, tmp_path):
    stored = read_model(model)
    (tmp_path / "prompts.txt").write_text("".join(f"Day {n % 25}\n" for n in range(50)))
    config = choices.lesson_config(str(model), stored, None)
    to_answer, held_out = writing.read_prompts(str(tmp_path / "prompts.txt"), stored, config)
    days = [int(stored.tokenizer.decode(prompt).split()[1]) for prompt in to_answer + held_out]
    assert len(held_out) == 2 and sorted(days) == list(range(25)) and max(days[:5]) > 12


@pytest.mark.parametrize("compared", [0, 2, 3])
@pytest.mark.parametrize("seconds", [240.0, 600.0, 3600.0])
def test_judging_leaves_training_its_time(seconds, compared):
    times = choices.timetable(seconds, compared)
    assert times.training_ends - times.writing_ends > 0.15 * seconds
    assert times.training_ends + compared * times.comparing < seconds


def test_drafters_are_compared_on_the_prompts_that_the_first_has_time_for(monkeypatch):
    decoded, first, second = [], Mock(StoredDrafter, steps=3), Mock(StoredDrafter, steps=2)

    def decode(model, prompts, **_):
        decoded.extend((model.drafter, prompt) for prompt in prompts)
        return [Mock(token_ids=[0] * 7, steps=model.drafter.steps) for _ in prompts]

    def placed(drafter):
        return Mock(Model, drafter=drafter, params=Mock(drafting=COPYING_ALONE))

    monkeypatch.setattr(judging, "decode", decode)
    monkeypatch.setattr(time, "monotonic", lambda: float(len(decoded)))  # a second for each prompt
    prompts = [[token] for token in range(64)]
    assert judging.compare([first, second], placed, prompts, 20.0) == [2.0, 3.0]
    assert decoded == [(drafter, prompt) for drafter in (first, second) for prompt in prompts[:16]]


@pytest.mark.parametrize(
    "flags", [["--minutes", "0"], ["--minutes", "nan"], ["--prompts", "none.txt"]]
)
def test_bad_flags_get_one_line(model, flags, capsys):
    assert main(["teach", str(model), *flags]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.slow
@pytest.mark.usefixtures("few_answers")
def test_a_lesson_is_found_improves_and_never_makes_it_worse(
    model, joint_model, tmp_path, capsys, monkeypatch
):
    write_log(
        tmp_path / "p.jsonl", [{"prompt": prompt} for prompt in story_prompts(joint_model, 40)]
    )
    command = ["teach", str(model), "--minutes", "10", "--prompts", str(tmp_path / "p.jsonl")]
    assert main(command) == 0
    race = re.search(
        r"On (\d+) prompts.*: ([\d.]+) tokens per step.*; (\d+) replies", capsys.readouterr().out
    )
    assert race[1] == race[3] and float(race[2]) > 1.15 and tidar_jax.load(model).can_draft
    run = (folder := taught.folder_for(read_model(model))) / "run"
    first, answers = (folder / "drafter.safetensors").read_bytes(), read_log(run / "answers.jsonl")
    first_loss = read_log(run / "metrics.jsonl")[0]["loss"]

    with monkeypatch.context() as patch:
        patch.setattr(choices, "LATER_RATE", 3.0)
        assert main(command) == 0
    assert "is no worse, and stays" in capsys.readouterr().out
    assert (folder / "drafter.safetensors").read_bytes() == first

    monkeypatch.setattr(judging, "compare", lambda *_: [1.0, 2.0])
    assert main(command) == 0
    assert (folder / "drafter.safetensors").read_bytes() != first
    assert read_log(run / "metrics.jsonl")[0]["loss"] < 0.8 * first_loss
    assert read_log(run / "answers.jsonl")[: len(answers)] == answers

    steps = read_config(run / "config.yaml").total_steps
    more = ["--config", str(run / "config.yaml"), "--run-dir", str(run), "--stages.more.steps", "2"]
    assert main(["train", *more]) == 0 and read_log(run / "metrics.jsonl")[-1]["step"] == steps + 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gguf", "lora"])
@pytest.mark.usefixtures("few_answers")
def test_a_gguf_file_and_a_lora_go_on_from_the_shipped_drafter(
    kind, model, drafter_run, tmp_path, monkeypatch, capsys
):
    if kind == "gguf":
        source = export(model, tmp_path / "q.gguf", "int8")
    else:
        (tmp_path / "lora").mkdir()
        source = random_lora(tmp_path / "lora", model, 64)
    monkeypatch.setattr(drafters, "shipped_for", lambda _: drafter_run)
    monkeypatch.setattr(judging, "compare", lambda *_: [1.0, 2.0])
    assert main(["teach", str(source)]) == 0
    folder = taught.folder_for(read_model(source))
    out = capsys.readouterr().out
    assert f"drafts with {folder}" in out and f"{folder / 'run'} holds" in out
    assert "wrote those prompts itself" in out
    shipped, start, learned = (
        drafter_file.read(path).drafter.weights["masks"]
        for path in (drafter_run, folder / "start.safetensors", folder)
    )
    assert np.array_equal(start, shipped) and not np.array_equal(learned, shipped)
    assert np.array_equal(found(source).weights["masks"], learned)
    assert np.array_equal(found(model).weights["masks"], shipped)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop", "once"), [(signal.SIGKILL, "answers.jsonl"), (signal.SIGINT, "metrics.jsonl")]
)
def test_it_goes_on_after_a_kill_or_ctrl_c(model, stop, once, capsys):
    run = taught.folder_for(read_model(model)) / "run"
    program = "import sys; from tidar_jax.cli.main import main; sys.exit(main())"
    with subprocess.Popen(
        [sys.executable, "-c", program, "teach", model, "--minutes", "0.7"]
    ) as job:
        while job.poll() is None and not ((run / once).exists() and (run / once).stat().st_size):
            time.sleep(0.02)
        assert main(["teach", str(model)]) == 2 and "another job" in capsys.readouterr().err
        os.kill(job.pid, stop)
    assert job.returncode in (-signal.SIGKILL, 130) and not found(model)
    answers = read_log(run / "answers.jsonl")
    assert main(["teach", str(model), "--minutes", "0.1"]) == 0 and found(model)
    assert read_log(run / "answers.jsonl")[: len(answers)] == answers
    assert ("cut short" in capsys.readouterr().err) == (stop == signal.SIGINT)
