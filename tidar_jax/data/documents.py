"""Converts a data set's row, in any common shape, to a text, a chat or a prompt with completion."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tidar_jax.errors import UsageError
from tidar_jax.text.chat import role_of

DOCUMENT_KEYS = ("messages", "conversations", "instruction", "completion", "response", "text")
PROMPT_KEYS = ("messages", "prompt", "conversations", "instruction", "text")
"""A row is read by the first of these that it has a value for."""
CHAT_KEYS, REPLY_KEYS = ("messages", "conversations"), ("completion", "response")
CHAT_JSON = re.compile(r'\s*\[\s*\{\s*"(role|from|content)"\s*:')
ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(
        ("gpt", "chatgpt", "bard", "bing", "bot", "chatbot", "model", "ai"), "assistant"
    ),
    **dict.fromkeys(("function", "observation", "ipython"), "tool"),
}
"""ShareGPT's names, and others, for the roles that templates know."""
Row = dict[str, Any]


class Document(NamedTuple):
    where: str
    key: str
    content: Any
    """Text or chat messages. A prompt may also be token ids."""
    tools: list[dict[str, Any]] | None = None
    """The tools offered in a chat."""
    prompt: str = ""
    """Text before the content, which is attended to but not scored."""


def document_of(row: Row, where: str, keys: Sequence[str]) -> Document | None:
    """Converts a row to a document, or returns None if the row is blank."""
    by_key = {name.strip().lower(): value for name, value in row.items()} | row
    if not (present := [key for key in keys if key in by_key]):
        raise UsageError(f"{where} has no {' or '.join(map(repr, keys))}, only {list(row)}")
    for key in present:
        if content := _shaped(by_key, where, key) if len(keys) > 1 else _value(by_key, where, key):
            if isinstance(content, tuple):
                return Document(where, "completion", content[1], prompt=content[0])
            if not is_chat(content):
                return Document(where, key, content)
            turns = _turns(content, by_key, where)
            if len(keys) > 1 and "response" in keys and turns[-1]["role"] != "assistant":
                turns += _reply_beside(by_key, where)
            return Document(where, key, turns, _tools(by_key, where))
    return None


def is_chat(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(turn, dict) for turn in content)


def as_prompt(document: Document) -> Document:
    """The document as a prompt. A conversation loses its last reply."""
    content: Any = document.prompt or document.content
    if is_chat(content) and len(content) > 1 and role_of(content[-1]) == "assistant":
        content = content[:-1]
    return document._replace(key="prompt", content=content, prompt="")


def _shaped(row: Row, where: str, key: str) -> Any:
    """Text, turns, or a prompt and its completion. An incomplete shape falls back to `text`."""
    if key == "instruction":
        answered = row.get("output") or row.get("response")
        return _alpaca_chat(row, where) if answered or not row.get("text") else None
    if key == "prompt":
        return _prompt(row, where)
    if key not in REPLY_KEYS:
        return _value(row, where, key)
    if "prompt" not in row and "text" in row:
        return None
    prompt = _prompt(row, where)
    completion = _value(row, where, key) if is_chat(prompt) else _content(row[key], where, key)
    if isinstance(completion, str) and "prompt" in row and not isinstance(prompt, list):
        return prompt or "", completion
    return completion and _completed_chat(prompt, completion, where, key)


def _prompt(row: Row, where: str) -> Any:
    """The row's prompt. If the row has a `system`, a text prompt becomes a user turn."""
    prompt = _value(row, where, "prompt")
    is_turn = isinstance(prompt, str) and row.get("system")
    return [{"role": "user", "content": prompt}] if is_turn else prompt


def _value(row: Row, where: str, key: str) -> Any:
    """The value under `key`. Any key except `text` may hold a chat as JSON."""
    value = row.get(key)
    if key in CHAT_KEYS or (key != "text" and isinstance(value, str) and CHAT_JSON.match(value)):
        value = _from_json(value, where, key)
    return _content(value, where, key)


def _content(value: Any, where: str, key: str) -> Any:
    """The value, or None if it is blank."""
    if isinstance(value, str | bytes):  # TFDS gives bytes
        try:
            text = (value.encode() if isinstance(value, str) else value).decode()
        except UnicodeError:
            raise UsageError(f"{where}: {key!r} is not valid Unicode") from None
        return text if text.strip() else None
    if value is None or is_chat(value) or (key == "prompt" and isinstance(value, list)):
        return value
    raise UsageError(f"{where}: {key!r} must be text or a list of messages, not {value!r:.40}")


def _from_json(value: Any, where: str, key: str) -> Any:
    """Parses a list or object stored as JSON text, as in a table's cell or many data sets."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where}: {key!r} is not valid JSON: {error}") from None


def _alpaca_chat(row: Row, where: str) -> list[Row]:
    def text(*keys: str) -> str:
        found = next(filter(None, (_content(row.get(key), where, key) for key in keys)), "")
        if not isinstance(found, str):
            raise UsageError(f"{where}: {keys[0]!r} must be text")
        return found

    earlier = _from_json(row.get("history"), where, "history") or []
    if not (
        isinstance(earlier, list) and all(isinstance(p, list) and len(p) == 2 for p in earlier)
    ):
        raise UsageError(f"{where}: 'history' must be a list of [instruction, reply] pairs")
    question = "\n\n".join(filter(None, [text("instruction"), text("input", "context")]))
    if not question:
        return []
    texts = [*(part for pair in earlier for part in pair), question]
    texts += filter(None, [text("output", "response")])
    return [
        {"role": ("user", "assistant")[at % 2], "content": message}
        for at, message in enumerate(texts)
    ]


def _completed_chat(prompt: Any, completion: Any, where: str, key: str) -> list[Row]:
    if not (prompt and is_chat(prompt)):
        kind = "text" if isinstance(completion, str) else "messages"
        raise UsageError(f"{where}: {key!r} needs a 'prompt' of {kind} before it")
    if isinstance(completion, str):
        completion = [{"role": "assistant", "content": completion}]
    return [turn | {"weight": 0} for turn in prompt] + completion


def _reply_beside(row: Row, where: str) -> list[Row]:
    """The reply that a request log stores beside its `messages`, under a separate key."""
    keys = (key for key in REPLY_KEYS if isinstance(row.get(key), str))
    reply = next(filter(None, (_content(row[key], where, key) for key in keys)), None)
    return [{"role": "assistant", "content": reply}] if reply else []


def _turns(chat: list[Row], row: Row, where: str) -> list[Row]:
    turns = [_turn(turn, where) for turn in chat]
    system = _content(row.get("system"), where, "system")
    if system and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": system})
    return turns


def _turn(given: Row, where: str) -> Row:
    """Converts a turn to OpenAI's shape, dropping the null keys that Parquet adds."""
    given = {key: value for key, value in given.items() if value is not None}
    turn = {{"from": "role", "value": "content"}.get(k.lower(), k.lower()): given[k] for k in given}
    role = str(turn.get("role")).strip().lower()
    if role == "function_call":
        turn["function_call"], role = _from_json(turn.pop("content", None), where, role), "gpt"
    if call := turn.pop("function_call", None):
        turn["tool_calls"] = call if isinstance(call, list) else [call]
    if turn.get("weight", 1) not in (0, 1):
        raise UsageError(f"{where}: a turn's weight is 0 or 1, not {turn['weight']!r:.20}")
    return turn | {"role": ROLES.get(role) or role_of(turn)}


def _tools(row: Row, where: str) -> list[Row] | None:
    tools = _from_json(row.get("tools") or row.get("functions"), where, "tools") or []
    if not (is_chat(tools) and is_chat([tool.get("function", tool) for tool in tools])):
        raise UsageError(f"{where}: 'tools' must be a list of objects")
    return [t if "function" in t else {"type": "function", "function": t} for t in tools] or None
