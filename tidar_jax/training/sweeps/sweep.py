"""Trains variants of one config. First stages that variants have in common are trained once."""

import logging
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import filelock
import jax

from tidar_jax import buckets, files, hosts
from tidar_jax.data.cache import READING
from tidar_jax.errors import UsageError, first_line
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.dry_run import dry_run
from tidar_jax.training.run_folder.folder import CONFIG, RunFolder
from tidar_jax.training.sweeps.variants import Variant
from tidar_jax.training.train import check_inputs, train

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
INDEX = "sweep.json"


def run_sweep(
    variants: list[Variant], chosen: list[Variant], folder: Path, prepare_only: bool = False
) -> dict[str, str]:
    """Trains what is left of the chosen variants. Returns the cause of each one's failure."""
    names = [variant.name for variant in variants]
    buckets.pull(folder, nested=False)
    if (folder / CONFIG).exists():
        raise UsageError(f"{buckets.shown(folder)} holds a run; give a sweep another --run-dir")
    # Jobs that train other variants of this sweep take turns at its index and its trunks.
    shared = filelock.FileLock(folder / "sweep.lock") if hosts.is_primary() else nullcontext()
    with hosts.together():
        runs_in(folder)  # refuses a newer format
        for variant in chosen:
            check_inputs(variant.config)
        with shared:
            if hosts.is_primary():
                index: dict[str, Any] = {"format_version": FORMAT_VERSION, "variants": names}
                index["reading"] = READING
                files.write_json(folder / INDEX, index)
                buckets.push(folder / INDEX)

    outcomes: dict[str, str | None] = {}

    def attempt(name: str, config: TrainConfig, trunk: RunFolder | None = None) -> str | None:
        if name not in outcomes:
            log.info("Training %s", name)
            try:
                train(config, folder / name, trunk, prepare_only)
                outcomes[name] = None
            except Exception as error:  # out of memory, say: the next variant may fit
                if jax.process_count() > 1 and not isinstance(error, UsageError):
                    raise  # the other hosts may know nothing of it
                mistake = isinstance(error, UsageError | OSError)
                log.error("%s failed: %s", name, error, exc_info=not mistake)
                outcomes[name] = first_line(error)
        return outcomes[name]

    for name, config, trunk in chosen:
        if trunk:
            with shared:
                if cause := attempt(*trunk):
                    outcomes[name] = f"its shared stages failed: {cause}"
            if prepare_only:
                continue
        attempt(name, config, RunFolder(folder / trunk.name, trunk.config) if trunk else None)
    return {name: cause for name in names if (cause := outcomes.get(name))}


def dry_run_sweep(variants: list[Variant]) -> list[dict[str, Any]]:
    """A row for each stage that would train."""
    trunks = dict(variant.trunk for variant in variants if variant.trunk)
    runs = [(name, config, 0) for name, config in trunks.items()]
    runs += [
        (name, config, trunk.config.total_steps if trunk else 0) for name, config, trunk in variants
    ]
    return [{"run": name, **row} for name, config, after in runs for row in dry_run(config, after)]


def runs_in(folder: Path) -> list[Path]:
    """A sweep's runs, in its order; or else the folder itself."""
    if not (index := files.read_json(folder / INDEX, optional=True)):
        return [folder]
    files.check_version(index.get("format_version"), FORMAT_VERSION, folder / INDEX)
    return [folder / name for name in index["variants"]]
