"""Writes a batch's output as JSONL or as a table. Each row is the input row plus the reply."""

import codecs
import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from tidar_jax import files, tables
from tidar_jax.errors import UsageError
from tidar_jax.serving.apis.fields import Json
from tidar_jax.serving.batch_input import MAX_COLUMNS, BatchInput, Contents, InputRow
from tidar_jax.serving.batch_template import as_text

REPLY_FIELDS = ("text", "finish_reason", "error", "reasoning", "steps", "token_ids")
OPENAI_FIELDS = ("response", "error")
OPTIONAL_FIELDS = {
    "tools": "tool_calls",
    "logprobs": "logprobs",
    "prompt_logprobs": "prompt_logprobs",
}
"""Maps each option to the output field that it adds."""
FORMULA_START = r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]"  # with the full-width forms
FORMULA = re.compile(rf"[\t\r]|{FORMULA_START}")
HARMLESS = re.compile(r"\s*[+-]([\d.,]+([eE][+-]?\d+)?%?)?\s*")
"""A signed number or a lone sign, which a spreadsheet does not run as a formula."""
INNER_FORMULA = re.compile(rf"[,;\t]{FORMULA_START}")
"""A spreadsheet may split an unquoted cell at any of the usual delimiters."""


def free_name(field: str, taken: Collection[str]) -> str:
    """The name for a reply field, prefixed with `reply_` if the input already uses it."""
    return free_name(f"reply_{field}", taken) if field in taken else field


class JsonLines:
    header = b""

    def __init__(self, from_table: bool) -> None:
        self._from_table = from_table

    def encode(self, row: InputRow, reply: Json) -> bytes:
        taken = set(row.fields)
        if not self._from_table:  # these request keys are replaced by their results
            taken -= {"logprobs", "prompt_logprobs"}.intersection(row.keys_read)
        reply_fields = {free_name(field, taken): value for field, value in reply.items()}
        return json.dumps({"id": row.id} | row.fields | reply_fields).encode() + b"\n"

    def records(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
        """Yields each record, and whether it is complete."""
        return ((line, line.endswith(b"\n")) for line in lines)

    def is_for(self, record: bytes, row: InputRow) -> bool:
        """Whether the record, which may be truncated, starts like the output for this row."""
        start = json.dumps({"id": row.fields.get("id", row.id)}).encode()[:-1] + b","
        return record[: len(start)] == start[: len(record)]

    def has_error(self, record: bytes, row: InputRow, where: str) -> bool:
        parsed = files.parse_object(record.decode(errors="replace"), where)
        return parsed.get(free_name("error", row.fields)) is not None


class Table:
    """CSV or TSV output: an `id` if the input has none, the input's columns, then the reply's."""

    def __init__(self, delimiter: str, columns: list[str], fields: list[str], bom: bool) -> None:
        self._delimiter, self._fields = delimiter, fields
        self._id = next((column for column in columns if column.lower() == "id"), "id")
        self._columns = columns if self._id in columns else ["id", *columns]
        taken = {column.lower() for column in columns}
        names = [*self._columns, *(free_name(field, taken) for field in fields)]
        self.header = codecs.BOM_UTF8 * bom + self._line(names)

    def encode(self, row: InputRow, reply: Json) -> bytes:
        return self._line([*self._input_cells(row), *map(reply.get, self._fields)])

    def records(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
        """Yields each record, and whether it is complete.

        A line break after an odd number of quotation marks is inside a cell, and does not end the
        record.
        """
        record, quotes = bytearray(), 0
        for line in lines:
            record += line
            quotes += line.count(b'"')
            if line.endswith(b"\n") and quotes % 2 == 0:
                yield bytes(record), True
                record.clear()
        if record:
            yield bytes(record), False

    def is_for(self, record: bytes, row: InputRow) -> bool:
        start = self._line(self._input_cells(row)).removesuffix(b"\r\n").replace(b'"', b"")
        record = record.replace(b'"', b"")  # a reply can cause every cell of its row to be quoted
        return record[: len(start)] == start[: len(record)]

    def has_error(self, record: bytes, row: InputRow, where: str) -> bool:
        csv.field_size_limit(max(tables.MAX_CELL_LEN, len(record)))
        text = io.StringIO(record.decode(errors="replace"), newline="")
        cells = next(csv.reader(text, delimiter=self._delimiter))[len(self._columns) :]
        if len(cells) != len(self._fields):
            raise UsageError(f"{where} does not fit the header; give another output")
        return bool(cells[self._fields.index("error")])

    def _input_cells(self, row: InputRow) -> list[Any]:
        return list(map(({self._id: row.id} | row.fields).get, self._columns))

    def _line(self, values: list[Any]) -> bytes:
        cells, line = list(map(_cell, values)), io.StringIO()
        quoting: Any = csv.QUOTE_ALL if any(map(INNER_FORMULA.search, cells)) else csv.QUOTE_MINIMAL
        csv.writer(line, delimiter=self._delimiter, quoting=quoting).writerow(cells)
        return line.getvalue().encode(errors="backslashreplace")  # JSON allows lone surrogates


Format = JsonLines | Table


def format_for(path: Path, source: BatchInput, contents: Contents, flags: Json) -> Format:
    """Chooses the format from the output's suffix. `flags` are the options for every row."""
    if (suffix := path.suffix.lower()) not in tables.DELIMITERS:
        return JsonLines(source.is_table)
    if len(contents.columns) > MAX_COLUMNS:
        raise UsageError(f"{source.path} has over {MAX_COLUMNS} keys; name the output .jsonl")
    fields: list[str] = []
    if False in contents.formats:
        asked = contents.options | flags.keys()
        fields += [*REPLY_FIELDS, *(f for option, f in OPTIONAL_FIELDS.items() if option in asked)]
    if True in contents.formats:
        fields += [field for field in OPENAI_FIELDS if field not in fields]
    return Table(tables.DELIMITERS[suffix][0], contents.columns, fields, source.has_bom)


def _cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    text = "" if value is None else as_text(value)
    return f"'{text}" if FORMULA.match(text) and not HARMLESS.fullmatch(text) else text
