"""Works out which values a schema allows, resolving its references and combinations.

A `Value` represents all the schemas that apply at one location. It has a flat list of options, each
of one JSON type, which refer to the values nested in them. Recursive schemas make cycles.

The options allow everything that the schema does, and more where a keyword such as `contains` is
left to validation. There is one exception: an object that lists its properties may have no others,
unless the schema explicitly allows them.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tidar_jax.text.json_schema import formats, pydantic_models, validation
from tidar_jax.text.json_schema.negation import CONDITION, Negations
from tidar_jax.text.json_schema.normal_form import BOUNDS, NOTHING, TYPES, JsonSchema, target_of
from tidar_jax.text.json_schema.strings import Text
from tidar_jax.text.json_schema.time_limit import time_left

MAX_COMBINATIONS, MAX_UNIONS = 64, 32
"""Unions on one value multiply. Those that would exceed either limit are left to validation."""
MAX_BRANCHES = 10_000
"""The limit for a whole schema. It rejects an exponential one well before the time limit."""
MAX_SIZE = (1 << 31) - 1
"""The largest count that llguidance accepts. No reply can reach it."""
RESOLVED = {"$ref", "allOf", "anyOf", "oneOf", "if", "then", "else", "type", "enum", "const"}
"""The keywords that this module resolves, so that constants need not be validated against them."""
ANY_KEYS: JsonSchema = {"additionalProperties": {}}
Parts = list[JsonSchema]
"""Schemas that must all hold."""


@dataclass(eq=False)
class Value:
    parts: Parts
    options: list["Option"] = field(default_factory=list)


class Constant(NamedTuple):
    value: Any


class Number(NamedTuple):
    type: str
    limits: Parts


class Array(NamedTuple):
    first_items: list[Value]
    other_items: Value
    minimum: int
    maximum: int | None
    unique: bool


class Object(NamedTuple):
    listed: dict[str, Value]
    required: set[str]
    others: list[tuple[Text, Value]]
    """The keys that it may have beyond those listed, with their values."""
    minimum: int
    maximum: int | None


Option = Constant | Number | Text | Array | Object


def values_of(root: JsonSchema) -> list[Value]:
    """All the values of a schema in normal form. The first is the root."""
    return _Resolver(root).values


class _Resolver:
    def __init__(self, root: JsonSchema) -> None:
        self._root = root
        self._known: dict[frozenset[int], Value] = {}
        self._unions: dict[int, list[Parts]] = {}
        self._negations = Negations(root)
        self._branch_count = 0
        self.values: list[Value] = []
        self._value([{"$ref": root["$ref"]}])
        for value in self.values:  # the list grows as options refer to new values
            value.options = list(self._options(value.parts))

    def _value(self, parts: Iterable[JsonSchema]) -> Value:
        distinct: dict[int, JsonSchema] = {}
        for part in parts:
            part = target_of(self._root, part["$ref"]) if part.keys() == {"$ref"} else part
            distinct |= {id(part): part} if part else {}
        if (key := frozenset(distinct)) not in self._known:
            self._known[key] = Value(list(distinct.values()))
            self.values.append(self._known[key])
        return self._known[key]

    def _options(self, parts: Parts) -> Iterator[Option]:
        for branch in self._branches(parts, [], MAX_COMBINATIONS):
            yield from self._options_of_branch(branch)

    def _branches(self, pending: Parts, done: Parts, budget: int) -> Iterator[Parts]:
        """Yields the parts for each way of choosing one option from every union."""
        time_left()
        self._branch_count += 1
        if self._branch_count > MAX_BRANCHES:
            raise ValueError(f"its unions multiply past the limit of {MAX_BRANCHES} cases")
        pending, done, unions = list(pending), list(done), []
        seen = set(map(id, done))
        while pending:
            if id(part := pending.pop(0)) not in seen:
                seen.add(id(part))
                done.append(part)
                referred = [target_of(self._root, part["$ref"])] if "$ref" in part else []
                pending[:0] = [*referred, *part.get("allOf", ())]
                unions += self._unions_in(part)
        choices: list[Parts] = [[]]
        for count, union in enumerate(unions, 1):
            combined = ([*chosen, *option] for chosen in choices for option in union)
            possible = (parts for parts in combined if not self._contradict([*done, *parts]))
            maximum = max(budget, len(choices), len(union))
            kept = list(itertools.islice(possible, maximum + 1))
            if len(kept) > maximum or count > MAX_UNIONS:
                done.append(ANY_KEYS)  # the unions that are left out may list further properties
                break
            choices = kept
        if not unions:
            yield done
        for chosen in choices if unions else ():
            yield from self._branches(chosen, done, budget // len(choices))

    def _contradict(self, parts: Parts) -> bool:
        """Quickly detects a required key that no value can satisfy.

        Without this, a schema with an `if` for each value of one key would have a case for every
        subset of those values.
        """
        time_left()
        if ["object"] not in _arguments(parts, "type"):  # other values need no keys
            return False
        properties = _arguments(parts, "properties")
        for key in {key for keys in _arguments(parts, "required") for key in keys}:
            inner = [listed[key] for listed in properties if key in listed]
            allowed = [set(map(validation.identity, values)) for values in _listed_values(inner)]
            banned = map(validation.identity, _banned_values(inner))
            if allowed and not set.intersection(*allowed).difference(banned):
                return True
        return False

    def _unions_in(self, part: JsonSchema) -> list[Any]:
        """The unions that a schema implies.

        The exclusivity of a `oneOf` is left to validation, unless its options differ only in their
        required keys.
        """
        if id(part) not in self._unions:  # cached, since values are identified by their parts' ids
            unions: list[Any] = [
                [[option] for option in pydantic_models.narrowed_union(part[keyword])]
                for keyword in ("anyOf", "oneOf")
                if keyword in part
            ]
            if all(option.keys() == {"required"} for option in part.get("oneOf", [{}])):
                for chosen in unions[-1]:
                    chosen += [self._negations.of(o) for o in part["oneOf"] if o is not chosen[0]]
            if "not" in part and not _bans_values(part["not"]):
                unions.append([[way] for way in self._negations.ways_to_fail(part["not"])])
            if "if" in part:
                ways = self._negations.ways_to_fail(part["if"])
                otherwise = [[way, part.get("else", {})] for way in ways]
                unions.append([[part["if"], part.get("then", {})], *otherwise])
            needs = [(k, {"required": v}) for k, v in part.get("dependentRequired", {}).items()]
            for key, needed in [*needs, *part.get("dependentSchemas", {}).items()]:
                unions.append([[{"properties": {key: NOTHING}}], [{"required": [key]}, needed]])
            self._unions[id(part)] = unions
        return self._unions[id(part)]

    def _options_of_branch(self, parts: Parts) -> Iterator[Option]:
        if lists := _listed_values(parts):
            yield from map(Constant, self._fitting(lists, parts))
            return
        types = set(TYPES)
        for named in _arguments(parts, "type"):
            types &= {*named, "integer"} if "number" in named else set(named)
        constants = [None] * ("null" in types) + [True, False] * ("boolean" in types)
        yield from map(Constant, self._fitting([constants], parts) if constants else ())
        if "integer" in types:
            limits = [{k: part[k] for k in (*BOUNDS, "multipleOf") if k in part} for part in parts]
            yield Number("number" if "number" in types else "integer", list(filter(None, limits)))
        if "string" in types:
            yield _text(parts)
        if "array" in types:
            yield self._array(parts)
        if "object" in types:
            yield self._object(parts)

    def _fitting(self, lists: list[list[Any]], parts: Parts) -> list[Any]:
        """The values that are in all these lists, and fit the parts' other keywords."""
        sets = [set(map(validation.identity, values)) for values in lists[1:]]
        rest = [{k: v for k, v in part.items() if k not in RESOLVED} for part in parts]
        return [
            value
            for value in lists[0]
            if all(validation.identity(value) in other for other in sets)
            and all(validation.is_of_type(value, names) for names in _arguments(parts, "type"))
            and not (any(rest) and validation.first_error(self._root, value, {"allOf": rest}))
        ]

    def _array(self, parts: Parts) -> Array:
        def item(index: int) -> Value:
            return self._value(
                part["prefixItems"][index]
                if index < len(part.get("prefixItems", ()))
                else part.get("items", {})
                for part in parts
            )

        count = max(map(len, _arguments(parts, "prefixItems")), default=0)
        unique = any(_arguments(parts, "uniqueItems"))
        return Array([*map(item, range(count))], item(count), *_size(parts, "Items"), unique)

    def _object(self, parts: Parts) -> Object:
        required = [key for keys in _arguments(parts, "required") for key in keys]
        keys = [key for listed in _arguments(parts, "properties") for key in listed] + required
        names = [*self._options([{"type": ["string"]}, *_arguments(parts, "propertyNames")])]
        patterns = tuple(p for named in _arguments(parts, "patternProperties") for p in named)
        is_open = not _lists_its_keys(parts)
        if is_open or patterns:
            keys += [name.value for name in names if isinstance(name, Constant)]

        listed = {key: self._value(self._parts_of_property(parts, key)) for key in keys}
        others = []
        for name in (name._replace(excluded=(*name.excluded, *keys)) for name in _texts(names)):
            for pattern in patterns:
                value = self._value(_parts_of_other_keys(parts, pattern))
                others.append((name._replace(patterns=(*name.patterns, pattern)), value))
            if is_open:
                value = self._value(_parts_of_other_keys(parts, None))
                others.append((name._replace(excluded_patterns=patterns), value))
        return Object(listed, set(required), others, *_size(parts, "Properties"))

    def _parts_of_property(self, parts: Parts, key: str) -> Iterator[JsonSchema]:
        time_left()
        for part in parts:
            patterned = part.get("patternProperties", {})
            named = [inner for p, inner in patterned.items() if validation.matches(p, key)]
            named += [part["properties"][key]] if key in part.get("properties", ()) else []
            yield from named or [part.get("additionalProperties", {})]
            names = part.get("propertyNames")
            if names and validation.first_error(self._root, key, names):
                yield NOTHING


def _lists_its_keys(parts: Parts) -> bool:
    """Whether the schema lists the object's keys, and does not explicitly allow others."""
    explicit = _arguments(parts, "additionalProperties") + _arguments(
        parts, "unevaluatedProperties"
    )
    if explicit:
        return NOTHING in explicit
    parts = [part for part in parts if CONDITION not in part]
    listed = [inner for named in _arguments(parts, "properties") for inner in named.values()]
    return any(inner != NOTHING for inner in listed) or any(_arguments(parts, "patternProperties"))


def _parts_of_other_keys(parts: Parts, pattern: str | None) -> Iterator[JsonSchema]:
    """The schemas for keys that match `pattern`, or that match no pattern if it is None.

    Keys that match several patterns are left to validation.
    """
    for part in parts:
        patterned = part.get("patternProperties", {})
        if pattern in patterned:
            yield patterned[pattern]
        elif pattern is None or not patterned:
            yield part.get("additionalProperties", {})


def _text(parts: Parts) -> Text:
    names = [name for name in _arguments(parts, "format") if name in formats.PATTERNS]
    lengths = [{"maxLength": formats.MAX_LENGTHS[n]} for n in names if n in formats.MAX_LENGTHS]
    banned = [value for value in _banned_values(parts) if isinstance(value, str)]
    patterns = (*(formats.PATTERNS[name] for name in names), *_arguments(parts, "pattern"))
    return Text(patterns, *_size([*parts, *lengths], "Length"), excluded=tuple(banned))


def _bans_values(negated: JsonSchema) -> bool:
    return negated.keys() in ({"enum"}, {"const"})


def _banned_values(parts: Parts) -> list[Any]:
    negated = list(filter(_bans_values, _arguments(parts, "not")))
    return [value for values in _listed_values(negated) for value in values]


def _listed_values(parts: Parts) -> list[list[Any]]:
    return _arguments(parts, "enum") + [[one] for one in _arguments(parts, "const")]


def _texts(options: list[Option]) -> list[Text]:
    return [option for option in options if isinstance(option, Text)]


def _arguments(parts: Parts, keyword: str) -> list[Any]:
    return [part[keyword] for part in parts if keyword in part]


def _size(parts: Parts, what: str) -> tuple[int, int | None]:
    limits = [maximum for maximum in _arguments(parts, f"max{what}") if maximum <= MAX_SIZE]
    return max(_arguments(parts, f"min{what}"), default=0), min(limits, default=None)
