"""Reads a CSV or TSV file with a header, as spreadsheets save it and as people type it, or a
JSON array of rows."""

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
"""A row's keys and values, or why it has none."""
DELIMITERS = {".csv": ",;\t", ".tsv": "\t"}
"""Where the comma is the decimal mark, a spreadsheet saves CSV with semicolons."""
LONGEST_CELL, FIRST_BYTES = 1 << 26, 1 << 12
MOST_HEADER_LINES = 100
QUOTING = "a cell that holds a quotation mark goes between two, with its own doubled"
NOT_TEXT = re.compile("[\0\udc80-\udcff]")
"""What UTF-16 and bad bytes leave in a line that is read as UTF-8."""


class HeaderError(UsageError):
    pass


class Header(NamedTuple):
    names: list[str]
    delimiter: str = ","
    spaced: bool = False
    """A space follows each delimiter, as it may in a table that was typed."""
    last_line: int = 0


def read(
    file: Iterable[str], path: Path, delimiters: str, wanted: Sequence[str]
) -> Iterator[tuple[int, Fields]]:
    """The rows that are not blank, by their first line's number. The header has a `wanted` name."""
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
            if number + reader.line_num > start:  # it has swallowed other rows
                raise UsageError(f"{path} {problem}") from None
            yield start, UsageError(problem)


def read_header(lines: Iterator[str], path: Path, delimiters: str, wanted: Sequence[str]) -> Header:
    """Takes the lines up to the header's end. An empty file has no names."""
    number, first = 0, ""
    while not first.strip(" ,;\t\n") or first.lower().startswith("sep="):  # which Excel reads
        if (line := next(lines, None)) is None:
            return Header([])
        number, first = number + 1, line.removeprefix(BOM)
    while _ends_in_a_cell(first, delimiters) and (line := next(lines, None)):
        number, first = number + 1, first + line
    check_text(first, str(path))
    csv.field_size_limit(LONGEST_CELL)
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
    """Where the array begins, if these are the first bytes of a JSON array."""
    start = head.removeprefix(BOM.encode()).lstrip()
    return len(head) - len(start) if start.startswith(b"[") else None


def read_array(file: Any, path: Path, text_key: str) -> Iterator[tuple[int, Fields]]:
    """The rows of the JSON array that begins here, from 1. A string is a row of one `text_key`."""
    try:
        for number, item in enumerate(ijson.items(file, "item"), 1):
            if isinstance(item, dict):  # ijson's own floats come with an error for a long integer
                yield number, json.loads(json.dumps(item, default=float))
            elif isinstance(item, str):
                yield number, {text_key: item}
            else:
                yield number, UsageError(f"row {number} is not a JSON object")
    except (ijson.JSONError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not a valid JSON array: {first_line(error)}") from None


def _ends_in_a_cell(header: str, delimiters: str) -> bool:
    """A quoted name may hold a few line breaks."""
    opened = re.search(f'(^|[{delimiters}]) ?"[^"]*\\Z', header.replace('""', ""))
    return bool(opened) and header.count('"') % 2 == 1 and header.count("\n") < MOST_HEADER_LINES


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
