"""What a body of the Messages API becomes. No model runs."""

import re

import pytest
from anthropic.types import beta

from tests.chats import turn
from tests.clients.request_shapes import CACHED, CITY, typed
from tests.clients.script import chat_model
from tidar_jax.errors import UsageError
from tidar_jax.serving.apis.anthropic import content, requests
from tidar_jax.serving.apis.call import Context, Defaults
from tidar_jax.serving.apis.fields import parsed

HELLO = turn("user", "Hello")
WEATHER, CLOCK = ({"name": name, "input_schema": CITY} for name in ("weather", "clock"))
SEARCH = typed("web_search_20250305", name="web_search", max_uses=3, allowed_domains=["a.example"])
IMAGE = typed("image", source=typed("base64", media_type="image/png", data=""))
USE = typed("tool_use", id="1", name="weather", input={"city": "Oslo"})
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def text(words, **more):
    return typed("text", text=words, **more)


def result(blocks, **more):
    return typed("tool_result", tool_use_id="1", content=blocks, **more)


def change(kind, **tool):
    tool = typed("tool_definition" if "definition" in tool else "tool_reference", **tool)
    return turn("system", [typed(kind, tool=tool)])


@pytest.fixture(scope="module")
def translate(joint_model):
    model = chat_model(joint_model)

    def to_request(fields, defaults=None, system=None):
        """The prompt as text, and the options."""
        body = parsed(requests.MessagesBody, {"max_tokens": 9, "messages": [HELLO]} | fields)
        context = Context(model, "local", Defaults(defaults or {}, system))
        [request] = body.call(context).requests(context)
        return model.tokenizer.decode(request.prompt.tolist(), special_tokens=True), request.options

    return to_request


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"system": [text("A", **CACHED), text("B")]}, "system: A\nB|user: Hello|assistant: "),
        ({"system": [text("x-anthropic-billing-header: 1")]}, "user: Hello|assistant: "),
        ({"messages": [HELLO, turn("user", "you")]}, "user: Hello\nyou|assistant: "),
        ({"messages": [HELLO, turn("assistant", "Dear")]}, "user: Hello|assistant: Dear"),
        ({"messages": [HELLO, turn("assistant", [])]}, "user: Hello|assistant: "),
        (
            {"messages": [HELLO, turn("assistant", "One."), turn("assistant", "Two."), HELLO]},
            "user: Hello|assistant: One.\nTwo.|user: Hello|assistant: ",
        ),
        ({"thinking": typed("disabled")}, "user: Hello|assistant: <think></think>"),
        (
            {
                "messages": [
                    HELLO,
                    turn("assistant", [typed("redacted_thinking", data="x"), USE]),
                    turn("user", [result([text("no"), text("sky")], is_error=True), text("Why?")]),
                ]
            },
            f"user: Hello|assistant: {CALL}|tool: Error: no\nsky|user: Why?|assistant: ",
        ),
        (
            {
                "messages": [
                    turn("system", "Old", clear_at="next_user_message"),
                    HELLO,
                    turn("system", "New", clear_at="next_user_message"),
                ]
            },
            "user: Hello|system: New|assistant: ",
        ),
    ],
)
def test_the_prompt(translate, fields, prompt):
    assert translate(fields)[0] == prompt


@pytest.mark.parametrize(
    ("later", "offered"),
    [
        ([], ["weather"]),
        (
            [turn("user", [result([typed("tool_reference", tool_name="clock")])])],
            ["weather", "clock"],
        ),
        (
            [change("tool_addition", name="clock"), change("tool_removal", name="weather")],
            ["clock"],
        ),
        ([change("tool_addition", definition=CLOCK | {"name": "new"})], ["weather", "new"]),
    ],
)
def test_the_tools_that_the_model_is_offered(translate, later, offered):
    tools = [SEARCH, WEATHER, CLOCK | {"defer_loading": True}]
    _, options = translate({"tools": tools, "messages": [HELLO, *later]})
    assert [function["name"] for function in options.callable_tools] == offered


@pytest.mark.parametrize(
    ("choice", "names", "must_call", "parallel"),
    [
        (typed("auto", disable_parallel_tool_use=True), ["weather", "auto"], False, False),
        (typed("any"), ["weather", "auto"], True, True),
        (typed("tool", name="auto"), ["auto"], True, True),
        (typed("none"), [], False, True),
    ],
)
def test_the_choice_of_tool(translate, choice, names, must_call, parallel):
    _, options = translate({"tools": [WEATHER, CLOCK | {"name": "auto"}], "tool_choice": choice})
    assert [function["name"] for function in options.callable_tools] == names
    assert (options.must_call, options.parallel_tool_calls) == (must_call, parallel)


def test_fields_become_options_and_come_before_the_servers_flags(translate):
    flags = {"top_p": 0.5, "top_k": 2, "chat_template_kwargs": '{"enable_thinking": false, "a": 1}'}
    config = {"effort": "low", "format": typed("json_schema", schema=CITY)}
    fields = {"temperature": 0.3, "top_k": 7, "seed": 4, "mode": "ar", "cache_salt": "mine"}
    thinks = {"output_config": config, "thinking": typed("adaptive")}
    prompt, options = translate(fields | thinks, flags, system="Be kind")
    assert prompt == "system: Be kind|user: Hello|assistant: "
    assert options.model_dump(exclude_unset=True) == fields | {
        "top_p": 0.5,
        "max_new_tokens": 9,
        "separate_reasoning": True,
        "json_schema": CITY,
        "reasoning_effort": "low",
        "chat_template_kwargs": {"enable_thinking": True, "a": 1},
    }
    assert translate({"output_format": config["format"]})[1].json_schema == CITY


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": [turn("user", [IMAGE])]}, "messages[0].content[0].type: 'image' is not"),
        ({"messages": [turn("user", [typed("document")])]}, "messages[0].content[0].type: 'doc"),
        ({"messages": [turn("user", [result([IMAGE])])]}, "messages[0].content[0].content[0].type"),
        ({"messages": [turn("user", [USE])]}, "messages[0].content[0].type: 'tool_use'"),
        ({"messages": [turn("tool", "")]}, "messages[0].role: 'tool'"),
        ({"messages": [HELLO, turn("assistant", [USE])]}, "messages: the last has a tool_use"),
        ({"messages": [turn("assistant", "")]}, "messages: none has any content"),
        (
            {"messages": [turn("assistant", [typed("thinking", signature="tidar1.?")]), HELLO]},
            "messages[0].content[0].signature: is damaged",
        ),
        (
            {"messages": [turn("assistant", "", tool_calls=[{"id": "1"}]), HELLO]},
            "messages[0].tool_calls: not supported",
        ),
        ({"max_tokens": None}, "max_tokens: is required"),
        ({"tools": [SEARCH]}, "tools[0].type: 'web_search_20250305' is not supported"),
        (
            {"tools": [WEATHER, SEARCH], "tool_choice": typed("tool", name="web_search")},
            "tools[1].type: 'web_search_20250305' is not supported",
        ),
        ({"tools": [{"name": "weather"}]}, "tools[0].input_schema: is required"),
        ({"tools": [WEATHER, WEATHER]}, "tools: two have the same name"),
        ({"tool_choice": typed("any")}, "tool_choice asks for a tool that is not in tools"),
        ({"mcp_servers": [{"name": "files"}]}, "mcp_servers: not supported"),
        ({"container": "one"}, "container: not supported"),
        (
            {"context_management": {"edits": [typed("compact_20260112")]}},
            "context_management.edits[0].type: 'compact_20260112'",
        ),
        ({"stop": "."}, "stop: not supported"),
        ({"stop_sequence": ["."]}, "stop_sequence: unknown key (did you mean stop_sequences?)"),
    ],
)
def test_a_refusal_names_its_field(translate, fields, message):
    with pytest.raises(UsageError, match=f"^{re.escape(message)}"):
        translate(fields)


@pytest.mark.slow  # a new release of the SDK may fail it, with no fault of ours
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (requests.MessagesBody, beta.message_create_params.MessageCreateParamsStreaming),
        (requests.OutputConfig, beta.BetaOutputConfigParam),
        (requests.ThinkingConfig, beta.BetaThinkingConfigEnabledParam),
        (content.Tool, beta.BetaToolParam),
        (content.Text, beta.BetaTextBlockParam),
        (content.ToolUse, beta.BetaToolUseBlockParam),
        (content.ToolResult, beta.BetaToolResultBlockParam),
        (content.SystemMessage, beta.BetaSystemMessageParam),
    ],
)
def test_every_field_in_the_sdk_is_used_harmless_or_refused(ours, theirs):
    assert not theirs.__annotations__.keys() - {
        *ours.used_keys(),
        *ours.HARMLESS,
        *ours.UNSUPPORTED,
    }
