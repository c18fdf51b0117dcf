"""`tidar teach`, on a tiny model with no drafter."""

import dataclasses
import itertools
import math
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import time
from unittest.mock import Mock

import jax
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
from tidar_jax.engine.reply import Completion
from tidar_jax.errors import UsageError
from tidar_jax.files import read_log, write_log
from tidar_jax.training import loop
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.config.stages import Loss, Stage
from tidar_jax.training.distillation import generation
from tidar_jax.training.distillation.prompts import PartialPrompt
from tidar_jax.training.teach import choices, evaluation, prompts, teaching_run, timed_generation
from tidar_jax.training.teach.folder import drafter_in_training
from tidar_jax.training.teach.held_out_record import HeldOutRecord
from tidar_jax.training.teach.timetable import Timetable


@pytest.fixture
def model(joint_run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    shutil.rmtree(export(joint_run, tmp_path / "model") / "tidar")
    return tmp_path / "model"


def as_better(monkeypatch):
    monkeypatch.setattr(
        evaluation, "compare", lambda *_, **__: evaluation.Comparison(8, 1.0, 2.0, 0.5, 1.5)
    )


def found(source):
    return taught.with_found_drafter(read_model(source)).drafter


def test_a_stored_drafter_is_found_for_quantized_copies_and_loras_and_for_no_other(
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
    lora, quantized = (
        random_lora(tmp_path / "lora", model, 64),
        export(model, tmp_path / "q.gguf", "int4"),
    )
    other = shutil.copytree(model, tmp_path / "other") / "model.safetensors"
    save_file({k: np.roll(w, w.ndim - 1) for k, w in load_file(other).items()}, other)
    assert not found(model)
    path = store(model, 0.1)
    assert [found(source).config.acceptance for source in (model, quantized, lora)] == [0.1] * 3
    assert not found(other.parent) and tidar_jax.load(model, quantize="int8").can_draft
    store(lora, 0.2)
    assert [found(source).config.acceptance for source in (model, quantized, lora)] == [
        0.1,
        0.1,
        0.2,
    ]
    with monkeypatch.context() as patch:
        patch.setattr(matching, "shipped_for", lambda _: drafter_run)
        assert [found(source).config.acceptance == 0.1 for source in (model, quantized)] == [1, 0]
    path.write_bytes(path.read_bytes()[:99])
    assert not found(model) and "is not used" in caplog.text


def test_a_deadline_shortens_the_stage_to_the_steps_that_fit(monkeypatch):
    stage = Stage(steps=1000, warmup_steps=30, loss=Loss(greedy=1))
    monkeypatch.setattr(time, "monotonic", lambda: 10.0)
    paced = [loop._fitted_to_deadline(stage, 20, 0.0, deadline) for deadline in (5.0, 30.0, 9999.0)]
    assert [(new.steps, new.warmup_steps) for new in paced] == [(21, 20), (60, 30), (1000, 30)]


def days_in(path, model, used=(), deadline=math.inf):
    """The numbers in the training prompts, and in those held out."""
    stored = read_model(model)
    config = choices.teaching_config(str(model), stored, "adapters")
    used = {tuple(stored.tokenizer.encode(f"Day {day}")) for day in used}
    parts = prompts.read_prompts(
        str(path), stored, config, used, HeldOutRecord(set(), set()), deadline
    )
    return [[int(stored.tokenizer.decode(prompt).split()[1]) for prompt in part] for part in parts]


def test_held_out_prompts_are_never_trained_on(model, tmp_path):
    (path := tmp_path / "prompts.txt").write_text("".join(f"Day {n % 25}\n" for n in range(50)))
    for_training, held_out = days_in(path, model)
    assert len(held_out) == 2 and sorted(for_training + held_out) == list(range(25))
    assert max(for_training[:5]) > 12
    assert days_in(path, model, used=for_training[:9]) == [for_training[9:], held_out]


def test_a_large_file_is_sampled_from_end_to_end(model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(prompts, "SAMPLE_SIZE", 40)
    (path := tmp_path / "prompts.txt").write_text("".join(f"Day {n}\n" for n in range(400)))
    for_training, held_out = days_in(path, model)
    assert len(for_training + held_out) == 40 and {day // 100 for day in for_training} == {
        0,
        1,
        2,
        3,
    }
    later, _ = days_in(path, model, used=for_training)
    assert len(later) > 30 and not {*later} & {*for_training, *held_out} and not caplog.text
    assert max(days_in(path, model, deadline=0.0)[0]) < 40 and "time to read 40" in caplog.text


def test_synthetic_held_out_prompts_are_distinct_and_unused(model, monkeypatch):
    stored, middles = read_model(model), itertools.cycle(range(5, 25))
    config, start = (
        choices.teaching_config(str(model), stored, "adapters"),
        PartialPrompt([1], [], 4),
    )
    monkeypatch.setattr(prompts, "synthetic_prompt", lambda *_: start)
    monkeypatch.setattr(
        prompts, "decode", lambda _, starts, **__: [Mock(token_ids=[next(middles)]) for _ in starts]
    )
    given, used = prompts.Prompts([[1, 5]], [[1, 6]]), {(1, token) for token in range(7, 15)}
    held_out = list(prompts.held_out_prompts(given, stored, Mock(Model), config, used))
    assert held_out == [[1, token] for token in (6, *range(15, 25))]


def test_generation_skips_held_out_prompts_and_continues_until_a_useful_example(
    tmp_path, monkeypatch
):
    replies = [([1], [5, 6]), ([2], [0]), ([3], [5, 6]), ([4], [5, 6])]

    def generate(model, asked, *_):
        return (generation.Generated(number, *replies[number]) for number, _ in asked)

    monkeypatch.setattr(timed_generation, "generate", generate)
    asked = [prompt for prompt, _ in replies]
    timed_generation.generate_until(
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


@pytest.mark.parametrize("needs_compiling", [False, True])
@pytest.mark.parametrize(
    ("seconds", "batches"), [(240.0, [12.0, 3.0]), (600.0, [22.0, 12.0]), (3600.0, [90.0])]
)
def test_the_timetable_leaves_enough_time_for_evaluation(
    seconds, batches, needs_compiling, monkeypatch
):
    monkeypatch.setattr(time, "monotonic", lambda: 10.0 + sum(batches))
    times = Timetable(0.0, seconds)
    generation_ends, training_ends = times.generation_and_training_end(
        2.0, batches, needs_compiling
    )
    assert generation_ends > 0.55 * seconds and training_ends - generation_ends > 0.15 * seconds
    assert training_ends + 2 + sum(batches) + 20 * needs_compiling < times.measuring_ends(batches)


def test_a_new_drafter_that_is_out_of_time_is_compared_on_the_first_prompts(monkeypatch):
    monkeypatch.setattr(
        evaluation,
        "decode",
        lambda _, batch, **__: [Mock(token_ids=[0] * 64, steps=21)] * len(batch),
    )
    new = evaluation.measure(Mock(Model), [[n] for n in range(24)], 4, deadline=0.0)
    comparison = evaluation.compare(with_steps(np.repeat([63, 9, 9], 8)), new)
    assert comparison[:3] == (8, 1.0, 3.0) and comparison.is_better


@pytest.mark.parametrize(("deadline", "count"), [(0.0, 14), (24.0, 21), (999.0, 35)])
def test_the_baseline_gets_eight_prompts_with_replies_and_more_if_there_is_time(
    deadline, count, monkeypatch
):
    decoded = []

    def decode(model, batch, **_):
        decoded.extend(batch)
        return [Mock(token_ids=[0] * 7, steps=3 if token % 8 else 0) for [token] in batch]

    monkeypatch.setattr(evaluation, "decode", decode)
    monkeypatch.setattr(time, "monotonic", lambda: float(len(decoded)))  # a second for each prompt
    measured = evaluation.measure_baseline(Mock(Model), ([n] for n in range(40)), 64, 4, deadline)
    assert len(measured.prompts) == count and measured.tokens_per_step == 2
    with pytest.raises(UsageError, match=r"takes 8 new prompts.*only 7"):
        evaluation.measure_baseline(Mock(Model), ([n] for n in range(8)), 64, 4, deadline)


def test_a_speed_test_that_is_out_of_time_has_eight_prompts_with_short_replies(monkeypatch):
    asked = []

    def stream(model, prompt, mode, max_new_tokens, **_):
        asked.append(max_new_tokens)
        if len(asked) == 6:  # as when the planner first finds that a burst would pay
            jax.jit(lambda x: x)(1)
        reply = Mock(Completion, token_ids=[0] * max_new_tokens, steps=5)
        return iter([Mock(token_ids=[0]), Mock(completion=reply)])

    monkeypatch.setattr(evaluation, "stream", stream)
    assert evaluation.speed_test(Mock(Model), [[n] for n in range(20)], deadline=0.0).prompts == 8
    assert asked[-1] == evaluation.SHORTEST_REPLY
    assert len(asked) == 2 + 2 * 8 + 1  # the reply that compiled is timed again


def with_steps(steps):
    return evaluation.Measurement([], [63] * len(steps), steps.tolist(), [])


def test_a_gain_counts_only_if_it_is_more_than_noise():
    old = np.array([30, 41, 28, 35, 39, 25, 44, 30])
    noise = evaluation.compare(
        with_steps(old), with_steps(old + np.array([1, -2, 0, 2, -1, -2, 1, 0]))
    )
    assert (round(noise.before, 2), round(noise.after, 2)) == (1.85, 1.86)
    assert not noise.is_better and not noise.is_worse
    fewer = old - np.array([2, 3, 1, 2, 0, 2, 3, 1])  # far less than the prompts differ
    assert evaluation.compare(with_steps(old), with_steps(fewer)).is_better
    assert not evaluation.compare(with_steps(old), with_steps(fewer), is_lookup=True).is_better
    assert evaluation.compare(with_steps(old), with_steps(fewer - 2), is_lookup=True).is_better
    assert evaluation.compare(with_steps(fewer), with_steps(old)).is_worse
    assert not evaluation.compare(with_steps(old), with_steps(old)).is_better


@pytest.mark.parametrize("count", [8, 64])
def test_of_equal_drafters_one_in_forty_is_taken_for_better(count):
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(1000):
        hardness = rng.integers(22, 50, count)
        old, new = (with_steps(hardness + rng.integers(-3, 4, count)) for _ in range(2))
        verdicts.append(evaluation.compare(old, new).is_better)
    assert 0.012 < np.mean(verdicts) < 0.035


def test_a_damaged_drafter_is_recovered_and_one_from_a_later_release_is_left_alone(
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
    "flags",
    [["--minutes", "0"], ["--minutes", "nan"], ["--prompts", "none.txt"], ["--kind", "joint"]],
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
    assert "On 8 prompts" in out and "continues from the new drafter" in out
    trained = drafter_file.read(folder / "run").drafter.weights["masks"]
    shutil.rmtree(folder / "run")
    assert np.array_equal(drafter_in_training(folder).weights["masks"], trained)


@pytest.mark.thorough
def test_deleted_states_are_recomputed_only_while_there_is_time(model, tmp_path, caplog):
    stored = read_model(model)
    config = choices.teaching_config(str(model), stored, "adapters")
    rows = [{"index": n, "prompt": [n + 1], "reply": [7] * 200} for n in range(100)]
    write_log(tmp_path / "answers.jsonl", rows)
    earlier = timed_generation.read_examples(tmp_path / "answers.jsonl")
    to_train_on = read_log(
        teaching_run._generate(stored, config, earlier, [], [], tmp_path, deadline=0.0)
    )
    assert 1 < len(to_train_on) == len(list((tmp_path / "states").iterdir())) < 50
    assert read_log(tmp_path / "answers.jsonl")[:100] == rows and "the next run" in caplog.text


@pytest.mark.slow
@pytest.mark.usefixtures("few_examples")
def test_a_taught_drafter_is_used_and_replaced_only_by_a_better_one(
    model, joint_model, tmp_path, capsys, monkeypatch
):
    write_log(
        tmp_path / "p.jsonl", [{"prompt": prompt} for prompt in story_prompts(joint_model, 40)]
    )
    command = ["teach", str(model), "--minutes", "10", "--prompts", str(tmp_path / "p.jsonl")]
    assert main(command) == 0
    speed = re.search(
        r"On (\d+) prompts.*: ([\d.]+) tokens per step.*; (\d+) replies", capsys.readouterr().out
    )
    assert speed[1] == speed[3] and float(speed[2]) > 1.15 and tidar_jax.load(model).can_draft
    run = (folder := taught.folder_for(read_model(model))) / "run"
    first, examples = (folder / "drafter.safetensors").read_bytes(), read_log(run / "answers.jsonl")
    first_loss = read_log(run / "metrics.jsonl")[0]["loss"]

    with monkeypatch.context() as patch:
        worse = evaluation.Comparison(8, 2.0, 1.0, -1.5, -0.5)  # 16 prompts are too few to show it
        patch.setattr(evaluation, "compare", lambda *_, **__: worse)
        assert main(command) == 0
    assert "is worse, so this model drafts as before" in capsys.readouterr().out
    assert (folder / "drafter.safetensors").read_bytes() == first

    as_better(monkeypatch)
    assert main(command) == 0
    assert (folder / "drafter.safetensors").read_bytes() != first
    assert read_log(run / "metrics.jsonl")[0]["loss"] < 0.8 * first_loss
    assert read_log(run / "answers.jsonl")[: len(examples)] == examples

    steps = read_config(run / "config.yaml").total_steps
    more = ["--config", str(run / "config.yaml"), "--run-dir", str(run), "--stages.more.steps", "2"]
    assert main(["train", *more]) == 0 and read_log(run / "metrics.jsonl")[-1]["step"] == steps + 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gguf", "lora"])
@pytest.mark.usefixtures("few_examples")
def test_a_gguf_file_and_a_lora_continue_from_the_shipped_drafter(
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
    assert "generated those prompts" in out
    shipped, start, learned = (
        drafter_file.read(path).drafter.weights["masks"]
        for path in (drafter_run, folder / "start.safetensors", folder)
    )
    assert np.array_equal(start, shipped) and not np.array_equal(learned, shipped)
    assert np.array_equal(found(source).weights["masks"], learned)
    assert np.array_equal(found(model).weights["masks"], shipped)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700  # the start may have been a private drafter


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop", "once"), [(signal.SIGKILL, "answers.jsonl"), (signal.SIGINT, "metrics.jsonl")]
)
def test_teaching_continues_after_a_kill_or_ctrl_c(model, stop, once, capsys):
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
    examples = read_log(run / "answers.jsonl")
    assert main(["teach", str(model), "--minutes", "0.1"]) == 0
    assert found(model) or drafter_in_training(run.parent)
    assert read_log(run / "answers.jsonl")[: len(examples)] == examples
    assert ("last teaching run" in capsys.readouterr().err) == (stop == signal.SIGINT)
