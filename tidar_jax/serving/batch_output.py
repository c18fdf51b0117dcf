"""A batch's output file. A `.job` record beside it identifies the job, so that it can resume."""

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
from tidar_jax.serving.apis.fields import Json
from tidar_jax.serving.batch_formats import Format
from tidar_jax.serving.batch_input import BatchInput, InputRow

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
        """Counts the existing rows, which must match the input's. Drops a truncated last row."""
        header = self.format.header
        self.file.seek(0)
        if not header.startswith(found := self.file.read(len(header))):
            raise UsageError(f"{self.path} does not begin with this job's header; {ADVICE}")
        size = len(found)
        for stored_row, is_whole in self.format.records(self.file):
            where, row = f"{self.path} row {self.rows + 1}", next(rows, None)
            if row is None or not self.format.is_for(stored_row, row):
                raise UsageError(f"{where} is not the input's next row; give another output")
            if is_whole:
                self.errors += self.format.has_error(stored_row, row, where)
                self.rows, size = self.rows + 1, size + len(stored_row)
        self.file.truncate(size)
        self.file.write(header[len(found) :])

    def append(self, row: InputRow, reply: Json) -> None:
        self.file.write(self.format.encode(row, reply))
        self.file.flush()
        self.rows, self.errors = self.rows + 1, self.errors + (reply.get("error") is not None)


def check(source: Path, path: Path, job: Json) -> Json:
    """Returns the job record, and rejects an output that holds anything but this job's results.

    Before the model is loaded, `job` has no "checkpoint" to compare. The record's "implied" flags
    apply unless the command overrides them.
    """
    if not source.is_file():
        raise UsageError(f"there is no input file at {source}")
    if path.exists() and (not path.is_file() or path.samefile(source)):
        raise UsageError(f"{path} cannot be the output; give a separate, regular file")
    with source.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    record, saved = {"format_version": FORMAT_VERSION, "input": digest, **job}, _saved_record(path)
    if not _has_rows(path, saved):
        return record
    if not saved:
        raise UsageError(f"{path} exists and is not the output of a batch job; {ADVICE}")
    if saved["format_version"] == 1 and saved["input"] == digest:
        saved = batch_migration.upgraded_record(saved, source, path)
    if implied := saved.get("implied"):
        record = implied | record | {"implied": implied}
    given = {"checkpoint": saved.get("checkpoint")} | record
    changed = [k for k in saved | given if saved.get(k) != given.get(k) and k != "format_version"]
    if changed:
        raise UsageError(f"{path} holds the results for another {changed[0]}; {ADVICE}")
    return record


@contextlib.contextmanager
def opened(source: BatchInput, path: Path, job: Json, output_format: Format) -> Iterator[Output]:
    """Opens and locks the output, positioned after its last complete row."""
    check(source.path, path, job)
    with files.writing(path), path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another job is writing {path}") from None
        record = check(source.path, path, job)
        if _has_rows(path, saved := _saved_record(path)) and saved["format_version"] == 1:
            batch_migration.rewrite(source, path, file, output_format)
        files.write_json(_record_path(path), record)
        output = Output(path, file, output_format)
        output.resume(source.rows())
        yield output


def _has_rows(path: Path, saved: Json) -> bool:
    is_migrating = saved.get("format_version") == 1 and batch_migration.has_begun(path)
    return is_migrating or (path.exists() and path.stat().st_size > 0)


def _saved_record(path: Path) -> Json:
    saved = files.read_json(_record_path(path), optional=True)
    if _record_path(path).exists():
        if "input" not in saved:
            raise UsageError(f"{_record_path(path)} is not a job record; give another output")
        if saved.get("format_version") != 1:
            files.check_version(saved.get("format_version"), FORMAT_VERSION, _record_path(path))
    return saved


def _record_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.job")
