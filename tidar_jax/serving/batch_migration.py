"""Upgrades a batch job from format version 1, once, when it is resumed.

Version 1 wrote JSONL whatever the file name, omitted the input's prompt and options, and overwrote
any column named like a reply field. It also treated every table column named like an option as that
option.
"""

import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tidar_jax import files
from tidar_jax.serving.apis.fields import Json
from tidar_jax.serving.batch_formats import Format
from tidar_jax.serving.batch_input import OPTION_NAMES, BatchInput, InputRow

log = logging.getLogger(__name__)
OVERWRITTEN = ("text", "token_ids", "finish_reason", "steps", "error")


def upgraded_record(record: Json, source: Path, path: Path) -> Json:
    """Upgrades the job record, so that the remaining rows use the same option columns as before."""
    record, table = (
        {key: value for key, value in record.items() if key != "cache"},
        BatchInput(source),
    )
    columns = sorted({name.lower() for name in table.header()}.intersection(OPTION_NAMES))
    if columns and any(_finished_rows(table, path)):
        implied = {"option_columns": columns}
        record |= implied | {"implied": implied}
    return record


def rewrite(source: BatchInput, path: Path, file: BinaryIO, output_format: Format) -> None:
    """Rewrites the output, joining each finished reply with its input row.

    The old file is kept as a backup, and is read again if the rewrite is interrupted.
    """
    if not (backup := _backup_path(path)).exists():
        with files.replacing(backup) as partial:
            shutil.copyfile(path, partial)
    count = 0
    file.truncate(0)
    file.write(output_format.header)
    for row, old in _finished_rows(source, path):
        reply_fields = ("response", "error") if row.is_openai else OVERWRITTEN
        passed_through = {key for key in row.fields if old.get(key) == row.fields[key]} - {
            *reply_fields
        }
        reply = {key: old[key] for key in old if key not in passed_through and key != "id"}
        file.write(output_format.encode(row, reply))
        count += 1
    file.flush()
    log.warning(
        "An earlier release began %s, and its file is kept as %s. %d finished rows match the "
        "current input, and are rewritten with all of their columns",
        *(path, backup, count),
    )


def _finished_rows(source: BatchInput, path: Path) -> Iterator[tuple[InputRow, Json]]:
    """Yields the finished rows that match the input.

    There are none if the old release wrongly read each line as a row, as it did for JSON arrays
    and, in the first release, for tables.
    """
    with (backup if (backup := _backup_path(path)).exists() else path).open("rb") as lines:
        for number, (row, line) in enumerate(zip(source.rows(), lines, strict=False), 1):
            if source.is_array or not line.endswith(b"\n"):
                return
            if (old := files.parse_object(line, f"{path} line {number}")).get("id") != row.id:
                return
            yield row, old


def has_begun(path: Path) -> bool:
    return _backup_path(path).exists()


def _backup_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.before-upgrade")
