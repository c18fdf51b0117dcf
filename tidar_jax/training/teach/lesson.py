"""One lesson: write answers, train on all so far, and keep the drafter if it is the best."""

import dataclasses
import logging
import shutil
from pathlib import Path
from typing import NamedTuple

import filelock

from tidar_jax import files
from tidar_jax.checkpoints import drafter_file, drafters, taught
from tidar_jax.checkpoints.drafter_file import FILE_NAME
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.data.cache import READING
from tidar_jax.engine import runtime
from tidar_jax.engine.model import Model, place
from tidar_jax.errors import UsageError, validated
from tidar_jax.training.config.loading import override
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.distillation.answers import Answer, warn_of_empty
from tidar_jax.training.recipes import drafter as recipe
from tidar_jax.training.recipes.recipe import build_module
from tidar_jax.training.run_folder.folder import ANSWERS, CONFIG, METRICS, STATES, RunFolder
from tidar_jax.training.teach import choices, judging, writing
from tidar_jax.training.train import train

log = logging.getLogger(__name__)
RUN, START, UNJUDGED = "run", "start.safetensors", "unjudged"
FEW_STEPS = 50


class Outcome(NamedTuple):
    before: float | None
    """The tokens per step of the drafter that was there, if any."""
    after: float | None
    stored: Path | None
    """None if the drafter that was there stays."""
    race: judging.Race
    prompts_are_new: bool
    """It has not trained on those of the race."""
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
            return _lesson(source, model, folder, prompt_file, began, 60 * minutes)
    except filelock.Timeout:
        raise UsageError(f"another job is teaching {source}") from None


def _lesson(
    source: str,
    model: StoredModel,
    folder: Path,
    prompt_file: str | None,
    began: float,
    seconds: float,
) -> Outcome:
    source = str(path.resolve()) if (path := Path(source).expanduser()).exists() else source
    run, bare = folder / RUN, dataclasses.replace(model, drafter=None)
    is_joint = bool(model.drafter and model.drafter.config.joint)
    # Its drafter will be found for the bare weights too, so it must beat what those have.
    holders = [bare] if is_joint or not model.drafter else [model, bare]
    rivals = [found for own in holders if (found := taught.with_found_drafter(own).drafter)]
    start = _choose_start(folder, bare, rivals[0] if rivals else None)
    config = choices.lesson_config(source, bare, start.config if start else None)
    given = (
        writing.read_prompts(prompt_file, bare, config) if prompt_file else writing.Prompts([], [])
    )
    _clear_run(folder, bare, start, config)

    count = min(max(round(seconds / 40), 8), writing.MOST_HELD_OUT)
    times = choices.timetable(seconds, compared=len(rivals) + bool(rivals))
    held_out = _write(bare, config, given, count, run, began + times.writing_ends)
    warn_of_empty(answers := writing.read_answers(run / ANSWERS))
    answered = _prompts_of(answers)
    unseen = [prompt for prompt in held_out if tuple(prompt) not in answered]
    held_out = unseen or held_out
    config = _for_answers(config, answers, folder, bool(start))
    train(config, run, deadline=began + times.training_ends)
    if (steps := files.read_log(run / METRICS)[-1]["step"]) < FEW_STEPS:
        log.warning("It trained for only %d steps; run it again, with more --minutes", steps)

    def placed(drafter: StoredDrafter) -> Model:
        mesh, dtype = recipe.decoding_mesh(bare, config), runtime.compute_dtype(None)
        return place(dataclasses.replace(bare, drafter=drafter), dtype, mesh)

    file = drafter_file.read(run)
    drafters_met = [*rivals, file.drafter]
    scores = judging.compare(drafters_met, placed, held_out, times.comparing) if rivals else []
    winner = drafters_met[scores.index(max(scores))] if scores else file.drafter
    stored = taught.store(model, file) if winner is file.drafter else None
    (folder / UNJUDGED).unlink()
    race = judging.race(placed(winner), held_out, began + seconds)
    before, after = (max(scores[:-1]), scores[-1]) if scores else (None, None)
    return Outcome(before, after, stored, race, bool(unseen), not is_joint, run)


def _choose_start(
    folder: Path, model: StoredModel, best: StoredDrafter | None
) -> StoredDrafter | None:
    """What a lesson that was cut short had reached, or else the best drafter so far."""
    for path in (folder / RUN / FILE_NAME, folder / START) if (folder / UNJUDGED).exists() else ():
        if path.exists():
            log.info("Going on from the lesson that was cut short")
            return drafter_file.read(path).drafter
    if best and choices.can_train_on(best.config):
        log.info("Going on from the drafter that this model has")
        return best
    return None


def _clear_run(
    folder: Path, model: StoredModel, start: StoredDrafter | None, config: TrainConfig
) -> None:
    """Each lesson is a new run. The answers and their states stay."""
    run = folder / RUN
    if start:
        drafter_file.write(
            folder / START, drafters.file_for(model, start, str(config.model.pretrained))
        )
    with filelock.FileLock(run / "run.lock", blocking=False):
        for path in run.iterdir():
            if path.name not in (ANSWERS, STATES, CONFIG, "run.lock"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    RunFolder(run, config).record_origin({"reading": READING})
    (folder / UNJUDGED).touch()


def _write(
    model: StoredModel,
    config: TrainConfig,
    given: writing.Prompts,
    count: int,
    run: Path,
    deadline: float,
) -> list[list[int]]:
    """Returns `count` prompts that it was not asked to answer."""
    module = build_module(config, model.config)
    writer, store = (
        recipe.place_writer(model, module, config),
        recipe.state_store(model, module, config, run),
    )
    answered = _prompts_of(earlier := writing.read_answers(run / ANSWERS))
    if store:  # making any that are lost takes from the writing's time, and not the training's
        store.keep(earlier, lambda: writer)
    held_out = [prompt for prompt in given.held_out if tuple(prompt) not in answered][:count]
    if len(held_out) < count:
        held_out += writing.own_held_out(model, writer, config, count - len(held_out))
    new = [prompt for prompt in given.to_answer if tuple(prompt) not in answered]
    writing.write_until(
        deadline, model, writer, config, new, run / ANSWERS, store.take if store else None
    )
    return held_out


def _prompts_of(answers: list[Answer]) -> set[tuple[int, ...]]:
    return {tuple(tokens[:prompt_len].tolist()) for tokens, prompt_len in answers}


def _for_answers(
    config: TrainConfig, answers: list[Answer], folder: Path, starts: bool
) -> TrainConfig:
    """Also saves it, since the run's folder may hold the last lesson's."""
    stage, longest = config.stages["draft"], max(len(answer.tokens) for answer in answers)
    replies = sum(len(tokens) - prompt_len for tokens, prompt_len in answers)
    steps = choices.MOST_EPOCHS * replies // (stage.batch_size * (stage.blocks or 1))
    seq_len = max(longest + 2 + -(longest + 2) % 32, config.answers.max_new_tokens + 1)
    changes = {
        "answers.given": str(folder / RUN / ANSWERS),
        "data.seq_len": min(seq_len, config.data.seq_len),
        "drafter.start": str(folder / START) if starts else None,
        "stages.draft.steps": max(steps, 2 * stage.warmup_steps),
    }
    config = validated(TrainConfig, override(config.model_dump(mode="json"), changes))
    RunFolder(folder / RUN, config).save_config(config)
    return config
