"""`RUN/checkpoints/NAME` names one checkpoint of a run, by its step or by the stage that it ends.

The name holds wherever `checkpoint_dir` has put the files.
"""

import re
from pathlib import Path

from tidar_jax import buckets, files
from tidar_jax.checkpoints.stored import RUN_CONFIG


def split_checkpoint(source: str | Path) -> tuple[str | Path, str | None]:
    """The run and the checkpoint's name. Any other source comes back as it is, with None."""
    if found := re.fullmatch(r"(?:(.+)/)?checkpoints/([^/]+)/?", str(source)):
        run = found[1] or "."
        if is_run(buckets.working_copy(run).expanduser()):
            return run, found[2]
    return source, None


def is_run(folder: Path) -> bool:
    """Other trainers write a `config.yaml` too."""
    config = buckets.latest(folder / RUN_CONFIG)
    return config.is_file() and files.read_text(config).startswith("format_version:")
