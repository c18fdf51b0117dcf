"""Custom and namespaced tools, if the model writes a given text. No model runs."""

import json

import openai
import pydantic
import pytest

from tests.chats import CHATML, turn, with_template
from tests.engine.writing import chunks_of, written
from tests.family_chats import FAMILIES, THINKS, speaking
from tidar_jax.serving.apis.call import Context, Defaults
from tidar_jax.serving.apis.endpoints import ENDPOINTS
from tidar_jax.serving.apis.fields import parsed

GRAMMAR = r"""
start: "*** Begin" LF change+ "*** End" LF?
change: ("+" | "-") /(.*)/ LF -> line
%import common.LF
"""
PATCH = '*** Begin\n+say("é\\n 🍵")\n-\tpass\n*** End'
FORMAT = {"syntax": "lark", "definition": GRAMMAR}
CUSTOM = {"type": "custom", "name": "patch", "format": {"type": "grammar", **FORMAT}}
FILES = {"type": "namespace", "name": "files", "description": "Files.", "tools": [CUSTOM]}
FILES["tools"] += [{"type": "function", "name": "list"}]
CHAT = [turn("user", "Mend it")]


@pytest.fixture(scope="module")
def model(joint_model):
    return with_template(joint_model, CHATML).with_config(context_len=4096)


def call_of(model, path, body):
    return parsed(ENDPOINTS[path].body, body).call(Context(model, "tiny", Defaults({})))


def answered(model, path, body, text):
    """The answer and its events, a token at a time."""
    call, context = call_of(model, path, body), Context(model, "tiny", Defaults({}))
    answer = ENDPOINTS[path].answer(call, list(call.requests(context)), context)
    events = list(answer.first_events())
    for chunk in chunks_of(model, text, tools=call.options.tools):
        events += answer.add(0, chunk)
    return answer, events


def as_written(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_responses_streams_the_calls_and_takes_them_back(model):
    text = f"{as_written('files.patch', {'input': PATCH})}\n{as_written('files.list', {})}"
    body = {"input": CHAT, "tools": [FILES, {"type": "web_search"}], "stream": True}
    answer, events = answered(model, "/v1/responses", body, text)
    typed = pydantic.TypeAdapter(list[openai.types.responses.ResponseStreamEvent])
    events = typed.validate_python(events)
    patch, listing = events[-1].response.output
    assert (patch.type, patch.namespace, patch.name) == ("custom_tool_call", "files", "patch")
    assert (listing.type, listing.namespace, listing.name) == ("function_call", "files", "list")
    *deltas, done = (event for event in events if "custom_tool_call_input" in event.type)
    assert "".join(event.delta for event in deltas) == done.input == patch.input == PATCH
    assert len(deltas) > 10

    result = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done"}
    again = call_of(model, "/v1/responses", {"input": [*CHAT, *answer.whole()["output"], result]})
    prompt = model.tokenizer.render_chat(again.prompts[0])
    assert prompt.count("<|im_start|>assistant") == 2 and "<tool_response>Done" in prompt
    [calls] = [turn["tool_calls"] for turn in again.prompts[0] if "tool_calls" in turn]
    assert [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls] == [
        ("files.patch", {"input": PATCH}),
        ("files.list", {}),
    ]


def test_a_chat_completion_has_the_call_whole_and_streamed(model):
    custom = {"name": "patch", "format": {"type": "grammar", "grammar": FORMAT}}
    body = {"messages": CHAT, "tools": [{"type": "custom", "custom": custom}]}
    path, text = "/v1/chat/completions", as_written("patch", {"input": PATCH})
    whole = answered(model, path, body, text)[0].whole()
    message = openai.types.chat.ChatCompletion.model_validate(whole).choices[0].message
    assert (message.tool_calls[0].custom.name, message.tool_calls[0].custom.input) == (
        "patch",
        PATCH,
    )
    _, events = answered(model, path, body | {"stream": True}, text)
    pieces = [p for event in events for p in event["choices"][0]["delta"].get("tool_calls", [])]
    assert "".join(piece["custom"]["input"] for piece in pieces) == PATCH

    [[_, sent_back]] = call_of(model, path, {"messages": [*CHAT, message.model_dump()]}).prompts
    assert json.loads(sent_back["tool_calls"][0]["function"]["arguments"]) == {"input": PATCH}


CALLS = {
    "gpt-oss": lambda text: (
        "<|channel|>commentary to=functions.patch <|constrain|>json<|message|>"
        + json.dumps({"input": text})
    ),
    "gemma": lambda text: f'<|tool_call>call:patch{{input:<|"|>{text}<|"|>}}<tool_call|>',
    "lfm": lambda text: f"<|tool_call_start|>[patch(input={text!r})]<|tool_call_end|>",
    "qwen": lambda text: (
        "<tool_call>\n<function=patch>\n<parameter=input>\n"
        f"{text}\n</parameter>\n</function>\n</tool_call>"
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_grammar_holds_in_each_family_s_format(joint_model, family):
    model = speaking(joint_model, FAMILIES[family])
    tools = call_of(model, "/v1/responses", {"input": CHAT, "tools": [CUSTOM]}).options.tools
    [call] = written(model, THINKS[family] + CALLS[family](PATCH), tools=tools).tool_calls
    assert json.loads(call["function"]["arguments"]) == {"input": PATCH}
    wrong = PATCH.replace("\n-", "\n?")
    assert written(model, THINKS[family] + CALLS[family](wrong), tools=tools) is None


def test_a_regex_must_match_the_whole_input(model):
    tool = CUSTOM | {"format": {"type": "grammar", "syntax": "regex", "definition": "a+|b"}}
    tools = call_of(model, "/v1/responses", {"input": CHAT, "tools": [tool]}).options.tools
    for text, is_allowed in {"aa": True, "b": True, "ab": False}.items():
        assert bool(written(model, as_written("patch", {"input": text}), tools=tools)) == is_allowed
