"""A chat in OpenAI's shape, as the prompt that a model's template makes of it.

Templates differ in what they know. What one would drop or refuse, we write into its other turns.
"""

import contextlib
import functools
import json
from collections.abc import Mapping
from typing import Any

from tidar_jax.errors import UsageError
from tidar_jax.text import chat, tools
from tidar_jax.text.chat import END_MARK, Messages
from tidar_jax.text.tools import CallForm

Turn = dict[str, Any]
SYSTEM_ROLES, TEXT_PARTS = ("system", "developer"), ("text", "refusal")


def prompt_text(
    template: str,
    messages: Messages,
    variables: Mapping[str, Any],
    offered: list[dict[str, Any]] | None = None,
    continue_final_message: bool = False,
) -> str:
    turns, variables = for_template(template, messages, variables, offered)
    if not continue_final_message:
        return chat.render(template, turns, variables)

    turns[-1] = turns[-1] | {"content": f"{turns[-1]['content']}{END_MARK} "}
    text, found, rest = chat.render(template, turns, variables, ask=False).rpartition(END_MARK)
    if not found:
        raise UsageError("continue_final_message: the chat template leaves out the last message")
    return text if rest.startswith(" ") else text.rstrip()  # as a template that trims would


def for_template(
    template: str,
    messages: Messages,
    variables: Mapping[str, Any],
    offered: list[dict[str, Any]] | None,
    any_form: bool = False,
) -> tuple[list[Turn], Mapping[str, Any]]:
    """The turns and variables with which this template shows the whole chat. With `any_form`, it
    may write calls in a form of its own that we could not parse in a reply."""
    turns = [plain_turn(message, f"messages[{at}]") for at, message in enumerate(messages)]
    if offered or any(turn.get("tool_calls") for turn in turns):
        form = native_call_form(template)
        if form or (any_form and _rendered_call(template).count("probe") > 1):
            turns, variables = _for_form(turns, form), {**variables, "tools": offered or None}
        else:
            turns = _without_tool_turns(turns, offered)
    elif _loses_a_turn(("tool",), template, turns, variables):
        turns = _without_tool_turns(turns, None)
    if _loses_a_turn(SYSTEM_ROLES, template, turns, variables):
        turns = _without_system_turns(turns)
    return turns, variables


def with_system(messages: Any, system: str | None) -> Any:
    """With this system turn first, unless the chat has its own."""
    if system is None or any(chat.role_of(turn) in SYSTEM_ROLES for turn in messages):
        return messages
    return [{"role": "system", "content": system}, *messages]


@functools.lru_cache(maxsize=8)
def native_call_form(template: str) -> CallForm | None:
    """Found by rendering a call. None unless the template also shows the tools and the results."""
    text = _rendered_call(template)
    return tools.form_in(text, "probe") if "DESCRIBED" in text else None


@functools.lru_cache(maxsize=8)
def _rendered_call(template: str) -> str:
    """A chat that calls the tool `probe`. Empty if the template refuses it, or hides the result."""
    number = {"type": "object", "properties": {"x": {"type": "number", "description": "x"}}}
    tool = {"name": "probe", "description": "DESCRIBED", "parameters": number | {"required": ["x"]}}
    call = {"id": "a" * tools.ID_LEN, "function": {"name": "probe", "arguments": {"x": 1}}}
    turns: list[Turn] = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "", "tool_calls": [call | {"type": "function"}]},
        {"role": "tool", "content": "RETURNED", "tool_call_id": call["id"], "name": "probe"},
    ]
    variables = {"tools": [{"type": "function", "function": tool}], "strftime_now": str}
    try:
        text = chat.render(template, turns, variables | {"bos_token": "", "eos_token": ""})
    except UsageError:
        return ""
    return text if "RETURNED" in text else ""


def plain_turn(message: Mapping[str, Any], where: str) -> Turn:
    """With its content as one string, and its calls' arguments as objects."""
    turn, content = {**message, "role": chat.role_of(message)}, message.get("content")
    if calls := turn.pop("tool_calls", None):  # templates test for the key
        if not isinstance(calls, list):
            raise UsageError(f"{where}.tool_calls: must be a list")
        turn["tool_calls"] = [_call(call, f"{where}.tool_calls") for call in calls]
    if isinstance(content, list):
        texts = [
            isinstance(part, Mapping) and part.get("type") in TEXT_PARTS and part.get(part["type"])
            for part in content
        ]
        if not all(isinstance(text, str) for text in texts):
            raise UsageError(f"{where}.content: only text is supported")
        content = "\n".join(map(str, texts))
    elif content is None and turn["role"] in ("assistant", "tool"):
        content = message.get("refusal") or ""
    if not isinstance(content, str) or not isinstance(turn["role"], str):
        raise UsageError("each chat message needs a string 'role' and a string 'content'")
    return turn | {"content": content}


def _call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise UsageError(f"{where}: each call needs a function with a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(
            ValueError, RecursionError
        ):  # a call that was cut short stays text
            arguments = json.loads(arguments)
    function = {"name": function["name"], "arguments": arguments}
    return {"id": str(call.get("id") or ""), "type": "function", "function": function}


def _for_form(turns: list[Turn], form: CallForm | None) -> list[Turn]:
    if form in (tools.MISTRAL_LIST, tools.MISTRAL_NAMED):
        return [_with_short_ids(turn) for turn in turns]
    if form != tools.LLAMA:
        return turns
    split: list[Turn] = []  # its template takes one call a turn
    for turn in turns:
        split += [turn | {"tool_calls": [call]} for call in turn.get("tool_calls", ())] or [turn]
    return split


def _with_short_ids(turn: Turn) -> Turn:
    def short(given: str) -> str:
        fits = len(given) == tools.ID_LEN and given.isalnum()
        return given if fits else tools.call_id(given.encode(errors="replace"))

    if turn["role"] == "tool":
        return turn | {"tool_call_id": short(str(turn.get("tool_call_id") or ""))}
    calls = [call | {"id": short(call["id"])} for call in turn.get("tool_calls", ())]
    return turn | {"tool_calls": calls} if calls else turn


def _without_tool_turns(turns: list[Turn], offered: list[dict[str, Any]] | None) -> list[Turn]:
    """Tools go into the system turn, calls into the assistant's, and results into the user's."""
    plain: list[Turn] = []
    for before, turn in zip([{}, *turns], turns, strict=False):
        if turn["role"] != "tool":
            calls = [tools.written_call(**call["function"]) for call in turn.get("tool_calls", ())]
            rest = {key: value for key, value in turn.items() if key != "tool_calls"}
            plain.append(rest | {"content": "\n".join(filter(None, [turn["content"], *calls]))})
        elif before.get("role") == "tool":
            plain[-1]["content"] += f"\n{tools.written_result(turn['content'])}"
        else:
            plain.append({"role": "user", "content": tools.written_result(turn["content"])})
    if not offered:
        return plain
    own = [plain.pop(0)["content"]] if plain[0]["role"] in SYSTEM_ROLES else []
    return [{"role": "system", "content": "\n\n".join([*own, tools.instructions(offered)])}, *plain]


def _loses_a_turn(
    roles: tuple[str, ...], template: str, turns: list[Turn], variables: Mapping[str, Any]
) -> bool:
    count = sum(turn["role"] in roles for turn in turns)
    marked = [t | {"content": END_MARK} if t["role"] in roles else t for t in turns]
    try:
        return bool(count) and chat.render(template, marked, variables).count(END_MARK) < count
    except UsageError:
        return True


def _without_system_turns(turns: list[Turn]) -> list[Turn]:
    """Each joins the user's turn that is next to it, or else becomes one."""
    joined: list[Turn] = []
    for before, turn in zip([{}, *turns], turns, strict=False):
        is_system, follows_one = (t.get("role") in SYSTEM_ROLES for t in (turn, before))
        turn = turn | {"role": "user"} if is_system else turn
        if (is_system or follows_one) and joined and joined[-1]["role"] == turn["role"] == "user":
            joined[-1] = joined[-1] | {"content": f"{joined[-1]['content']}\n\n{turn['content']}"}
        else:
            joined.append(turn)
    return joined
