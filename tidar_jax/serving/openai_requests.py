"""Converts OpenAI request bodies into engine requests. Unsupported features are rejected."""

import dataclasses
import json
import secrets
import sys
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from pydantic import Field, StrictBool

from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import DecodeOptions, over_defaults
from tidar_jax.engine.prepare import make_request
from tidar_jax.engine.request import Request
from tidar_jax.errors import Section, UsageError, validated
from tidar_jax.text.chat import ROLES
from tidar_jax.text.conversation import with_system

Json = dict[str, Any]
OPTIONS = set(DecodeOptions.model_fields)
"""Our decode options, which a request can set under the same names."""
LIMIT_KEYS = ("max_tokens", "max_completion_tokens", "max_new_tokens")
IGNORED_KEYS: tuple[str, ...] = ("user", "metadata", "safety_identifier", "prompt_cache_key")
IGNORED_KEYS += ("prompt_cache_options", "prompt_cache_retention")
"""Fields that do not affect the reply, and are ignored."""
UNSUPPORTED: dict[str, list[Any]] = {
    "best_of": [1],
    "function_call": ["none"],
    "functions": [[]],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
    "store": [False],
    "suffix": [""],
}
"""Unsupported features, each with the values that turn it off, which many clients send."""
MESSAGE_KEYS: tuple[str, ...] = ("role", "content", "name", "tool_calls", "tool_call_id")
MESSAGE_KEYS += ("reasoning_content", "reasoning", "thinking")
REPEATED_KEYS = ("parsed",)
"""Keys that only duplicate another key when a client sends a reply back."""
ANY_OBJECT = {"type": "object"}


class Defaults(NamedTuple):
    """The values from the command line, used where a request does not set them."""

    options: Json
    system: str | None = None


class StreamOptions(Section):
    include_usage: StrictBool = False
    include_obfuscation: Literal[False] = False


class Envelope(Section):
    model: str | None = None
    n: int = Field(default=1, ge=1, strict=True)
    echo: StrictBool = False
    stream: StrictBool = False
    stream_options: StreamOptions = StreamOptions()


class Call(NamedTuple):
    envelope: Envelope
    chat: bool
    prompts: list[Any]
    options: DecodeOptions
    body: Json
    """The request body as the client sent it."""

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.envelope.n

    def requests(self, model: Model, caller: str = "") -> Iterator[Request]:
        """Lazily builds one request per choice. Choice i uses the seed plus i."""
        seed = self.options.seed
        first = seed if isinstance(seed, int) else secrets.randbits(32)
        made = (make_request(model, prompt, self.options, first) for prompt in self.prompts)
        each = (request for request in made for _ in range(self.envelope.n))
        for index, request in enumerate(each):
            yield dataclasses.replace(request, seed=first + index, client=caller)

    def with_separate_reasoning(self) -> "Call":
        """Separates the reasoning of a chat. A plain completion keeps all of its text."""
        options = self.options.model_copy(update={"separate_reasoning": True})
        return self._replace(options=options) if self.chat else self


def parse(body: Json, defaults: Defaults, *, chat: bool) -> Call:
    fields = supported_fields(body, UNSUPPORTED | ({"echo": [False]} if chat else {}))
    prompts = [messages_of(fields, defaults)] if chat else _prompts(fields)
    limits = {key: fields.pop(key) for key in LIMIT_KEYS if key in fields}
    minimum = 0 if fields.get("echo") or "prompt_logprobs" in fields else 1
    for key, limit in limits.items():
        if type(limit) is not int or limit < minimum:
            raise UsageError(f"{key}: must be a whole number above 0, or 0 with echo")
        if limit != fields.setdefault("max_new_tokens", limit):
            raise UsageError(f"{key}: must be the only such limit")
    if chat:
        default = defaults.options.get("logprobs")
        wanted = fields.pop("logprobs", default is not None)
        top = fields.pop("top_logprobs", (default or 0) if wanted else 0)
        if not isinstance(wanted, bool) or (top and not wanted):
            raise UsageError("logprobs: must be true or false, and true for top_logprobs")
        fields["logprobs"] = top if wanted else None
    elif fields.get("echo"):
        top = fields.get("logprobs", defaults.options.get("logprobs"))
        if (top is not None and top is not False) or fields.get("max_new_tokens") == 0:
            fields.setdefault("prompt_logprobs", top or 0)
    schema = _schema_of(fields.pop("response_format", {"type": "text"}))
    if schema is not None and fields.setdefault("json_schema", schema) != schema:
        raise UsageError("give only one of response_format and json_schema")
    if fields.get("top_p") == 0:  # OpenAI treats 0 as "only the most likely token"
        fields["top_p"] = sys.float_info.epsilon
    if isinstance(fields.get("seed"), list):
        raise UsageError("seed: a request takes one seed")
    # Diffusion mode has no penalties, even if the model recommends one.
    if fields.get("mode") == "diffusion":
        fields.setdefault("repetition_penalty", 1)
    options = {key: fields.pop(key) for key in OPTIONS & fields.keys()}
    envelope = validated(Envelope, fields)
    return Call(envelope, chat, prompts, over_defaults(defaults.options, options), body)


def supported_fields(body: Json, unsupported: dict[str, list[Any]]) -> Json:
    """The body without null, ignored and turned-off fields. Raises for an unsupported feature."""
    fields = {
        key: value for key, value in body.items() if value is not None and key not in IGNORED_KEYS
    }
    for key in sorted(unsupported.keys() & fields.keys()):
        if fields.pop(key) not in unsupported[key]:
            raise UsageError(
                f"{key}: not supported, other than as {json.dumps(unsupported[key][0])}"
            )
    return fields


def messages_of(fields: Json, defaults: Defaults) -> list[Json]:
    """Removes the messages from `fields`, and returns them validated."""
    begins_turn = not fields.get("continue_final_message")
    if fields.pop("add_generation_prompt", begins_turn) != begins_turn:
        raise UsageError("add_generation_prompt: must be the opposite of continue_final_message")
    if not isinstance(messages := fields.pop("messages", None), list) or not messages:
        raise UsageError("messages: give a list of at least one")
    turns = [_message(message, f"messages[{at}]") for at, message in enumerate(messages)]
    return with_system(turns, defaults.system)


def _message(message: Any, where: str) -> Json:
    if not isinstance(message, dict) or message.get("role") not in ROLES:
        raise UsageError(f"{where}: needs a role, one of {', '.join(ROLES)}")
    # A reply that a client sends back includes all its other keys, with empty values.
    given = {key: value for key, value in message.items() if value or key == "content"}
    if others := [key for key in given if key not in MESSAGE_KEYS + REPEATED_KEYS]:
        raise UsageError(f"{where}.{others[0]}: not supported")
    return {key: given[key] for key in MESSAGE_KEYS if key in given}


def _prompts(fields: Json) -> list[Any]:
    prompt = fields.pop("prompt", None)
    if not isinstance(prompt, str | list) or not prompt:
        raise UsageError("prompt: give text, token ids, or a list of either")
    return prompt if isinstance(prompt, list) and isinstance(prompt[0], str | list) else [prompt]


def _schema_of(response_format: Any) -> Any:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return response_format.get("schema") or ANY_OBJECT
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise UsageError(
        "response_format: must be of type text, json_object, or json_schema with a schema"
    )
