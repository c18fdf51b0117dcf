"""Trains variants of one config. First stages that variants have in common are trained once."""

import hashlib
import itertools
import json
import logging
import math
import re
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax
from pydantic import Field, model_validator

from tidar_jax import files, hosts
from tidar_jax.errors import Section, UsageError, first_line, validated
from tidar_jax.training.config import TrainConfig
from tidar_jax.training.config_file import override, read_values
from tidar_jax.training.dry_run import dry_run
from tidar_jax.training.resuming import settled
from tidar_jax.training.run_folder import RunFolder
from tidar_jax.training.train import check_inputs, train

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
INDEX, TRUNKS = "sweep.json", "_shared"
MOST_VARIANTS = 1000


class SweepSection(Section):
    variants: dict[str, dict[str, Any] | None] = Field(default={})
    """What each one changes. The first is a report's baseline."""
    grid: dict[str, list[Any]] = Field(default={})
    """Values for dotted keys. Each variant is trained with every combination."""

    @model_validator(mode="after")
    def _check(self) -> "SweepSection":
        count = math.prod(map(len, self.grid.values())) * max(len(self.variants), 1)
        if not (self.variants or self.grid) or not 1 <= count <= MOST_VARIANTS:
            raise ValueError(f"variants and grid must make from 1 to {MOST_VARIANTS} runs")
        return self


class Variant(NamedTuple):
    name: str
    config: TrainConfig
    trunk: tuple[str, TrainConfig] | None
    """The folder and config of the shared run that it branches from."""


def read_sweep(source: str | Path, overrides: Mapping[str, Any] | None = None) -> list[Variant]:
    """Every variant's config is checked before any trains. `overrides` apply to them all."""
    values = read_values(source)
    if "sweep" not in values:
        raise UsageError(f"{source} has no sweep section; run it with tidar train")
    section = validated(SweepSection, values.pop("sweep"), f"{source}: sweep: ")
    configs: dict[str, TrainConfig] = {}
    for name, changes in _expand(section):
        if name.lower() in map(str.lower, configs):
            raise UsageError(f"{source}: two variants would have the folder {name}")
        merged = override(override(values, changes), overrides or {})
        configs[name] = validated(TrainConfig, merged, f"{source}, variant {name}: ")
    return [
        Variant(name, _saving_under(config, name), _trunk(config, list(configs.values())))
        for name, config in configs.items()
    ]


def choose(variants: list[Variant], only: list[str] | None) -> list[Variant]:
    names = [variant.name for variant in variants]
    if unknown := set(only or ()) - set(names):
        raise UsageError(f"there is no variant {min(unknown)}; there are {', '.join(names)}")
    return [variant for variant in variants if not only or variant.name in only]


def run_sweep(variants: list[Variant], chosen: list[Variant], folder: Path) -> dict[str, str]:
    """Trains what is left of the chosen variants. Returns the cause of each one's failure."""
    names = [variant.name for variant in variants]
    if (folder / "config.yaml").exists():
        raise UsageError(f"{folder} holds a run; give a sweep another --run-dir")
    # Jobs that train other variants of this sweep take turns at its index and its trunks.
    shared = filelock.FileLock(folder / "sweep.lock") if hosts.is_primary() else nullcontext()
    with hosts.together():
        for variant in chosen:
            check_inputs(variant.config)
        with shared:
            if hosts.is_primary():
                files.write_json(
                    folder / INDEX, {"format_version": FORMAT_VERSION, "variants": names}
                )

    outcomes: dict[str, str | None] = {}

    def attempt(name: str, config: TrainConfig, trunk: RunFolder | None = None) -> str | None:
        if name not in outcomes:
            log.info("Training %s", name)
            try:
                train(config, folder / name, trunk)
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
        attempt(name, config, RunFolder(folder / trunk[0], trunk[1]) if trunk else None)
    return {name: cause for name in names if (cause := outcomes.get(name))}


def dry_run_sweep(variants: list[Variant]) -> list[dict[str, Any]]:
    """A row for each stage that would train."""
    trunks = dict(variant.trunk for variant in variants if variant.trunk)
    runs = [(name, config, 0) for name, config in trunks.items()]
    runs += [
        (name, config, trunk[1].total_steps if trunk else 0) for name, config, trunk in variants
    ]
    return [{"run": name, **row} for name, config, after in runs for row in dry_run(config, after)]


def runs_in(folder: Path) -> list[Path]:
    """A sweep's runs, in its order; or else the folder itself."""
    if not (index := files.read_json(folder / INDEX, optional=True)):
        return [folder]
    files.check_version(index.get("format_version"), FORMAT_VERSION, folder / INDEX)
    return [folder / name for name in index["variants"]]


def _expand(section: SweepSection) -> list[tuple[str, dict[str, Any]]]:
    ends = [key.rpartition(".")[2] for key in section.grid]
    labels = [
        key if ends.count(end) > 1 else end for key, end in zip(section.grid, ends, strict=True)
    ]
    expanded = []
    for name, changes in (section.variants or {"": None}).items():
        for point in itertools.product(*section.grid.values()):
            words = [
                name,
                *(f"{label}={value}" for label, value in zip(labels, point, strict=True)),
            ]
            folder = re.sub(r"[^\w.=,+-]+", "-", ",".join(filter(None, words))).lstrip("._-")
            expanded.append(
                (folder or "variant", (changes or {}) | dict(zip(section.grid, point, strict=True)))
            )
    return expanded


def _trunk(config: TrainConfig, everyone: list[TrainConfig]) -> tuple[str, TrainConfig] | None:
    """The first stages of all the variants that begin as this one does, if there are others."""
    trunk, kin = None, None
    for phase in config.timeline()[:-1]:  # a variant always has a stage of its own
        shared = settled(config, phase.end)
        alike = [
            c for c in everyone if c.total_steps > phase.end and settled(c, phase.end) == shared
        ]
        if len(alike) < 2 or (kin and alike != kin):
            break
        stages = {p.name: p.stage for p in alike[0].timeline() if p.begin < phase.end}
        digest = hashlib.sha256(json.dumps(shared, sort_keys=True).encode()).hexdigest()
        name, kin = f"{TRUNKS}/{digest[:8]}", alike
        trunk = name, _saving_under(alike[0].model_copy(update={"stages": stages}), name)
    return trunk


def _saving_under(config: TrainConfig, name: str) -> TrainConfig:
    if config.checkpoint_dir is None:
        return config
    return config.model_copy(
        update={"checkpoint_dir": f"{config.checkpoint_dir.rstrip('/')}/{name}"}
    )
