"""What a model's teaching folder keeps from one run to the next, beside the drafter in use."""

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
UNJUDGED = "unjudged"
"""This file is there while the folder holds training that has been shown neither to be better than
the drafter in use nor to be worse. The next run goes on from that training."""


def drafter_in_training(folder: Path) -> StoredDrafter | None:
    """What the last run reached, if it was cut short, if its comparison left the matter open, or if
    the copy of it that was in use has been damaged."""
    if taught.is_damaged(folder) or (folder / UNJUDGED).exists():
        for path in (folder / RUN / FILE_NAME, folder / START):
            if path.exists():
                return drafter_file.read(path).drafter
    return None


def begin_run(
    folder: Path, model: StoredModel, start: StoredDrafter | None, config: TrainConfig
) -> None:
    """Each teaching run is a new run. The answers and their states stay."""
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
    (folder / UNJUDGED).touch()


def end_run(folder: Path, to_go_on_from: DrafterFile | None) -> None:
    """With None, the next run starts from the drafter in use."""
    if to_go_on_from:
        drafter_file.write(folder / START, to_go_on_from)  # outside `run`, which may be deleted
    else:
        (folder / UNJUDGED).unlink()
