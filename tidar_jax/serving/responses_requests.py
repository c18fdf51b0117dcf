"""Converts a request of OpenAI's Responses API into the equivalent chat completion."""

from typing import Any

from tidar_jax.decoding.settings import NO_LIMIT
from tidar_jax.errors import UsageError
from tidar_jax.serving import openai_requests
from tidar_jax.serving.openai_requests import Call, Defaults, Json

UNSUPPORTED: dict[str, list[Any]] = {
    "background": [False],
    "include": [[], ["reasoning.encrypted_content"]],  # reasoning comes as plain text
    "logprobs": [False],
    "n": [1],
    "top_logprobs": [0],
    "truncation": ["disabled"],
}
STATEFUL = ("previous_response_id", "conversation", "prompt")
TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "text")


def parse(body: Json, defaults: Defaults) -> Call:
    fields = openai_requests.supported_fields(body, UNSUPPORTED)
    for key in STATEFUL:
        if key in fields:
            raise UsageError(f"{key}: this server stores nothing; send the whole input each time")
    if "messages" in fields:
        raise UsageError("messages: this route takes them as input")
    messages = _messages(fields.pop("input", None))
    if (instructions := fields.pop("instructions", None)) is not None:
        messages.insert(0, {"role": "system", "content": instructions})
    if "max_output_tokens" in fields:
        fields["max_completion_tokens"] = fields.pop("max_output_tokens")
    if isinstance(tools := fields.get("tools"), list):
        fields["tools"] = [_function(tool, "tools") for tool in tools]
    if isinstance(choice := fields.get("tool_choice"), dict):
        fields["tool_choice"] = _function(choice, "tool_choice")
    if (form := _pop_setting(fields, "text", "format", unused=("verbosity", "medium"))) is not None:
        fields["response_format"] = form | {"json_schema": form} if isinstance(form, dict) else form
    if (
        effort := _pop_setting(fields, "reasoning", "effort", unused=("summary", "auto"))
    ) is not None:
        fields["reasoning_effort"] = effort

    route_defaults = {"max_new_tokens": NO_LIMIT, "separate_reasoning": True}
    defaults = defaults._replace(options=route_defaults | defaults.options | {"logprobs": None})
    call = openai_requests.parse(fields | {"messages": messages}, defaults, chat=True)
    return call._replace(body=body)


def _pop_setting(fields: Json, name: str, key: str, unused: tuple[str, str]) -> Any:
    """Removes the object `name` from `fields`, and returns its `key`.

    The only other key allowed is the one in `unused`, with its default value.
    """
    if not isinstance(settings := fields.pop(name, {}), dict):
        raise UsageError(f"{name}: must be an object")
    for other, value in settings.items():
        if other != key and value is not None and (other, value) != unused:
            raise UsageError(f"{name}.{other}: not supported")
    return settings.get(key)


def _function(tool: Any, where: str) -> Json:
    if not isinstance(tool, dict) or tool.get("type") != "function":
        raise UsageError(f"{where}: only those of type function are supported")
    function = {key: value for key, value in tool.items() if key != "type" and value is not None}
    return {"type": "function", "function": function}


def _messages(items: Any) -> list[Json]:
    """Converts items to messages, merging an assistant's reasoning, text and calls into one."""
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    if not isinstance(items, list) or not items:
        raise UsageError("input: give text, or a list of at least one item")
    turns: list[Json] = []
    for at, item in enumerate(items):
        turn, last = _turn(item, f"input[{at}]"), turns[-1] if turns else {}
        repeats = (turn.keys() & last.keys()) - {"role", "tool_calls"}
        if turn["role"] == last.get("role") == "assistant" and not repeats:
            last |= turn | {"tool_calls": last.get("tool_calls", []) + turn.get("tool_calls", [])}
        else:
            turns.append(turn)
    return turns


def _turn(item: Any, where: str) -> Json:
    match {"type": "message"} | item if isinstance(item, dict) else None:
        case {"type": "message", "role": role, "content": content}:
            return {"role": role, "content": _text(content, where)}
        case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
            call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
            return {"role": "assistant", "tool_calls": [call]}
        case {"type": "function_call_output", "call_id": call_id, "output": output}:
            return {"role": "tool", "tool_call_id": call_id, "content": _text(output, where)}
        case {"type": "reasoning"}:
            return {
                "role": "assistant",
                "reasoning_content": _text(item.get("content") or "", where),
            }
    raise UsageError(
        f"{where}: must be a whole message, function_call, function_call_output or reasoning"
    )


def _text(content: Any, where: str) -> str:
    texts = [
        part.get("text") if isinstance(part, dict) and part.get("type") in TEXT_PARTS else part
        for part in (content if isinstance(content, list) else [content])
    ]
    if not all(isinstance(text, str) for text in texts):
        raise UsageError(f"{where}: only text is supported")
    return "\n".join(map(str, texts))
