"""`tidar teach`, on a tiny model with no drafter."""

import dataclasses
import itertools
import math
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
from tidar_jax.checkpoints.drafters import drafter_file, matching, taught
from tidar_jax.checkpoints.export import export
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.cli.main import main
from tidar_jax.engine.loading.model import Model
from tidar_jax.errors import UsageError
from tidar_jax.files import read_log, write_log
from tidar_jax.training import loop
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.config.stages import Loss, Stage
from tidar_jax.training.distillation import answers as answering
from tidar_jax.training.distillation.prompts import Unwritten
from tidar_jax.training.teach import choices, judging, lesson, prompts, writing
from tidar_jax.training.teach.folder import drafter_in_training
from tidar_jax.training.teach.timetable import Timetable


@pytest.fixture
def model(joint_run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    shutil.rmtree(export(joint_run, tmp_path / "model") / "tidar")
    return tmp_path / "model"


@pytest.fixture
def few_answers(monkeypatch):
    """A lesson then ends long before its time, so no timing counts."""
    answer = writing.answer
    monkeypatch.setattr(prompts, "MOST_HELD_OUT", 8)
    monkeypatch.setattr(
        writing, "answer", lambda m, asked, *rest: answer(m, itertools.islice(asked, 24), *rest)
    )


def as_better(monkeypatch):
    monkeypatch.setattr(
        judging, "compare", lambda *_, **__: judging.Comparison(8, 1.0, 2.0, 0.5, 1.5)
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
        patch.setattr(matching, "shipped_for", lambda _: drafter_run)
        assert [found(source).config.acceptance == 0.1 for source in (model, rounded)] == [1, 0]
    path.write_bytes(path.read_bytes()[:99])
    assert not found(model) and "is not used" in caplog.text


def test_a_deadline_shortens_the_stage_to_the_steps_that_fit(monkeypatch):
    stage = Stage(steps=1000, warmup_steps=30, loss=Loss(greedy=1))
    monkeypatch.setattr(time, "monotonic", lambda: 10.0)
    paced = [loop._paced(stage, 20, 0.0, deadline) for deadline in (5.0, 30.0, 9999.0)]
    assert [(own.steps, own.warmup_steps) for own in paced] == [(21, 20), (60, 30), (1000, 30)]


def days_in(path, model, answered=(), deadline=math.inf):
    """The numbers in the prompts to answer, and in those held out."""
    stored = read_model(model)
    config = choices.lesson_config(str(model), stored, None)
    answered = {tuple(stored.tokenizer.encode(f"Day {day}")) for day in answered}
    parts = prompts.read_prompts(str(path), stored, config, answered, deadline)
    return [[int(stored.tokenizer.decode(prompt).split()[1]) for prompt in part] for part in parts]


def test_held_out_prompts_are_never_answered(model, tmp_path):
    (path := tmp_path / "prompts.txt").write_text("".join(f"Day {n % 25}\n" for n in range(50)))
    to_answer, held_out = days_in(path, model)
    assert len(held_out) == 2 and sorted(to_answer + held_out) == list(range(25))
    assert max(to_answer[:5]) > 12
    assert days_in(path, model, answered=to_answer[:9]) == [to_answer[9:], held_out]


def test_a_large_file_is_sampled_from_end_to_end(model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(prompts, "SAMPLE_SIZE", 40)
    (path := tmp_path / "prompts.txt").write_text("".join(f"Day {n}\n" for n in range(400)))
    to_answer, held_out = days_in(path, model)
    assert len(to_answer + held_out) == 40 and {day // 100 for day in to_answer} == {0, 1, 2, 3}
    later, _ = days_in(path, model, answered=to_answer)
    assert len(later) > 30 and not {*later} & {*to_answer, *held_out} and not caplog.text
    assert max(days_in(path, model, deadline=0.0)[0]) < 40 and "time to read 40" in caplog.text


def test_its_own_held_out_prompts_are_distinct_and_unanswered(model, monkeypatch):
    stored, middles = read_model(model), itertools.cycle(range(5, 25))
    config, start = choices.lesson_config(str(model), stored, None), Unwritten([1], [], 4)
    monkeypatch.setattr(prompts, "own_prompt", lambda *_: start)
    monkeypatch.setattr(
        prompts, "decode", lambda _, starts, **__: [Mock(token_ids=[next(middles)]) for _ in starts]
    )
    given, answered = prompts.Prompts([[1, 5]], [[1, 6]]), {(1, token) for token in range(7, 15)}
    held_out = list(prompts.held_out_prompts(given, stored, Mock(Model), config, answered))
    assert held_out == [[1, token] for token in (6, *range(15, 25))]


def test_writing_passes_over_held_out_prompts_and_goes_on_to_a_useful_answer(tmp_path, monkeypatch):
    written = [([1], [5, 6]), ([2], [0]), ([3], [5, 6]), ([4], [5, 6])]

    def answer(model, asked, *_):
        return (answering.Written(number, *written[number]) for number, _ in asked)

    monkeypatch.setattr(writing, "answer", answer)
    asked = [prompt for prompt, _ in written]
    writing.write_until(
        0.0,
        Mock(StoredModel),
        Mock(Model),
        read_config("drafter"),
        asked,
        [[1]],
        tmp_path / "answers",
        None,
    )
    assert [row["prompt"] for row in read_log(tmp_path / "answers")] == [[2], [3]]


@pytest.mark.parametrize("compiles_anew", [False, True])
@pytest.mark.parametrize(
    ("seconds", "batches"), [(240.0, [12.0, 3.0]), (600.0, [22.0, 12.0]), (3600.0, [90.0])]
)
def test_the_timetable_leaves_judging_the_time_that_it_was_seen_to_need(
    seconds, batches, compiles_anew, monkeypatch
):
    monkeypatch.setattr(time, "monotonic", lambda: 10.0 + sum(batches))
    times = Timetable(0.0, seconds)
    writing_ends, training_ends = times.writing_and_training_end(2.0, batches, compiles_anew)
    assert writing_ends > 0.55 * seconds and training_ends - writing_ends > 0.15 * seconds
    assert training_ends + 2 + sum(batches) + 20 * compiles_anew < times.measuring_ends(batches)


def test_a_new_drafter_that_is_out_of_time_is_compared_on_the_first_prompts(monkeypatch):
    monkeypatch.setattr(
        judging, "decode", lambda _, batch, **__: [Mock(token_ids=[0] * 64, steps=21)] * len(batch)
    )
    new = judging.measure(Mock(Model), [[n] for n in range(24)], 4, deadline=0.0)
    comparison = judging.compare(with_steps(np.repeat([63, 9, 9], 8)), new)
    assert comparison[:3] == (8, 1.0, 3.0) and comparison.is_better


@pytest.mark.parametrize(("deadline", "count"), [(0.0, 14), (24.0, 21), (999.0, 35)])
def test_the_baseline_gets_eight_prompts_with_replies_and_more_if_there_is_time(
    deadline, count, monkeypatch
):
    decoded = []

    def decode(model, batch, **_):
        decoded.extend(batch)
        return [Mock(token_ids=[0] * 7, steps=3 if token % 8 else 0) for [token] in batch]

    monkeypatch.setattr(judging, "decode", decode)
    monkeypatch.setattr(time, "monotonic", lambda: float(len(decoded)))  # a second for each prompt
    measured = judging.measure_baseline(Mock(Model), ([n] for n in range(40)), 64, 4, deadline)
    assert len(measured.prompts) == count and measured.tokens_per_step == 2
    with pytest.raises(UsageError, match=r"takes 8 new prompts.*only 7"):
        judging.measure_baseline(Mock(Model), ([n] for n in range(8)), 64, 4, deadline)


def test_a_race_that_is_out_of_time_has_eight_prompts_with_short_replies(monkeypatch):
    asked = []

    def stream(model, prompt, mode, max_new_tokens):
        asked.append(max_new_tokens)
        reply = Mock(token_ids=[0] * max_new_tokens, steps=5)
        return iter([Mock(token_ids=[0]), Mock(completion=reply)])

    monkeypatch.setattr(judging, "stream", stream)
    assert judging.race(Mock(Model), [[n] for n in range(20)], deadline=0.0).prompts == 8
    assert asked[-1] == judging.SHORTEST_REPLY


def with_steps(steps):
    return judging.Measured([], [63] * len(steps), steps.tolist(), [])


def test_a_gain_counts_only_if_it_is_more_than_noise():
    old = np.array([30, 41, 28, 35, 39, 25, 44, 30])
    noise = judging.compare(
        with_steps(old), with_steps(old + np.array([1, -2, 0, 2, -1, -2, 1, 0]))
    )
    assert (round(noise.before, 2), round(noise.after, 2)) == (1.85, 1.86)
    assert not noise.is_better and not noise.is_worse
    fewer = old - np.array([2, 3, 1, 2, 0, 2, 3, 1])  # far less than the prompts differ
    assert judging.compare(with_steps(old), with_steps(fewer)).is_better
    assert not judging.compare(with_steps(old), with_steps(fewer), is_lookup=True).is_better
    assert judging.compare(with_steps(old), with_steps(fewer - 2), is_lookup=True).is_better
    assert judging.compare(with_steps(fewer), with_steps(old)).is_worse
    assert not judging.compare(with_steps(old), with_steps(old)).is_better


@pytest.mark.parametrize("count", [8, 64])
def test_of_equal_drafters_one_in_forty_is_taken_for_better(count):
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(1000):
        hardness = rng.integers(22, 50, count)
        old, new = (with_steps(hardness + rng.integers(-3, 4, count)) for _ in range(2))
        verdicts.append(judging.compare(old, new).is_better)
    assert 0.012 < np.mean(verdicts) < 0.035


def test_a_damaged_drafter_is_made_good_and_a_later_releases_is_left_alone(
    model, drafter_run, capsys
):
    (run := (folder := taught.folder_for(read_model(model))) / "run").mkdir(parents=True)
    path = taught.store(read_model(model), drafter_file.read(drafter_run))
    shutil.copy(path, run)
    assert drafter_in_training(folder) is None
    path.write_bytes(path.read_bytes()[:99])
    assert drafter_in_training(folder).config == drafter_file.read(drafter_run).drafter.config
    save_file({"masks": np.zeros(1, "f4")}, path, {"drafter": '{"format_version": 99}'})
    assert main(["teach", str(model), "--minutes", "0.01"]) == 2
    assert "upgrade tidar-jax" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    "flags", [["--minutes", "0"], ["--minutes", "nan"], ["--prompts", "none.txt"]]
)
def test_bad_flags_get_one_line(model, flags, capsys):
    assert main(["teach", str(model), *flags]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.thorough
def test_a_first_drafter_that_is_no_better_than_prompt_lookup_is_not_used_and_not_lost(
    model, capsys
):
    command = ["teach", str(model), "--minutes", "0.001"]
    assert main(command) == 0 and not found(model)
    out, folder = capsys.readouterr().out, taught.folder_for(read_model(model))
    assert int(re.search(r"on (\d+) held-out prompts: \S+ with prompt lookup alone", out)[1]) >= 8
    assert "On 8 prompts" in out and "goes on from the new drafter" in out
    trained = drafter_file.read(folder / "run").drafter.weights["masks"]
    shutil.rmtree(folder / "run")
    assert np.array_equal(drafter_in_training(folder).weights["masks"], trained)


@pytest.mark.thorough
def test_lost_states_are_made_again_only_while_there_is_time(model, tmp_path, caplog):
    stored = read_model(model)
    config = choices.lesson_config(str(model), stored, None)
    rows = [{"index": n, "prompt": [n + 1], "reply": [7] * 200} for n in range(100)]
    write_log(tmp_path / "answers.jsonl", rows)
    earlier = writing.read_answers(tmp_path / "answers.jsonl")
    to_train_on = read_log(lesson._write(stored, config, earlier, [], [], tmp_path, deadline=0.0))
    assert 1 < len(to_train_on) == len(list((tmp_path / "states").iterdir())) < 50
    assert read_log(tmp_path / "answers.jsonl")[:100] == rows and "the next lesson" in caplog.text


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
        patch.setattr(choices, "LATER_RATE_SHARE", 1500)
        assert main(command) == 0
    assert "is worse, so this model drafts as before" in capsys.readouterr().out
    assert (folder / "drafter.safetensors").read_bytes() == first

    as_better(monkeypatch)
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
    monkeypatch.setattr(matching, "shipped_for", lambda _: drafter_run)
    as_better(monkeypatch)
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
    assert main(["teach", str(model), "--minutes", "0.1"]) == 0
    assert found(model) or drafter_in_training(run.parent)
    assert read_log(run / "answers.jsonl")[: len(answers)] == answers
    assert ("last lesson's training" in capsys.readouterr().err) == (stop == signal.SIGINT)
