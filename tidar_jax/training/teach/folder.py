"""The state that a model's teaching folder keeps between runs, apart from the drafter in use."""

import logging
import shutil
from pathlib import Path

import filelock

from tidar_jax.checkpoints.drafters import drafter_file, matching, taught
from tidar_jax.checkpoints.drafters.drafter_file import FILE_NAME, DrafterFile
from tidar_jax.checkpoints.drafters.taught import START
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.run_folder.folder import ANSWERS, CONFIG, STATES

log = logging.getLogger(__name__)
RUN = "run"
UNDECIDED = "unjudged"
"""This marker file exists while the latest trained drafter has been shown to be neither better nor
worse than the drafter in use. The next run then continues from the latest one."""


def drafter_in_training(folder: Path) -> StoredDrafter | None:
    """Returns the last run's drafter if that run was interrupted, if its evaluation was
    inconclusive, or if the stored copy of that drafter is damaged."""
    if taught.is_damaged(folder) or (folder / UNDECIDED).exists():
        for path in (folder / RUN / FILE_NAME, folder / START):
            if path.exists():
                return drafter_file.read(path).drafter
    return None


def starting_drafter(folder: Path, kind: str, in_use: StoredDrafter | None) -> StoredDrafter | None:
    """The drafter of this kind that teaching has got furthest with, if there is one."""
    path = taught.set_aside_path(folder, kind)
    set_aside = drafter_file.read(path).drafter if path.exists() else None
    drafters = (drafter_in_training(folder), set_aside, in_use)
    return next((drafter for drafter in drafters if drafter and drafter.config.kind == kind), None)


def begin_run(
    folder: Path,
    model: StoredModel,
    start: StoredDrafter | None,
    in_use: StoredDrafter | None,
    config: TrainConfig,
) -> None:
    """Clears the last run's files, except for the distillation data and its states. Drafters of
    other kinds are set aside, since this run may replace them."""

    def write(path: Path, drafter: StoredDrafter) -> None:
        drafter_file.write(path, matching.file_for(model, drafter, str(config.model.pretrained)))

    run, kind = folder / RUN, str(config.drafter.kind)
    for other in {d.config.kind for d in (in_use, drafter_in_training(folder)) if d} - {kind}:
        if furthest := starting_drafter(folder, other, in_use):
            write(taught.set_aside_path(folder, other), furthest)
    if start:
        write(folder / START, start)
    else:
        (folder / START).unlink(missing_ok=True)
    with filelock.FileLock(run / "run.lock", blocking=False):
        for path in run.iterdir():
            if path.name not in (ANSWERS, STATES, CONFIG, "run.lock"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    (folder / UNDECIDED).touch()
    taught.set_aside_path(folder, kind).unlink(missing_ok=True)


def end_run(folder: Path, next_start: DrafterFile | None) -> None:
    """If `next_start` is None, the next run starts from the drafter in use."""
    if next_start:
        drafter_file.write(folder / START, next_start)  # outside `run`, which may be deleted
    else:
        (folder / UNDECIDED).unlink()
