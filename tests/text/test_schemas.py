"""A schema's grammar and its validation, without a model."""

import itertools
import json
import time

import jsonschema
import pytest

from tests.text.walks import allows, random_texts
from tidar_jax.text import schemas
from tidar_jax.text.json_schema import values

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def record(optional=(), **properties):
    required = [key for key in properties if key not in optional]
    return {"type": "object", "properties": properties, "required": required}


def lark(schema, syntax="json"):
    return schemas.Schema(schema).lark(syntax)


def error_of(schema, value):
    try:
        schemas.Schema(schema).check(json.dumps(value), repeated_keys=False)
    except ValueError as error:
        return str(error)
    return None


def with_keys(keys):
    return "{" + ", ".join(f'"{key}": 1' for key in keys) + "}"


@pytest.mark.parametrize("syntax", ["json", "answer"])
def test_keys_come_once_and_in_any_order_except_an_answers_required_ones(syntax):
    inner = record("cd", a=INTEGER, b=INTEGER, c=INTEGER, d=INTEGER)
    grammar = lark(record(rows={"type": "array", "items": inner}), syntax)
    for keys in (k for n in range(5) for k in itertools.product("abcd", repeat=n)):
        is_valid = len(set(keys)) == len(keys) and {"a", "b"} <= set(keys)
        is_allowed = is_valid and (syntax == "json" or keys.index("a") < keys.index("b"))
        assert allows(grammar, f'{{"rows": [{with_keys(keys)}]}}') == is_allowed, keys


@pytest.mark.parametrize(("count", "required"), [(64, 64), (64, 0), (300, 3), (300, 100)])
def test_a_grammar_grows_only_in_proportion_to_the_properties(count, required):
    keys = [f"k{n}" for n in range(count)]
    schema = record(keys[required:], **dict.fromkeys(keys, INTEGER))
    grammar = lark(schema)
    assert len(grammar) < 100 * count
    in_order = keys[50:required] if count > 64 else []
    shuffled = [key for key in reversed(keys) if key not in in_order]
    assert allows(grammar, with_keys(shuffled + in_order))
    assert not allows(grammar, with_keys([*keys, keys[0]]))
    assert not required or not allows(grammar, with_keys(keys[: required - 1] + keys[required:]))
    with pytest.raises(ValueError, match="a key comes twice"):
        schemas.Schema(schema).check(with_keys([*keys, keys[-1]]), repeated_keys=False)


@pytest.mark.parametrize(
    "schema",
    [
        STRING,
        {"maxLength": 9},
        {"pattern": "^[^0-9]+$"},
        {"pattern": "ń"},
        {"enum": ["Gdańsk/🍵\n"]},
    ],
)
def test_every_escape_is_allowed_whole(schema):
    grammar = lark(record(city=STRING | schema))
    assert allows(grammar, r'{"city": "Gda\u0144sk/\ud83c\udf75\n"}')
    assert allows(grammar, '{"city": "Gdańsk/🍵\\n"}')
    assert "enum" in schema or allows(grammar, r'{"city": "\u0047da\u0144sk\/\uD83C\uDF75\u000a"}')
    for half in (r"\ud83c", r"\udf75"):
        assert not allows(grammar, f'{{"city": "ń{half}"}}')


def test_a_pattern_holds_for_the_character_that_an_escape_means():
    grammar = lark(STRING | {"pattern": "^[ą-ż🍴-🎅]$"})
    for code in (*range(0x100, 0x190), *range(0x1F370, 0x1F390)):
        is_in_set = "ą" <= chr(code) <= "ż" or "🍴" <= chr(code) <= "🎅"
        assert allows(grammar, json.dumps(chr(code))) == is_in_set


def when_kind_is(kind):
    return {"if": {"properties": {"kind": {"const": kind}}}, "then": record(**{kind: INTEGER})}


EITHER = record("ab", a=INTEGER, b=INTEGER)
TAG = {"kind": {"enum": ["a", "b"]}}
ENFORCED = [
    ({"allOf": [record(a=INTEGER), record("b", b=STRING)]}, {"b": "", "a": 1}, {"a": 1, "b": 2}),
    (record("a", a=INTEGER) | {"anyOf": [record(b=INTEGER), record(c=INTEGER)]}, {"c": 1}, {}),
    (record("ab", a=INTEGER, b=INTEGER) | {"minProperties": 1, "maxProperties": 1}, {"b": 1}, {}),
    (record("ab", a=INTEGER, b=INTEGER) | {"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
    (record("a", a={"not": {}}, b=INTEGER), {"b": 1}, {"a": 1, "b": 1}),
    ({"type": "object", "propertyNames": {"maxLength": 1}}, {"a": 1}, {"ab": 1}),
    ({"properties": {"a": {"type": "null", "required": True}}, "type": "object"}, {"a": None}, {}),
    ({"type": "array", "items": [INTEGER], "additionalItems": False}, [1], [1, 2]),
    ({"type": "array", "items": {"enum": [1, "a", [2]]}, "uniqueItems": True}, [[2], 1], [1, 1]),
    ({"type": "integer", "minimum": 0, "exclusiveMinimum": True}, 1, 0),
    ({"type": "number", "multipleOf": 0.1, "maximum": 9, "minimum": 0}, 0.3, 0.35),
    ({"enum": ["a", "bb", 3], "type": "string", "minLength": 2}, "bb", "a"),
    (STRING | {"not": {"enum": ["", "a"]}, "maxLength": 1}, "b", "a"),
    (STRING | {"pattern": r"^(?!a)\w+?$|^-$"}, "ba", "ab"),
    (STRING | {"format": "email"}, "a.b@c.org", "a" * 250 + "@c.org"),
    (STRING | {"pattern": r"^\d$"}, "1", "1\n"),
    ({"anyOf": [STRING | {"pattern": "^a$", "minLength": 2}, {"type": "null"}]}, None, "a"),
    ({"$defs": {"n": {"$anchor": "n", "type": "integer"}}, "$ref": "#n"}, 1, "a"),
    (STRING | {"pattern": r"^[\w-.]+@[+-\d]$"}, "a-b.c@-", "a/b@1"),
    (STRING | {"pattern": "(?xi) ^ a # a comment\n (?-i: b ) $"}, "Ab", "AB"),
    (STRING | {"pattern": r"^[a\uD800\uDC00-\uDBFF\uDFFF]$"}, "🍵", "b"),
    (STRING | {"pattern": r"^\d\d:\d\d$", "format": "time"}, "10:30", "10:30:00Z"),
    (STRING | {"pattern": "^a$", "maxLength": 2**53}, "a", "b"),
    ({"type": "array", "items": INTEGER, "maxItems": 2**53}, [1], ["a"]),
    (record(a=INTEGER) | {"discriminator": {"propertyName": "kind"}}, {"a": 1}, {}),
    (
        {
            "$ref": "#/$defs/A",
            "$defs": {"A": record(b={"$ref": "#/$defs/B"}) | {"id": "A"}, "B": INTEGER},
        },
        {"b": 1},
        {"b": "a"},
    ),
    (EITHER | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 1}, {"a": 1, "b": 1}),
    (EITHER | {"not": {"required": ["a", "b"]}}, {"a": 1}, {"a": 1, "b": 1}),
    ({"type": "object", "not": record(a=STRING)}, {"a": 1, "other": 2}, {"a": ""}),
    (record(**TAG) | when_kind_is("a"), {"kind": "a", "a": 1}, {"kind": "a"}),
    (record(**TAG) | when_kind_is("a"), {"kind": "b"}, {"kind": "a", "a": ""}),
    (
        record(kind={"enum": [*"abcdefghij"]}) | {"allOf": [*map(when_kind_is, "abcdefghij")]},
        {"kind": "j", "j": 1},
        {"kind": "j"},
    ),
]
VALIDATED = [
    ({"oneOf": [INTEGER, {"type": "number", "minimum": 5}]}, 1, 7),
    ({"type": "array", "contains": {"const": 1}}, [2, 1], [2]),
    (STRING | {"pattern": r"^(\w)\1\b"}, "aa", "ab"),
    (INTEGER | {"if": {"minimum": 5}, "then": {"multipleOf": 2}}, 6, 7),
    (record("a", a={"$ref": "#"}) | {"not": record(a={"$ref": "#"})}, {}, {"a": {}}),
]


@pytest.mark.parametrize(("schema", "right", "wrong"), ENFORCED)
def test_keywords_that_the_grammar_enforces(schema, right, wrong):
    grammar = lark(schema)
    assert allows(grammar, json.dumps(right)) and not allows(grammar, json.dumps(wrong))
    assert not error_of(schema, right) and (error_of(schema, wrong) or "format" in schema)
    assert not any(error_of(schema, json.loads(text)) for text in random_texts(grammar, 5))


@pytest.mark.parametrize(("schema", "right", "wrong"), VALIDATED)
def test_keywords_that_only_validation_enforces(schema, right, wrong):
    assert allows(lark(schema), json.dumps(right))
    assert not error_of(schema, right) and error_of(schema, wrong)
    for value in map(json.loads, random_texts(lark(schema), 10)):
        is_valid = jsonschema.Draft202012Validator(schema).is_valid(value)
        assert is_valid == (not error_of(schema, value))


@pytest.mark.parametrize(
    ("name", "string"),
    [
        ("uri", "s3://2024-logs/key"),
        ("uri", "s3://my_bucket/key"),
        ("uri", "note://1"),
        ("uri", "http://my_service:8080/a"),
        ("uri", "https://example.org./"),
        ("hostname", "3f4a9c"),
    ],
)
def test_a_format_allows_the_hosts_of_buckets_and_containers(name, string):
    assert allows(lark(STRING | {"format": name}), json.dumps(string))


def test_a_tool_may_spell_its_types_as_python_or_gemini_does():
    parameters = record(a={"type": "float"}, b={"type": "STRING"}, c={"type": "any"})
    grammar = schemas.of_arguments(parameters | {"type": "dict"}).lark("json")
    assert allows(grammar, '{"a": 0.5, "b": "", "c": [1]}')
    assert not allows(grammar, '{"a": "", "b": "", "c": [1]}')
    from_php = schemas.of_arguments({"type": "object", "properties": []}).lark("json")
    assert allows(from_php, "{}") and not allows(from_php, '{"a": 1}')
    with pytest.raises(ValueError, match=r"type must be.*banana"):
        schemas.of_arguments(record(a={"type": "banana"}))


@pytest.mark.parametrize("value", ["abc", "[1, 2, 3, 4]", '{"a": "b"}'])
def test_an_xml_argument_may_be_a_short_string_or_a_longer_array_or_object(value):
    grammar = lark(record(a={"type": ["string", "array", "object"], "maxLength": 5}), "xml")
    assert allows(grammar, f"<parameter=a>\n{value}\n</parameter>\n</function>")


def test_a_reference_never_leaves_the_schema(tmp_path):
    (tmp_path / "other.json").write_text(json.dumps(INTEGER))
    reference = {"$ref": (tmp_path / "other.json").as_uri()}
    for schema in (reference, {"not": reference}, {"contains": reference}):
        with pytest.raises(ValueError, match=r"other\.json leads to nothing in this schema"):
            schemas.Schema(schema)


def doubling(levels):
    """A schema whose validation tries 2 ** levels alternatives."""
    named = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(levels)}
    return {"$defs": named | {str(levels): INTEGER}, "$ref": "#/$defs/0"}


SLOW_PATTERN, SLOW_TEXT = r"^(a|aa)+\1$", "a" * 80 + "!"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (
            {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": SLOW_PATTERN},
            SLOW_TEXT,
        ),
        ({"additionalProperties": False, "patternProperties": {SLOW_PATTERN: {}}}, {SLOW_TEXT: 1}),
        ({"$defs": doubling(60)["$defs"], "not": {"$ref": "#/$defs/0"}, "type": "string"}, "a"),
    ],
)
def test_slow_validation_gives_up_quickly(schema, value):
    start = time.process_time()
    assert "past the limit" in error_of(schema, value)
    assert time.process_time() - start < 1.5


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (doubling(60), "multiply past the limit of 500"),
        ({"pattern": "((a{999}){999}){999}"}, "repeats past the limit"),
        ({"pattern": "a("}, "malformed"),
        ({"required": "a"}, "required must be a list of names"),
        (record(next={"$ref": "#"}), "no value fits"),
        (record(a=record(b=STRING | {"minLength": 2, "maxLength": 1})), r"\$\.a\.b.*minLength"),
        ({"anyOf": [INTEGER, {"$ref": "#"}]}, "leads back to itself"),
        ({"pattern": "".join(rf"[\p{{L}}{n}]" for n in range(5000))}, "past the limit of 0.5 s"),
    ],
)
def test_a_schema_is_refused_with_the_cause(schema, cause, monkeypatch):
    monkeypatch.setattr(schemas, "COMPILE_SECONDS", 0.5)
    monkeypatch.setattr(values, "MAX_BRANCHES", 500)
    with pytest.raises(ValueError, match=cause):
        lark(schema)
