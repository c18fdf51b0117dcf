"""The body of `/v1/chat/completions`."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, StrictBool, StrictInt, model_validator

from tidar_jax.errors import UsageError
from tidar_jax.serving.apis.call import Call, Context
from tidar_jax.serving.apis.fields import Json, Part
from tidar_jax.serving.apis.openai.content import Content, Role, flattened, texts_of
from tidar_jax.serving.apis.openai.decoding_fields import DecodingBody
from tidar_jax.serving.apis.openai.tools import (
    AnyTool,
    AnyToolChoice,
    Offer,
    Toolbox,
    earlier_call,
)
from tidar_jax.text.chat import REASONING_KEYS
from tidar_jax.text.conversation import with_system


@dataclasses.dataclass(frozen=True)
class ChatCall(Call):
    offers: Mapping[str, Offer] = dataclasses.field(default_factory=dict)
    """The client's tools, by the names of the functions that the model calls."""


class ToolCall(Part):
    HARMLESS = ("index", "parsed_arguments", "provider_specific_fields", "extra_content")

    id: str = ""
    type: Literal["function", "custom"]
    name: str
    arguments: str | Json = ""
    input: str = ""

    def as_function_call(self) -> Json:
        offer = Offer(self.name, is_custom=self.type == "custom")
        return earlier_call(self.id, offer, self.input if offer.is_custom else self.arguments)


class Message(Part):
    HARMLESS = (
        *("parsed", "annotations", "provider_specific_fields", "cache_control"),
        *("reasoning_details", "thinking_blocks"),  # copies of the reasoning
    )
    UNSUPPORTED: ClassVar = {
        "audio": [],
        "images": [],
        "function_call": [],
        # Other servers' ways to say `continue_final_message`.
        "prefix": [False],
        "partial": [False],
    }

    role: Literal[Role, "tool"]
    content: Content | None = None
    name: str = ""
    refusal: str = ""
    tool_calls: list[
        Annotated[ToolCall, BeforeValidator(lambda call: flattened(call, "function"))]
    ] = Field(default=[])
    tool_call_id: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    thinking: str = ""

    @model_validator(mode="wrap")
    @classmethod
    def _without_empty_values(cls, given: Any, validate: Any) -> Any:
        """A reply that a client sends back has its other keys, with empty values of any type."""
        if isinstance(given, dict):
            given = {key: value for key, value in given.items() if value or key == "content"}
        return validate(given)

    def turn(self, where: str) -> Json:
        if (content := self.content) is None and self.role not in ("assistant", "tool"):
            raise UsageError(f"{where}.content: is required")
        turn: Json = {
            "role": self.role,
            "content": self.refusal or None if content is None else content,
        }
        if isinstance(content, list):
            turn["content"] = [{"type": "text", "text": text} for text in texts_of(content)]
        others = {key: getattr(self, key) for key in ("name", "tool_call_id", *REASONING_KEYS)}
        others["tool_calls"] = [call.as_function_call() for call in self.tool_calls]
        return turn | {key: value for key, value in others.items() if value}


class ChatBody(DecodingBody):
    UNSUPPORTED: ClassVar = DecodingBody.UNSUPPORTED | {"add_special_tokens": [False]}

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    n: StrictInt = Field(default=1, ge=1)
    tools: list[AnyTool] | None = None
    tool_choice: AnyToolChoice | None = None
    logprobs: StrictBool | None = None
    top_logprobs: StrictInt | None = None
    add_generation_prompt: StrictBool | None = None

    def call(self, context: Context) -> ChatCall:
        defaults, tools = context.defaults, Toolbox(self.tools, self.tool_choice)
        translated = {"tools": tools.options, "logprobs": self._logprobs(defaults.options)}
        options = self.decode_options(defaults.options, translated)
        if self.add_generation_prompt == options.continue_final_message:
            raise UsageError(
                "add_generation_prompt: must be the opposite of continue_final_message"
            )
        turns = [message.turn(f"messages[{at}]") for at, message in enumerate(self.messages)]
        chat = with_system(turns, defaults.system)
        return ChatCall(self, [chat], options, stream=self.stream, n=self.n, offers=tools.offers)

    def _logprobs(self, defaults: Json) -> Json:
        default = defaults.get("logprobs")
        if not (default is not None if self.logprobs is None else self.logprobs):
            if self.top_logprobs:
                raise UsageError("top_logprobs: needs logprobs to be true")
            return {"logprobs": None}
        return {"logprobs": default or 0 if self.top_logprobs is None else self.top_logprobs}
