"""Builds the prompt for a chat in OpenAI's format, using the model's chat template.

The chat normally reaches the template unchanged, so the prompt equals transformers'. It is
rewritten, as little as possible, only if the template would drop or reject part of it.
"""

import contextlib
import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tidar_jax.errors import UsageError
from tidar_jax.text import chat, rewriting, tools
from tidar_jax.text.chat import (
    END_MARK,
    REASONING_KEYS,
    SYSTEM_ROLES,
    Chat,
    Messages,
    TextParts,
    Turn,
)
from tidar_jax.text.tools import CallForm

TEXT_PARTS = ("text", "refusal")
GEMMA_TURN_END = "<turn|>\n"


def prompt_text(template: str, given: Chat, continue_final_message: bool = False) -> str:
    turns, variables = for_template(template, given, generation_prompt=not continue_final_message)
    if not continue_final_message:
        return _with_open_turn(template, chat.render(template, turns, variables), variables)

    turns = [*turns[:-1], turns[-1] | {"content": f"{turns[-1]['content']}{END_MARK} "}]
    text, found, rest = chat.render(template, turns, variables, generation_prompt=False).rpartition(
        END_MARK
    )
    if not found:
        raise UsageError("continue_final_message: the chat template leaves out the last message")
    return text if rest.startswith(" ") else text.rstrip()  # follow a template that trims messages


def _with_open_turn(template: str, prompt: str, variables: Mapping[str, Any]) -> str:
    """After the results of calls that came with text, Gemma 4's template closes the model's turn
    and opens none. This adds what it writes after a user's turn."""
    if not prompt.endswith(GEMMA_TURN_END):
        return prompt
    asked = chat.render(template, [{"role": "user", "content": ""}], variables)
    return prompt + asked.rpartition(GEMMA_TURN_END)[2]


def for_template(
    template: str, given: Chat, *, generation_prompt: bool, any_form: bool = False
) -> tuple[list[Turn], Mapping[str, Any]]:
    """The turns and variables with which this template renders the whole chat.

    With `any_form`, the template may render tool calls in a format that we cannot parse in a reply.
    """
    refusal: UsageError | None = None
    tried = []
    for turns, offered in _versions(template, given, any_form):
        if (turns, offered) in tried:
            continue
        tried.append((turns, offered))
        variables = given.variables if offered is None else {**given.variables, "tools": offered}
        try:
            if _renders_all(template, turns, variables, generation_prompt):
                return turns, variables
        except UsageError as error:
            refusal = refusal or error
    raise refusal or UsageError("the chat template leaves out some of the chat")


def _versions(
    template: str, given: Chat, any_form: bool
) -> Iterator[tuple[list[Turn], list[dict[str, Any]] | None]]:
    """Yields versions of the chat's turns and tools, from the least rewritten to the most."""
    for turns, offered in _tool_versions(template, given, any_form):
        gathered = rewriting.one_system_turn(turns, keep_places=_system_is_a_prefix(template))
        for version in (turns, gathered, rewriting.system_as_user_turns(turns)):
            yield version, offered
            yield rewriting.alternating(version), offered
            yield rewriting.alternating(rewriting.without_empty_replies(version)), offered


def _tool_versions(
    template: str, given: Chat, any_form: bool
) -> Iterator[tuple[list[Turn], list[dict[str, Any]] | None]]:
    turns, offered, support = given.turns, given.tools, _tool_support(template)
    if not (offered or any("tool_calls" in turn for turn in turns)):
        yield turns, None
    elif support.form or (any_form and support.writes_calls):
        native = rewriting.for_call_form(turns, support.form)
        native = native if support.writes_calls else rewriting.calls_as_text(native, support.form)
        yield native, offered
        yield native, offered and rewriting.with_all_tool_fields(offered)
        if offered and support.form == tools.HARMONY:
            yield native, rewriting.with_defaults_as_text(offered)
        yield rewriting.arguments_as_objects(native), offered
        # Our fallback instructions would ask for a different format.
        if support.form != tools.HERMES:
            return
    as_text = rewriting.results_as_user_turns(rewriting.calls_as_text(turns))
    described = rewriting.tools_in_system_turn(as_text, offered)
    yield described, None
    if offered:  # Hermes's template needs a list, and fails on a type such as ["string", "null"]
        yield described, []


def _renders_all(
    template: str, turns: list[Turn], variables: Mapping[str, Any], generation_prompt: bool
) -> bool:
    """Whether the template renders the parts that are often dropped: system turns, tools,
    results."""
    at_risk = [turn["role"] in (*SYSTEM_ROLES, "tool") and bool(turn["content"]) for turn in turns]
    marked = [
        turn | {"content": turn["content"] + END_MARK} if risky else turn
        for turn, risky in zip(turns, at_risk, strict=True)
    ]
    text = chat.render(template, marked, variables, generation_prompt=generation_prompt)
    if variables.get("tools"):  # SmolLM3's template drops them after `/system_override`
        with contextlib.suppress(UsageError):
            if text == chat.render(
                template, marked, {**variables, "tools": None}, generation_prompt=generation_prompt
            ):
                return False
    return text.count(END_MARK) >= sum(at_risk)


def with_system(messages: Any, system: str | None) -> Any:
    """Prepends the system message, unless the chat already has one."""
    if system is None or any(chat.role_of(turn) in SYSTEM_ROLES for turn in messages):
        return messages
    return [{"role": "system", "content": system}, *messages]


def native_call_form(template: str) -> CallForm | None:
    """The template's tool-call format, if it supports tools in a format that we can parse."""
    return _tool_support(template).form


class _ToolSupport(NamedTuple):
    form: CallForm | None = None
    writes_calls: bool = False
    """The templates of SmolLM3, Granite 3 and some of LFM2 list tools, but ignore `tool_calls`."""


@functools.lru_cache(maxsize=8)
def _tool_support(template: str) -> _ToolSupport:
    """Detects tool support by rendering a test call. The tool and its result must both appear."""
    number = {"type": "object", "properties": {"x": {"type": "number", "description": "x"}}}
    tool = {"name": "probe", "description": "DESCRIBED", "parameters": number | {"required": ["x"]}}
    function = {"name": "probe", "arguments": {"x": 1}}
    call = {"id": "a" * tools.ID_LEN, "type": "function", "function": function}
    question: Turn = {"role": "user", "content": "Hello"}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "content": "RETURNED", "tool_call_id": call["id"], "name": "probe"}
    offered = [{"type": "function", "function": tool}]
    listing = chat.probe(template, [question], tools=offered)
    text = chat.probe(template, [question, calling, result], tools=offered)
    if "RETURNED" not in text or not re.search("probe|DESCRIBED", listing):
        return _ToolSupport()
    if text.count("probe") > listing.count("probe"):
        return _ToolSupport(tools.form_in(text, "probe"), writes_calls=True)
    if tools.LFM_LISTING.search(listing):
        return _ToolSupport(tools.LFM)
    described = (form for form in (tools.GRANITE, tools.HERMES) if form.marker in listing)
    return _ToolSupport(next(described, None))


@functools.lru_cache(maxsize=8)
def _system_is_a_prefix(template: str) -> bool:
    """Gemma and Mistral 7B have no system turn: their templates put its text before the user's."""
    turns = [{"role": "system", "content": "SYSTEM_TEXT"}, {"role": "user", "content": "USER_TEXT"}]
    return bool(re.search(r"SYSTEM_TEXT\s*USER_TEXT", chat.probe(template, turns)))


def plain_turns(messages: Messages) -> list[Turn]:
    return [plain_turn(message, f"messages[{at}]") for at, message in enumerate(messages)]


def plain_turn(message: Mapping[str, Any], where: str) -> Turn:
    """Normalises a message for templates.

    Its content becomes a string, its calls' arguments become objects, its reasoning is copied to
    every key that a template may read, and null values are removed.
    """
    turn = {key: value for key, value in message.items() if value is not None}
    turn["role"], content = chat.role_of(message), message.get("content")
    if calls := turn.pop("tool_calls", None):  # templates test for the key
        if not isinstance(calls, list):
            raise UsageError(f"{where}.tool_calls: must be a list")
        turn["tool_calls"] = [_call(call, f"{where}.tool_calls") for call in calls]
    if isinstance(content, list):
        content = _text_parts(content, where)
    elif content is None and turn["role"] in ("assistant", "tool"):
        content = message.get("refusal") or ""
    if not isinstance(content, str) or not isinstance(turn["role"], str):
        raise UsageError("each chat message needs a string 'role' and a string 'content'")
    if turn["role"] == "assistant":
        given = {key: turn.pop(key) for key in REASONING_KEYS if key in turn}
        if key := next((key for key in given if given[key]), None):
            if not isinstance(given[key], str):
                raise UsageError(f"{where}.{key}: must be text")
            turn |= dict.fromkeys(REASONING_KEYS, given[key])
    return turn | {"content": content}


def _text_parts(parts: list[Any], where: str) -> TextParts:
    texts = [
        isinstance(part, Mapping) and part.get("type") in TEXT_PARTS and part.get(part["type"])
        for part in parts
    ]
    if not all(isinstance(text, str) for text in texts):
        raise UsageError(f"{where}.content: only text is supported")
    return TextParts.of(list(map(str, texts)))


def _call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise UsageError(f"{where}: each call needs a function with a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # The arguments of a truncated call are not valid JSON, and stay text.
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    function = {"name": function["name"], "arguments": arguments}
    return {"id": str(call.get("id") or ""), "type": "function", "function": function}
