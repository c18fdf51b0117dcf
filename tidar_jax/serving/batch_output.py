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
ADVICE = "delete it or give another --output"


@dataclass
class Output:
    path: Path
    file: Any
    rows: int = 0
    errors: int = 0

    def resume(self, ids: Iterator[Any]) -> None:
        """Counts the rows, which must have the input's first `ids`. Drops one that a kill cut."""
        size, starts = self.file.seek(0), map(_row_start, ids)
        for line in self.file:
            where, expected = f"{self.path} line {self.rows + 1}", next(starts, None)
            if expected is None or line[: len(expected)] != expected[: len(line)]:
                raise UsageError(f"{where} is not the input's next row; give another output")
            if line.endswith(b"\n"):
                self.count(files.parse_object(line.decode(errors="replace"), where))
                size += len(line)
        self.file.truncate(size)

    def append(self, row: dict[str, Any]) -> None:
        self.file.write(json.dumps(row).encode() + b"\n")
        self.file.flush()
        self.count(row)

    def count(self, row: dict[str, Any]) -> None:
        self.rows, self.errors = self.rows + 1, self.errors + (row.get("error") is not None)


def check(source: Path, path: Path, job: dict[str, Any]) -> dict[str, Any]:
    """Refuses a file that holds anything but this job's results. Returns the job's note.

    Before the model is loaded, `job` has no "checkpoint" to compare.
    """
    if not source.is_file():
        raise UsageError(f"there is no input file at {source}")
    if path.exists() and (not path.is_file() or path.samefile(source)):
        raise UsageError(f"{path} cannot be the output; give a file of its own")
    with source.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    note = {"format_version": FORMAT_VERSION, "input": digest, **job}
    saved = files.read_json(_note_of(path), optional=True)
    if _note_of(path).exists():
        if "input" not in saved:
            raise UsageError(f"{_note_of(path)} is no job's note; give another output")
        files.check_version(saved.get("format_version"), FORMAT_VERSION, _note_of(path))
    if path.exists() and path.stat().st_size:
        if not saved:
            raise UsageError(f"{path} exists and is no job's output; {ADVICE}")
        given = {"checkpoint": saved.get("checkpoint")} | note
        if changed := [key for key in saved | given if saved.get(key) != given.get(key)]:
            raise UsageError(f"{path} holds the results for another {changed[0]}; {ADVICE}")
    return note


@contextlib.contextmanager
def opened(source: Path, path: Path, job: dict[str, Any]) -> Iterator[Output]:
    """The output, for this job alone."""
    check(source, path, job)
    with files.writing(path), path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another job is writing {path}") from None
        files.write_json(_note_of(path), check(source, path, job))
        yield Output(path, file)


def _row_start(row_id: Any) -> bytes:
    return json.dumps({"id": row_id}).encode()[:-1] + b","


def _note_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.job")
