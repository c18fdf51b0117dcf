"""An item on the disk: the paths that belong to it, and nothing else. No link is ever followed."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tidar_jax.errors import UsageError


@dataclass(frozen=True)
class Item:
    name: str
    description: str
    folder: Path
    """It holds all of the paths, and goes with them if that leaves it empty."""
    paths: Sequence[Path]
    """Files, links, and folders that are wholly ours."""
    locks: Sequence[Path] = ()
    """It is in use while another process holds one of these."""
    waits_for_teaching: bool = False
    """Whether a teaching run may be reading it, without a lock of its own."""

    @property
    def size(self) -> int:
        return sum(status.st_size for _, status in files_under(self.paths))

    def delete(self) -> None:
        for path, _ in list(files_under(self.paths)):
            path.unlink(missing_ok=True)
        folders = {self.folder}
        for path in self.paths:
            folders |= {
                *_folders_under(path),
                *(p for p in path.parents if self.folder in p.parents),
            }
        for folder in sorted(folders, reverse=True):
            with contextlib.suppress(OSError):  # it holds something that is not ours
                folder.rmdir()


def children(folder: Path) -> list[Path]:
    """A link has none, and neither has a folder that is missing or closed to this user."""
    try:
        return [] if folder.is_symlink() else sorted(folder.iterdir())
    except OSError:
        return []


def files_under(paths: Iterable[Path]) -> Iterator[tuple[Path, os.stat_result]]:
    """Yields the files and the links among these paths, and within them."""
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISDIR((status := path.lstat()).st_mode):
                yield from files_under(children(path))
            else:
                yield path, status


def _folders_under(path: Path) -> Iterator[Path]:
    if path.is_dir() and not path.is_symlink():
        yield path
        for child in children(path):
            yield from _folders_under(child)


@contextlib.contextmanager
def holding(locks: Iterable[Path], refusal: str) -> Iterator[None]:
    """Takes those of these file locks that exist, or raises `refusal` if a job holds one."""
    with contextlib.ExitStack() as held:
        for lock in dict.fromkeys(locks):
            try:
                fcntl.flock(held.enter_context(lock.open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except FileNotFoundError:
                continue
            except BlockingIOError:
                raise UsageError(refusal) from None
        yield
