"""The state that a model's teaching folder keeps between runs, apart from the drafter in use."""

import logging
import shutil
from pathlib import Path

import filelock

from tidar_jax.checkpoints.drafters import drafter_file, matching, taught
from tidar_jax.checkpoints.drafters.drafter_file import FILE_NAME, DrafterFile
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.run_folder.folder import ANSWERS, CONFIG, STATES

log = logging.getLogger(__name__)
RUN, START = "run", "start.safetensors"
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


def begin_run(
    folder: Path, model: StoredModel, start: StoredDrafter | None, config: TrainConfig
) -> None:
    """Clears the last run's files, except for the distillation data and its states."""
    run = folder / RUN
    if start:
        file = matching.file_for(model, start, str(config.model.pretrained))
        drafter_file.write(folder / START, file)
    else:
        (folder / START).unlink(missing_ok=True)
    with filelock.FileLock(run / "run.lock", blocking=False):
        for path in run.iterdir():
            if path.name not in (ANSWERS, STATES, CONFIG, "run.lock"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    (folder / UNDECIDED).touch()


def end_run(folder: Path, next_start: DrafterFile | None) -> None:
    """If `next_start` is None, the next run starts from the drafter in use."""
    if next_start:
        drafter_file.write(folder / START, next_start)  # outside `run`, which may be deleted
    else:
        (folder / UNDECIDED).unlink()
