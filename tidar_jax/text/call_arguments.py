"""Converts a tool call's streamed arguments, in any supported syntax, to JSON text.

The closing brace is emitted only after the arguments have been validated, so a client never
receives complete JSON for a call that is invalid or truncated.
"""

import json
import re

from tidar_jax.text.json_schema.syntax import (
    GEMMA_QUOTE,
    PYTHON_CONSTANTS,
    XML_END,
    XML_VALUE_END,
    Syntax,
)
from tidar_jax.text.schemas import Schema

QUOTES = (GEMMA_QUOTE, '"', "'")
BARE_KEY = re.compile(r"[^=:]+(?=[=:])")
WORD = re.compile(r"[\w.+-]+(?=[^\w.+-])")
"""A number or a constant, once the character after it has come."""
IN_QUOTES = {quote: re.compile(rf"(?:[^{quote}\\]|\\.)*", re.DOTALL) for quote in "\"'"}
FROM_PYTHON = {"\\'": "'", '"': '\\"', "\n": "\\n", "\t": "\\t"}
XML_KEY = re.compile(r"<parameter=(.*?)>\n")


class JsonArguments:
    def __init__(self, schema: Schema) -> None:
        self.schema, self.is_complete = schema, False
        self._depth, self._in_string, self._after_backslash = 0, False, False

    def read(self, text: str) -> tuple[str, str]:
        """Returns the next piece of JSON, never with its closing brace, and the unread text."""
        for at, character in enumerate(text):
            if self._after_backslash:
                self._after_backslash = False
            elif self._in_string:
                self._after_backslash, self._in_string = character == "\\", character != '"'
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    self.is_complete = True
                    return text[:at], text[at + 1 :]
        return text, ""


class LiteralArguments:
    """Reads Python's `(city='Oslo', days=[1, 2])` and Gemma's `{city:<|"|>Oslo<|"|>,days:[1,2]}`.

    Strings stream. A grammar has already enforced the syntax.
    """

    def __init__(self, schema: Schema) -> None:
        self.schema, self.is_complete = schema, False
        self._brackets: list[str] = []
        self._quote, self._expects_key = "", False

    def read(self, text: str) -> tuple[str, str]:
        result = ""
        while text and not self.is_complete:
            more, count = self._in_string(text) if self._quote else self._next(text)
            if not count:
                break
            result, text = result + more, text[count:]
        return result, text

    def _next(self, text: str) -> tuple[str, int]:
        """The JSON for the start of the text, and how many characters it stands for."""
        if (first := text[0]) == " ":
            return "", 1
        if first in "({[,":
            self._brackets += first.strip(",")
            self._expects_key = self._brackets[-1] != "["
            return {"(": "{", ",": ", "}.get(first, first), 1
        if first in ")}]":
            self._brackets.pop()
            self.is_complete = not self._brackets
            return "" if self.is_complete else first, 1
        if first in "=:":
            self._expects_key = False
            return ": ", 1
        if quote := next(filter(text.startswith, QUOTES), ""):
            self._quote = quote
            return '"', len(quote)
        if GEMMA_QUOTE.startswith(text):
            return "", 0
        if not (word := (BARE_KEY if self._expects_key else WORD).match(text)):
            return "", 0
        as_json = _json(word[0]) if self._expects_key else PYTHON_CONSTANTS.get(word[0], word[0])
        return as_json, word.end()

    def _in_string(self, text: str) -> tuple[str, int]:
        if text.startswith(quote := self._quote):
            self._quote = ""
            return '"', len(quote)
        if quote == GEMMA_QUOTE:
            piece = _certainly_before(text, quote)
            return _json(piece)[1:-1], len(piece)
        piece = next(IN_QUOTES[quote].finditer(text))[0]
        return re.sub(r'\\.|["\n\t]', lambda m: FROM_PYTHON.get(m[0], m[0]), piece), len(piece)


class XmlArguments:
    """Reads XML arguments. Values are unquoted, so the schema gives their types. Strings stream."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self.is_complete = schema, False
        self._opening, self._separator = "{", ""
        self._key: str | None = None
        self._is_string = False

    def read(self, text: str) -> tuple[str, str]:
        result, self._opening = self._opening, ""
        while not self.is_complete:
            more, left = self._next_key(text) if self._key is None else self._value(self._key, text)
            if left == text:
                break
            result, text = result + more, left
        return result, text

    def _next_key(self, text: str) -> tuple[str, str]:
        if text.startswith(XML_END):
            self.is_complete = True
            return "", text.removeprefix(XML_END)
        if not (key := XML_KEY.match(text)):
            return "", text
        self._key, self._is_string = key[1], self.schema.takes_only_strings(key[1])
        separator, self._separator = self._separator, ", "
        return f"{separator}{_json(key[1])}: " + '"' * self._is_string, text[key.end() :]

    def _value(self, key: str, text: str) -> tuple[str, str]:
        value, found, left = text.partition(XML_VALUE_END)
        if found:
            self._key, value = None, value.removesuffix("\n")
            if self._is_string:  # the opening quote was emitted with the key
                return _json(value)[1:], left
            return _json(self.schema.typed(key, value)), left
        if not self._is_string:
            return "", text
        certain = _certainly_before(text, XML_VALUE_END).removesuffix("\n")
        return _json(certain)[1:-1], text[len(certain) :]


Reader = JsonArguments | LiteralArguments | XmlArguments


def reader_of(syntax: Syntax, schema: Schema) -> Reader:
    if syntax in ("keywords", "python", "gemma"):
        return LiteralArguments(schema)
    return XmlArguments(schema) if syntax == "xml" else JsonArguments(schema)


def _certainly_before(text: str, marker: str) -> str:
    """The text before the marker, or before an ending that may still become the marker."""
    if marker in text:
        return text.partition(marker)[0]
    starts = range(max(len(text) - len(marker), 0), len(text) + 1)
    return text[: next(at for at in starts if marker.startswith(text[at:]))]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
