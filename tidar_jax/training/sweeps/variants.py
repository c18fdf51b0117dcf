"""Turns a config with a `sweep` section into variants, and finds the stages that they share."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field, model_validator

from tidar_jax.errors import Section, UsageError, validated
from tidar_jax.training.config.loading import config_of, override, read_values
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.run_folder.origin import digest_of
from tidar_jax.training.run_folder.resuming import training_settings

TRUNKS = "_shared"
MAX_VARIANTS = 1000


class SweepSection(Section):
    """Makes the config one for `tidar sweep`."""

    variants: dict[str, dict[str, Any] | None] = Field(default={})
    """By name, the keys that each one changes. The first is a report's baseline."""
    grid: dict[str, list[Any]] = Field(default={})
    """Values for dotted keys. Each variant is trained with every combination."""

    @model_validator(mode="after")
    def _check(self) -> "SweepSection":
        count = math.prod(map(len, self.grid.values())) * max(len(self.variants), 1)
        if not (self.variants or self.grid) or not 1 <= count <= MAX_VARIANTS:
            raise ValueError(f"variants and grid must make from 1 to {MAX_VARIANTS} runs")
        return self


class Trunk(NamedTuple):
    """A run of shared stages, which variants branch from."""

    name: str
    config: TrainConfig


class Variant(NamedTuple):
    name: str
    config: TrainConfig
    trunk: Trunk | None


def read_sweep(
    source: str | Path, overrides: Mapping[str, Any] | None = None, with_old_defaults: bool = False
) -> list[Variant]:
    """Every variant's config is checked before any trains. `overrides` apply to them all."""
    values = read_values(source, with_old_defaults)
    if "sweep" not in values:
        raise UsageError(f"{source} has no sweep section; run it with tidar train")
    section = validated(SweepSection, values.pop("sweep"), f"{source}: sweep: ")
    configs: dict[str, TrainConfig] = {}
    for name, changes in _expand(section):
        if name.lower() in map(str.lower, configs):
            raise UsageError(f"{source}: two variants would have the folder {name}")
        merged = override(override(values, changes), overrides or {})
        configs[name] = config_of(merged, f"{source}, variant {name}: ", with_old_defaults)
    all_variants = {name: (_stage_digests(config), config) for name, config in configs.items()}
    return [
        Variant(
            name, _saving_under(config, name), _trunk(other_digests, list(all_variants.values()))
        )
        for name, (other_digests, config) in all_variants.items()
    ]


def choose(variants: list[Variant], only: list[str] | None) -> list[Variant]:
    names = [variant.name for variant in variants]
    if unknown := set(only or ()) - set(names):
        raise UsageError(f"there is no variant {min(unknown)}; there are {', '.join(names)}")
    return [variant for variant in variants if not only or variant.name in only]


def _expand(section: SweepSection) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each run's folder name, and what it changes."""
    ends = {key: key.rpartition(".")[2] for key in section.grid}
    labels = ends if len(set(ends.values())) == len(ends) else {key: key for key in ends}
    for name, changes in (section.variants or {"": None}).items():
        for values in itertools.product(*section.grid.values()):
            point = dict(zip(section.grid, values, strict=True))
            words = ",".join([name, *(f"{labels[key]}={value}" for key, value in point.items())])
            folder = re.sub(r"[^\w.=,+-]+", "-", words).lstrip(",._-")
            yield folder or "variant", (changes or {}) | point


def _stage_digests(config: TrainConfig) -> list[str]:
    """A digest of the run up to the end of each stage but the last, which is never shared."""
    histories = (training_settings(config, phase.end) for phase in config.timeline()[:-1])
    return [digest_of(history)[:8] for history in histories]


def _trunk(digests: list[str], all_variants: list[tuple[list[str], TrainConfig]]) -> Trunk | None:
    """The stages common to all the variants that begin as this one does, if there are others."""
    related = [
        (other_digests, config)
        for other_digests, config in all_variants
        if digests and other_digests[:1] == digests[:1]
    ]
    if len(related) < 2:
        return None
    common = [
        digest for digest in digests if all(digest in other_digests for other_digests, _ in related)
    ]
    name, first = f"{TRUNKS}/{common[-1]}", related[0][1]
    stages = {phase.name: phase.stage for phase in first.timeline()[: len(common)]}
    return Trunk(name, _saving_under(first.model_copy(update={"stages": stages}), name))


def _saving_under(config: TrainConfig, name: str) -> TrainConfig:
    if config.checkpoint_dir is None:
        return config
    folder = f"{config.checkpoint_dir.rstrip('/')}/{name}"
    return config.model_copy(update={"checkpoint_dir": folder})
