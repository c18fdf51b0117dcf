"""A model's original `config.json` and `generation_config.json`, which runs and exports keep."""

from pathlib import Path
from typing import Any

from tidar_jax import files

FORMAT_VERSION, IN_RUN = 1, "published.json"
CONFIG, GENERATION = "config.json", "generation_config.json"
Published = dict[str, dict[str, Any]]
"""The contents of those two files, by name."""


def from_folder(folder: Path) -> Published:
    return {name: files.read_json(folder / name, optional=True) for name in (CONFIG, GENERATION)}


def save_in_run(run_dir: Path, published: Published) -> None:
    files.write_json(run_dir / IN_RUN, {"format_version": FORMAT_VERSION, "files": published})


def from_run(run_dir: Path) -> Published:
    if not (saved := files.read_json(run_dir / IN_RUN, optional=True)):
        return {}
    files.check_version(saved.get("format_version"), FORMAT_VERSION, run_dir / IN_RUN)
    return saved["files"]
