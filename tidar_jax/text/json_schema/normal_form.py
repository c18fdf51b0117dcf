"""Rewrites a schema of any draft into a checked subset of draft 2020-12.

The result has only keywords that constrain a value, each with an argument of the right type, and
every reference is `#/$defs/N`. Nothing outside the schema is ever fetched.
"""

import contextlib
import graphlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from referencing import Anchor, Registry, Specification
from referencing.exceptions import Unresolvable

from tidar_jax.text.json_schema import patterns
from tidar_jax.text.json_schema.time_limit import time_left

JsonSchema = dict[str, Any]
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
NOTHING: JsonSchema = {"enum": []}
REFERENCE_PREFIX = "#/$defs/"
PYTHON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
PYTHON_TYPES |= {"list": "array", "tuple": "array", "dict": "object"}
UNSUPPORTED = ("$dynamicRef", "$recursiveRef")
ONE_SCHEMA = {"items", "contains", "additionalProperties", "propertyNames", "contentSchema"}
ONE_SCHEMA |= {"not", "if", "then", "else", "unevaluatedItems", "unevaluatedProperties"}
SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}
COUNTS = [
    m + what for m in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")
]
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


ARGUMENTS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(COUNTS, ("a count", lambda n: _is_number(n) and n >= 0 and n == int(n))),
    **dict.fromkeys(BOUNDS, ("a number", _is_number)),
    **dict.fromkeys(
        ("$ref", "pattern", "format", "contentMediaType", "contentEncoding"),
        ("a string", lambda text: isinstance(text, str)),
    ),
    **dict.fromkeys((*SCHEMA_LISTS, "enum"), ("a list", lambda items: isinstance(items, list))),
    **dict.fromkeys(SCHEMA_MAPS, ("an object", lambda named: isinstance(named, dict))),
    **dict.fromkeys(ONE_SCHEMA, ("a schema", lambda inner: isinstance(inner, dict | bool))),
    "const": ("any value", lambda _: True),
    "dependentRequired": (
        "an object of lists of names",
        lambda named: isinstance(named, dict) and all(map(_is_names, named.values())),
    ),
    "multipleOf": ("a positive number", lambda n: _is_number(n) and n > 0),
    "required": ("a list of names", _is_names),
    "type": (f"among {', '.join(TYPES)}", lambda names: all(name in TYPES for name in names)),
    "uniqueItems": ("true or false", lambda flag: isinstance(flag, bool)),
}
"""What each keyword takes. Any other key is an annotation."""


def normal_form(schema: JsonSchema, *, for_tool: bool) -> JsonSchema:
    """Raises a `ValueError` that names what is malformed."""
    return _Rewriter(schema, for_tool).result()


def target_of(root: JsonSchema, reference: str) -> JsonSchema:
    return root["$defs"][reference.removeprefix(REFERENCE_PREFIX)]


class _Rewriter:
    def __init__(self, schema: JsonSchema, for_tool: bool) -> None:
        self._for_tool = for_tool
        self._resolver = Registry().resolver_with_root(ANY_DRAFT.create_resource(schema))
        self._targets: list[tuple[Any, Any]] = [(schema, self._resolver)]
        self._numbers = {id(schema): 0}
        self._keywords: set[str] = set()
        self._shared: dict[str, JsonSchema] = {}

    def result(self) -> JsonSchema:
        # Rewriting a target may append further targets to the list.
        definitions = {str(n): self._rewritten(*target) for n, target in enumerate(self._targets)}
        if {"unevaluatedProperties", "patternProperties"} <= self._keywords:
            # For this pair, jsonschema runs the patterns with no limit on their time.
            raise ValueError("unevaluatedProperties is not supported beside patternProperties")
        in_place = {name: list(_references_in_place(inner)) for name, inner in definitions.items()}
        try:
            graphlib.TopologicalSorter(in_place).prepare()
        except graphlib.CycleError:
            raise ValueError("a $ref leads back to itself, for the same value") from None
        return {"$ref": f"{REFERENCE_PREFIX}0", "$defs": definitions}

    def _rewritten(self, schema: Any, resolver: Any) -> JsonSchema:
        if isinstance(schema, bool):
            return {} if schema else NOTHING
        if not isinstance(schema, dict):
            raise ValueError(f"a schema must be an object, and {schema!r} is not")

        def inner(child: Any) -> JsonSchema:
            return self._rewritten(child, resolver.in_subresource(ANY_DRAFT.create_resource(child)))

        result: JsonSchema = {}
        upgraded = _upgraded(schema)
        for keyword, argument in (_corrected(upgraded) if self._for_tool else upgraded).items():
            if keyword in UNSUPPORTED:
                raise ValueError(f"{keyword} is not supported")
            if keyword not in ARGUMENTS:
                continue
            expected, fits = ARGUMENTS[keyword]
            if not fits(argument):
                raise ValueError(f"{keyword} must be {expected}, and is {argument!r}")
            self._keywords.add(keyword)
            if keyword == "$ref":
                argument = self._local_reference(argument, resolver)
            elif keyword in ONE_SCHEMA:
                argument = inner(argument)
            elif keyword in SCHEMA_LISTS:
                argument = [inner(child) for child in argument]
            elif keyword in SCHEMA_MAPS:
                argument = {name: inner(child) for name, child in argument.items()}
            result[keyword] = int(argument) if keyword in COUNTS else argument
        for pattern in (result.get("pattern", ""), *result.get("patternProperties", ())):
            time_left()
            patterns.compiled(pattern)
        # Equal schemas become one object, and so get one rule in the grammar.
        return self._shared.setdefault(json.dumps(result), result)

    def _local_reference(self, reference: str, resolver: Any) -> str:
        # zod gives definitions an `id`, but still writes references relative to the root.
        for base in (resolver, self._resolver):
            with contextlib.suppress(Unresolvable, TypeError, ValueError):
                target = base.lookup(reference)
                break
        else:
            raise ValueError(f"the $ref {reference} leads to nothing in this schema")
        if id(target.contents) not in self._numbers:
            self._numbers[id(target.contents)] = len(self._targets)
            self._targets.append((target.contents, target.resolver))
        return f"{REFERENCE_PREFIX}{self._numbers[id(target.contents)]}"


def _references_in_place(schema: JsonSchema) -> Iterator[str]:
    """The referenced definitions that apply to the value itself, and not to its parts."""
    if "$ref" in schema:
        yield schema["$ref"].removeprefix(REFERENCE_PREFIX)
    inner = [schema[keyword] for keyword in ("not", "if", "then", "else") if keyword in schema]
    inner += [one for keyword in ("allOf", "anyOf", "oneOf") for one in schema.get(keyword, ())]
    for one in (*inner, *schema.get("dependentSchemas", {}).values()):
        yield from _references_in_place(one)


def _upgraded(schema: JsonSchema) -> JsonSchema:
    """Converts the keywords of drafts 3 to 2019-09 to draft 2020-12, and `type` to a list."""
    new = {key: value for key, value in schema.items() if value is not None or key == "const"}
    if not isinstance(new.get("type", []), list):
        new["type"] = [new["type"]]
    if isinstance(new.get("items"), list):
        new["prefixItems"], new["items"] = new["items"], new.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(new.get(exclusive), bool) and new.pop(exclusive) and bound in new:
            new[exclusive] = new.pop(bound)
    if isinstance(dependencies := new.get("dependencies"), dict):
        new["dependentRequired"] = {k: v for k, v in dependencies.items() if isinstance(v, list)}
        new["dependentSchemas"] = {k: v for k, v in dependencies.items() if not isinstance(v, list)}
    if isinstance(new.get("required"), bool):
        del new["required"]
    if (implied := _required_elsewhere(new)) and _is_names(new.get("required", [])):
        new["required"] = [*new.get("required", []), *implied]
    return new


def _corrected(schema: JsonSchema) -> JsonSchema:
    """Corrects unambiguous mistakes, since callers often pass on tools that others wrote.

    These are Python's type names, Gemini's upper-case type names, and PHP's `[]` for `{}`.
    """
    new = dict(schema)
    if names := [str(name).lower() for name in schema.get("type", ())]:
        new["type"] = list(TYPES) if "any" in names else [PYTHON_TYPES.get(n, n) for n in names]
    if schema.get("properties") == []:
        new["properties"] = {}
    return new


def _required_elsewhere(schema: JsonSchema) -> list[str]:
    """Keys that are required without being in `required`: those flagged in draft 3's style, and a
    union's discriminator, even if its options give it a default."""
    match schema:
        case {"discriminator": {"propertyName": str(name)}} if schema.keys() & {"anyOf", "oneOf"}:
            return [name]
        case {"properties": dict(listed)}:
            return [
                k for k, v in listed.items() if isinstance(v, dict) and v.get("required") is True
            ]
    return []


def _subschemas(schema: Any) -> Iterator[Any]:
    for keyword, argument in schema.items() if isinstance(schema, dict) else ():
        if keyword in (*SCHEMA_MAPS, "$defs", "definitions") and isinstance(argument, dict):
            yield from (child for child in argument.values() if isinstance(child, dict))
        elif keyword in ONE_SCHEMA | SCHEMA_LISTS:
            children = argument if isinstance(argument, list) else [argument]
            yield from (child for child in children if isinstance(child, dict))


def _id_of(schema: Any) -> str | None:
    given = schema.get("$id", schema.get("id")) if isinstance(schema, dict) else None
    return given if isinstance(given, str) and not given.startswith("#") else None


def _anchors_in(specification: Any, schema: Any) -> list[Any]:
    """Before draft 2019-09, an anchor was an id that begins with `#`."""
    names = [schema.get("$anchor"), schema.get("$dynamicAnchor")]
    names += [schema[key][1:] for key in ("$id", "id") if str(schema.get(key)).startswith("#")]
    resource = specification.create_resource(schema)
    return [Anchor(name, resource) for name in names if isinstance(name, str)]  # type: ignore[call-arg]


ANY_DRAFT: Specification[Any] = Specification(  # type: ignore[call-arg]
    name="any draft",
    id_of=_id_of,
    subresources_of=_subschemas,
    anchors_in=_anchors_in,
    maybe_in_subresource=lambda segments, resolver, subresource: resolver.in_subresource(
        subresource
    ),
)
"""Resolves references in any draft, since tool schemas seldom declare one and often mix them."""
