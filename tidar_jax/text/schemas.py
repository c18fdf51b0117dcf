"""Users' JSON schemas: their limits, their grammars, and the check of a finished reply."""

import json
from typing import Any

from tidar_jax.text.json_schema import grammar, validation
from tidar_jax.text.json_schema.grammar import Syntax
from tidar_jax.text.json_schema.normal_form import normal_form
from tidar_jax.text.json_schema.strings import Text
from tidar_jax.text.json_schema.time_limit import TimeLimit
from tidar_jax.text.json_schema.values import Constant, Object, Value, values_of

MAX_CHARACTERS, MAX_TOOLS_CHARACTERS, MAX_DEPTH = 1 << 16, 1 << 18, 64
COMPILE_SECONDS = 2.0
CHECK_SECONDS, CHECK_SECONDS_A_CHARACTER = 0.25, 1e-4
"""Of the processor. A check may take longer on a long reply, as writing that did."""
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
"""Chat templates that write arguments as XML spell them so."""


def check_size(value: Any, most: int = MAX_CHARACTERS) -> None:
    """It stops at the limit, however large or circular the value is."""
    left, open_values = most, [(value, 0)]
    while open_values and left >= 0:
        inner, depth = open_values.pop()
        if depth > MAX_DEPTH:
            raise ValueError(f"is nested past the limit of {MAX_DEPTH} levels")
        left -= len(inner) if isinstance(inner, str | dict | list | tuple) else 0
        if isinstance(inner, dict | list | tuple) and left >= 0:
            children = [*inner, *inner.values()] if isinstance(inner, dict) else inner
            open_values += [(child, depth + 1) for child in children]
    try:
        too_long = left < 0 or len(json.dumps(value, ensure_ascii=False, allow_nan=False)) > most
    except TypeError as error:
        raise ValueError(f"is not JSON: {error}") from None
    if too_long:
        raise ValueError(f"is past the limit of {most} characters")


class Schema:
    """Its methods raise a `ValueError` that names the cause."""

    def __init__(self, schema: dict[str, Any], *, of_a_tool: bool = False) -> None:
        with TimeLimit(COMPILE_SECONDS):
            as_json = json.loads(json.dumps(schema))  # tuples become lists
            self._root = normal_form(as_json, of_a_tool=of_a_tool)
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
        """A property's value, from text without quotes. It is a string unless it spells a value of
        another type that fits."""
        with _time_to_check(text):
            try:
                value = validation.read_json(PYTHON_CONSTANTS.get(text, text), repeated_keys=False)
            except ValueError:
                return text
            wanted = [{"allOf": each.parts} for each in self._values_of_property(key)]
            is_unfit = validation.first_error(self._root, value, {"anyOf": wanted})
            return text if isinstance(value, str) or is_unfit else value

    def _values_of_property(self, key: str) -> list[Value]:
        values = []
        for option in self._values[0].options:
            if isinstance(option, Object):
                others = [value for _, value in option.others]
                values += [option.listed[key]] if key in option.listed else others
        return values


def of_arguments(parameters: dict[str, Any] | None) -> Schema:
    """A tool's are always an object, and with no properties listed, an empty one."""
    schema = {"type": "object"} | (parameters or {"properties": {}})
    lists_none = schema.get("properties") in ({}, [])
    if lists_none and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        schema = {"additionalProperties": False} | schema
    return Schema(schema, of_a_tool=True)


def _time_to_check(text: str) -> TimeLimit:
    return TimeLimit(CHECK_SECONDS + CHECK_SECONDS_A_CHARACTER * len(text))
