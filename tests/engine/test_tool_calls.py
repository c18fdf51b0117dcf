"""Tool calls and reasoning: what the grammar lets through, and what the reply makes of it."""

import itertools
import json

import jsonschema
import pytest

from tests.chats import GRANITE, TEMPLATES, THINKING, TOOLS, tool, with_template
from tests.engine.writing import (
    ADDED,
    CHAT,
    SPECIAL,
    XML,
    calls,
    chunks_of,
    streamed_arguments,
    with_added_tokens,
    written,
)
from tidar_jax import decode
from tidar_jax.errors import UsageError

CITY, NUMBERS = '{"city": "}\\" Köln"}', '{"numbers": [1, 2]}'
HERMES = (
    f'<tool_call>\n{{"name": "weather", "arguments": {CITY}}}\n</tool_call>\n'
    f'<tool_call>\n{{"name": "add", "arguments": {NUMBERS}}}\n</tool_call>'
)
TWO_CALLS = {
    "qwen": HERMES,
    "no tools": HERMES,
    "llama": f'{{"name": "weather", "parameters": {CITY}}}; '
    f'{{"name": "add", "parameters": {NUMBERS}}}',
    "mistral": f'[TOOL_CALLS] [{{"name": "weather", "arguments": {CITY}, "id": "abc123xyz"}}, '
    f'{{"name": "add", "arguments": {NUMBERS}}}]',
    "granite": f'<|tool_call|>[{{"name": "weather", "arguments": {CITY}}}, '
    f'{{"name": "add", "arguments": {NUMBERS}}}]',
    "xml": '<tool_call>\n<function=weather>\n<parameter=city>\n}" Köln\n</parameter>\n</function>'
    "\n</tool_call>\n<tool_call>\n<function=add>\n<parameter=numbers>\n[1, 2]\n</parameter>\n"
    "</function>\n</tool_call>",
    "mistral named": f"[TOOL_CALLS]weather[CALL_ID]abc123xyz[ARGS]{CITY}"
    f"[TOOL_CALLS]add[ARGS]{NUMBERS}",
}
NAME = {"type": "object", "properties": {"name": {"type": "string"}}}
FORMS = TEMPLATES | {"xml": XML, "granite": GRANITE}
SPECIAL_OR_PLAIN = [True, pytest.param(False, marks=pytest.mark.thorough)]
"""The kind of token that a marker is."""


def offered(name, parameters):
    return [{"type": "function", "function": {"name": name, "parameters": parameters}}]


def hermes(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def xml(name, **arguments):
    each = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{each}</function>\n</tool_call>"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("special", SPECIAL_OR_PLAIN)
@pytest.mark.thorough
def test_each_form_is_parsed_whole_and_streamed(joint_model, form, special):
    model, text = with_template(joint_model, FORMS[form], special), TWO_CALLS[form]
    for options in ({}, {"tool_choice": "required"}, {"json_schema": NAME}):
        done = written(model, text, tools=TOOLS, **options)
        assert calls(done) == [("weather", CITY), ("add", NUMBERS)]
        assert (done.text, done.finish_reason) == ("", "tool_calls")
        assert len({call["id"] for call in done.tool_calls}) == 2
        assert written(model, text.replace("[1, 2]", "[3]"), tools=TOOLS, **options) is None

    assert written(model, text, tools=TOOLS, tool_choice="add") is None
    assert written(model, "No", tools=TOOLS, tool_choice="required") is None
    assert written(model, text, tools=TOOLS, tool_choice="none").tool_calls is None
    for answer, options in [
        (' {"name" <tool [TOOL\n', {}),
        ('{"name": "Mina"}', {}),
        ('{"name": "<tool_call>"}', {"json_schema": NAME}),
        ('{"name": "add"}', {"json_schema": NAME}),
    ]:
        done = written(model, answer, tools=TOOLS, **options)
        assert (done.text, done.tool_calls, done.finish_reason) == (answer, None, "stop")


def test_granite_may_write_another_marker_than_its_template_shows(joint_model):
    text = TWO_CALLS["granite"].replace("<|tool_call|>", "<tool_call>")
    for options in ({}, {"tool_choice": "required"}):
        done = written(with_template(joint_model, GRANITE, True), text, tools=TOOLS, **options)
        assert (calls(done), done.text) == ([("weather", CITY), ("add", NUMBERS)], "")


@pytest.mark.parametrize("special", [True, False])
def test_text_may_come_before_a_call(joint_model, special):
    model = with_template(joint_model, TEMPLATES["qwen"], special)
    done = written(model, f"Let me see.\n\n{HERMES}\n", tools=TOOLS)
    assert done.text == "Let me see." and len(done.tool_calls) == 2
    assert calls(written(model, HERMES, tools=TOOLS, parallel_tool_calls=False)) == [
        ("weather", CITY)
    ]


@pytest.mark.parametrize("special", [True, False])
def test_reasoning_is_separated_and_a_schema_binds_only_the_answer(joint_model, special):
    model, thought = with_template(joint_model, THINKING, special), "\nHm, {a} </b>.\n</think>\n\n"
    answer, opened = '{"name": "Mina"}', {"chat_template_kwargs": {"opener": "<think>\n"}}
    for start, options in [
        ("<think>", {"json_schema": NAME}),
        ("", {"json_schema": NAME, **opened}),
        ("<think>", {"separate_reasoning": True}),
        ("", {"reasoning_effort": "low", **opened}),
    ]:
        done = written(model, start + thought + answer, **options)
        assert (done.reasoning, done.text) == ("Hm, {a} </b>.", answer)
    done = written(model, f"<think>{thought}{HERMES}", tools=TOOLS)
    assert done.reasoning == "Hm, {a} </b>." and len(done.tool_calls) == 2
    assert written(model, answer, json_schema=NAME).reasoning is None
    assert written(model, f"<think>{thought}No", json_schema=NAME) is None
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert written(model, f"<think>{thought}{answer}", json_schema=NAME, **off) is None
    begun = [*CHAT, {"role": "assistant", "content": "<think>\nWell" + ", well" * 30}]
    done = written(model, thought + answer, begun, json_schema=NAME, continue_final_message=True)
    assert (done.reasoning, done.text) == ("Hm, {a} </b>.", answer)
    unasked = written(model, f"<think>{thought}No")
    assert unasked.reasoning is None and "Hm" in unasked.text


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.thorough
def test_a_required_call_fits_its_schema_and_equals_ar_s(joint_model, form):
    model = with_template(joint_model, FORMS[form])
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    options |= {"temperature": 1.5, "seed": 0}
    replies = decode(model, [CHAT] * 4, **options, draft_len=3)
    assert replies == decode(model, [CHAT] * 4, **options, mode="ar")
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
    for [(name, arguments)] in map(calls, replies):
        jsonschema.validate(json.loads(arguments), schemas[name])


@pytest.mark.parametrize("special", SPECIAL_OR_PLAIN)
def test_llama_may_put_its_python_tag_before_a_call(joint_model, special):
    model, tag = with_template(joint_model, TEMPLATES["llama"], special), "<|python_tag|>"
    typed = f'{{"type": "function", "name": "weather", "parameters": {CITY}}}'
    for options in ({}, {"tool_choice": "required"}, {"json_schema": NAME}):
        done = written(model, tag + TWO_CALLS["llama"], tools=TOOLS, **options)
        assert (done.text, calls(done)) == ("", [("weather", CITY), ("add", NUMBERS)])
        for text in (typed, tag + typed):
            assert calls(written(model, text, tools=TOOLS, **options)) == [("weather", CITY)]
    done = written(model, f"Let me see. {tag}{typed}", tools=TOOLS)
    assert (done.text, calls(done)) == ("Let me see.", [("weather", CITY)])

    search = [tool("brave_search", query={"type": "string"}, count={"type": "integer"})]
    done = written(model, f'{tag}brave_search.call(count=2, query="a=\\")")', tools=search)
    assert calls(done) == [("brave_search", '{"count": 2, "query": "a=\\")"}')]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "123", "123"),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, '\n if a < b:\n\t"\\n</parameter> ń\n', None),
        ({"type": "string", "pattern": r'^"\w+"$'}, '"ab"', '"ab"'),
        ({"type": "integer"}, "123", 123),
        ({"type": "number", "maximum": 1}, "-0.5", -0.5),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "null"]}, "true", "true"),
        ({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 20}]}, "12", "12"),
        ({"enum": ["1", 2, "auto"]}, "1", "1"),
        ({"type": "object"}, '{"a": ["b", null]}', {"a": ["b", None]}),
        ({}, "[1]", [1]),
        ({}, "[1", "[1"),
    ],
)
def test_an_xml_argument_has_the_type_of_its_schema(joint_model, schema, text, value):
    model = with_added_tokens(joint_model, XML)
    [(_, arguments)] = calls(written(model, xml("f", x=text), tools=[tool("f", x=schema)]))
    assert arguments == json.dumps({"x": text if value is None else value}, ensure_ascii=False)


def test_an_xml_call_is_constrained_and_its_strings_are_streamed(joint_model):
    model = with_added_tokens(joint_model, XML)
    tools = [tool("f", text={"type": "string"}, size={"type": ["integer", "null"]})]
    done = written(model, "So.\n\n" + xml("f", size="None", text="a"), tools=tools)
    assert (done.text, calls(done)) == ("So.", [("f", '{"size": null, "text": "a"}')])
    for wrong in ({"text": "a"}, {"text": "a", "size": "big"}, {"text": "a", "size": 1, "x": 1}):
        assert written(model, xml("f", **wrong), tools=tools) is None
    assert calls(written(model, xml("now"), tools=offered("now", None))) == [("now", "{}")]
    begun = "<tool_call>\n<function=f>\n<parameter=text>\n" + "word " * 9
    chunks = chunks_of(model, begun, tools=tools, ending="length")
    assert streamed_arguments(chunks).startswith('{"text": "word word word word')


def test_tools_and_grammars_ban_no_token_that_spells_text(joint_model):
    model, tags = with_added_tokens(joint_model, THINKING), "a <table><code><｜é｜><think> b"  # noqa: RUF001
    say = {"tools": [tool("say", text={"type": "string"})]}
    assert written(model, f"{tags}{SPECIAL}c", **say).text == f"{tags}c"
    done = written(model, f"<think>{tags} <tool_call> {SPECIAL}c</think>{tags}", **say)
    assert (done.reasoning, done.text) == (f"{tags} <tool_call> c", tags)
    quoted = json.dumps({"text": " ".join(ADDED)}, ensure_ascii=False)
    assert calls(written(model, hermes("say", quoted), **say)) == [("say", quoted)]
    assert written(model, quoted, json_schema={"type": "object"}).text == quoted
    for option in ({"regex": "a .* b"}, {"grammar": 'start: "a " /.*/'}):
        assert written(model, tags, **option).text == tags


def test_a_grammar_may_name_a_token_and_spell_out_a_special_one(joint_model):
    model = with_added_tokens(joint_model, TEMPLATES["qwen"])
    named = {"grammar": 'start: <code> /[^!]*/ <table> "<code>" // <table>'}
    assert written(model, "<code>a<table><code>", **named).text == "<code>a<table><code>"
    assert written(model, "<code>a<table>b", **named) is None
    model = with_template(joint_model, TEMPLATES["qwen"])
    [reply] = decode(model, "One day", regex=r"a<\|endoftext\|>[bc]", mode="ar")
    assert reply.text[:-1] == "a<|endoftext|>"


@pytest.mark.parametrize("template", [TEMPLATES["qwen"], XML])
def test_arguments_may_come_in_any_order(joint_model, template):
    model = with_template(joint_model, template)
    listed = {"query": {"type": "string"}, "limit": {"type": "integer"}, "language": {}}
    tools = offered("search", {"type": "object", "properties": listed, "required": ["query"]})
    for pairs in itertools.permutations({"query": "tea", "language": "fr", "limit": 3}.items()):
        arguments = json.dumps(dict(pairs))
        text = xml("search", **dict(pairs)) if template == XML else hermes("search", arguments)
        assert calls(written(model, text, tools=tools)) == [("search", arguments)]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_that_fails_a_keyword_which_no_grammar_enforces_is_an_error(joint_model, choice):
    model = with_template(joint_model, TEMPLATES["qwen"])
    numbers = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    options = {"tools": [tool("add", numbers=numbers)], "tool_choice": choice}
    assert calls(written(model, hermes("add", NUMBERS), **options)) == [("add", NUMBERS)]
    assert written(model, hermes("add", '{"numbers": ["a"]}'), **options) is None

    chunks = chunks_of(model, hermes("add", '{"numbers": [1, 1]}'), **options)
    done = chunks[-1].completion
    assert (done.finish_reason, done.tool_calls) == ("error", None)
    assert isinstance(done.error, UsageError) and "add" in str(done.error)
    assert "$.numbers: an item comes twice" in str(done.error)
    assert not streamed_arguments(chunks).endswith("}")

    free = {"tools": offered("add", {"type": "object"}), "tool_choice": choice}
    assert "a key comes twice" in str(
        written(model, hermes("add", '{"a": 1, "a": 2}'), **free).error
    )


def test_a_call_that_is_cut_short_never_looks_whole(joint_model):
    for template, text in [(TEMPLATES["qwen"], hermes("add", NUMBERS)), (XML, TWO_CALLS["xml"])]:
        model = with_template(joint_model, template)
        begun = text[: text.index("2]") + 2]
        done = written(model, begun, tools=TOOLS, ending="length")
        assert done.finish_reason == "length" and calls(done)[-1][1][-1] != "}"

    model, say = with_template(joint_model, TEMPLATES["qwen"]), [tool("say", text={})]
    done = written(model, hermes("say", '{"text": "</tool_call>"}'), tools=say, stop="</tool_call>")
    assert done.tool_calls is None and "a stop string cut the model's call" in str(done.error)
    done = written(model, HERMES, tools=TOOLS, stop="</tool_call>")
    assert (done.finish_reason, calls(done)) == ("tool_calls", [("weather", CITY)])
    done = written(model, f"See: {HERMES}", tools=TOOLS, stop=["\n", "ln", ": x"])
    assert (done.text, len(done.tool_calls)) == ("See:", 2)


def test_an_answer_that_fails_its_schema_is_an_error(joint_model):
    schema = {"type": "array", "items": {"enum": [1]}, "minItems": 1, "not": {"contains": {}}}
    with pytest.raises(UsageError, match="the model's answer failed the check against its schema"):
        decode(joint_model, "One day", json_schema=schema | {"maxItems": 2}, mode="ar")
