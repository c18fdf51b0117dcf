"""Reads a batch file: JSONL, a JSON array, a table with a header, or one prompt per line.

It decides which of a row's keys are its id, its prompt and its options. All other keys are data,
and are passed through to the output.
"""

import codecs
import json
import logging
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from tidar_jax import files, tables
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.errors import UsageError, suggestion
from tidar_jax.serving.apis.fields import Json
from tidar_jax.serving.batch_template import Template
from tidar_jax.tables import DELIMITERS, Fields

log = logging.getLogger(__name__)
PROMPT_KEYS = ("prompt", "messages")
OPTION_NAMES = tuple(DecodeOptions.model_fields)
OPENAI_REQUEST_KEYS = ("method", "url", "body")
MAX_KEYS_REPORTED = 100
MAX_COLUMNS = 16_384
"""The column limit of a spreadsheet."""


class InputRow(NamedTuple):
    id: Any
    """The row's `id` field, or else its line number or its position in the JSON array."""
    fields: Json
    """The fields that are copied to the output unchanged."""
    request: Json | UsageError
    """The prompt and options under their canonical names, or the keys of an OpenAI request."""
    keys_read: Collection[str] = ()
    """The fields that were read as the id, the prompt or an option."""
    is_openai: bool = False


class Contents(NamedTuple):
    rows: int
    columns: list[str]
    """Every key of any row, in order, up to one more than `MAX_COLUMNS`."""
    options: set[str]
    """The options that at least one row sets."""
    formats: set[bool]
    """The values that the rows have for `is_openai`."""


class BatchInput:
    def __init__(
        self,
        path: Path,
        prompt_column: str | None = None,
        template: str | None = None,
        option_columns: Sequence[str] = (),
    ) -> None:
        self.path, self.is_table = path, path.suffix.lower() in DELIMITERS
        self.template = None if template is None else Template(template)
        self._prompt_columns = self.template.columns if self.template else []
        """The columns that the flags take the prompt from."""
        self._prompt_columns += [] if prompt_column is None else [prompt_column]
        self._options = option_columns if self.is_table else OPTION_NAMES
        with path.open("rb") as file:
            head = file.read(tables.FIRST_BYTES)
        self.has_bom = head.startswith(codecs.BOM_UTF8)
        self._array_start = tables.array_start(head) if path.suffix.lower() == ".json" else None
        self.is_array = self._array_start is not None
        if option_columns and not self.is_table:
            raise UsageError(
                "--option-columns is for a table; in JSON, an option's key is always read as one"
            )
        for name in option_columns:
            if name not in OPTION_NAMES:
                hint = suggestion(name, OPTION_NAMES)
                raise UsageError(f"--option-columns: {name!r} is not an option{hint}")

    def rows(self) -> Iterator[InputRow]:
        """Yields the non-blank rows. An invalid byte makes only its row an error."""
        return (self._row(number, fields) for number, fields in self._numbered_fields())

    def header(self) -> list[str]:
        """The column names of a table, or an empty list for other formats."""
        if not self.is_table:
            return []
        with self._open() as file:
            try:
                return tables.read_header(file, self.path, *self._table_format()).names
            except tables.HeaderError as error:
                advice = (
                    ""
                    if self._prompt_columns
                    else ". --prompt-column or --template selects other columns"
                )
                raise UsageError(f"{error}{advice}") from None

    def survey(self) -> Contents:
        """Scans the file, rejects it if ambiguous, and warns of keys that are only data."""
        columns, rows = dict.fromkeys(self.header()), 0
        options, formats, data_keys = set[str](), set[bool](), dict[str, None]()
        self._require([*self._prompt_columns, *self._options] if self.is_table else [], columns)
        for row in self.rows():
            rows += 1
            for key in row.fields:
                if len(columns) <= MAX_COLUMNS:
                    columns[key] = None
                if key not in row.keys_read and len(data_keys) < MAX_KEYS_REPORTED:
                    data_keys[key] = None
            options |= set() if isinstance(row.request, UsageError) else row.request.keys()
            formats |= {row.is_openai} if row.keys_read else set()
        self._require(self._prompt_columns, columns)
        self._warn_of_data_keys(list(data_keys))
        return Contents(rows, list(columns), options, formats or {False})

    def _require(self, names: Sequence[str], columns: Collection[str]) -> None:
        for name in names if columns else ():
            if _key_for(name, columns) is None:
                hint = suggestion(name, columns)
                raise UsageError(f"{self.path} has no column named {name!r}{hint}")

    def _warn_of_data_keys(self, keys: list[str]) -> None:
        if not self.is_table:
            for key in keys:
                hint = suggestion(key, ("id", *PROMPT_KEYS, *OPTION_NAMES))
                log.warning("The key %r is not an option%s, and is passed through", key, hint)
        elif names := " ".join(key.lower() for key in keys if key.lower() in OPTION_NAMES):
            log.warning(
                "A table's columns are data; pass --option-columns %s to use them as options", names
            )

    def _open(self) -> TextIO:
        return self.path.open(encoding="utf-8", errors="surrogateescape")

    def _table_format(self) -> tuple[str, Sequence[str]]:
        return DELIMITERS[self.path.suffix.lower()], self._prompt_columns or PROMPT_KEYS

    def _numbered_fields(self) -> Iterator[tuple[int, Fields]]:
        if self._array_start is not None:
            with self.path.open("rb") as binary:
                binary.seek(self._array_start)
                yield from tables.read_array(binary, self.path, "prompt")
            return
        with self._open() as file:
            if self.is_table:
                yield from tables.read(file, self.path, *self._table_format())
            else:
                yield from _lines(file, self.path)

    def _row(self, number: int, fields: Fields) -> InputRow:
        if isinstance(fields, UsageError):
            return InputRow(number, {}, fields)
        if not self._prompt_columns and _is_openai(fields):
            sent = {key: fields.pop(key) for key in OPENAI_REQUEST_KEYS if key in fields}
            fields = {"custom_id": None} | fields
            return InputRow(f"batch_req_{number}", fields, sent, ["custom_id"], is_openai=True)

        prompt_keys = {name: _key_for(name, fields) for name in self._prompt_columns}
        known = {"id", *self._options, *(() if self._prompt_columns else PROMPT_KEYS)}
        keys = {key: key.lower() for key in fields if key.lower() in known}
        keys = {key: name for key, name in keys.items() if key == _key_for(name, fields)}
        keys = {
            k: name for k, name in keys.items() if name == "id" or k not in prompt_keys.values()
        }
        keys = {k: name for k, name in keys.items() if not _is_a_label(name, fields[k])}
        unset = (None, "") if self.is_table else (None,)
        request = {name: fields[key] for key, name in keys.items() if fields[key] not in unset}
        row_id, keys_read = request.pop("id", number), {*keys, *filter(None, prompt_keys.values())}
        try:
            request |= self._prompt_from_columns(
                {n: k and fields[k] for n, k in prompt_keys.items()}
            )
            return InputRow(row_id, fields, self._with_lists(request), keys_read)
        except UsageError as error:
            return InputRow(row_id, fields, error, keys_read)

    def _prompt_from_columns(self, values: Json) -> Json:
        for name, value in values.items():
            if value is None:
                raise UsageError(f"the row has no {name!r}")
        if self.template:
            return {"prompt": self.template.fill(values)}
        return {"messages" if n.lower() == "messages" else "prompt": v for n, v in values.items()}

    def _with_lists(self, request: Json) -> Json:
        """A table's cell holds a list as JSON text."""
        for key in ("messages", "stop") if self.is_table else ():
            if key in request and (key == "messages" or request[key].startswith('["')):
                try:
                    request[key] = json.loads(request[key])
                except (ValueError, RecursionError) as error:
                    raise UsageError(f"{key} is not valid JSON: {error}") from None
        return request


def _key_for(name: str, keys: Collection[str]) -> str | None:
    """The key with that name, ignoring letter case if there is no exact match."""
    return name if name in keys else next((k for k in keys if k.lower() == name.lower()), None)


def _is_a_label(name: str, value: Any) -> bool:
    """Many data sets have a `prediction` of their own, which is not the option."""
    is_option = isinstance(value, str | None) or (
        isinstance(value, dict) and value.get("type") == "content"
    )
    return name == "prediction" and not is_option


def _is_openai(fields: Json) -> bool:
    """Whether the row is in OpenAI's batch format. A row with a prompt key never is."""
    has_prompt = any(key.lower() in PROMPT_KEYS for key in fields)
    return isinstance(fields.get("body"), dict) and not has_prompt


def _lines(file: TextIO, path: Path) -> Iterator[tuple[int, Fields]]:
    is_jsonl = path.suffix.lower() in files.JSONL
    for number, line in enumerate(file, 1):
        if (text := line.removeprefix(files.BOM).removesuffix("\n")).strip():
            if is_jsonl and number == 1 and text.strip() in ("{", "["):
                raise UsageError(
                    f"{path} spreads JSON over several lines; write one object on each line, or "
                    "one array of them in a file that ends in .json"
                )
            fields: Fields
            try:
                tables.check_text(text, f"line {number}")
                fields = files.parse_row(text, f"line {number}") if is_jsonl else {"prompt": text}
            except UsageError as error:
                fields = error
            yield number, fields
