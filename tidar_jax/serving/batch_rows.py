"""The rows of a batch file, as requests. A row that cannot be one becomes an error."""

import logging
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tidar_jax import files
from tidar_jax.engine.model import Model
from tidar_jax.engine.options import DecodeOptions, over_defaults
from tidar_jax.engine.reply import Completion
from tidar_jax.engine.requests import Request, make_request
from tidar_jax.errors import UsageError, suggestion
from tidar_jax.files import JSONL

log = logging.getLogger(__name__)
PROMPT_KEYS = ("prompt", "messages")
INPUT_KEYS = ("id", *PROMPT_KEYS, *DecodeOptions.model_fields)
RESULT_KEYS = ("text", "token_ids", "finish_reason", "steps", "error")
MOST_KEYS_NAMED = 100
BOM = "\ufeff"  # files that were joined have one in the middle
NOT_TEXT = re.compile("[\0\udc80-\udcff]")
"""What UTF-16 and bad bytes leave in a line that is read as UTF-8."""


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. A bad byte spoils only its own line."""
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if (text := line.removeprefix(BOM).removesuffix("\n")).strip():
                yield number, text


def result_row(completion: Completion) -> dict[str, Any]:
    row = {key: getattr(completion, key) for key in RESULT_KEYS if key != "error"}
    if completion.logprobs is not None:
        row["logprobs"] = [entry._asdict() for entry in completion.logprobs]
    return row


class RowParser:
    def __init__(self, model: Model, path: Path, options: dict[str, Any]) -> None:
        """`options` hold for each row that does not give its own."""
        self.model, self.options, self.is_jsonl = model, options, path.suffix.lower() in JSONL
        self.first_seed = options.get("seed", secrets.randbits(32))
        self.named: set[str] = set()

    def parse(self, index: int, number: int, line: str) -> tuple[dict[str, Any], Request | None]:
        """The start of the output row and a request; or the whole of it, with an error."""
        output: dict[str, Any] = {"id": number}
        try:
            known, others = self._read(number, line)
            output = {"id": known.pop("id", number), **self._passed_through(others)}
            return output, self._request(known, index)
        except UsageError as error:
            return output | {"error": str(error)}, None

    def id_of(self, number: int, line: str) -> Any:
        try:
            return self._read(number, line)[0].get("id", number)
        except UsageError:
            return number

    def _read(self, number: int, line: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """Our keys and the user's own. Ours may be in another case, if the row has no better."""
        if NOT_TEXT.search(line):
            raise UsageError(f"line {number} is not UTF-8 text")
        row = files.parse_row(line, f"line {number}") if self.is_jsonl else {"prompt": line}
        ours = {k for k in row if k.lower() in INPUT_KEYS and (k.islower() or k.lower() not in row)}
        known = {k.lower(): value for k, value in row.items() if k in ours and value is not None}
        return known, {key: value for key, value in row.items() if key not in ours}

    def _request(self, row: dict[str, Any], index: int) -> Request:
        if len(prompts := [row.pop(key) for key in PROMPT_KEYS if key in row]) != 1:
            raise UsageError("a row needs either 'prompt' or 'messages'")
        options = over_defaults(self.options | {"seed": self.first_seed + index}, row)
        if not isinstance(options.seed, int):
            raise UsageError("seed: a row takes one seed")
        return make_request(self.model, prompts[0], options, options.seed)

    def _passed_through(self, others: dict[str, Any]) -> dict[str, Any]:
        for key in others:
            if key not in self.named and len(self.named) < MOST_KEYS_NAMED:
                self.named.add(key)
                fate = (
                    "is dropped, since results have it"
                    if key in RESULT_KEYS
                    else "is passed through"
                )
                hint = suggestion(key, INPUT_KEYS)
                log.warning("The key %r is not an option%s, and %s", key, hint, fate)
        return {key: value for key, value in others.items() if key not in RESULT_KEYS}
