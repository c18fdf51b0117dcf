"""A run folder's config, tokenizer and `metrics.jsonl`."""

import json
from pathlib import Path
from typing import Any

from flax import traverse_util

from tidar_jax import files
from tidar_jax.errors import UsageError
from tidar_jax.text.tokenizer import Tokenizer
from tidar_jax.training.config import TrainConfig
from tidar_jax.training.config_file import dump_config, read_config

# These change how a run is computed or recorded, and not what it learns.
FREE_ON_RESUME = ("mesh.", "log_every", "checkpoint_every", "keep_checkpoints", "answers.state_")


class RunFolder:
    def __init__(self, path: Path, config: TrainConfig) -> None:
        """Checks that `config` may use the folder. Nothing is written before `start`."""
        self.path, self.config = path, config
        self.metrics = path / "metrics.jsonl"
        self.started = (path / "config.yaml").exists()
        if self.started:
            self._refuse_changes(read_config(path / "config.yaml"))
        elif clashes := [
            *path.glob("*config.json"),
            *path.glob("checkpoints"),
            *path.glob("metrics.*"),
        ]:
            raise UsageError(f"{path} is not a run folder, but has {clashes[0].name}; use another")

    def start(self, tokenizer: Tokenizer | None) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with files.replacing(self.path / "config.yaml") as partial:
            partial.write_text(dump_config(self.config))
        if tokenizer and not (self.path / "tokenizer.json").exists():
            tokenizer.save(self.path)

    def rewind_metrics(self, step: int) -> None:
        """Forgets the steps after a checkpoint, since they are about to run again."""
        rows = files.read_log(self.metrics)
        files.write_log(self.metrics, [row for row in rows if row["step"] <= step])

    def log(self, row: dict[str, Any]) -> None:
        with self.metrics.open("a") as file:
            file.write(json.dumps(row) + "\n")

    def _refuse_changes(self, saved: TrainConfig) -> None:
        old, new = (
            traverse_util.flatten_dict(c.model_dump(), sep=".") for c in (saved, self.config)
        )
        changes = [
            f"{key} was {old.get(key)} and is now {new.get(key)}"
            for key in old | new
            if old.get(key) != new.get(key) and not key.startswith(FREE_ON_RESUME)
        ]
        if changes:
            raise UsageError(
                f"{self.path} holds a run with another config ({'; '.join(changes)}); "
                "give another --run-dir"
            )
