"""Describes the values that fail a schema, as needed for `not`, `if` and `oneOf`."""

from collections.abc import Iterator

from tidar_jax.text.json_schema.normal_form import NOTHING, TYPES, JsonSchema, target_of
from tidar_jax.text.json_schema.time_limit import time_left

CONDITION = "$comment"
"""Marks a schema whose `properties` only test a key, and do not declare the object's keys."""


class Negations:
    def __init__(self, root: JsonSchema) -> None:
        self._root = root
        self._known: dict[int, JsonSchema] = {}

    def of(self, schema: JsonSchema) -> JsonSchema:
        """The negation, memoised per schema so that a recursive schema stays finite."""
        return self._known.setdefault(id(schema), {"not": schema})

    def ways_to_fail(self, schema: JsonSchema) -> list[JsonSchema]:
        """Schemas such that every value that fails `schema` matches at least one.

        If a keyword cannot be negated here, the result is `[{}]`, which leaves the check to
        validation.
        """
        ways = list(self._ways(schema))
        return [{}] if {} in ways else ways

    def _ways(self, schema: JsonSchema) -> Iterator[JsonSchema]:
        time_left()
        an_object = {"type": ["object"], CONDITION: ""}
        for keyword, argument in schema.items():
            if keyword == "required":
                yield from (an_object | {"properties": {key: NOTHING}} for key in argument)
            elif keyword == "properties":
                for key, inner in argument.items():
                    yield an_object | {"required": [key], "properties": {key: self.of(inner)}}
            elif keyword == "type":
                ruled_out = {*argument, "integer"} if "number" in argument else argument
                yield {"type": [name for name in TYPES if name not in ruled_out]}
            elif keyword in ("enum", "const"):
                yield {"not": {keyword: argument}}
            elif keyword == "$ref":
                yield from self._ways(target_of(self._root, argument))
            elif keyword == "allOf":
                yield from map(self.of, argument)
            elif keyword == "anyOf":
                yield {"allOf": list(map(self.of, argument))}
            else:
                yield {}
