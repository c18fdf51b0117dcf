"""Users' JSON schemas: their limits, and the form in which they go to llguidance."""

import json
from collections.abc import Iterator
from typing import Any

MAX_CHARACTERS, MAX_TOOLS_CHARACTERS, MAX_DEPTH = 1 << 16, 1 << 18, 64
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""With a free choice of white space, a small model may write it until the limit."""
COMBINING = {"allOf", "oneOf", "not", "if", "minProperties", "patternProperties"}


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


def enforced(schema: dict[str, Any]) -> dict[str, Any]:
    """An object that lists its properties gets no others, unless the schema says that it may.

    That is left out where parts are combined, since closed parts may contradict each other.
    """
    schema = json.loads(json.dumps(schema))
    parts = list(_parts(schema))
    if all(map(_stands_alone, parts)):
        for part in parts:
            if part.get("properties"):
                part.setdefault("additionalProperties", False)
    return schema | {"x-guidance": JSON_STYLE}


def of_arguments(parameters: dict[str, Any] | None) -> dict[str, Any]:
    """A tool's are always an object, and with no properties listed, an empty one."""
    schema = {"type": "object"} | (parameters or {"properties": {}})
    return {"additionalProperties": False} | schema if schema.get("properties") == {} else schema


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    """A schema, and those within it."""
    if isinstance(schema, dict):
        yield schema
    for key, value in schema.items() if isinstance(schema, dict) else ():
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
            value = list(value.values())
        elif key not in ("items", "prefixItems", "anyOf", "additionalProperties"):
            continue
        for inner in value if isinstance(value, list) else [value]:
            yield from _parts(inner)


def _stands_alone(part: dict[str, Any]) -> bool:
    listed, required = part.get("properties", {}), part.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or COMBINING & part.keys():
        return False
    ways = bool(listed) + ("$ref" in part) + ("anyOf" in part)
    return ways < 2 and all(str(name) in listed for name in required)
