"""Validates a finished answer or call. It runs in the engine's thread, so its time is limited."""

import json
import math
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import jsonschema
from jsonschema.exceptions import ValidationError, best_match

from tidar_jax.text.json_schema import formats, patterns
from tidar_jax.text.json_schema.normal_form import JsonSchema
from tidar_jax.text.json_schema.time_limit import time_left

Errors = Iterator[ValidationError]


def matches(pattern: str, string: str) -> bool:
    return bool(patterns.compiled(pattern).search(string, timeout=time_left(), concurrent=True))


def read_json(text: str, *, repeated_keys: bool = True) -> Any:
    """Parses strict JSON, rejecting the NaN and overflowing numbers that Python would accept."""

    def finite(number: str) -> float:
        if not math.isfinite(value := float(number)):
            raise ValueError(f"{number} is not a finite number")
        return value

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            raise ValueError("a key comes twice")
        return members

    hook = None if repeated_keys else without_repeats
    return json.loads(text, parse_float=finite, parse_constant=finite, object_pairs_hook=hook)


def first_error(root: JsonSchema, value: Any, part: JsonSchema | None = None) -> str | None:
    """Why the value does not fit a schema in normal form, or a part of it."""
    validator = Validator(root) if part is None else Validator(root).evolve(schema=part)
    if not (error := next(validator.iter_errors(value), None)):
        return None
    error = best_match([error])
    return f"{error.json_path}: {error.message}"


def is_of_type(value: Any, names: list[str]) -> bool:
    return any(Validator.TYPE_CHECKER.is_type(value, name) for name in names)


def _pattern(validator: Any, pattern: str, value: Any, schema: JsonSchema) -> Errors:
    if isinstance(value, str) and not matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern}")


def _pattern_properties(
    validator: Any, named: JsonSchema, value: Any, schema: JsonSchema
) -> Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern, inner in named.items():
            if matches(pattern, key):
                yield from validator.descend(value[key], inner, path=key)


def _additional(validator: Any, inner: JsonSchema, value: Any, schema: JsonSchema) -> Errors:
    for key in value if isinstance(value, dict) else ():
        is_listed = key in schema.get("properties", ())
        if not is_listed and not any(matches(p, key) for p in schema.get("patternProperties", ())):
            yield from validator.descend(value[key], inner, path=key)


def _multiple_of(validator: Any, step: Any, value: Any, schema: JsonSchema) -> Errors:
    """Compares in decimal, since 0.3 is not a multiple of 0.1 in binary."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _unique_items(validator: Any, is_asked: bool, value: Any, schema: JsonSchema) -> Errors:
    """Uses hashing, since jsonschema's implementation compares every pair of objects."""
    if is_asked and isinstance(value, list) and len(set(map(identity, value))) < len(value):
        yield ValidationError("an item comes twice, though uniqueItems is set")


def identity(value: Any) -> Any:
    """A hashable key that follows JSON Schema's equality: 1 equals 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset((key, identity(inner)) for key, inner in value.items())
    if isinstance(value, list):
        return (list, *map(identity, value))
    return (bool, value) if isinstance(value, bool) else value


def _format(validator: Any, name: str, value: Any, schema: JsonSchema) -> Errors:
    try:
        if isinstance(value, str) and name in formats.CHECKS:
            formats.CHECKS[name](value)
    except (ValueError, OverflowError, re.error) as error:
        yield ValidationError(f"{value!r} is not of the format {name}: {error}")


def _media_type(validator: Any, name: str, value: Any, schema: JsonSchema) -> Errors:
    """JSON within a string, which is pydantic's `Json`."""
    if isinstance(value, str) and name == "application/json" and "contentEncoding" not in schema:
        try:
            content = read_json(value)
        except ValueError as error:
            yield ValidationError(f"{value!r} is not JSON: {error}")
        else:
            yield from validator.descend(content, schema.get("contentSchema", {}))


def _timed(keyword: Callable[..., Any]) -> Callable[..., Any]:
    def within_the_limit(*arguments: Any) -> Any:
        time_left()
        return keyword(*arguments)

    return within_the_limit


KEYWORDS: dict[str, Any] = dict(jsonschema.Draft202012Validator.VALIDATORS) | {
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional,
    "multipleOf": _multiple_of,
    "uniqueItems": _unique_items,
    "format": _format,
    "contentMediaType": _media_type,
}
Validator = jsonschema.validators.extend(
    jsonschema.Draft202012Validator, {name: _timed(check) for name, check in KEYWORDS.items()}
)
