"""Converts a tool call's streamed arguments, in any supported syntax, to JSON text.

The closing brace is emitted only after the arguments have been validated, so a client never
receives complete JSON for a call that is invalid or truncated.
"""

import json
import re

from tidar_jax.text.schemas import Schema
from tidar_jax.text.tools import XML_END, XML_VALUE_END

STRING = r'"(?:[^"\\]|\\.)*"'
KEYWORD = re.compile(rf"({STRING})|([\w.-]+)=", re.DOTALL)
XML_KEY = re.compile(r"<parameter=(.*?)>\n")


class JsonArguments:
    OPENING, CLOSING = "{", "}"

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
                self._depth += (character == self.OPENING) - (character == self.CLOSING)
                if not self._depth:
                    self.is_complete = True
                    return text[:at], text[at + 1 :]
        return text, ""


class KeywordArguments(JsonArguments):
    """Reads Python-style `(city="Oslo", days=3)`. The JSON is emitted once the call is complete."""

    OPENING, CLOSING = "(", ")"
    _so_far = ""

    def read(self, text: str) -> tuple[str, str]:
        opening = "" if self._so_far else "{"
        more, left = super().read(text)
        self._so_far += more
        if not self.is_complete:
            return opening, left
        return opening + KEYWORD.sub(lambda m: m[1] or f'"{m[2]}": ', self._so_far[1:]), left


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
        certain = max(len(text) - len(XML_VALUE_END), 0) if self._is_string else 0
        return _json(text[:certain])[1:-1], text[certain:]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
