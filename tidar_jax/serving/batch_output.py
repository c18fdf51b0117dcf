"""A batch's output file. A note beside it says which job it is for, so that a job can resume."""

import contextlib
import fcntl
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tidar_jax import files
from tidar_jax.errors import UsageError

FORMAT_VERSION = 1


@dataclass
class Output:
    file: Any
    rows: int = 0
    errors: int = 0

    def append(self, row: dict[str, Any]) -> None:
        self.file.write(json.dumps(row).encode() + b"\n")
        self.file.flush()
        self.count(row)

    def count(self, row: dict[str, Any]) -> None:
        self.rows, self.errors = self.rows + 1, self.errors + ("error" in row)


def check(source: Path, path: Path, job: dict[str, Any]) -> dict[str, Any]:
    """Refuses a file that holds anything but this job's results. Returns the job's note."""
    if not source.is_file():
        raise UsageError(f"there is no input file at {source}")
    if path.exists() and (not path.is_file() or path.samefile(source)):
        raise UsageError(f"{path} cannot be the output; give a file of its own")
    with source.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    note = {"format_version": FORMAT_VERSION, "input": digest, **job}
    if path.exists() and path.stat().st_size:
        if not (saved := files.read_json(_note_of(path), optional=True)):
            raise UsageError(f"{path} exists and is no job's output; delete it or give another")
        files.check_version(saved.get("format_version"), FORMAT_VERSION, _note_of(path))
        if changed := [key for key in saved | note if saved.get(key) != note.get(key)]:
            raise UsageError(
                f"{path} holds the results for another {changed[0]}; delete it or give another"
            )
    return note


@contextlib.contextmanager
def opened(source: Path, path: Path, job: dict[str, Any]) -> Iterator[Output]:
    """The output with its whole rows counted, less a last one that a kill cut short."""
    check(source, path, job)
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another job is writing {path}") from None
        files.write_json(_note_of(path), check(source, path, job))
        output, size = Output(file), 0
        file.seek(0)
        for line in file:
            if line.endswith(b"\n"):
                where = f"{path} line {output.rows + 1}"
                output.count(files.parse_object(line.decode(errors="replace"), where))
                size += len(line)
        file.truncate(size)
        yield output


def _note_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.job")
