"""Users' JSON schemas: their size limits, their grammars, and the validation of replies."""

import json
from typing import Any

from tidar_jax.text.json_schema import grammar, validation
from tidar_jax.text.json_schema.normal_form import normal_form
from tidar_jax.text.json_schema.strings import Text
from tidar_jax.text.json_schema.syntax import PYTHON_CONSTANTS, Syntax
from tidar_jax.text.json_schema.time_limit import TimeLimit
from tidar_jax.text.json_schema.values import Constant, Object, Value, values_of

MAX_CHARACTERS, MAX_TOOLS_CHARACTERS, MAX_DEPTH = 1 << 16, 1 << 18, 64
COMPILE_SECONDS = 2.0
CHECK_SECONDS, CHECK_SECONDS_PER_CHARACTER = 0.25, 1e-4
"""CPU time. The validation limit grows with the length of the reply."""


def check_size(value: Any, limit: int = MAX_CHARACTERS) -> None:
    """Raises if the value is too large or deep. It terminates even for a circular value."""
    left, stack = limit, [(value, 0)]
    while stack and left >= 0:
        inner, depth = stack.pop()
        if depth > MAX_DEPTH:
            raise ValueError(f"is nested past the limit of {MAX_DEPTH} levels")
        left -= len(inner) if isinstance(inner, str | dict | list | tuple) else 0
        if isinstance(inner, dict | list | tuple) and left >= 0:
            children = [*inner, *inner.values()] if isinstance(inner, dict) else inner
            stack += [(child, depth + 1) for child in children]
    try:
        too_long = left < 0 or len(json.dumps(value, ensure_ascii=False, allow_nan=False)) > limit
    except TypeError as error:
        raise ValueError(f"is not JSON: {error}") from None
    if too_long:
        raise ValueError(f"is past the limit of {limit} characters")


class Schema:
    """A compiled JSON schema. Its methods raise a `ValueError` that gives the cause."""

    def __init__(self, schema: dict[str, Any], *, for_tool: bool = False) -> None:
        with TimeLimit(COMPILE_SECONDS):
            as_json = json.loads(json.dumps(schema))  # tuples become lists
            self._root = normal_form(as_json, for_tool=for_tool)
            self._values = values_of(self._root)

    def lark(self, syntax: Syntax) -> str:
        with TimeLimit(COMPILE_SECONDS):
            return grammar.lark_of(self._values, syntax)

    def check(self, text: str, *, repeated_keys: bool) -> None:
        with _time_to_check(text):
            value = validation.read_json(text, repeated_keys=repeated_keys)
            if error := validation.first_error(self._root, value):
                raise ValueError(error)

    def takes_only_strings(self, key: str) -> bool:
        return all(
            isinstance(option, Text) or (isinstance(option, Constant) and type(option.value) is str)
            for value in self._values_of_property(key)
            for option in value.options
        )

    def typed(self, key: str, text: str) -> Any:
        """Parses a property's unquoted value. It stays a string unless it is valid JSON of another
        type that the schema allows."""
        with _time_to_check(text):
            try:
                value = validation.read_json(PYTHON_CONSTANTS.get(text, text), repeated_keys=False)
            except ValueError:
                return text
            wanted = [{"allOf": each.parts} for each in self._values_of_property(key)]
            error = validation.first_error(self._root, value, {"anyOf": wanted})
            return text if isinstance(value, str) or error else value

    def _values_of_property(self, key: str) -> list[Value]:
        values = []
        for option in self._values[0].options:
            if isinstance(option, Object):
                others = [value for _, value in option.others]
                values += [option.listed[key]] if key in option.listed else others
        return values


def of_arguments(parameters: dict[str, Any] | None) -> Schema:
    """The schema of a tool's arguments: always an object, and empty if it lists no properties."""
    schema = {"type": "object"} | (parameters or {"properties": {}})
    lists_none = schema.get("properties") in ({}, [])
    if lists_none and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        schema = {"additionalProperties": False} | schema
    return Schema(schema, for_tool=True)


def _time_to_check(text: str) -> TimeLimit:
    return TimeLimit(CHECK_SECONDS + CHECK_SECONDS_PER_CHARACTER * len(text))
