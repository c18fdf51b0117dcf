"""Writes what a run measures: `metrics.jsonl`, `eval.json` and, if asked, TensorBoard's events."""

import importlib.util
import json
import math
from pathlib import Path
from typing import Any

from tidar_jax import files, hosts
from tidar_jax.errors import UsageError
from tidar_jax.training.run_folder import EVALUATION, METRICS


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboardX") is None:
        raise UsageError('tensorboard needs its extra: pip install "tidar-jax[tensorboard]"')


class Records:
    def __init__(self, folder: Path, step: int, tensorboard: bool) -> None:
        """Forgets the steps after `step`, since they are about to run again."""
        self.folder, self.board = folder, None
        if not hosts.is_primary():
            return
        rows = files.read_log(folder / METRICS)
        files.write_log(folder / METRICS, [row for row in rows if row["step"] <= step])
        if tensorboard:
            import tensorboardX

            self.board = tensorboardX.SummaryWriter(
                str(folder / "tensorboard"), purge_step=step + 1
            )

    def log(self, row: dict[str, Any]) -> None:
        if not hosts.is_primary():
            return
        row = {name: _json_safe(value) for name, value in row.items()}
        with files.writing(path := self.folder / METRICS), path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        if self.board:
            for name, value in row.items():
                listed = isinstance(value, list)
                for index, number in enumerate(value if listed else [value]):
                    if isinstance(number, int | float) and name != "step":
                        tag = f"{name}/{index + 1}" if listed else name
                        self.board.add_scalar(tag, number, row["step"])

    def keep_evaluation(self, result: dict[str, Any]) -> None:
        if hosts.is_primary():
            files.write_json(
                self.folder / EVALUATION, {k: _json_safe(v) for k, v in result.items()}
            )

    def close(self) -> None:
        if self.board:
            self.board.close()


def _json_safe(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, list):
        return list(map(_json_safe, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
