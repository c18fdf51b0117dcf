"""Folders in a `gs://` bucket, each mirrored by a local working copy in the cache folder.

Locks, appended logs and memory-mapped weights need real files. The rest of the code therefore uses
only the working copy, whose files are pulled before use and pushed afterwards. Orbax reads and
writes checkpoints directly in the bucket. For a local folder, these functions do nothing.
"""

import contextlib
import logging
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import fsspec
from etils import epath

from tidar_jax import files, hosts
from tidar_jax.errors import UsageError, first_line

log = logging.getLogger(__name__)
URL = re.compile(r"([a-z][a-z0-9]+):/+(.*)")
"""Accepts a single slash too, because `Path` collapses the two slashes of a URL."""
TEMPORARY = re.compile(r"partial-.*|.*\.lock")
NOT_COPIED = re.compile(r"checkpoints|\d+|states|wandb")
"""The parts of a run folder that are not mirrored. A number is the name of a checkpoint."""
SECONDS_BETWEEN_PUSHES, SMALL_FILE = 5, 1 << 20
_synced: dict[Path, tuple[int, int]] = {}
"""Each file's size and modification time when it was last in sync with the bucket."""
_pushing = threading.Lock()


def is_url(name: str | Path) -> bool:
    return bool(URL.fullmatch(str(name)))


def working_copy(name: str | Path, user: str = "reading") -> Path:
    """The local path for `name`. Each `user` gets a separate copy, so that a reader never
    overwrites the files of a running job."""
    if not (found := URL.fullmatch(str(name))):
        return Path(name)
    if found[1] != "gs":
        raise UsageError(f"{name} must be a local path, or begin with gs://")
    if not (parts := Path(found[2]).parts) or ".." in parts:
        raise UsageError(f"{name} is not a folder in a bucket")
    (copy := _copies().joinpath(user, *parts)).parent.mkdir(parents=True, exist_ok=True)
    return copy


def remote_path(path: Path) -> epath.Path:
    """The bucket path that a working copy mirrors. Any other path is returned resolved."""
    if _is_copy(path):
        # gcsfs would cache a listing forever, and miss what another host has written since.
        fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
        return epath.Path("gs://" + "/".join(path.relative_to(_copies()).parts[1:]))
    return epath.Path(path.resolve())


def display_path(path: Path) -> str:
    """The path to show to the user: the bucket URL for a working copy."""
    return str(remote_path(path) if _is_copy(path) else path)


def fetched(name: str | Path) -> Path:
    """A local path with the contents of `name`, which is downloaded if it is a URL."""
    if not is_url(name):
        return Path(name).expanduser()
    with filelock.FileLock(_copies() / "reading.lock"):
        pull(copy := working_copy(name))
    if not any(_files_in(copy, nested=True)):
        raise UsageError(f"there is nothing at {display_path(copy)}")
    return copy


def latest(copy: Path) -> Path:
    """A local path to the bucket's current version of a file, if there is one.

    A running job's working copy is not touched.
    """
    if not _is_copy(copy):
        return copy
    with filelock.FileLock(_copies() / "reading.lock"):
        pull(fresh := working_copy(display_path(copy)))
    return fresh


def pull(copy: Path, nested: bool = True) -> None:
    """Updates the copy from the bucket. Without `nested`, subfolders are left alone."""
    if not _is_copy(copy):
        return
    with storage_errors(copy):
        home = remote_path(copy)
        wanted = {copy / name: path for name, path in _files_in(home, nested)}
        for _, stale in list(_files_in(copy, nested)):
            if stale not in wanted:
                stale.unlink()
        if nested and not wanted:  # the folder was deleted, so remove local-only files too
            for folder in copy.glob("*/"):
                shutil.rmtree(folder)
        for path, source in wanted.items():
            stat = source.stat()
            have = path.exists() and (path.stat().st_size, int(path.stat().st_mtime))
            if stat.length < SMALL_FILE or not stat.mtime or have != (stat.length, stat.mtime):
                path.parent.mkdir(parents=True, exist_ok=True)
                with files.replacing(path) as partial:
                    source.copy(partial, overwrite=True)
                    os.utime(partial, (stat.mtime, stat.mtime))
            _synced[path] = _stamp(path)


def push(copy: Path, nested: bool = True) -> None:
    """Uploads changed files. `config.json` goes last, so a partly uploaded model never loads."""
    if not _is_copy(copy):
        return
    with _pushing, storage_errors(copy):
        paths = [path for _, path in _files_in(copy, nested)]
        for path in sorted(paths, key=lambda path: path.name == "config.json"):
            if _synced.get(path) != (stamp := _stamp(path)):
                epath.Path(path).copy(remote_path(path), overwrite=True)
                _synced[path] = stamp


def has_unpushed(copy: Path) -> bool:
    paths = (path for _, path in _files_in(copy, nested=True))
    return _is_copy(copy) and any(_synced.get(path) != _stamp(path) for path in paths)


@contextlib.contextmanager
def kept_in_sync(copy: Path, confirm: Callable[[], None]) -> Iterator[None]:
    """Keeps the bucket in sync with the copy while the block runs. Every host must enter it.

    The primary host pushes changes every few seconds, and once more when the block ends, even by an
    exception. `confirm` raises if this job no longer owns the folder.
    """
    if not _is_copy(copy):
        yield
        return
    ended = threading.Event()

    def push_if_allowed() -> None:
        with contextlib.suppress(UsageError, FileNotFoundError):  # a partial file may be renamed
            if hosts.is_primary() and has_unpushed(copy):
                confirm()
                push_or_warn(copy)

    def push_periodically() -> None:
        took = 0.0  # a large file that keeps growing must not keep the network busy
        while not ended.wait(max(SECONDS_BETWEEN_PUSHES, 4 * took)):
            began = time.monotonic()
            push_if_allowed()
            took = time.monotonic() - began

    (pusher := threading.Thread(target=push_periodically, daemon=True)).start()
    try:
        try:
            yield
        finally:
            ended.set()
            pusher.join()
    except BaseException:
        push_if_allowed()
        raise
    with hosts.together():
        if hosts.is_primary():
            confirm()
            push(copy)


def push_or_warn(copy: Path) -> None:
    """Pushes, or warns: a transient fault must not end a job or lose a checkpoint."""
    try:
        push(copy)
    except UsageError as error:
        log.warning("WARNING: %s", error)


def is_nonempty(copy: Path) -> bool:
    with storage_errors(copy):
        home = remote_path(copy)
        return home.exists() and (not home.is_dir() or any(home.iterdir()))


def drop_copies(user: str) -> None:
    shutil.rmtree(_copies() / user, ignore_errors=True)


def _copies() -> Path:
    return files.cache_folder().resolve() / "buckets"


def _is_copy(path: Path) -> bool:
    return path.is_relative_to(_copies())


def _files_in(place: Any, nested: bool, in_run: bool = False) -> Iterator[tuple[Path, Any]]:
    """Yields each file with its path relative to `place`, which may itself be a file."""
    if not place.is_dir():
        yield from [(Path(), place)] * place.exists()
        return
    inside = sorted(place.iterdir())
    in_run |= any(path.name == "config.yaml" for path in inside)
    for path in (path for path in inside if not (in_run and NOT_COPIED.fullmatch(path.name))):
        if not path.is_dir():
            yield from [(Path(path.name), path)] * (not TEMPORARY.fullmatch(path.name))
        elif nested:
            yield from (
                (path.name / name, inner) for name, inner in _files_in(path, nested, in_run)
            )


def _stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns


@contextlib.contextmanager
def storage_errors(copy: Path) -> Iterator[None]:
    """Turns a storage error into a `UsageError` that names the bucket."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # each storage backend has different exception types
        raise UsageError(f"cannot reach {display_path(copy)}: {first_line(error)}") from None
