"""The provenance of a run or an evaluation: its model, drafter, data and code."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tidar_jax import buckets, files
from tidar_jax.checkpoints.stored import RUN_CONFIG
from tidar_jax.drafters import descriptions
from tidar_jax.engine.loading.model import Model
from tidar_jax.errors import UsageError, validated
from tidar_jax.model.drafter import Drafter
from tidar_jax.training.config.schema import EXPERT_KEYS, TrainConfig
from tidar_jax.training.config.stages import Loss
from tidar_jax.training.run_folder.resuming import training_settings

FORMAT_VERSION, ORIGIN = 1, "origin.json"
PACKAGE = Path(__file__).parents[2]
LIBRARIES = ("tidar-jax", "jax", "flax", "optax", "tokenizers")


def describe(
    model: str | None, fingerprint: str | None, drafter: Drafter, data: dict[str, str]
) -> dict[str, Any]:
    """Builds a provenance record. `data` has a digest for each source. A new model has no source
    and no fingerprint."""
    return {
        "model": {"source": model, "fingerprint": fingerprint},
        "drafter": descriptions.describe(drafter),
        "data": data,
        "code": code(),
    }


def of_evaluation(
    model: Model, data: dict[str, str], source: str, drafter: str | None, quantize: str | None
) -> dict[str, Any]:
    """Builds an evaluation's provenance record. The last three arguments are those of `load`. For a
    run folder, the record includes its seed and setting."""
    provenance = describe(source, model.fingerprint, model.params.drafter, data)
    weights = jax.tree.leaves(model.params.weights.get("drafter"))  # prompt lookup has none
    digest = hashlib.sha256(b"".join(np.asarray(weight).tobytes() for weight in weights))
    fingerprint = digest.hexdigest() if weights else None
    provenance["drafter"] |= {"source": drafter, "fingerprint": fingerprint}
    run_dir = buckets.working_copy(drafter or source).expanduser()
    provenance |= setting_of(run_dir.parent if run_dir.is_file() else run_dir)
    if "setting" in provenance and (drafter or quantize):
        provenance["setting"] = digest_of([provenance["setting"], drafter and source, quantize])
    return provenance


@functools.cache
def code() -> dict[str, str]:
    """Library versions, and a digest of our source that also identifies an edited checkout."""
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    versions = {}
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # a bare checkout
            versions[name] = importlib.metadata.version(name)
    return versions | {"source_digest": digest.hexdigest()[:16]}


def read(run_dir: Path) -> dict[str, Any]:
    """Reads `origin.json`. The earliest runs have no such file, and give an empty dictionary."""
    if origin := files.read_json(run_dir / ORIGIN, optional=True):
        files.check_version(origin.get("format_version"), FORMAT_VERSION, run_dir / ORIGIN)
    return origin


def setting_of(run_dir: Path) -> dict[str, Any]:
    """Returns a run's `seed` and its `setting`, a digest of everything else that decides how well
    it drafts. The result is empty if the folder has no valid config."""
    try:
        config = validated(TrainConfig, files.read_yaml(run_dir / RUN_CONFIG))
    except (UsageError, OSError):
        return {}
    values = training_settings(config, config.total_steps) | {"seed": None}
    for key in _unused_expert_keys(config):  # so that runs from before these keys still compare
        del values[key]
    setting = digest_of([values, config.drafter.copy_match])
    return {"seed": config.seed, "setting": setting}


def _unused_expert_keys(config: TrainConfig) -> list[str]:
    """The keys for mixtures of experts that this config leaves at their defaults."""
    model_keys = () if config.model.experts else EXPERT_KEYS
    stages = [p.name for p in config.timeline() if p.stage.loss.balance == Loss().balance]
    return [f"model.{key}" for key in model_keys] + [f"stages.{s}.loss.balance" for s in stages]


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
