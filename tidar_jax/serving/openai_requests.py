"""OpenAI's request bodies, as the engine's requests. What we cannot honour is refused."""

import json
import secrets
import sys
from typing import Any, Literal, NamedTuple

from pydantic import Field, StrictBool

from tidar_jax import files
from tidar_jax.engine.model import Model
from tidar_jax.engine.options import DecodeOptions, over_defaults
from tidar_jax.engine.requests import Request, make_request
from tidar_jax.errors import Section, UsageError, validated

OPTIONS = set(DecodeOptions.model_fields) - {"cache"}
"""Ours pass under their own names, but for the one that the server has warmed up for."""
LIMIT_KEYS = ("max_tokens", "max_completion_tokens", "max_new_tokens")
LABELS: tuple[str, ...] = ("user", "metadata", "safety_identifier", "prompt_cache_key")
LABELS += ("prompt_cache_options", "prompt_cache_retention")
"""These ask for nothing."""
ONLY_AS: dict[str, list[Any]] = {
    "best_of": [1],
    "echo": [False],
    "frequency_penalty": [0],
    "function_call": ["none"],
    "functions": [[]],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "parallel_tool_calls": [False, True],
    "presence_penalty": [0],
    "response_format": [{"type": "text"}],
    "service_tier": ["auto", "default"],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
}
"""Features that we lack, with the values that leave them unused. Many clients send those."""
MESSAGE_KEYS = ("role", "content", "name")
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class StreamOptions(Section):
    include_usage: StrictBool = False
    include_obfuscation: Literal[False] = False


class Envelope(Section):
    model: str | None = None
    n: int = Field(default=1, ge=1, strict=True)
    stream: StrictBool = False
    stream_options: StreamOptions = StreamOptions()


class Call(NamedTuple):
    envelope: Envelope
    chat: bool
    prompts: list[Any]
    options: DecodeOptions

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.envelope.n

    def requests(self, model: Model) -> list[Request]:
        """One for each choice. Choice i gets the seed plus i."""
        seed = self.options.seed
        first = seed if isinstance(seed, int) else secrets.randbits(32)
        prompts = [prompt for prompt in self.prompts for _ in range(self.envelope.n)]
        return [make_request(model, p, self.options, first + i) for i, p in enumerate(prompts)]


def parse(body: bytes, defaults: dict[str, Any], *, chat: bool) -> Call:
    fields = files.parse_object(body, "the body")
    fields = {
        key: value for key, value in fields.items() if value is not None and key not in LABELS
    }
    for key in ONLY_AS.keys() & fields.keys():
        if fields.pop(key) not in ONLY_AS[key]:
            raise UsageError(f"{key}: not supported, other than as {json.dumps(ONLY_AS[key][0])}")

    prompts = [_messages(fields.pop("messages", None))] if chat else _prompts(fields)
    limits = {key: fields.pop(key) for key in LIMIT_KEYS if key in fields}
    for key, limit in limits.items():
        if (
            type(limit) is not int
            or limit < 1
            or limit != fields.setdefault("max_new_tokens", limit)
        ):
            raise UsageError(f"{key}: must be a whole number above 0, and the only such limit")
    if chat:
        usual = defaults.get("logprobs")
        wanted = fields.pop("logprobs", usual is not None)
        top = fields.pop("top_logprobs", (usual or 0) if wanted else 0)
        if not isinstance(wanted, bool) or (top and not wanted):
            raise UsageError("logprobs: must be true or false, and true for top_logprobs")
        fields["logprobs"] = top if wanted else None
    if fields.get("top_p") == 0:  # OpenAI takes it for the likeliest token alone
        fields["top_p"] = sys.float_info.epsilon
    if isinstance(fields.get("seed"), list):
        raise UsageError("seed: a request takes one seed")
    options = {key: fields.pop(key) for key in OPTIONS & fields.keys()}
    envelope = validated(Envelope, fields)
    return Call(envelope, chat, prompts, over_defaults(defaults, options))


def _prompts(fields: dict[str, Any]) -> list[Any]:
    prompt = fields.pop("prompt", None)
    if not isinstance(prompt, str | list) or not prompt:
        raise UsageError("prompt: give text, token ids, or a list of either")
    return prompt if isinstance(prompt, list) and isinstance(prompt[0], str | list) else [prompt]


def _messages(messages: Any) -> list[dict[str, str]]:
    if not isinstance(messages, list) or not messages:
        raise UsageError("messages: give a list of at least one")
    return [_message(message, f"messages[{at}]") for at, message in enumerate(messages)]


def _message(message: Any, where: str) -> dict[str, str]:
    if not isinstance(message, dict) or str(message.get("role")) not in ROLES:
        raise UsageError(f"{where}: needs a role, one of {', '.join(ROLES)}")
    # A reply that a client sends back has all its other keys, empty.
    if others := [key for key, value in message.items() if value and key not in MESSAGE_KEYS]:
        raise UsageError(f"{where}.{others[0]}: not supported")
    parts = message.get("content")
    if isinstance(parts, list) and all(isinstance(part, dict) for part in parts):
        texts = [part.get("text") if part.get("type") == "text" else None for part in parts]
    else:
        texts = [parts]
    if not all(isinstance(text, str) for text in texts):
        raise UsageError(f"{where}.content: only text is supported")
    named = {"name": str(message["name"])} if message.get("name") else {}
    return {"role": ROLES[message["role"]], "content": "\n".join(map(str, texts))} | named
