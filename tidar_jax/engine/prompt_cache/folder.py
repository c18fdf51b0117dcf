"""The prompt cache's files. Several threads and processes may use one folder at once.

    DIR/tidar-prompt-cache/NAME.kv    a header, and then one unit's arrays
                           salt       random bytes for the callers' keys
                           size       the bytes that all the files take
                           partial    the file that is being written
                           lock       held for each write

A name ends with its own checksum, so no other program's file is mistaken for ours. A file's
modification time is when it was last used.
"""

import contextlib
import hashlib
import os
import re
import secrets
import stat
import struct
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import xxhash

from tidar_jax import files
from tidar_jax.errors import UsageError

FORMAT_VERSION, MAGIC, SUBFOLDER = 1, b"tidar-kv", "tidar-prompt-cache"
HEADER = struct.Struct("<8sIQ")
"""`MAGIC`, the format version, and the XXH3 checksum of the file's name and its arrays."""
NAME = re.compile(r"([0-9a-f]{48})([0-9a-f]{8})\.kv")
SALT, SIZE, PARTIAL, LOCK = BOOKKEEPING = ("salt", "size", "partial", "lock")
SALT_BYTES, BLOCK_BYTES, LOCK_WAIT_SECONDS = 32, 4096, 5
FILL_AFTER_EVICTION = 0.9
"""Eviction lists the whole folder, so it makes room for many files at once."""


class PromptFolder:
    def __init__(self, parent: Path, max_bytes: int) -> None:
        self.path, self._max_bytes = parent / SUBFOLDER, max_bytes - len(BOOKKEEPING) * BLOCK_BYTES
        self._salt: bytes | None = None
        self._is_counted = False
        """Whether this process has listed the folder. Until then it does not trust `size`."""
        self._evicted_until_ns = 0

    def create(self) -> None:
        """Makes the folder if it is missing, and closes it to other users."""
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        status = self.path.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
            raise PermissionError(f"{self.path} is a link, or belongs to another user")
        if stat.S_IMODE(status.st_mode) != 0o700:
            self.path.chmod(0o700)

    def salt(self) -> bytes:
        """If its file is lost, the old units can no longer be found, and in time are evicted."""
        if not (salt := self._salt or self._stored_salt()):
            with self._locked():
                if not (salt := self._stored_salt()):
                    self._replace(SALT, [salt := secrets.token_bytes(SALT_BYTES)])
        self._salt = salt
        return salt

    def has(self, name: str, size: int) -> bool:
        """Whether there is a file with `size` bytes of arrays. It may still be damaged."""
        return self._status(name, HEADER.size + size) is not None

    def read_into(self, name: str, buffer: Any) -> bool:
        """Fills the buffer with a unit's arrays. Returns False if the file is missing or damaged.
        A damaged one is deleted, so that it is written again."""
        try:
            with open(self.path / name, "rb", opener=_open_privately) as file:
                header, count = file.read(HEADER.size), file.readinto(buffer)
            if count == len(buffer) and header == _header(name, [buffer]):
                return True
            (self.path / name).unlink()
        except OSError:
            pass
        return False

    def touch(self, name: str, size: int, used_ns: int) -> bool:
        """Notes when a unit was used. Returns False if the folder lacks it."""
        if not (status := self._status(name, HEADER.size + size)):
            return False
        if status.st_mtime_ns < used_ns:
            with contextlib.suppress(OSError):  # it was just evicted, or the disk is read-only
                os.utime(self.path / name, ns=(used_ns, used_ns))
        return True

    def write(self, name: str, arrays: Sequence[Any], used_ns: int) -> None:
        """Stores a unit, and evicts the least recently used ones to make room for it."""
        size = sum(map(len, arrays))
        needed = _on_disk(HEADER.size + size)
        if needed > self._max_bytes or self.touch(name, size, used_ns):
            return
        header = _header(name, arrays)
        with self._locked():
            if (total := self._stored_size()) is None or total + needed > self._max_bytes:
                total = self._make_room(needed)
            # The end of a text that is larger than the folder would be the next to be evicted.
            is_kept = used_ns > self._evicted_until_ns
            # The size comes first, so that a kill can only leave it too high.
            self._replace(SIZE, [b"%d" % (total + needed * is_kept)])
            if self._salt and not self._stored_salt():  # the folder was emptied meanwhile
                self._replace(SALT, [self._salt])
            if is_kept:
                self._replace(name, [header, *arrays], used_ns)

    def _make_room(self, needed: int) -> int:
        """Returns the bytes that the units take afterwards."""
        units = sorted(
            (s.st_mtime_ns, path, _on_disk(s.st_size)) for path, s in units_in(self.path)
        )
        total, self._is_counted = sum(size for _, _, size in units), True
        for used_ns, path, size in units if total + needed > self._max_bytes else ():
            path.unlink(missing_ok=True)
            total, self._evicted_until_ns = total - size, min(used_ns, time.time_ns())
            if total + needed <= FILL_AFTER_EVICTION * self._max_bytes:
                break
        return total

    def _stored_size(self) -> int | None:
        text = self._contents(SIZE)
        return int(text) if text.isdigit() and self._is_counted else None

    def _stored_salt(self) -> bytes | None:
        return salt if len(salt := self._contents(SALT)) == SALT_BYTES else None

    def _contents(self, name: str) -> bytes:
        try:
            with open(self.path / name, "rb", opener=_open_privately) as file:
                return file.read(2 * SALT_BYTES)
        except FileNotFoundError:
            return b""

    def _status(self, name: str, size: int) -> os.stat_result | None:
        try:
            status = (self.path / name).lstat()
        except OSError:
            return None
        return status if stat.S_ISREG(status.st_mode) and status.st_size == size else None

    def _replace(self, name: str, parts: Sequence[Any], used_ns: int | None = None) -> None:
        """It is not synced to the disk. The checksum shows what a power cut has damaged."""
        partial = self.path / PARTIAL
        partial.unlink(missing_ok=True)  # left by a kill
        try:
            with open(partial, "xb", opener=_open_privately) as file:
                file.writelines(parts)
            if used_ns:
                os.utime(partial, ns=(used_ns, used_ns))
            partial.replace(self.path / name)
        finally:
            partial.unlink(missing_ok=True)

    def _locked(self) -> Any:
        self.create()
        lock = filelock.FileLock(self.path / LOCK, mode=0o600)
        return lock.acquire(LOCK_WAIT_SECONDS, poll_interval=0.002)


def file_name(digest: bytes) -> str:
    return f"{(start := digest[:24].hex())}{zlib.crc32(start.encode()):08x}.kv"


def units_in(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """The units' files, of any model, caller and format version."""
    for path in folder.iterdir():
        if (found := NAME.fullmatch(path.name)) and path.name == file_name(bytes.fromhex(found[1])):
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISREG((status := path.lstat()).st_mode):
                    yield path, status


def register(folder: Path) -> None:
    """Notes where a prompt cache is, so that `tidar models` lists it."""
    record = _registry() / f"{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}.json"
    with contextlib.suppress(OSError, UsageError):
        record.parent.mkdir(parents=True, exist_ok=True)
        files.write_json(record, {"format_version": FORMAT_VERSION, "path": str(folder)})


def registered() -> Iterator[Path]:
    """The prompt caches that this user has used, and that still exist."""
    for record in sorted(_registry().glob("*.json")):
        with contextlib.suppress(OSError, UsageError):
            folder = Path(str(files.read_json(record).get("path")))
            if folder.name == SUBFOLDER and folder.is_dir() and not folder.is_symlink():
                yield folder


def _registry() -> Path:
    return files.data_folder() / "prompt-caches"


def _header(name: str, arrays: Sequence[Any]) -> bytes:
    checksum = xxhash.xxh3_64(name.encode())
    for array in arrays:
        checksum.update(array)
    return HEADER.pack(MAGIC, FORMAT_VERSION, checksum.intdigest())


def _on_disk(size: int) -> int:
    return size + -size % BLOCK_BYTES


def _open_privately(path: Any, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
