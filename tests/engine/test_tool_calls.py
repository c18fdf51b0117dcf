"""Tool calls and reasoning: what the grammar lets through, and what the reply makes of it."""

import itertools
import json

import jsonschema
import pytest

from tests.chats import TEMPLATES, THINKING, TOOLS, tool, with_template
from tidar_jax import decode
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.reply import Reply
from tidar_jax.engine.requests import make_request

CHAT, END = [{"role": "user", "content": "Mina had"}], "<|endoftext|>"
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
    "mistral named": f"[TOOL_CALLS]weather[CALL_ID]abc123xyz[ARGS]{CITY}"
    f"[TOOL_CALLS]add[ARGS]{NUMBERS}",
}
NAME = {"type": "object", "properties": {"name": {"type": "string"}}}
each_form = pytest.mark.parametrize(("form", "special"), [*itertools.product(TEMPLATES, [1, 0])])


def written(model, text, chat=CHAT, **options):
    """The completion if the model wrote this, or None if it may not. Tokens come one by one."""
    request = make_request(model, chat, DecodeOptions(**options), 0)
    reply, chunks = Reply(model, request), []
    for token in model.tokenizer.encode(text + END):
        tokens, ending = (
            request.constraint.advance([token]) if request.constraint else ([token], None)
        )
        chunks.append(reply.extend(tokens, 0, ending=ending))
        if done := chunks[-1].completion:
            break
    if done.finish_reason == "length":
        return None
    assert "".join(chunk.text for chunk in chunks) == done.text
    assert "".join(chunk.reasoning for chunk in chunks) == (done.reasoning or "")
    for index, call in enumerate(done.tool_calls or []):
        first, *_ = pieces = [
            p for chunk in chunks for p in chunk.tool_calls if p["index"] == index
        ]
        assert (first["id"], first["function"]["name"]) == (call["id"], call["function"]["name"])
        assert "".join(p["function"]["arguments"] for p in pieces) == call["function"]["arguments"]
    return done


def calls(completion):
    return [tuple(call["function"].values()) for call in completion.tool_calls or []]


@each_form
def test_each_form_is_parsed_whole_and_streamed(joint_model, form, special):
    model, text = with_template(joint_model, TEMPLATES[form], special), TWO_CALLS[form]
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
        ('{"name": "<tool_call>"}' if not special else '{"name": "add"}', {"json_schema": NAME}),
    ]:
        done = written(model, answer, tools=TOOLS, **options)
        assert (done.text, done.tool_calls, done.finish_reason) == (answer, None, "stop")


@pytest.mark.parametrize("special", [True, False])
def test_text_may_come_before_a_call(joint_model, special):
    model = with_template(joint_model, TEMPLATES["qwen"], special)
    done = written(model, f"Let me see.\n\n{HERMES}", tools=TOOLS)
    assert done.text == "Let me see." and len(done.tool_calls) == 2
    assert calls(written(model, HERMES, tools=TOOLS, parallel_tool_calls=False)) == [
        ("weather", CITY)
    ]


@pytest.mark.parametrize("special", [True, False])
def test_reasoning_is_apart_and_a_schema_binds_only_the_answer(joint_model, special):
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


@pytest.mark.parametrize("form", TEMPLATES)
def test_a_required_call_fits_its_schema_and_equals_ar_s(joint_model, form):
    model = with_template(joint_model, TEMPLATES[form])
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    options |= {"temperature": 1.5, "seed": 0}
    replies = decode(model, [CHAT] * 4, **options, draft_len=3)
    assert replies == decode(model, [CHAT] * 4, **options, mode="ar")
    schemas = {own["function"]["name"]: own["function"]["parameters"] for own in TOOLS}
    for [(name, arguments)] in map(calls, replies):
        jsonschema.validate(json.loads(arguments), schemas[name])


def test_parameters_that_cannot_be_enforced_are_refused_where_a_call_must_fit(joint_model):
    model = with_template(joint_model, TEMPLATES["qwen"])
    tools = [TOOLS[0], tool("add", numbers={"type": "array", "uniqueItems": True})]
    assert len(written(model, HERMES, tools=tools).tool_calls) == 2
    with pytest.raises(ValueError, match=r"parameters of add cannot be enforced.*uniqueItems"):
        decode(model, [CHAT], tools=tools, tool_choice="required")
