"""Trains variants of one config. First stages that variants have in common are trained once."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from tidar_jax import buckets, files, hosts
from tidar_jax.data import revisions
from tidar_jax.errors import UsageError, first_line
from tidar_jax.training.config import old_defaults
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.dry_run import dry_run
from tidar_jax.training.run_folder.folder import CONFIG, RunFolder
from tidar_jax.training.run_folder.lock import Lock
from tidar_jax.training.run_folder.migration import training_sources
from tidar_jax.training.sweeps.existing import in_existing_folders
from tidar_jax.training.sweeps.variants import Variant, read_sweep
from tidar_jax.training.train import check_inputs, train

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
INDEX = "sweep.json"


def read_variants(source: str, overrides: Mapping[str, Any], folder: Path) -> list[Variant]:
    """A sweep that has begun keeps its folders, and the defaults that it began with."""
    index = _index(folder)
    variants = read_sweep(source, overrides, _has_old_defaults(index))
    return in_existing_folders(variants, folder, index.get("variants", []))


def run_sweep(
    variants: list[Variant], chosen: list[Variant], folder: Path, prepare_only: bool = False
) -> dict[str, str]:
    """Trains what is left of the chosen variants. Returns the cause of each one's failure."""
    names = [variant.name for variant in variants]
    if buckets.latest(folder / CONFIG).exists():
        raise UsageError(
            f"{buckets.display_path(folder)} holds a run; give a sweep another --run-dir"
        )
    with hosts.together():
        for variant in chosen:
            check_inputs(variant.config)
        with _sweep_lock(folder):
            if hosts.is_primary():
                index: dict[str, Any] = {"format_version": FORMAT_VERSION, "variants": names}
                if not _has_old_defaults(_index(folder)):
                    index["config_defaults"] = old_defaults.VERSION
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

    with revisions.pinned(_revisions_in_use(variants, folder)):
        for name, config, trunk in chosen:
            if trunk:
                with _sweep_lock(folder):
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
    """Returns a sweep's runs in order. For a folder that is not a sweep, it returns that folder."""
    index = _index(folder)
    return [folder / name for name in index["variants"]] if index else [folder]


def _index(folder: Path) -> dict[str, Any]:
    if index := files.read_json(buckets.latest(folder / INDEX), optional=True):
        files.check_version(index.get("format_version"), FORMAT_VERSION, folder / INDEX)
    return index


def _has_old_defaults(index: dict[str, Any]) -> bool:
    return bool(index) and "config_defaults" not in index


@contextlib.contextmanager
def _sweep_lock(folder: Path) -> Iterator[None]:
    """Jobs that train other variants of this sweep take turns at its index and its trunks."""
    lock = Lock(folder / "sweep.lock")
    try:
        if hosts.is_primary():
            lock.acquire(wait=True)
        yield
    finally:
        lock.release()


def _revisions_in_use(variants: list[Variant], folder: Path) -> revisions.Revisions:
    """Variants are compared, so all read a hub data set at the revision that the first did."""
    found: revisions.Revisions = {}
    for name, config, _ in variants:
        wanted = {source.remote_name for source in training_sources(config)} - {None, *found}
        if wanted and (progress := RunFolder(folder / name, config).saved_progress()):
            found = progress.revisions | found
    return found
