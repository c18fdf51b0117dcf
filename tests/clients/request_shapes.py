"""The second request of a tool loop, with the keys that each client sends, and our own texts.

The shapes are those of anthropic 2.25, LiteLLM 1.115, pydantic-ai 2.85, the Vercel AI SDK 6,
Codex 0.177 and Claude Code 2.1.
"""

from tests.chats import turn
from tests.clients.script import QUESTION, REMARK, RESULT, THOUGHT

SYSTEM, ID, CACHED = "Be brief.", "call_1", {"cache_control": {"type": "ephemeral"}}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#", "additionalProperties": False}
WEATHER = {"name": "get_weather", "description": "The weather"}
CALLED = {"name": "get_weather", "arguments": '{"city":"Oslo"}'}


def typed(kind, **fields):
    return {"type": kind, **fields}


def chat_completions(assistant, result=None, tool=None, **fields):
    call = typed("function", id=ID, function=CALLED) | assistant.pop("call", {})
    messages = [
        turn("user", QUESTION),
        turn("assistant", REMARK, tool_calls=[call], **assistant),
        turn("tool", RESULT, tool_call_id=ID, **result or {}),
    ]
    tools = [typed("function", function=WEATHER | {"parameters": CITY} | (tool or {}))]
    return "/v1/chat/completions", {"messages": messages, "tools": tools, **fields}


def responses(before, reply, call=None, result=None, tools=(), **fields):
    content = [typed("reasoning_text", text=THOUGHT)]
    items = [
        *before,
        typed("reasoning", id="rs_1", summary=[], content=content, encrypted_content=None),
        reply,
        typed("function_call", call_id=ID, **CALLED, **call or {}),
        typed("function_call_output", call_id=ID, output=RESULT, **result or {}),
    ]
    tools = [typed("function", **WEATHER, parameters=CITY, strict=False), *tools]
    return "/v1/responses", {"input": items, "tools": tools, "tool_choice": "auto", **fields}


def messages(result=None, tool=None, more_tools=(), after_question=(), **fields):
    reply = [
        typed("thinking", thinking=THOUGHT, signature="from another server"),
        typed("text", text=REMARK, citations=None),
        typed("tool_use", id=ID, name="get_weather", input={"city": "Oslo"}),
    ]
    chat = [
        turn("user", [typed("text", text=QUESTION)]),
        *after_question,
        turn("assistant", reply),
        turn("user", [typed("tool_result", tool_use_id=ID, content=RESULT) | (result or {})]),
    ]
    tools = [WEATHER | {"input_schema": CITY} | (tool or {}), *more_tools]
    return "/v1/messages?beta=true", {
        "max_tokens": 32000,
        "messages": chat,
        "tools": tools,
    } | fields


def codex_message(role, *texts):
    content = [typed("input_text", text=text) for text in texts]
    return typed("message", id=f"msg_{role}", role=role, content=content)


NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
CODEX_TOOLS = [
    typed(
        "namespace",
        name="goals",
        description="Goals",
        tools=[typed("function", name="get", description="Get", strict=False, parameters=NOTHING)],
    ),
    typed(
        "custom",
        name="patch",
        description="Edits",
        format=typed("grammar", syntax="lark", definition='start: "+" LINE\nLINE: /.+/'),
    ),
    typed("tool_search", execution="client", description="Finds tools", parameters=NOTHING),
    typed("web_search", external_web_access=False, search_content_types=["text", "image"]),
]
SHAPES = {
    "anthropic": messages(stream=True),
    "litellm chat": chat_completions(
        {
            "call": {"index": 0},
            "reasoning_content": THOUGHT,
            "provider_specific_fields": {"reasoning": THOUGHT},
        },
        result={"name": "get_weather"},
    ),
    "litellm messages": messages(tool={"type": "custom"}, max_tokens=128000),
    "pydantic-ai chat": chat_completions(
        {"reasoning": THOUGHT}, tool={"strict": True}, tool_choice="auto", stream=False
    ),
    "pydantic-ai responses": responses(
        [turn("user", QUESTION)], turn("assistant", REMARK), instructions=SYSTEM, stream=False
    ),
    "pydantic-ai messages": messages(
        result={"content": [typed("text", text=RESULT)], "is_error": False},
        system=[typed("text", text=SYSTEM)],
        tool_choice=typed("auto"),
    ),
    "vercel chat": chat_completions(
        {},
        tool={"parameters": CITY | DRAFT_7},
        tool_choice="auto",
        stream=True,
        stream_options={"include_usage": True},
    ),
    "vercel messages": messages(
        tool={"input_schema": CITY | DRAFT_7, "eager_input_streaming": True},
        tool_choice=typed("auto"),
        stream=True,
    ),
    "codex": responses(
        [
            codex_message("developer", SYSTEM),
            codex_message("developer", "Use skills.", "Ask first."),
            codex_message("user", "<cwd>/home</cwd>"),
            codex_message("user", QUESTION),
        ],
        typed(
            "message",
            id="msg_1",
            status="completed",
            role="assistant",
            content=[typed("output_text", text=REMARK, annotations=[])],
        ),
        call={"id": "fc_1", "status": "completed"},
        result={"id": "fco_1"},
        tools=CODEX_TOOLS,
        stream=True,
        store=False,
        parallel_tool_calls=True,
        reasoning={"effort": "medium", "summary": "auto"},
        include=["reasoning.encrypted_content"],
        text={"verbosity": "low"},
        prompt_cache_key="thread-1",
        client_metadata={"session_id": "1", "x-codex-turn-metadata": '{"turn_id":"2"}'},
    ),
    "claude code": messages(
        result=CACHED,
        more_tools=[{"name": "later", "input_schema": NOTHING, "defer_loading": True}],
        after_question=[turn("system", "It is Monday.")],
        system=[
            typed("text", text="x-anthropic-billing-header: cc_version=1;"),
            typed("text", text=SYSTEM, **CACHED),
        ],
        metadata={"user_id": '{"device_id":"1"}'},
        thinking=typed("adaptive", display="omitted"),
        context_management={"edits": [typed("clear_thinking_20251015", keep="all")]},
        output_config={"effort": "high"},
        stream=True,
    ),
}
