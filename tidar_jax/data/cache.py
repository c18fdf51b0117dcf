"""The folder that keeps what is made from sources, so that no job reads a source twice."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from tidar_jax import files
from tidar_jax.data import readers
from tidar_jax.data.sources import Source

FORMAT_VERSION = 1
READING = 3
"""It goes up whenever the same file would give other rows."""


@contextlib.contextmanager
def entry(sources: Sequence[Source], facts: Any) -> Iterator[Path]:
    """The path for what follows from these sources and facts. Other jobs wait until we leave."""
    chosen = os.environ.get("TIDAR_DATA_CACHE")
    folder = Path(chosen) if chosen else files.cache_folder() / "data"
    identities = [_identity(source) for source in sources]
    key = json.dumps([FORMAT_VERSION, identities, facts, READING], sort_keys=True)
    path = folder / hashlib.sha256(key.encode()).hexdigest()[:24]
    with filelock.FileLock(path.with_suffix(".lock")):
        yield path


def remembered(sources: Sequence[Source], facts: Any, compute: Callable[[], Any]) -> Any:
    """A small result, as it comes back from JSON. With these kept, a run resumes offline."""
    with entry(sources, facts) as path:
        if not path.exists():
            files.write_json(path, {"value": compute()})
        return files.read_json(path)["value"]


def _identity(source: Source) -> list[Any]:
    """A local file is known by its size and time, since to hash it would be to read it."""
    if source.is_local:
        paths = readers.local_files(source.source)
    else:
        name = source.source.partition(":")[2]
        paths = sorted(Path(name).rglob("*")) if name and Path(name).is_dir() else []
    stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return [source.model_dump(exclude={"weight"}), stamps]
