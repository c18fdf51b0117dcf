"""Brings a batch job of format version 1 up to date, once, when it is resumed.

Version 1 wrote JSONL under any name, left out the input's prompt and options, and wrote over any
column that had the name of a field of ours. Every table column with an option's name was an option.
"""

import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tidar_jax import files
from tidar_jax.serving.batch_formats import Format
from tidar_jax.serving.batch_input import OPTION_NAMES, BatchInput, InputRow
from tidar_jax.serving.openai_requests import Json

log = logging.getLogger(__name__)
WRITTEN_OVER = ("text", "token_ids", "finish_reason", "steps", "error")


def upgraded_note(note: Json, source: Path, path: Path) -> Json:
    """The rest of a table is decoded with the same option columns as its finished rows were."""
    note, table = {key: value for key, value in note.items() if key != "cache"}, BatchInput(source)
    columns = sorted({name.lower() for name in table.header()}.intersection(OPTION_NAMES))
    if columns and any(_finished_rows(table, path)):
        implied = {"option_columns": columns}
        note |= implied | {"implied": implied}
    return note


def rewrite(source: BatchInput, path: Path, file: BinaryIO, output_format: Format) -> None:
    """Joins each finished reply with its input row. The old file is kept, and is read again if
    this is cut short."""
    if not (kept := _kept_copy(path)).exists():
        with files.replacing(kept) as partial:
            shutil.copyfile(path, partial)
    count = 0
    file.truncate(0)
    file.write(output_format.header)
    for row, old in _finished_rows(source, path):
        ours = ("response", "error") if row.is_openai else WRITTEN_OVER
        passed_through = {key for key in row.fields if old.get(key) == row.fields[key]} - {*ours}
        reply = {key: old[key] for key in old if key not in passed_through and key != "id"}
        file.write(output_format.encode(row, reply))
        count += 1
    file.flush()
    log.warning(
        "An earlier release began %s, and its file is kept as %s. %d finished rows were for the "
        "input as it reads now, and are rewritten with all of their columns",
        *(path, kept, count),
    )


def _finished_rows(source: BatchInput, path: Path) -> Iterator[tuple[InputRow, Json]]:
    """None where each line was taken for a row: of an array, or of a table in the first release."""
    with (kept if (kept := _kept_copy(path)).exists() else path).open("rb") as lines:
        for number, (row, line) in enumerate(zip(source.rows(), lines, strict=False), 1):
            if source.is_array or not line.endswith(b"\n"):
                return
            if (old := files.parse_object(line, f"{path} line {number}")).get("id") != row.id:
                return
            yield row, old


def has_begun(path: Path) -> bool:
    return _kept_copy(path).exists()


def _kept_copy(path: Path) -> Path:
    return path.with_name(f"{path.name}.before-upgrade")
