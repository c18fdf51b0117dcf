"""Reads rows from a JSON array, or from a CSV or TSV file with a header, whether it was saved by a
spreadsheet or typed by hand."""

import contextlib
import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ijson

from tidar_jax.errors import UsageError, first_line
from tidar_jax.files import BOM

Fields = dict[str, Any] | UsageError
"""A row's keys and values, or the error that prevented reading it."""
DELIMITERS = {".csv": ",;\t", ".tsv": "\t"}
"""In locales with a decimal comma, spreadsheets save CSV with semicolons."""
MAX_CELL_LEN, FIRST_BYTES = 1 << 26, 1 << 12
MAX_HEADER_LINES = 100
QUOTING = (
    "put a cell that contains a quotation mark in quotation marks, and double the ones inside it"
)
NOT_TEXT = re.compile("[\0\udc80-\udcff]")
"""The characters that UTF-16 or invalid bytes produce in a line that is read as UTF-8."""


class HeaderError(UsageError):
    pass


class Header(NamedTuple):
    names: list[str]
    delimiter: str = ","
    spaced: bool = False
    """Whether a space follows each delimiter, as is common in hand-typed tables."""
    last_line: int = 0


def read(
    file: Iterable[str], path: Path, delimiters: str, wanted: Sequence[str]
) -> Iterator[tuple[int, Fields]]:
    """Yields non-blank rows with their line numbers. The header must have a `wanted` column."""
    lines = (line.removeprefix(BOM) for line in file)
    header, delimiter, spaced, number = read_header(lines, path, delimiters, wanted)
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
            if number + reader.line_num > start:  # the open quote has consumed later rows
                raise UsageError(f"{path} {problem}") from None
            yield start, UsageError(problem)


def read_header(lines: Iterator[str], path: Path, delimiters: str, wanted: Sequence[str]) -> Header:
    """Consumes the lines up to the end of the header. An empty file gives no column names."""
    number, first = 0, ""
    while not first.strip(" ,;\t\n") or first.lower().startswith("sep="):  # a hint for Excel
        if (line := next(lines, None)) is None:
            return Header([])
        number, first = number + 1, line.removeprefix(BOM)
    while _ends_in_a_cell(first, delimiters) and (line := next(lines, None)):
        number, first = number + 1, first + line
    check_text(first, str(path))
    csv.field_size_limit(MAX_CELL_LEN)
    for delimiter in delimiters:
        with contextlib.suppress(csv.Error):
            [cells] = csv.reader([first], delimiter=delimiter, skipinitialspace=True)
            names = [cell.strip() or f"column {at}" for at, cell in enumerate(cells, 1)]
            lower = [name.lower() for name in names]
            if set(lower) & set(map(str.lower, wanted)):
                if twice := [name for name, count in Counter(lower).items() if count > 1]:
                    raise UsageError(f"{path} has two columns named {twice[0]!r}")
                spaced = f"{delimiter} " in re.sub('"[^"]*"', "quoted", first)
                return Header(names, delimiter, spaced, number)
    raise HeaderError(
        f"{path} needs a header with a column named {' or '.join(wanted)}, and its first row is "
        f"{first.strip()[:80]!r}{', split at tabs alone' if len(delimiters) == 1 else ''}; "
        "a file of plain text may end in .txt"
    )


def array_start(head: bytes) -> int | None:
    """The offset at which the array begins, if `head` is the start of a JSON array."""
    start = head.removeprefix(BOM.encode()).lstrip()
    return len(head) - len(start) if start.startswith(b"[") else None


def read_array(file: Any, path: Path, text_key: str) -> Iterator[tuple[int, Fields]]:
    """Yields a JSON array's rows, numbered from 1. A string item becomes `{text_key: item}`."""
    try:
        for number, item in enumerate(ijson.items(file, "item"), 1):
            if isinstance(item, dict):  # ijson's `use_float` option fails on very long integers
                yield number, json.loads(json.dumps(item, default=float))
            elif isinstance(item, str):
                yield number, {text_key: item}
            else:
                yield number, UsageError(f"row {number} is not a JSON object")
    except (ijson.JSONError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not a valid JSON array: {first_line(error)}") from None


def _ends_in_a_cell(header: str, delimiters: str) -> bool:
    """Whether the header ends inside a quoted column name, which may contain a few line breaks."""
    opened = re.search(f'(^|[{delimiters}]) ?"[^"]*\\Z', header.replace('""', ""))
    return bool(opened) and header.count('"') % 2 == 1 and header.count("\n") < MAX_HEADER_LINES


def _cells(header: list[str], cells: list[str], where: str) -> Fields:
    try:
        check_text("".join(cells), where)
        if any(cell.strip() for cell in cells[len(header) :]):
            raise UsageError(f"{where} has more cells than the header; quote a cell with a comma")
    except UsageError as error:
        return error
    return dict(zip(header, itertools.chain(cells, itertools.repeat("")), strict=False))


def check_text(text: str, where: str) -> None:
    if NOT_TEXT.search(text):
        raise UsageError(f"{where} is not UTF-8 text")
