"""`RUN/checkpoints/NAME` names one checkpoint of a run, by its step or by the stage that it ends.

The name holds wherever `checkpoint_dir` has put the files.
"""

import re
from pathlib import Path

from tidar_jax import buckets, files
from tidar_jax.checkpoints.stored import RUN_CONFIG
from tidar_jax.errors import UsageError


def split_checkpoint(source: str | Path) -> tuple[str | Path, str | None]:
    """Splits a source into the run and the checkpoint's name, which is None if it names none."""
    if found := re.fullmatch(r"(?:(.+)/)?checkpoints/([^/]+)/?", str(source)):
        run = found[1] or "."
        if is_run(buckets.working_copy(run).expanduser()):
            return run, found[2]
    return source, None


def checkpoint_of(run: str | Path, step: int | str) -> str:
    source = f"{str(run).rstrip('/')}/checkpoints/{step}"
    if split_checkpoint(source)[1] is None:
        raise UsageError(f"step={step!r} needs a run folder, and {run} is not one")
    return source


def is_run(folder: Path) -> bool:
    """Whether the folder is a tidar-jax run. Other trainers also write a `config.yaml`, so its
    first key is checked."""
    config = buckets.latest(folder / RUN_CONFIG)
    return config.is_file() and files.read_text(config).startswith("format_version:")
