"""One teaching run: measure the baseline, generate data, train, and keep the better drafter."""

import dataclasses
import functools
import logging
import time
from pathlib import Path
from typing import NamedTuple

import filelock

from tidar_jax import files
from tidar_jax.checkpoints.drafters import drafter_file, taught
from tidar_jax.checkpoints.drafters.drafter_file import FILE_NAME
from tidar_jax.checkpoints.drafters.taught import START
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.engine.loading import runtime
from tidar_jax.engine.loading.model import Model, place
from tidar_jax.errors import UsageError, validated
from tidar_jax.training.config.loading import override
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.config.shipped import KIND_CONFIGS
from tidar_jax.training.distillation.generation import Example, check_for_empty
from tidar_jax.training.distillation.states import StateStore
from tidar_jax.training.recipes import drafter as recipe
from tidar_jax.training.recipes.recipe import build_module
from tidar_jax.training.run_folder.folder import ANSWERS, METRICS, RunFolder
from tidar_jax.training.teach import choices, evaluation, timed_generation
from tidar_jax.training.teach.answers import read_answers
from tidar_jax.training.teach.folder import RUN, begin_run, end_run, starting_drafter
from tidar_jax.training.teach.held_out_record import HeldOutRecord
from tidar_jax.training.teach.prompts import (
    Prompts,
    PromptSet,
    held_out_prompts,
    max_held_out,
    read_prompts,
)
from tidar_jax.training.teach.timetable import Timetable
from tidar_jax.training.train import train

log = logging.getLogger(__name__)
EXAMPLES_WITH_STATES = "answers_with_states.jsonl"
FEW_STEPS = 50


class Outcome(NamedTuple):
    comparison: evaluation.Comparison
    """If there were two baselines, this is the comparison with the stronger one."""
    had_drafter: bool
    """Whether that baseline is a drafter, and not prompt lookup alone."""
    synthetic_prompts: int
    """How many of the held-out prompts the model generated itself."""
    stored: Path | None
    """Where the new drafter was stored, or None if the model keeps the baseline."""
    is_continued: bool
    """Whether the next run continues from the new drafter, although it was not stored."""
    speed_test: evaluation.SpeedTest
    is_default: bool
    """Whether `load` uses the stored drafter by default."""
    run: Path
    kind: str


class GivenFiles(NamedTuple):
    """The user's data, of which at most one is set."""

    prompts: str | None
    answers: str | None


def teach(source: str, minutes: float, data: GivenFiles, kind: str | None, began: float) -> Outcome:
    """`began` is the start of the time limit, by `time.monotonic`."""
    if kind and kind not in KIND_CONFIGS:
        raise UsageError(f"kind must be one of {', '.join(KIND_CONFIGS)}, and not {kind!r}")
    model = read_model(source)
    if kind:
        choices.check_kind(kind, model.config)
    if model.drafter_was_named:
        raise UsageError(f"{source} is a drafter's run; give the model that it was trained for")
    folder = taught.folder_for(model)
    (folder / RUN).mkdir(parents=True, exist_ok=True)
    # It may get the user's text, or continue from another model's drafter that memorised some.
    folder.chmod(0o700)
    try:
        with filelock.FileLock(folder / "lesson.lock", blocking=False):
            return _run(source, model, folder, data, kind, Timetable(began, 60 * minutes))
    except filelock.Timeout:
        raise UsageError(f"another job is teaching {source}") from None


def _run(
    source: str,
    model: StoredModel,
    folder: Path,
    data: GivenFiles,
    kind: str | None,
    times: Timetable,
) -> Outcome:
    source = str(path.resolve()) if (path := Path(source).expanduser()).exists() else source
    run, backbone = folder / RUN, dataclasses.replace(model, drafter=None)
    baselines = _baselines(model, folder)
    can_continue = baselines[0] and baselines[0].config.training_settings(model.config)
    in_use = baselines[0] if can_continue else None
    kind = kind or (in_use.config.kind if in_use else choices.default_kind(model.config))
    start = starting_drafter(folder, kind, in_use)
    config = choices.teaching_config(source, backbone, kind, start.config if start else None)
    replaces_own_kind = bool(in_use and in_use.config.kind == kind)
    earlier = timed_generation.read_examples(run / ANSWERS)
    used = {example.prompt for example in earlier}
    given, answers = _read_given(data, backbone, config, used, folder, times.reading_ends())
    used |= {example.prompt for example in answers}
    if not start:
        log.info("Teaching a new drafter of the kind %s", kind)
    elif start is in_use:
        log.info("Continuing from the drafter that this model has")
    else:
        log.info("Continuing from the last teaching run")
    begin_run(folder, backbone, start, in_use, config)

    # The baseline goes first, since its duration shows how much time to leave for the new drafter.
    draft_len = max([config.drafter.draft_len, *(d.config.draft_len for d in baselines if d)])
    first, loading = _measure_first(backbone, baselines[0], config, given, used, draft_len, times)
    held_out, batches = first.prompts, first.seconds_by_batch
    before = [first]
    before += [
        evaluation.measure(_placed(backbone, d, config), held_out, draft_len) for d in baselines[1:]
    ]
    generation_ends, training_ends = times.generation_and_training_end(
        loading, batches, not replaces_own_kind
    )

    if data.answers:
        path = _add_answers(backbone, config, earlier, answers, run, generation_ends)
    else:
        prompts = given.for_training
        path = _generate(backbone, config, earlier, prompts, held_out, run, generation_ends)
    config = _training_config(config, path, folder, bool(start))
    train(config, run, deadline=training_ends)
    if (steps := files.read_log(run / METRICS)[-1]["step"]) < FEW_STEPS:
        log.warning("It trained for only %d steps; run it again, with more --minutes", steps)

    file = drafter_file.read(run)
    model_in_use = _placed(backbone, file.drafter, config)
    after = evaluation.measure(model_in_use, held_out, draft_len, times.measuring_ends(batches))
    comparisons = [
        evaluation.compare(measured, after, is_lookup=drafter is None)
        for measured, drafter in zip(before, baselines, strict=True)
    ]
    closest = min(comparisons, key=lambda comparison: comparison.low - comparison.needed)
    stored = taught.store(model, file) if closest.is_better else None
    is_continued = not stored and not (replaces_own_kind and comparisons[0].is_worse)
    end_run(folder, file if is_continued else None)
    if not stored:
        del model_in_use  # a device may have no room for two
        model_in_use = _placed(backbone, baselines[0], config)
    return Outcome(
        comparison=closest,
        had_drafter=baselines[comparisons.index(closest)] is not None,
        synthetic_prompts=sum(prompt not in given.held_out for prompt in after.prompts),
        stored=stored,
        is_continued=is_continued,
        speed_test=evaluation.speed_test(model_in_use, held_out, times.ends),
        is_default=not (model.drafter and model.drafter.config.trains_backbone),
        run=run,
        kind=kind,
    )


def _read_given(
    data: GivenFiles,
    model: StoredModel,
    config: TrainConfig,
    used: PromptSet,
    folder: Path,
    deadline: float,
) -> tuple[Prompts, list[Example]]:
    """Returns the user's prompts, and the examples that need no generating."""
    record = HeldOutRecord.read(folder)
    if data.prompts:
        return read_prompts(data.prompts, model, config, used, record, deadline), []
    if data.answers:
        answers = read_answers(data.answers, model, config, used, record, deadline)
        if not (answers.for_training or used):
            raise UsageError(f"every conversation in {data.answers} is held out; record more")
        record.write(folder)
        return Prompts([], answers.held_out), answers.for_training
    return Prompts([], []), []


def _baselines(model: StoredModel, folder: Path) -> list[StoredDrafter | None]:
    """Returns the drafters that a new one would replace. None stands for prompt lookup alone.

    A taught drafter is stored by the backbone's weights, so it applies to a model that comes with a
    drafter and to the same weights without one. It never replaces a joint model's masks.
    """
    backbone = dataclasses.replace(model, drafter=None)
    if not model.drafter or model.drafter.config.trains_backbone:
        holders = [backbone]
    else:
        holders = [model] if (folder / FILE_NAME).exists() else [model, backbone]
    return [taught.with_found_drafter(holder).drafter for holder in holders]


def _placed(backbone: StoredModel, drafter: StoredDrafter | None, config: TrainConfig) -> Model:
    mesh, dtype = recipe.decoding_mesh(backbone, config), runtime.compute_dtype(None)
    return place(dataclasses.replace(backbone, drafter=drafter), dtype, mesh)


def _measure_first(
    backbone: StoredModel,
    drafter: StoredDrafter | None,
    config: TrainConfig,
    given: Prompts,
    used: PromptSet,
    draft_len: int,
    times: Timetable,
) -> tuple[evaluation.Measurement, float]:
    """Chooses the held-out prompts. Also returns the seconds that loading the model took."""
    log.info("Measuring %s", "the current drafter" if drafter else "prompt lookup alone")
    began, deadline = time.monotonic(), times.baseline_ends()
    model = _placed(backbone, drafter, config)
    loading = time.monotonic() - began
    candidates = held_out_prompts(given, backbone, model, config, used)
    measured = evaluation.measure_baseline(
        model, candidates, max_held_out(given), draft_len, deadline
    )
    return measured, loading


def _generate(
    model: StoredModel,
    config: TrainConfig,
    earlier: list[Example],
    prompts: list[list[int]],
    held_out: list[list[int]],
    run: Path,
    deadline: float,
) -> Path:
    """Adds to the distillation data, and returns the file of examples to train on."""
    module, path = build_module(config, model.config), run / ANSWERS
    generator = recipe.place_generator(model, module, config)
    store = recipe.state_store(model, module, config, run)
    # Recomputing deleted states is quicker than generating new examples, so it comes first.
    has_all = not store or store.keep(earlier, lambda: generator, deadline)
    is_late = time.monotonic() > deadline
    take = store.take if store else None
    timed_generation.generate_until(
        deadline, model, generator, config, prompts, held_out, path, take
    )
    examples = timed_generation.read_examples(path)
    check_for_empty(examples, "give prompts that the model replies to, with --prompts")
    return _with_states(path, examples, store) if store and is_late and not has_all else path


def _add_answers(
    model: StoredModel,
    config: TrainConfig,
    earlier: list[Example],
    answers: list[Example],
    run: Path,
    deadline: float,
) -> Path:
    """Like `_generate`, but the only work is to compute the states of the examples."""
    module, path = build_module(config, model.config), run / ANSWERS
    new = timed_generation.add_examples(path, earlier, answers)
    store = recipe.state_store(model, module, config, run)
    generator = functools.partial(recipe.place_generator, model, module, config)
    if store and not store.keep(new + earlier, generator, deadline) and time.monotonic() > deadline:
        return _with_states(path, earlier + new, store)
    return path


def _with_states(path: Path, examples: list[Example], store: StateStore) -> Path:
    """Returns a file of those examples in `path` whose states are stored."""
    rows = zip(files.read_log(path), examples, strict=True)
    ready = [row for row, example in rows if store.has(example.tokens)]
    notice = "There was time for the states of %d of %d examples; the next run adds more"
    log.warning(notice, len(ready), len(examples))
    files.write_log(path := path.with_name(EXAMPLES_WITH_STATES), ready)
    return path


def _training_config(config: TrainConfig, path: Path, folder: Path, starts: bool) -> TrainConfig:
    """Fits the config to the data, and saves it in place of the previous run's config."""
    examples = timed_generation.read_examples(path)
    stage, longest = config.stages["draft"], max(len(example.tokens) for example in examples)
    replies = sum(len(tokens) - prompt_len for tokens, prompt_len in examples)
    steps = choices.MAX_EPOCHS * replies // (stage.batch_size * (stage.blocks or 1))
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
