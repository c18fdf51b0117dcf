"""Narrows the schemas that pydantic writes, where they allow values that pydantic then refuses."""

import re
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from tidar_jax.text.json_schema import formats
from tidar_jax.text.json_schema.normal_form import JsonSchema

DECIMAL_PATTERN_START = r"^(?!^[-+.]*$)[+-]?0*"
"""How pydantic 2.12 and 2.13 begin a `Decimal`'s pattern. The rest reveals its digit limits."""
MAX_DIGITS_PLUS_ONE = re.compile(r"\(\?=\[\\d\.\]\{1,(\d{1,3})\}")
DECIMAL_PLACES = re.compile(r"\\\.\??\\d\{0,(\d{1,3})\}")
NUMBER_DIGITS = (15, 9)
"""The maximum digits that llguidance can enforce, before and after the decimal point."""
REAL = r"\d+(?:\.\d+)?"
KEY_PATTERNS = {"int": r"^(?:0|-?[1-9]\d*)$", "float": f"^-?{REAL}$", "bool": "^(?:true|false)$"}
"""JSON's keys are strings, which pydantic converts to the type of a dict's keys."""


def schema_of(model: type[pydantic.BaseModel]) -> JsonSchema:
    """The class's schema, including constraints that `model_json_schema()` leaves out."""
    return model.model_json_schema(schema_generator=_NarrowSchemas)


def narrowed_union(options: list[JsonSchema]) -> list[JsonSchema]:
    """Narrows the options of an `anyOf` in normal form.

    For pydantic's number-or-string `Decimal`, the number gains the string's digit limits, and the
    string is dropped if the number has bounds.
    """
    narrowed = list(options)
    for at in reversed(range(len(options))):
        if (pattern := options[at].get("pattern", "")).startswith(DECIMAL_PATTERN_START):
            digits, places = MAX_DIGITS_PLUS_ONE.search(pattern), DECIMAL_PLACES.search(pattern)
            number = options[at - 1] if at and options[at - 1].get("type") == ["number"] else None
            limits = (int(digits[1]) - 1 if digits else None, int(places[1]) if places else None)
            narrowed[at - bool(number) : at + 1] = _decimal(number, *limits)
    return narrowed


def _decimal(number: JsonSchema | None, digits: int | None, places: int | None) -> list[JsonSchema]:
    """The schemas of a decimal with at most `digits` digits, `places` of them after the point."""
    splits: list[tuple[int | None, int | None]] = [(None, places)]
    if digits is not None:
        counts = range(digits + 1) if places is None else [min(places, digits)]
        splits = [(digits - after, after) for after in counts]

    strings, numbers = [], []
    for before, after in splits:
        fraction = "" if after == 0 else rf"\.\d{{1,{after or ''}}}"
        if before == 0:  # pydantic counts one digit before the point in zero
            strings.append(rf"0(?=\.0*[1-9]){fraction}")
        else:
            strings.append(rf"\d{{1,{before or ''}}}(?:{fraction})?")
        limits: JsonSchema = {}
        if after is not None:
            limits["multipleOf"] = float(f"1e-{min(after, NUMBER_DIGITS[1])}")
        if before is not None:
            size = 10 ** min(before, NUMBER_DIGITS[0])
            limits |= {"exclusiveMinimum": -size, "exclusiveMaximum": size}
        signs = [{"exclusiveMinimum": 0}, {"exclusiveMaximum": 0}] if before == 0 else [{}]
        numbers += [{"allOf": [number, limits | sign]} for sign in signs if number]
    string = {"type": ["string"], "pattern": f"^[+-]?(?:{'|'.join(strings)})$"}
    has_bounds = number and len(number) > 1  # a pattern cannot express bounds
    return numbers if has_bounds else [*numbers, string]


class _NarrowSchemas(GenerateJsonSchema):
    def decimal_schema(self, schema: Any) -> JsonSchema:
        number = super().decimal_schema(schema).get("anyOf", [None])[0]
        return {"anyOf": _decimal(number, schema.get("max_digits"), schema.get("decimal_places"))}

    def complex_schema(self, schema: Any) -> JsonSchema:
        return {"type": "string", "pattern": f"^-?{REAL}(?:j|[+-]{REAL}j)?$"}

    def datetime_schema(self, schema: Any) -> JsonSchema:
        if schema.get("tz_constraint") == "naive":
            return {"type": "string", "pattern": f"^{formats.DATE}T{formats.LOCAL_TIME}$"}
        return super().datetime_schema(schema)

    def dict_schema(self, schema: Any) -> JsonSchema:
        generated, keys = super().dict_schema(schema), schema.get("keys_schema", {})
        if pattern := KEY_PATTERNS.get(keys.get("type")):
            generated["propertyNames"] = {"pattern": pattern}
        elif "propertyNames" in generated:
            names = self.resolve_ref_schema(generated["propertyNames"])
            if "enum" in names:
                generated["propertyNames"] = {"enum": [str(name) for name in names["enum"]]}
        return generated

    def tagged_union_schema(self, schema: Any) -> JsonSchema:
        """The discriminator picks an option, so pydantic does not mind if several fit."""
        generated = super().tagged_union_schema(schema)
        return {"anyOf" if key == "oneOf" else key: value for key, value in generated.items()}

    def str_schema(self, schema: Any) -> JsonSchema:
        generated = super().str_schema(schema)
        if generated.get("pattern") == pydantic.ByteSize.byte_string_pattern:
            units = "|".join(pydantic.ByteSize.byte_sizes)
            either_case = re.sub("[a-z]", lambda c: f"[{c[0]}{c[0].upper()}]", units)
            generated["pattern"] = f"^{REAL}(?: ?(?:{either_case}))?$"
        return generated

    def url_schema(self, schema: Any) -> JsonSchema:
        return _url(super().url_schema(schema), schema.get("allowed_schemes"))

    def multi_host_url_schema(self, schema: Any) -> JsonSchema:
        return _url(super().multi_host_url_schema(schema), schema.get("allowed_schemes"))


def _url(generated: JsonSchema, schemes: list[str] | None) -> JsonSchema:
    if not schemes:
        return generated
    many_hosts = generated.pop("format") == "multi-host-uri"
    with_host = formats.url("|".join(map(re.escape, schemes)), many_hosts=many_hosts)
    return generated | {"pattern": f"^{formats.FILE_URL if schemes == ['file'] else with_host}$"}
