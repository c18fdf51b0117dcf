"""Reads a batch file's rows: JSONL, a table with a header, or a prompt on each line."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from tidar_jax import files
from tidar_jax.errors import UsageError

Fields = dict[str, Any] | UsageError
"""A row's keys and values, or why it has none."""
PROMPT_KEYS = ("prompt", "messages")
DELIMITERS = {".csv": ",;\t", ".tsv": "\t"}
"""Where the comma is the decimal mark, a spreadsheet saves CSV with semicolons."""
LONGEST_CELL = 1 << 26
QUOTING = "a cell that holds a quotation mark goes between two, with its own doubled"
BOM = "\ufeff"  # files that were joined have one in the middle
NOT_TEXT = re.compile("[\0\udc80-\udcff]")
"""What UTF-16 and bad bytes leave in a line that is read as UTF-8."""


def is_table(path: Path) -> bool:
    return path.suffix.lower() in DELIMITERS


def read_rows(path: Path) -> Iterator[tuple[int, Fields]]:
    """Those that are not blank, by their first line's number. A bad byte spoils only its own."""
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        yield from _table(path, file) if is_table(path) else _lines(path, file)


def _lines(path: Path, file: TextIO) -> Iterator[tuple[int, Fields]]:
    is_jsonl = path.suffix.lower() in files.JSONL
    for number, line in enumerate(file, 1):
        if (text := line.removeprefix(BOM).removesuffix("\n")).strip():
            fields: Fields
            try:
                _check_text(text, f"line {number}")
                fields = files.parse_row(text, f"line {number}") if is_jsonl else {"prompt": text}
            except UsageError as error:
                fields = error
            yield number, fields


def _table(path: Path, file: TextIO) -> Iterator[tuple[int, Fields]]:
    lines, number, first = (line.removeprefix(BOM) for line in file), 0, ""
    while not first.strip(" ,;\t\n") or first.lower().startswith("sep="):  # which Excel reads
        number, first = number + 1, next(lines, "")
        if not first:
            return
    delimiter, header = _header(path, first)
    csv.field_size_limit(LONGEST_CELL)
    spaced = f"{delimiter} " in first  # as a table that was typed may be
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        start = number + reader.line_num + 1
        try:
            if (cells := next(reader, None)) is None:
                return
            if any(cell.strip() for cell in cells):
                yield start, _cells(header, cells, f"line {start}")
        except csv.Error as error:
            problem = f"line {start} is badly quoted ({error}); {QUOTING}"
            if number + reader.line_num > start:  # it has swallowed other rows
                raise UsageError(f"{path} {problem}") from None
            yield start, UsageError(problem)


def _header(path: Path, line: str) -> tuple[str, list[str]]:
    _check_text(line, str(path))
    for delimiter in DELIMITERS[path.suffix.lower()]:
        with contextlib.suppress(csv.Error):
            [cells] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            names = [cell.strip() or f"column {at}" for at, cell in enumerate(cells, 1)]
            lower = [name.lower() for name in names]
            if set(lower) & set(PROMPT_KEYS):
                if twice := [name for name in lower if lower.count(name) > 1]:
                    raise UsageError(f"{path} has two columns named {twice[0]!r}")
                return delimiter, names
    raise UsageError(
        f"{path} needs a header with a column named prompt or messages; "
        "a file with a prompt on each line may end in .txt"
    )


def _cells(header: list[str], cells: list[str], where: str) -> Fields:
    try:
        _check_text("".join(cells), where)
        if any(cell.strip() for cell in cells[len(header) :]):
            raise UsageError(f"{where} has more cells than the header; quote a cell with a comma")
    except UsageError as error:
        return error
    return dict(zip(header, itertools.chain(cells, itertools.repeat("")), strict=False))


def _check_text(text: str, where: str) -> None:
    if NOT_TEXT.search(text):
        raise UsageError(f"{where} is not UTF-8 text")
