"""What each field of a request becomes. No model runs."""

import copy
import json
import typing

import pytest
import typing_extensions
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from tests.chats import TEMPLATES, TOOLS, turn, with_template
from tidar_jax.decoding.settings import NO_LIMIT
from tidar_jax.errors import UsageError
from tidar_jax.serving.apis.call import Context, Defaults
from tidar_jax.serving.apis.fields import parsed
from tidar_jax.serving.apis.openai import chat_requests, response_items, tools
from tidar_jax.serving.apis.openai.chat_requests import ChatBody
from tidar_jax.serving.apis.openai.completion_requests import CompletionBody
from tidar_jax.serving.apis.openai.content import TextPart
from tidar_jax.serving.apis.openai.decoding_fields import ResponseFormat, StreamOptions
from tidar_jax.serving.apis.openai.response_requests import (
    ReasoningSettings,
    ResponseBody,
    TextSettings,
)
from tidar_jax.serving.apis.refusals import refusal_for
from tidar_jax.serving.apis.tokenizing import TokenizeChat

CHAT = [turn("user", "Hi")]
BODIES = {
    CompletionBody: {"prompt": "Hi"},
    ChatBody: {"messages": CHAT},
    ResponseBody: {"input": CHAT},
    TokenizeChat: {"messages": CHAT},
}
PING = {"type": "function", "name": "ping"}


@pytest.fixture(scope="module")
def context(joint_model):
    return Context(with_template(joint_model, TEMPLATES["qwen"]), "tiny", Defaults({}))


def translated(context, schema, more, unknown=None):
    return parsed(schema, BODIES[schema] | more, unknown).call(context)


def refusal(context, schema, more):
    with pytest.raises(UsageError) as raised:
        translated(context, schema, more)
    return refusal_for(raised.value, context.model)


@pytest.mark.parametrize("schema", BODIES)
def test_a_field_that_cannot_change_the_reply_is_accepted(context, schema):
    harmless = {"client_metadata": {"app": "a"}, "store": True, "verbosity": "low", "user": "a"}
    harmless |= {"stream_options": {"include_usage": None, "include_obfuscation": True}}
    harmless |= {"cache_prompt": True, "id_slot": -1, "timings_per_token": True, "priority": 0}
    neutral = {"typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "xtc_probability": 0, "n": 1}
    neutral |= {"seed": -1, "grammar": "", "repeat_last_n": 64, "use_beam_search": False}
    neutral |= {"stop_token_ids": [], "skip_special_tokens": True, "audio": None}
    neutral["samplers"] = ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "temperature"]
    neutral |= {"penalize_nl": False, "keep_alive": -1}
    plain, unknown = translated(context, schema, {}), set()
    call = translated(context, schema, harmless | neutral, unknown)
    assert (call.prompts, call.options, unknown) == (plain.prompts, plain.options, set())


@pytest.mark.parametrize("schema", BODIES)
def test_new_metadata_is_ignored_and_a_likely_option_is_refused(context, schema):
    new, unknown = (
        {"prediction_id": 7, "trace_tags": ["a"], "origin": "ide", "hints": {"a": 1}},
        set(),
    )
    assert (
        translated(context, schema, new, unknown).options == translated(context, schema, {}).options
    )
    assert unknown == new.keys()
    options = {"temprature": 0, "stops": "a", "smoothing_factor": 0.2, "do_sample": False}
    options |= {"banned_strings": ["a"], "extra_body": {"top_k": 1}, "system": "Be brief"}
    for key, value in options.items():
        assert refusal(context, schema, {key: value}).param == key
    assert "did you mean temperature" in refusal(context, schema, {"temprature": "0"}).message


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"max_tokens": -1}, {"max_new_tokens": NO_LIMIT}),
        ({"n_predict": 5, "max_tokens": 5}, {"max_new_tokens": 5}),
        ({"repeat_penalty": 1.2, "repeat_last_n": -1}, {"repetition_penalty": 1.2}),
        ({"repeat_penalty": 1.2, "repeat_last_n": 0}, {"repetition_penalty": 1}),
        ({"logit_bias": [[3, 1.5], [4, False]]}, {"logit_bias": {3: 1.5, 4: -100}}),
        ({"cache_prompt": False}, {"reuse_cache": False}),
        ({"guided_json": {"type": "integer"}}, {"json_schema": {"type": "integer"}}),
        ({"guided_choice": ["a.b", "c d"]}, {"regex": r"a\.b|c d"}),
        ({"structured_outputs": {"regex": "a+"}}, {"regex": "a+"}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        ({"prediction": {"type": "content", "content": "Hi"}}, {"prediction": "Hi"}),
    ],
)
def test_other_names_for_our_options(context, given, expected):
    for schema in BODIES:
        assert (
            translated(context, schema, given).options.model_dump(include=set(expected)) == expected
        )


@pytest.mark.parametrize(
    ("schema", "given", "param"),
    [
        (CompletionBody, {"mirostat": 2}, "mirostat"),
        (ChatBody, {"system_prompt": "Be terse"}, "system_prompt"),
        (ChatBody, {"format": {"type": "object"}}, "format"),
        (ResponseBody, {"metadata": {"a": float("nan")}}, "metadata"),
        (ResponseBody, {"metadata": {"a": [[]] * 300_000}}, "metadata"),
        (ResponseBody, {"tools": [PING] * 600}, "tools"),
        (ResponseBody, {"input": [turn("assistant", "a", tool_calls=[{}])]}, "input[0].tool_calls"),
        (CompletionBody, {"samplers": ["min_p", "top_k"]}, "samplers"),
        (CompletionBody, {"eos_token_id": 2}, "eos_token_id"),
        (ChatBody, {"messages": [turn("user", ["a"] * 40_000)]}, "messages[0].content"),
        (ChatBody, {f"note_{at}": "a" for at in range(300)}, "note_256"),
        (CompletionBody, {"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        (CompletionBody, {"max_tokens": 4, "n_predict": 5}, "n_predict"),
        (CompletionBody, {"max_tokens": -2}, "max_tokens"),
        (CompletionBody, {"suffix": "a"}, "suffix"),
        (CompletionBody, {"temperature": -1}, "temperature"),
        (ChatBody, {"suffix": "a"}, "suffix"),
        (ChatBody, {"web_search_options": {}}, "web_search_options"),
        (ChatBody, {"messages": [turn("assistant", "a", prefix=True)]}, "messages[0].prefix"),
        (ChatBody, {"messages": [turn("user", [{"type": "file"}])]}, "messages[0].content[0].type"),
        (ChatBody, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (
            ChatBody,
            {"tools": [{"function": {"name": "a", "paramters": {}}}]},
            "tools[0].function.paramters",
        ),
        (ChatBody, {"tools": [TOOLS[0] | {"type": "funtion"}]}, "tools[0].type"),
        (ResponseBody, {"reasoning": {"max_tokens": 9}}, "reasoning.max_tokens"),
        (ResponseBody, {"background": True}, "background"),
        (ResponseBody, {"include": ["message.output_text.logprobs"]}, "include"),
        (ResponseBody, {"input": [{"type": "web_search_call"}]}, "input[0].type"),
        (ResponseBody, {"tools": [{"type": "web_search"}]}, "tools"),
        (ResponseBody, {"tools": [PING], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        (ResponseBody, {"tools": [PING], "tool_choice": PING | {"name": "pong"}}, "tool_choice"),
    ],
)
def test_what_we_do_not_do_is_refused_by_name(context, schema, given, param):
    refused = refusal(context, schema, given)
    assert (refused.status, refused.param) == (400, param)


def test_a_message_s_empty_values_are_left_out_whatever_their_types(context):
    message = turn("assistant", "", tool_calls="", function_call="", reasoning={})
    assert translated(context, ChatBody, {"messages": [message]}).prompts == [
        [turn("assistant", "")]
    ]


def test_allowed_tools_leave_the_others_out(context):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "add"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    chat = translated(context, ChatBody, {"tools": TOOLS, "tool_choice": choice})
    flat = [{"type": "web_search"}, *({"type": "function", **tool["function"]} for tool in TOOLS)]
    choice = {"type": "allowed_tools", "mode": "required", "tools": [flat[0], flat[2]]}
    response = translated(context, ResponseBody, {"tools": flat, "tool_choice": choice})
    for options in (chat.options, response.options):
        assert (json.dumps(options.tools), options.tool_choice) == (
            json.dumps(TOOLS[1:]),
            "required",
        )


def sdk_types(kind, found):
    """Every `TypedDict` that this type holds, by name."""
    if not typing_extensions.is_typeddict(kind):
        for inner in typing.get_args(kind):
            sdk_types(inner, found)
    elif kind.__name__ not in found:
        found[kind.__name__] = hints = typing_extensions.get_type_hints(kind)
        for hint in hints.values():
            sdk_types(hint, found)
    return found


SDK_TYPES = {
    completion_create_params.CompletionCreateParamsStreaming: {
        "CompletionCreateParamsStreaming": CompletionBody
    },
    chat_create_params.CompletionCreateParamsStreaming: {
        "CompletionCreateParamsStreaming": ChatBody,
        "ChatCompletionStreamOptionsParam": StreamOptions,
        "ChatCompletionAssistantMessageParam": chat_requests.Message,
        "ChatCompletionToolMessageParam": chat_requests.Message,
        "ChatCompletionContentPartTextParam": TextPart,
        "FunctionDefinition": tools.FunctionTool,
        "JSONSchema": ResponseFormat,
    },
    response_create_params.ResponseCreateParamsStreaming: {
        "ResponseCreateParamsStreaming": ResponseBody,
        "Reasoning": ReasoningSettings,
        "ResponseTextConfigParam": TextSettings,
        "FunctionToolParam": tools.FunctionTool,
        "CustomToolParam": tools.CustomTool,
        "NamespaceToolParam": tools.Namespace,
        "ToolChoiceAllowedParam": tools.ToolChoice,
        "ResponseOutputMessageParam": response_items.Message,
        "ResponseOutputTextParam": TextPart,
        "ResponseReasoningItemParam": response_items.Reasoning,
        "ResponseFunctionToolCallParam": response_items.FunctionCall,
        "ResponseCustomToolCallParam": response_items.CustomToolCall,
        "FunctionCallOutput": response_items.CallOutput,
    },
}


@pytest.mark.parametrize("request_type", SDK_TYPES, ids=["completions", "chat", "responses"])
def test_each_field_of_openai_s_sdk_is_used_harmless_or_refused(request_type):
    theirs = sdk_types(request_type, {})
    for name, ours in SDK_TYPES[request_type].items():
        assert theirs[name].keys() <= {*ours.used_keys(), *ours.HARMLESS, *ours.UNSUPPORTED}, name


def variants(value):
    """Copies with one value, at any depth, replaced by one of each wrong kind."""
    yield from (None, True, -1, "", "\ud800", [], [[]], {}, {"type": []}, {"\ud800": 1})
    places = range(len(value)) if isinstance(value, list) else ()
    for key in value if isinstance(value, dict) else places:
        for variant in variants(value[key]):
            (changed := copy.copy(value))[key] = variant
            yield changed


def test_a_value_of_the_wrong_kind_is_never_the_server_s_failure(context):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}
    custom = {"type": "custom", "name": "patch", "format": grammar}
    call = {"id": "a", "function": {"name": "add", "arguments": "{}"}}
    shared = {"max_tokens": 3, "seed": 1, "logit_bias": [[1, 2]], "repeat_penalty": 1.1}
    shared |= {
        "top_p": 1,
        "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
    }
    bodies = {
        CompletionBody: shared | {"prompt": ["a"], "echo": True, "logprobs": 1},
        ChatBody: {
            "messages": [turn("assistant", [{"type": "text", "text": "a"}], tool_calls=[call])],
            "tools": [{"type": "function", "function": {"name": "add"}}],
            "tool_choice": {"type": "function", "function": {"name": "add"}},
        },
        ResponseBody: {
            "input": [
                *CHAT,
                {"type": "custom_tool_call", "call_id": "a", "name": "a", "input": ""},
            ],
            "tools": [{"type": "namespace", "name": "files", "tools": [custom]}],
            "tool_choice": {
                "type": "allowed_tools",
                "tools": [{"type": "custom", "name": "patch"}],
            },
        },
    }
    for schema, body in bodies.items():
        outcomes = set()
        for variant in variants(body):
            try:
                outcomes.add(bool(parsed(schema, variant).call(context)))
            except UsageError:
                outcomes.add(False)
        assert outcomes == {True, False}
