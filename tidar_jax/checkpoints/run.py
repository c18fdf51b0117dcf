"""A run's Orbax checkpoints: the trained weights, the optimizer state and a description."""

import dataclasses
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import orbax.checkpoint as ocp
import pydantic

from tidar_jax import files
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig, DrafterConfig
from tidar_jax.model.params import init_weights
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import Weights
from tidar_jax.text.tokenizer import read_tokenizer

FORMAT_VERSION = 1


class Checkpoints(ocp.CheckpointManager):
    """Saves in the background and atomically. Leaving its `with` block waits for the last save."""

    def __init__(self, run_dir: Path, keep: int | None = None) -> None:
        """Without `keep`, it only reads, and so can open a run that is still training."""
        writes = keep is not None
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep, create=writes, cleanup_tmp_directories=writes
        )
        super().__init__(run_dir.resolve() / "checkpoints", options=options)

    def write(
        self, step: int, module: Transformer, weights: Weights, optimizer: Any, can_draft: bool
    ) -> None:
        description = {
            "format_version": FORMAT_VERSION,
            "backbone": dataclasses.asdict(module.config),
            "drafter": dataclasses.asdict(module.drafting),
            "can_draft": can_draft,
        }
        items = ocp.args.Composite(
            description=ocp.args.JsonSave(description),
            weights=ocp.args.StandardSave(weights),
            optimizer=ocp.args.StandardSave(optimizer),
        )
        self.save(step, args=items, force=True)

    def description(self, step: int) -> dict[str, Any]:
        items = self.restore(step, args=ocp.args.Composite(description=ocp.args.JsonRestore()))
        description = items["description"]
        files.check_version(description["format_version"], FORMAT_VERSION, Path(self.directory))
        return description

    def read(self, step: int, item: str, like: Any) -> Any:
        """The "weights" or the "optimizer", with the types and shardings of `like`."""
        args = ocp.args.Composite(**{item: ocp.args.StandardRestore(like)})
        return self.restore(step, args=args)[item]


def latest_step(run_dir: Path) -> int:
    """The step of the newest whole checkpoint, or 0."""
    if not (run_dir / "checkpoints").exists():
        return 0
    with Checkpoints(run_dir) as checkpoints:
        return checkpoints.latest_step() or 0


def read(run_dir: Path) -> StoredModel:
    """The newest checkpoint of a joint run."""
    if not (step := latest_step(run_dir)):
        raise UsageError(f"the run in {run_dir} has no checkpoint yet")
    with Checkpoints(run_dir) as checkpoints:
        description = checkpoints.description(step)
        if description["drafter"]["shift"]:
            raise UsageError(f"the run in {run_dir} has no drafter.safetensors; resume it")
        config = pydantic.TypeAdapter(BackboneConfig).validate_python(description["backbone"])
        module = Transformer(config, DrafterConfig(**description["drafter"]))
        shapes = nn.unbox(jax.eval_shape(lambda: init_weights(module, jax.random.key(0))))
        on_host = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), shapes)
        weights = checkpoints.read(step, "weights", on_host)
    drafter = (
        StoredDrafter(module.drafting, weights["drafter"]) if description["can_draft"] else None
    )
    return StoredModel(config, weights["backbone"], read_tokenizer(run_dir), drafter)
