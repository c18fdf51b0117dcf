"""Taught drafters and their teaching runs, in the folders of `checkpoints/drafters/taught.py`."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import safetensors

from tidar_jax import files
from tidar_jax.disk.items import Item, children

DRAFTER, LOCK, UNDECIDED = "drafter.safetensors", "lesson.lock", "unjudged"
DRAFTERS = (
    DRAFTER,
    *(f"{name}.safetensors" for name in ("start", "adapters", "dspark", "pointer")),
)
RECORDS = ("backbone.json", "held_out.json", UNDECIDED)


def teaching_locks() -> list[Path]:
    return [folder / LOCK for folder in _folders()]


def taught_items() -> Iterator[Item]:
    for folder in _folders():
        run = children(folder / "run")
        drafters = [path for path in children(folder) if path.name in DRAFTERS]
        # Until a run's drafter has been judged, the run has its only copy.
        drafters += [p for p in run if p.name == DRAFTER and (folder / UNDECIDED).exists()]
        records = [folder / name for name in RECORDS]
        model = next(filter(None, map(_backbone_of, [*drafters, folder / "run" / DRAFTER])), None)
        suffix, locks = f" for {model}" if model else "", [folder / LOCK, folder / "run/run.lock"]
        if drafters:
            name, paths = f"drafter:{folder.name}", [*drafters, *records]
            yield Item(name, f"taught drafter{suffix}", folder, paths, locks)
        if rest := [path for path in run if path not in drafters]:
            name = f"teaching-run:{folder.name}"
            yield Item(name, f"distillation data and checkpoints{suffix}", folder, rest, locks)


def _folders() -> list[Path]:
    by_norms = children(files.data_folder() / "drafters")
    return [folder for parent in by_norms for folder in children(parent) if children(folder)]


def _backbone_of(drafter: Path) -> str | None:
    problems = (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError)
    with contextlib.suppress(*problems), safetensors.safe_open(drafter, "numpy") as file:
        return str(json.loads(file.metadata()["drafter"])["backbone"])
    return None
