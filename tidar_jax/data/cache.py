"""The cache of data prepared from sources, so that no job reads a source twice."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from tidar_jax import files
from tidar_jax.data import readers, revisions
from tidar_jax.data.sources import Source
from tidar_jax.errors import UsageError

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
READING = 4
"""The version of the readers. Raise it whenever the same file would give different rows."""


@contextlib.contextmanager
def entry(sources: Sequence[Source], facts: Any) -> Iterator[Path]:
    """Yields the cache path for these sources and facts, and locks it against other jobs."""
    key = [FORMAT_VERSION, list(map(_identity, sources)), facts, READING]
    names = [name for source in sources if (name := source.remote_name)]
    # The revisions that this entry last used, for when the hub is unreachable.
    last_used = _path_for(key).with_suffix(".revisions")
    with filelock.FileLock(last_used.with_suffix(".lock")), revisions.pinned({}) as pinned:
        cached = read_if_intact(last_used)
        for name in names:
            revisions.pin(name, cached.get(name))
        used = {name: pinned[name] for name in names if name in pinned}
        path = _path_for([*key, used] if used else key)
        for name in sorted(set(names) - set(used)) if path.exists() else ():
            log.warning("Using the cached copy of %s, which has no revision to check", name)
        yield path
        if used != cached:
            files.write_json(last_used, used)


def memoized(sources: Sequence[Source], facts: Any, compute: Callable[[], Any]) -> Any:
    """Caches a small JSON result, so that a run can resume offline."""
    with entry(sources, facts) as path:
        if "value" not in read_if_intact(path):
            files.write_json(path, {"value": compute()})
        return files.read_json(path)["value"]


def read_if_intact(path: Path) -> dict[str, Any]:
    """Reads a JSON file from the cache. A missing or damaged file reads as empty."""
    try:
        return files.read_json(path, optional=True)
    except UsageError:
        return {}


def files_of(source: Source) -> list[Path]:
    """The local files that the source is read from."""
    if source.is_local:
        return readers.local_files(source.source)
    name = source.source.partition(":")[2]
    return sorted(Path(name).rglob("*")) if name and Path(name).is_dir() else []


def _identity(source: Source) -> list[Any]:
    """Identifies a source. Local files count by size and time, since hashing would read them."""
    stamps = [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in files_of(source)]
    return [source.model_dump(exclude={"weight"}), stamps]


def _path_for(key: Any) -> Path:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return files.prepared_data_folder() / digest[:24]
