"""A run folder's config, tokenizer and `metrics.jsonl`."""

import json
from pathlib import Path
from typing import Any

from flax import traverse_util

from tidar_jax import files
from tidar_jax.checkpoints.run import latest_step
from tidar_jax.errors import UsageError
from tidar_jax.text.tokenizer import Tokenizer
from tidar_jax.training.config import TrainConfig
from tidar_jax.training.config_file import dump_config, read_config

# These change how a run is computed, recorded or decoded, and not what it learns.
FREE_ON_RESUME = (
    "mesh.",
    "log_every",
    "checkpoint_every",
    "keep_checkpoints",
    "answers.state_budget_gb",
    "drafter.copy_match",
)
OWN_FILES = (
    "config.yaml",
    "config.json",
    "tokenizer*.json",
    "metrics.jsonl",
    "checkpoints",
    "answers.jsonl",
    "states.npy",
    "drafter.safetensors",
)


class RunFolder:
    def __init__(self, path: Path, config: TrainConfig) -> None:
        """Checks that `config` may use the folder. Nothing is written before `start`."""
        self.path, self.config = path, config
        self.metrics, self.answers = path / "metrics.jsonl", path / "answers.jsonl"
        saved = path / "config.yaml"
        if not (saved.exists() and files.read_text(saved).startswith("format_version:")):
            for clash in (found for pattern in OWN_FILES for found in path.glob(pattern)):
                raise UsageError(f"{path} is not a run folder, but has {clash.name}; use another")
        step = latest_step(path)
        self.has_work = step > 0 or bool(files.read_log(self.answers))
        if self.has_work:
            self._refuse_changes(read_config(saved), step)

    def start(self, tokenizer: Tokenizer | None) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with files.replacing(self.path / "config.yaml") as partial:
            partial.write_text(dump_config(self.config))
        if tokenizer and not self.has_work:
            tokenizer.save(self.path)

    def rewind_metrics(self, step: int) -> None:
        """Forgets the steps after a checkpoint, since they are about to run again."""
        rows = files.read_log(self.metrics)
        files.write_log(self.metrics, [row for row in rows if row["step"] <= step])

    def log(self, row: dict[str, Any]) -> None:
        with self.metrics.open("a") as file:
            file.write(json.dumps(row) + "\n")

    def _refuse_changes(self, saved: TrainConfig, step: int) -> None:
        old, new = _settled(saved, step), _settled(self.config, step)
        changes = [
            f"{key} was {old.get(key)} and is now {new.get(key)}"
            for key in old | new
            if old.get(key) != new.get(key) and not key.startswith(FREE_ON_RESUME)
        ]
        if changes:
            raise UsageError(
                f"{self.path} holds a run with another config ({'; '.join(changes[:3])}); "
                "give another --run-dir, or add a stage to train on"
            )


def _settled(config: TrainConfig, step: int) -> dict[str, Any]:
    """The config by dotted key, less the stages that begin after `step` and so may still change."""
    begun = {name: stage.model_dump() for name, stage, begin in config.timeline() if begin < step}
    values = config.model_dump() | {"stages": begun, "the order of the stages": list(begun)}
    return traverse_util.flatten_dict(values, sep=".")
