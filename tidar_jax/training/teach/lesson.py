"""One teaching run: measure the baseline, write answers, train, and keep what beats it."""

import dataclasses
import logging
import time
from pathlib import Path
from typing import NamedTuple

import filelock

from tidar_jax import files
from tidar_jax.checkpoints.drafters import drafter_file, taught
from tidar_jax.checkpoints.drafters.drafter_file import FILE_NAME
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.engine.loading import runtime
from tidar_jax.engine.loading.model import Model, place
from tidar_jax.errors import UsageError, validated
from tidar_jax.training.config.loading import override
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.distillation.answers import Answer, check_for_empty
from tidar_jax.training.recipes import drafter as recipe
from tidar_jax.training.recipes.recipe import build_module
from tidar_jax.training.run_folder.folder import ANSWERS, METRICS, RunFolder
from tidar_jax.training.teach import choices, judging, writing
from tidar_jax.training.teach.folder import RUN, START, begin_run, drafter_in_training, end_run
from tidar_jax.training.teach.prompts import (
    Prompts,
    PromptSet,
    held_out_prompts,
    most_held_out,
    read_prompts,
)
from tidar_jax.training.teach.timetable import Timetable
from tidar_jax.training.train import train

log = logging.getLogger(__name__)
SOME_ANSWERS = "answers_with_states.jsonl"
FEW_STEPS = 50


class Outcome(NamedTuple):
    comparison: judging.Comparison
    """With the baseline that came closest, if there were two."""
    had_drafter: bool
    """Whether that baseline is a drafter, and not prompt lookup alone."""
    own_prompts: int
    """How many of the held-out prompts the model wrote itself."""
    stored: Path | None
    """None if the model goes on drafting as it did."""
    is_continued: bool
    """Although it was not stored, the next run goes on from the new drafter."""
    race: judging.Race
    is_found: bool
    """`load` takes it unasked."""
    run: Path


def teach(source: str, minutes: float, prompt_file: str | None, began: float) -> Outcome:
    """`began` is when its time began, by `time.monotonic`."""
    model = read_model(source)
    if model.drafter_was_named:
        raise UsageError(f"{source} is a drafter's run; give the model that it was trained for")
    folder = taught.folder_for(model)
    (folder / RUN).mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(folder / "lesson.lock", blocking=False):
            return _lesson(source, model, folder, prompt_file, Timetable(began, 60 * minutes))
    except filelock.Timeout:
        raise UsageError(f"another job is teaching {source}") from None


def _lesson(
    source: str, model: StoredModel, folder: Path, prompt_file: str | None, times: Timetable
) -> Outcome:
    source = str(path.resolve()) if (path := Path(source).expanduser()).exists() else source
    run, bare = folder / RUN, dataclasses.replace(model, drafter=None)
    start, baselines = drafter_in_training(folder), _baselines(model, folder)
    in_use = baselines[0] if baselines[0] and choices.can_train_on(baselines[0].config) else None
    if start:
        log.info("Going on from the last lesson's training")
    elif start := in_use:
        log.info("Going on from the drafter that this model has")
    config = choices.lesson_config(source, bare, start.config if start else None)
    earlier = writing.read_answers(run / ANSWERS)
    answered = {tuple(tokens[:prompt_len].tolist()) for tokens, prompt_len in earlier}
    given = Prompts([], [])
    if prompt_file:
        given = read_prompts(prompt_file, bare, config, answered, times.reading_ends())
    begin_run(folder, bare, start, config)

    # The baseline goes first, since its time tells how much to leave for the new drafter.
    draft_len = max([config.drafter.draft_len, *(d.config.draft_len for d in baselines if d)])
    first, loading = _measure_first(bare, baselines[0], config, given, answered, draft_len, times)
    held_out, batches = first.prompts, first.seconds_by_batch
    before = [first]
    before += [
        judging.measure(_placed(bare, d, config), held_out, draft_len) for d in baselines[1:]
    ]
    writing_ends, training_ends = times.writing_and_training_end(loading, batches, not in_use)

    path = _write(bare, config, earlier, given.to_answer, held_out, run, writing_ends)
    config = _for_answers(config, path, folder, bool(start))
    train(config, run, deadline=training_ends)
    if (steps := files.read_log(run / METRICS)[-1]["step"]) < FEW_STEPS:
        log.warning("It trained for only %d steps; run it again, with more --minutes", steps)

    file = drafter_file.read(run)
    racer = _placed(bare, file.drafter, config)
    after = judging.measure(racer, held_out, draft_len, times.measuring_ends(batches))
    comparisons = [
        judging.compare(measured, after, is_lookup=drafter is None)
        for measured, drafter in zip(before, baselines, strict=True)
    ]
    closest = min(comparisons, key=lambda comparison: comparison.low - comparison.needed)
    stored = taught.store(model, file) if closest.is_better else None
    is_continued = not stored and not (in_use and comparisons[0].is_worse)
    end_run(folder, file if is_continued else None)
    if not stored:
        del racer  # a device may have no room for two
        racer = _placed(bare, baselines[0], config)
    return Outcome(
        comparison=closest,
        had_drafter=baselines[comparisons.index(closest)] is not None,
        own_prompts=sum(prompt not in given.held_out for prompt in after.prompts),
        stored=stored,
        is_continued=is_continued,
        race=judging.race(racer, held_out, times.ends),
        is_found=not (model.drafter and model.drafter.config.joint),
        run=run,
    )


def _baselines(model: StoredModel, folder: Path) -> list[StoredDrafter | None]:
    """What a new drafter would displace, where None is prompt lookup alone.

    It is stored for the weights, so it is found both for a model that comes with a drafter and for
    the same weights without one. It never displaces a joint model's masks.
    """
    bare = dataclasses.replace(model, drafter=None)
    if not model.drafter or model.drafter.config.joint:
        holders = [bare]
    else:
        holders = [model] if (folder / FILE_NAME).exists() else [model, bare]
    return [taught.with_found_drafter(holder).drafter for holder in holders]


def _placed(bare: StoredModel, drafter: StoredDrafter | None, config: TrainConfig) -> Model:
    mesh, dtype = recipe.decoding_mesh(bare, config), runtime.compute_dtype(None)
    return place(dataclasses.replace(bare, drafter=drafter), dtype, mesh)


def _measure_first(
    bare: StoredModel,
    drafter: StoredDrafter | None,
    config: TrainConfig,
    given: Prompts,
    answered: PromptSet,
    draft_len: int,
    times: Timetable,
) -> tuple[judging.Measured, float]:
    """Chooses the held-out prompts. Also returns the seconds that loading the model took."""
    log.info("Measuring %s", "the drafter that it has" if drafter else "prompt lookup alone")
    began, deadline = time.monotonic(), times.baseline_ends()
    model = _placed(bare, drafter, config)
    loading = time.monotonic() - began
    candidates = held_out_prompts(given, bare, model, config, answered)
    measured = judging.measure_baseline(
        model, candidates, most_held_out(given), draft_len, deadline
    )
    return measured, loading


def _write(
    model: StoredModel,
    config: TrainConfig,
    earlier: list[Answer],
    prompts: list[list[int]],
    held_out: list[list[int]],
    run: Path,
    deadline: float,
) -> Path:
    """Adds to the answers, and returns the file of those to train on."""
    module, path = build_module(config, model.config), run / ANSWERS
    writer = recipe.place_writer(model, module, config)
    store = recipe.state_store(model, module, config, run)
    # Making lost states again is quicker than writing new answers, and so goes first.
    has_all = not store or store.keep(earlier, lambda: writer, deadline)
    is_late = time.monotonic() > deadline
    take = store.take if store else None
    writing.write_until(deadline, model, writer, config, prompts, held_out, path, take)
    answers = writing.read_answers(path)
    check_for_empty(answers, "give prompts that the model replies to, with --prompts")
    if store and is_late and not has_all:
        rows = zip(files.read_log(path), answers, strict=True)
        ready = [row for row, answer in rows if store.has(answer.tokens)]
        notice = "There was time for the states of %d of %d answers; the next lesson makes more"
        log.warning(notice, len(ready), len(answers))
        files.write_log(path := run / SOME_ANSWERS, ready)
    return path


def _for_answers(config: TrainConfig, path: Path, folder: Path, starts: bool) -> TrainConfig:
    """Also saves it, since the run's folder may hold the last lesson's."""
    answers = writing.read_answers(path)
    stage, longest = config.stages["draft"], max(len(answer.tokens) for answer in answers)
    replies = sum(len(tokens) - prompt_len for tokens, prompt_len in answers)
    steps = choices.MOST_EPOCHS * replies // (stage.batch_size * (stage.blocks or 1))
    seq_len = max(longest + 2 + -(longest + 2) % 32, config.answers.max_new_tokens + 1)
    changes = {
        "answers.given": str(path),
        "data.seq_len": min(seq_len, config.data.seq_len),
        "drafter.start": str(folder / START) if starts else None,
        "stages.draft.steps": max(steps, 2 * stage.warmup_steps),
    }
    config = validated(TrainConfig, override(config.model_dump(mode="json"), changes))
    RunFolder(folder / RUN, config).save_config(config)
    return config
