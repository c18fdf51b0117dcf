"""Writes what a run measures: `metrics.jsonl`, `eval.json` and, if asked, dashboards."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tidar_jax import files, hosts
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.run_folder import dashboards
from tidar_jax.training.run_folder.folder import EVALUATION, METRICS
from tidar_jax.training.run_folder.origin import setting_of


class Records:
    def __init__(
        self, folder: Path, step: int, config: TrainConfig, origin: dict[str, Any]
    ) -> None:
        """Removes logged metrics after `step`, since those steps are about to run again."""
        self.folder, self.origin, self.dashboards = folder, origin, list[dashboards.Dashboard]()
        if not hosts.is_primary():
            return
        rows = files.read_log(folder / METRICS)
        files.write_log(folder / METRICS, [row for row in rows if row["step"] <= step])
        self.dashboards = dashboards.opened(config, folder, step)

    def log(self, row: dict[str, Any]) -> None:
        if not hosts.is_primary():
            return
        row = {name: _json_safe(value) for name, value in row.items()}
        with files.writing(path := self.folder / METRICS), path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        for dashboard in self.dashboards:
            dashboard.log(row["step"], dict(_numbers(row)))

    def keep_evaluation(self, result: dict[str, Any]) -> None:
        if hosts.is_primary():
            result = {name: _json_safe(value) for name, value in result.items()}
            provenance = self.origin | setting_of(self.folder)
            files.write_json(self.folder / EVALUATION, result | {"origin": provenance})

    def close(self) -> None:
        for dashboard in self.dashboards:
            dashboard.close()


def _numbers(row: dict[str, Any]) -> Iterator[tuple[str, int | float]]:
    for name, value in row.items():
        listed = isinstance(value, list)
        for index, number in enumerate(value if listed else [value], 1):
            if isinstance(number, int | float) and name != "step":
                yield f"{name}/{index}" if listed else name, number


def _json_safe(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON cannot represent, with None."""
    if isinstance(value, list):
        return list(map(_json_safe, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
