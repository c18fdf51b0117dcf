"""Structured output: each reply matches its grammar, and is the one that AR gives for its seed."""

import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest

import tidar_jax
from tests.chats import tool
from tests.support import GGUF, story_prompts
from tidar_jax import Engine, decode, stream
from tidar_jax.text import schemas


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def listed(items, most=3, **more):
    return {"type": "array", "items": items, "maxItems": most, **more}


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=0, le=30)


class Home(pydantic.BaseModel):
    pets: list[Pet] = pydantic.Field(max_length=2)
    owner: str | None = pydantic.Field(max_length=8)


WORD, FLAG = {"type": "string", "maxLength": 10}, {"type": "boolean"}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
NODE = record(value=DIGIT, next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})
SCHEMAS = [
    {"type": "object"},
    record(name=WORD, age={"type": "integer", "minimum": 18, "exclusiveMaximum": 120}),
    record(a=record(b=record(c=record(d=FLAG)))),
    {"enum": ["red", "réd", "赤", 3, None, {"a": [1]}]},
    record(größe=DIGIT, 名前={"enum": ["🍵", "«thé»"]}),
    {"$defs": {"node": NODE}, "$ref": "#/$defs/node"},
    Home.model_json_schema(),
    listed({"type": "integer", "minimum": -50, "maximum": 50}, 5, minItems=2),
    listed(listed(FLAG, 2), 2),
    {"type": "number", "minimum": 0.25, "maximum": 0.75, "multipleOf": 0.05},
    {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 700},
    {"type": "string", "minLength": 3, "maxLength": 6},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    record(day={"type": "string", "format": "date"}),
    {"anyOf": [WORD, DIGIT, listed(WORD, 1)]},
    {"allOf": [record(a=DIGIT), record(b=FLAG)]},
    {"type": "array", "prefixItems": [WORD, DIGIT, FLAG], "items": False, "minItems": 3},
    {"type": "object", "additionalProperties": DIGIT, "maxProperties": 2},
    {"type": "object", "properties": {"a": FLAG, "b": DIGIT, "c": {"const": 'say "\\hi"\n'}}},
    record(id={"type": ["integer", "null"], "minimum": 0, "maximum": 99}, tags=listed(WORD, 2)),
]
TREE = {"layout": "tree", "draft_len": 4}


@pytest.mark.slow
def test_sampled_replies_are_valid_and_equal_ar_s(drafter_model):
    each = 25
    prompts, stopped = story_prompts(drafter_model, each), 0
    for at, schema in enumerate(SCHEMAS):
        options = {"json_schema": schema, "temperature": 1, "seed": at * each, "max_new_tokens": 64}
        replies = decode(drafter_model, prompts, **options, **TREE)
        assert replies == decode(drafter_model, prompts, **options, mode="ar")
        for reply in (reply for reply in replies if reply.finish_reason != "length"):
            stopped += 1
            if schema.get("type") != "number":  # the validator's multipleOf fails on rounding
                jsonschema.validate(json.loads(reply.text), schema)
            else:
                assert json.loads(reply.text) in [n / 100 for n in range(25, 76, 5)]
    assert stopped > 0.7 * each * len(SCHEMAS)


@pytest.mark.parametrize(
    "option",
    [
        {"regex": r"^(yes|no), [0-9]{2}$"},
        {"grammar": 'start: ("yes" | "no") ", " /[0-9]{2}/'},
        {"grammar": 'root ::= ("yes" | "no") ", " [0-9] [0-9]\r\n'},
    ],
)
@pytest.mark.thorough
def test_a_regex_and_both_kinds_of_grammar(drafter_model, option):
    for model in (drafter_model, drafter_model.with_config(end_tokens=()))[
        : 1 + ("regex" in option)
    ]:
        for reply in decode(model, ["One day"] * 3, temperature=2, seed=0, **option, **TREE):
            assert re.fullmatch(r"(yes|no), \d\d", reply.text) and reply.finish_reason == "stop"


def test_forced_tokens_are_drafts_and_no_default_limit_cuts_them(drafter_model):
    text = "zq9 " * 100
    [reply] = decode(drafter_model, "One day", regex=text, **TREE)
    assert reply.text == text and len(reply.token_ids) > 256
    assert reply.steps == -(-len(reply.token_ids) // 4)


def test_a_pydantic_class_gives_json_with_no_other_keys_or_blanks(drafter_model):
    chunks = list(stream(drafter_model, "One day", json_schema=Home, temperature=2, seed=1, **TREE))
    text = "".join(chunk.text for chunk in chunks)
    assert list(json.loads(text)) == ["pets", "owner"] and Home.model_validate_json(text)
    assert text.startswith('{"pets": [')


@pytest.mark.slow
def test_a_grammar_holds_through_preemption_and_with_steps_launched_ahead(drafter_model):
    engine, prompts = Engine(drafter_model, cache_tokens=256), story_prompts(drafter_model, 8)
    engine.stepper.looks_ahead = True
    shared = {"temperature": 1, "max_new_tokens": 50, "seed": 0, "ignore_eos": True}
    bound = {"regex": "[a-z ]{200}", "ignore_eos": False}
    asked = [(p, shared | (bound if at % 2 else {})) for at, p in enumerate(prompts)]
    done, requests = {}, []
    for prompt, options in asked:
        requests.append(engine.add(prompt, **options, **TREE))
        engine.step()
    while engine.busy:
        done |= {request: chunk.completion for request, chunk in engine.step()}
    assert engine.scheduler.counts["preempted"]
    for request, (prompt, options) in zip(requests, asked, strict=True):
        assert [done[request]] == decode(drafter_model, [prompt], **options, mode="ar")


def nested(depth):
    return listed(nested(depth - 1)) if depth else FLAG


def circular():
    schema = {}
    schema["anyOf"] = [schema] * 1000
    return schema


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"type": "float"}}, "json_schema cannot be.*type must be.*float"),
        ({"tools": [tool("f", x={"$ref": "other.json"})]}, "parameters of f.*other.json"),
        ({"json_schema": {"$ref": "#/$defs/missing"}}, "json_schema cannot be.*missing"),
        ({"json_schema": DIGIT | {"minimum": 10}}, "json_schema cannot be.*minimum"),
        ({"json_schema": {"$ref": "#"}}, "json_schema cannot be"),
        ({"json_schema": nested(100)}, "limit of 64 levels"),
        ({"json_schema": circular()}, "limit of"),
        ({"json_schema": {"enum": list(range(10**6))}}, "limit of 65536 characters"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"regex": "(?<=a)b"}, "regex cannot be"),
        ({"grammar": "start: missing"}, "grammar cannot be.*missing"),
        ({"regex": "a", "json_schema": FLAG}, "only one of"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"regex": "a", "mode": "diffusion"}, "regex is not for mode"),
        ({"tools": [{"function": {"name": "a b"}}]}, "tools: function.name"),
        ({"tools": [{"function": {"name": "a"}}] * 2}, "same name"),
        ({"tool_choice": "required"}, "not in tools"),
    ],
    ids=range(17),
)
def test_what_cannot_be_enforced_is_refused_before_it_takes_a_row(drafter_model, options, cause):
    engine = Engine(drafter_model, cache_tokens=256)
    with pytest.raises(ValueError, match=cause):
        engine.add("One day", **options)
    assert not engine.busy


@pytest.mark.thorough
def test_an_object_may_have_as_many_properties_as_the_limit_holds(drafter_model, monkeypatch):
    monkeypatch.setattr(schemas, "COMPILE_SECONDS", 40.0)  # the type checks slow it twentyfold
    schema = {"type": "object", "properties": {f"k{at}": {"const": 1} for at in range(2500)}}
    [reply] = decode(drafter_model, "One", json_schema=schema, max_new_tokens=9, **TREE)
    assert reply.finish_reason == "stop" or len(reply.token_ids) == 9


def test_a_long_chain_of_rules_does_not_overflow_the_stack(drafter_model):
    rules = "".join(f"r{at}:r{at + 1}\n" for at in range(5000))
    [reply] = decode(drafter_model, "One", grammar=f'start: r0\n{rules}r5000: "a"', **TREE)
    assert reply.text == "a"


@pytest.mark.thorough
def test_with_sentencepiece_the_text_is_what_the_grammar_read():
    model = tidar_jax.load(GGUF / "llama-Q4_K_M.gguf")
    for regex in (" the [a-z]{3}", "the é🍵[0-9]"):
        [reply] = decode(model, "a", regex=regex, mode="ar")
        assert re.fullmatch(regex, reply.text)
