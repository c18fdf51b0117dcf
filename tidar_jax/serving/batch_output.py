"""A batch's output file. A note beside it says which job it is for, so that a job can resume."""

import contextlib
import fcntl
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tidar_jax import files
from tidar_jax.errors import UsageError
from tidar_jax.serving import batch_migration
from tidar_jax.serving.batch_formats import Format
from tidar_jax.serving.batch_input import BatchInput, InputRow
from tidar_jax.serving.openai_requests import Json

FORMAT_VERSION = 2
ADVICE = "delete it or give another --output"


@dataclass
class Output:
    path: Path
    file: BinaryIO
    format: Format
    rows: int = 0
    errors: int = 0

    def resume(self, rows: Iterator[InputRow]) -> None:
        """Counts the file's rows, which must be the input's first. Drops one that a kill cut."""
        header = self.format.header
        self.file.seek(0)
        if not header.startswith(found := self.file.read(len(header))):
            raise UsageError(f"{self.path} does not begin with this job's header; {ADVICE}")
        size = len(found)
        for record, is_whole in self.format.records(self.file):
            where, row = f"{self.path} row {self.rows + 1}", next(rows, None)
            if row is None or not self.format.is_for(record, row):
                raise UsageError(f"{where} is not the input's next row; give another output")
            if is_whole:
                self.errors += self.format.has_error(record, row, where)
                self.rows, size = self.rows + 1, size + len(record)
        self.file.truncate(size)
        self.file.write(header[len(found) :])

    def append(self, row: InputRow, reply: Json) -> None:
        self.file.write(self.format.encode(row, reply))
        self.file.flush()
        self.rows, self.errors = self.rows + 1, self.errors + (reply.get("error") is not None)


def check(source: Path, path: Path, job: Json) -> Json:
    """Refuses a file that holds anything but this job's results. Returns the job's note.

    Before the model is loaded, `job` has no "checkpoint" to compare. A note's "implied" flags hold
    where the command does not give them.
    """
    if not source.is_file():
        raise UsageError(f"there is no input file at {source}")
    if path.exists() and (not path.is_file() or path.samefile(source)):
        raise UsageError(f"{path} cannot be the output; give a file of its own")
    with source.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    note, saved = {"format_version": FORMAT_VERSION, "input": digest, **job}, _saved_note(path)
    if not _has_rows(path, saved):
        return note
    if not saved:
        raise UsageError(f"{path} exists and is no job's output; {ADVICE}")
    if saved["format_version"] == 1 and saved["input"] == digest:
        saved = batch_migration.upgraded_note(saved, source, path)
    if implied := saved.get("implied"):
        note = implied | note | {"implied": implied}
    given = {"checkpoint": saved.get("checkpoint")} | note
    changed = [k for k in saved | given if saved.get(k) != given.get(k) and k != "format_version"]
    if changed:
        raise UsageError(f"{path} holds the results for another {changed[0]}; {ADVICE}")
    return note


@contextlib.contextmanager
def opened(source: BatchInput, path: Path, job: Json, output_format: Format) -> Iterator[Output]:
    """The output, for this job alone, at the end of its last whole row."""
    check(source.path, path, job)
    with files.writing(path), path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another job is writing {path}") from None
        note = check(source.path, path, job)
        if _has_rows(path, saved := _saved_note(path)) and saved["format_version"] == 1:
            batch_migration.rewrite(source, path, file, output_format)
        files.write_json(_note_of(path), note)
        output = Output(path, file, output_format)
        output.resume(source.rows())
        yield output


def _has_rows(path: Path, saved: Json) -> bool:
    is_migrating = saved.get("format_version") == 1 and batch_migration.has_begun(path)
    return is_migrating or (path.exists() and path.stat().st_size > 0)


def _saved_note(path: Path) -> Json:
    saved = files.read_json(_note_of(path), optional=True)
    if _note_of(path).exists():
        if "input" not in saved:
            raise UsageError(f"{_note_of(path)} is no job's note; give another output")
        if saved.get("format_version") != 1:
            files.check_version(saved.get("format_version"), FORMAT_VERSION, _note_of(path))
    return saved


def _note_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.job")
