"""Finds the runs that a sweep has already begun by their configs, whatever their folders' names.

A trunk is named by a digest of its config, which changes whenever the config gains a key. A variant
is named by its values as YAML reads them.
"""

import functools
import logging
from pathlib import Path
from typing import Any

from etils import epath

from tidar_jax import buckets, files
from tidar_jax.checkpoints.runs import run as checkpoints
from tidar_jax.errors import validated
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.run_folder.folder import CONFIG
from tidar_jax.training.run_folder.resuming import training_settings
from tidar_jax.training.sweeps.variants import TRUNKS, Trunk, Variant

log = logging.getLogger(__name__)


def in_existing_folders(variants: list[Variant], folder: Path, indexed: list[str]) -> list[Variant]:
    """Gives each variant the folder that already holds its run. `indexed` is from `sweep.json`."""
    names = {variant.name for variant in variants}
    unclaimed = [name for name in indexed if name not in names]
    trunk_names = functools.cache(lambda checkpoint_root: _trunk_names(folder, checkpoint_root))
    stored = functools.cache(
        lambda name, checkpoint_root: _stored_history(folder, name, checkpoint_root)
    )

    def found(name: str, config: TrainConfig, candidates: list[str]) -> tuple[str, TrainConfig]:
        checkpoint_root = _checkpoints_root(name, config)
        for other in [name, *candidates] if candidates else ():
            if stored(other, checkpoint_root) == training_settings(config, config.total_steps):
                moved = {"checkpoint_dir": checkpoint_root and checkpoint_root + other}
                return other, config.model_copy(update=moved)
        return name, config

    placed = []
    for name, config, trunk in variants:
        if name not in indexed:
            name, config = found(name, config, unclaimed)
            unclaimed = [other for other in unclaimed if other != name]
        if trunk:
            trunk = Trunk(*found(*trunk, trunk_names(_checkpoints_root(*trunk))))
        placed.append(Variant(name, config, trunk))
    if unclaimed:
        notice = "The config no longer gives %s; any such run stays, outside the sweep's report"
        log.warning(notice, " or ".join(unclaimed))
    return placed


def _checkpoints_root(name: str, config: TrainConfig) -> str | None:
    """The sweep's `checkpoint_dir`, with a slash at its end."""
    return config.checkpoint_dir and config.checkpoint_dir.removesuffix(name)


def _trunk_names(folder: Path, checkpoint_root: str | None) -> list[str]:
    roots = [
        buckets.remote_path(folder),
        *([epath.Path(checkpoint_root)] if checkpoint_root else []),
    ]
    with buckets.storage_errors(folder):
        inside = [path for r in roots if (r / TRUNKS).exists() for path in (r / TRUNKS).iterdir()]
    return sorted({f"{TRUNKS}/{path.name}" for path in inside})


def _stored_history(folder: Path, name: str, checkpoint_root: str | None) -> dict[str, Any] | None:
    """The settings that determine the weights of the run with this name, if it has started."""
    if (path := buckets.latest(folder / name / CONFIG)).is_file():
        values = files.read_yaml(path)
    elif checkpoint_root and (
        newest := checkpoints.newest_description(epath.Path(checkpoint_root + name))
    ):
        values = newest[1]["training"]["config"]
    else:
        return None
    config = validated(TrainConfig, values, f"{buckets.display_path(folder / name)}: ")
    return training_settings(config, config.total_steps)
