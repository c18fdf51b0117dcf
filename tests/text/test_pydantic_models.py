"""The types of pydantic's manual: the grammar allows a typical value, and only what validates."""

import collections
import dataclasses
import datetime
import enum
import fractions
import ipaddress
import json
import pathlib
import re
import typing
import uuid
import zoneinfo
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import pytest
from pydantic import BaseModel, ConfigDict, Field, StringConstraints
from typing_extensions import TypeAliasType, TypedDict

from tests.text.walks import allows, random_texts
from tidar_jax.text import schemas
from tidar_jax.text.json_schema.pydantic_models import schema_of


class Circle(BaseModel):
    kind: Literal["circle"]
    radius: int


class Square(BaseModel):
    kind: Literal["square", "box"] = "square"
    side: int = 1


class Group(BaseModel):
    kind: Literal["group"]
    shapes: list["Shape"] = Field(max_length=2)


class Aliased(BaseModel):
    model_config = ConfigDict(extra="forbid")
    first_name: str = Field(alias="firstName", deprecated=True, examples=["Ada"])
    parent: "Aliased | None" = None


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, int]
    name: str


class Colour(enum.Enum):
    RED, GREEN = "red", "grün"


class Level(enum.IntEnum):
    LOW, HIGH = 1, 10


class Point(NamedTuple):
    x: int
    y: int = 0


class Movie(TypedDict, total=False):
    title: str
    year: int


@dataclasses.dataclass
class Pair:
    left: bool
    right: None


Shape = Annotated[Circle | Square | Group, Field(discriminator="kind")]
Either = Annotated[
    Annotated[Movie, pydantic.Tag("movie")] | Annotated[dict[str, Any], pydantic.Tag("other")],
    pydantic.Discriminator(lambda value: "other"),
]
Tree = TypeAliasType("Tree", "int | list[Tree]")
Code = Annotated[str, StringConstraints(pattern=r"^[A-Z]{2}\d$")]
UUID = "123e4567-e89b-42d3-a456-426614174000"


def limited(kind, **limits):
    return Annotated[kind, Field(**limits)]


ENFORCED = [
    (int, -12),
    (float, 6.02e23),
    (pydantic.FiniteFloat, 1e-300),
    (bool | None, None),
    (Any, {"a": [1, None]}),
    (limited(int, gt=0, le=100, multiple_of=5), 35),
    (limited(float, ge=0), 1e-05),
    (limited(float, gt=-1, lt=1, multiple_of=0.25), -0.75),
    (limited(str, min_length=2, max_length=3), "ń🍵"),
    (limited(str, pattern=r"^\p{Lu}\w*-(?i:ab|c)+$"), "Émile-aBC"),
    (limited(str, pattern="@"), 'a "b" @ ń'),
    (limited(str, pattern=re.compile(r"^(?=.*\d)(?!.*x).{4,}$")), "ab3ń"),
    (limited(bytes, min_length=1), "bytes"),
    (pydantic.SecretStr, "hunter2"),
    (pathlib.Path, "/tmp/a b"),
    (Literal["a", 1, None, True], True),
    (Colour, "grün"),
    (Level, 10),
    (list[int], [1, 2]),
    (limited(list[str], min_length=1, max_length=2), ["a"]),
    (tuple[int, str, bool], [1, "a", False]),
    (tuple[int, ...], []),
    (tuple[()], []),
    (Point, [1]),
    (collections.deque[int], [1]),
    (typing.Sequence[float], [0.5]),
    (limited(set[Colour], min_length=1), ["grün", "red"]),
    (frozenset[Literal[1, 2, 3]], [3, 1]),
    (dict[str, int], {"a": 1, "b": 2}),
    (dict[int, bool], {"-3": True}),
    (dict[Code, int], {"AB1": 1}),
    (dict[limited(str, max_length=2), int], {"ab": 1}),
    (limited(dict[Colour, int], max_length=1), {"grün": 1}),
    (dict[Literal["a", "b"], int], {"b": 1, "a": 2}),
    (dict[Level, bool], {"10": True}),
    (Either, {"title": "It"}),
    (dict[uuid.UUID, None], {UUID: None}),
    (Movie, {"year": 1999, "title": "It"}),
    (Pair, {"left": True, "right": None}),
    (Shape, {"kind": "group", "shapes": [{"side": 2, "kind": "box"}]}),
    (Circle | Square | int | None, {"kind": "circle", "radius": 1}),
    (Aliased, {"firstName": "A", "parent": {"firstName": "B"}}),
    (Open, {"name": "A", "age": 3}),
    (Tree, [1, [2, []]]),
    (pydantic.RootModel[list[Level]], [1]),
    (pydantic.JsonValue, [{"a": 1.5}]),
    (Decimal, "-12.50"),
    (limited(Decimal, max_digits=5, decimal_places=2), 123.45),
    (limited(Decimal, max_digits=2, decimal_places=2), "0.05"),
    (limited(Decimal, max_digits=3), 1.25),
    (limited(Decimal, max_digits=30, decimal_places=12), "1.000000000001"),
    (limited(Decimal, decimal_places=1, gt=0), 7.5),
    (fractions.Fraction, "3/4"),
    (complex, "1.5-2j"),
    (pydantic.ByteSize, "1.5 GiB"),
    (datetime.date, "2024-02-29"),
    (datetime.time, "23:59:59.5+01:00"),
    (datetime.datetime, "2000-02-29T10:00:00Z"),
    (pydantic.AwareDatetime, "1999-12-31T10:00:00-05:00"),
    (pydantic.NaiveDatetime, "1999-12-31T10:00:00"),
    (datetime.timedelta, "P3DT12H30M5S"),
    (uuid.UUID, UUID),
    (pydantic.UUID4, UUID),
    (pydantic.UUID1, UUID.replace("-4", "-1", 1)),
    (pydantic.AnyUrl, "mailto:ada@example.org"),
    (pydantic.HttpUrl, "https://a.example.org:8080/b%20c?d=e#f"),
    (pydantic.FileUrl, "file:///etc/hosts"),
    (pydantic.PostgresDsn, "postgres://user:pass@a:5432,b/db"),
    (ipaddress.IPv4Address, "192.168.0.255"),
    (ipaddress.IPv6Address, "::1"),
    (ipaddress.IPv4Interface, "10.0.0.1/8"),
    (pydantic.IPvAnyAddress, "2001:db8::ff00:42"),
    (pydantic.IPvAnyInterface, "fe80::1/64"),
    (pydantic.Base64Bytes, "aGk="),
    (pydantic.Base64UrlBytes, "_-8="),
]
VALIDATED = [
    (set[int], [1, 2], [1, 1]),
    (frozenset[tuple[int, int]], [[1, 2], [2, 1]], [[1, 2], [1, 2]]),
    (pydantic.Json[list[int]], "[1]", '["a"]'),
    (pydantic.Json, "{}", "{"),
    (re.Pattern, "a+", "a("),
    (ipaddress.IPv4Network, "10.0.0.0/8", "10.0.0.1/8"),
    (pydantic.IPvAnyNetwork, "fe80::/10", "fe80::/1"),
    (zoneinfo.ZoneInfo, "Europe/Oslo", "Europe/Olso"),
]


def model_of(kind):
    return pydantic.create_model("Answer", __module__=__name__, value=(kind, ...))


def passes(schema, text):
    try:
        schema.check(text, repeated_keys=True)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize(("kind", "typical"), ENFORCED, ids=lambda given: str(given)[-40:])
def test_all_that_the_grammar_allows_validates(kind, typical):
    model = model_of(kind)
    schema = schemas.Schema(schema_of(model))
    lark = schema.lark("answer")
    typical = [json.dumps({"value": typical}, ensure_ascii=escaped) for escaped in (True, False)]
    assert all(allows(lark, text) for text in typical)
    for text in [*typical, *random_texts(lark, 8)]:
        model.model_validate_json(text)
        schema.check(text, repeated_keys=True)


@pytest.mark.parametrize(("kind", "right", "wrong"), VALIDATED, ids=lambda given: str(given)[-40:])
def test_what_no_grammar_can_express_is_validated_afterwards(kind, right, wrong):
    model = model_of(kind)
    schema = schemas.Schema(schema_of(model))
    right, wrong = (json.dumps({"value": value}) for value in (right, wrong))
    assert allows(schema.lark("answer"), right)
    assert passes(schema, right) and not passes(schema, wrong)
    for text in [right, *random_texts(schema.lark("answer"), 12)]:
        assert not passes(schema, text) or model.model_validate_json(text)


def test_the_objects_of_a_discriminated_union_get_no_other_keys():
    lark = schemas.Schema(model_of(Shape).model_json_schema()).lark("answer")
    assert allows(lark, '{"value": {"kind": "circle", "radius": 1}}')
    assert not allows(lark, '{"value": {"kind": "circle", "radius": 1, "side": 2}}')
    assert not allows(lark, '{"value": {"kind": "circle", "radius": 1}, "more": 2}')
    assert not allows(lark, '{"value": {"side": 2}}')  # a tag's default does not excuse it


@pytest.mark.parametrize(
    ("limits", "ending", "typical"),
    [
        ({}, r"\d*\.?\d*$", "-12.5"),
        ({"decimal_places": 2}, r"\d*\.?\d{0,2}0*$", "1234.56"),
        ({"max_digits": 4}, r"(?:\d{0,4}|(?=[\d.]{1,5}0*$)\d*\.\d*0*$)", "1.234"),
        (
            {"max_digits": 5, "decimal_places": 2},
            r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)",
            "123.45",
        ),
    ],
)
def test_a_decimal_as_pydantic_2_13_writes_it(limits, ending, typical):
    string = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*" + ending}
    for number, bound in [
        ({"type": "number"}, {}),
        ({"type": "number", "maximum": 2e3}, {"le": 2000}),
    ]:
        schema = schemas.Schema({"anyOf": [number, string]})
        lark, adapter = (
            schema.lark("answer"),
            pydantic.TypeAdapter(limited(Decimal, **limits, **bound)),
        )
        assert allows(lark, typical) and allows(lark, f'"{typical}"') == (not bound)
        for text in random_texts(lark, 25):
            adapter.validate_json(text)
            schema.check(text, repeated_keys=True)
