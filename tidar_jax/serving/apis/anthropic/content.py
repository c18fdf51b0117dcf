"""The messages and tools of a request, and their translation into a chat."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BeforeValidator, FailFast, Field, StrictBool, model_validator

from tidar_jax.errors import UsageError
from tidar_jax.serving.apis.anthropic.signatures import reasoning_in
from tidar_jax.serving.apis.fields import Json, Part, field_error

Effort = Literal["low", "medium", "high", "xhigh", "max"]
BY_TYPE = Field(discriminator="type")
BILLING_HEADER = "x-anthropic-billing-header:"
"""Claude Code begins its system prompt with such a block. It is not meant for the model, and it
differs between chats, which would then share no prefix in the KV cache."""


def _as_blocks(given: Any) -> Any:
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


Kind = TypeVar("Kind")
Blocks = Annotated[list[Annotated[Kind, BY_TYPE]], FailFast(), BeforeValidator(_as_blocks)]
"""A list of blocks of these kinds. A string stands for one block of text."""


class Block(Part):
    HARMLESS: ClassVar[tuple[str, ...]] = ("cache_control", "citations", "caller", "toolset_name")


class Tool(Part):
    """A function, or with another `type`, one of Anthropic's built-in tools."""

    HARMLESS = ("cache_control", "strict", "eager_input_streaming")

    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json | None = None
    input_examples: list[Json] = Field(default=[], fail_fast=True)
    allowed_callers: list[str] = Field(default=["direct"], fail_fast=True)
    defer_loading: StrictBool = False

    @property
    def is_function(self) -> bool:
        return self.type == "custom" and "direct" in self.allowed_callers

    def as_function(self) -> Json:
        """The tool in the shape of Chat Completions."""
        examples = (json.dumps(example, ensure_ascii=False) for example in self.input_examples)
        lines = [self.description, *(f"Example input: {example}" for example in examples)]
        description = "\n".join(filter(None, lines))
        described = {"description": description} if description else {}
        function = {"name": self.name, **described, "parameters": self.input_schema}
        return {"type": "function", "function": function}

    @model_validator(mode="after")
    def _check(self) -> "Tool":
        for key in ("name", "input_schema") if self.type == "custom" else ():
            if key not in self.model_fields_set:
                raise field_error(key, "is required")
        return self


class Text(Block):
    type: Literal["text"]
    text: str


class Thinking(Block):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""

    @property
    def reasoning(self) -> str:
        return self.thinking or reasoning_in(self.signature)

    @model_validator(mode="after")
    def _check(self) -> "Thinking":
        try:
            reasoning_in(self.signature)
        except ValueError:
            raise field_error("signature", "is damaged") from None
        return self


class RedactedThinking(Block):
    """Reasoning from an earlier turn with Claude, which only Anthropic can read."""

    HARMLESS = ("data",)

    type: Literal["redacted_thinking"]


class ToolUse(Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class FoundTool(Block):
    """A client's search for tools returns these, and each loads a deferred tool."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is now available."


class ToolResult(Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Blocks[Text | FoundTool] = Field(default=[])
    is_error: StrictBool = False
    status: Literal["completed", "failed"] = "completed"

    def as_turn(self) -> Json:
        """Chat templates have no flag for a failure, so the text says it."""
        failure = "Error: " if self.is_error or self.status == "failed" else ""
        text = failure + "\n".join(block.text for block in self.content)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": text}


class ToolName(Part):
    type: Literal["tool_reference"]
    name: str


class ToolDefinition(Part):
    type: Literal["tool_definition"]
    definition: Tool

    @property
    def name(self) -> str:
        return self.definition.name


class ToolChange(Block):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[ToolName | ToolDefinition, BY_TYPE]


class UserMessage(Part):
    role: Literal["user"]
    content: Blocks[Text | ToolResult]


class AssistantMessage(Part):
    # OpenAI's fields, which must not be lost in silence.
    UNSUPPORTED: ClassVar = {"tool_calls": [[]], "reasoning_content": [""]}

    role: Literal["assistant"]
    content: Blocks[Text | Thinking | RedactedThinking | ToolUse]


class TurnConfig(Part):
    effort: Effort | None = None


class SystemMessage(Part):
    role: Literal["system"]
    content: Blocks[Text | ToolChange] = Field(default=[])
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: TurnConfig | None = None


Message = UserMessage | AssistantMessage | SystemMessage
ByRole = Annotated[Message, Field(discriminator="role")]


def chat_of(system: Sequence[Text], messages: Sequence[Message]) -> list[Json]:
    """The chat as `decode` takes it. Neighbouring messages of one role are a single turn."""
    last_user = max((at for at, each in enumerate(messages) if each.role == "user"), default=0)
    shown = (
        message
        for at, message in enumerate(messages)
        if not isinstance(message, SystemMessage) or message.clear_at == "never" or at > last_user
    )
    instructions = [block for block in system if not block.text.startswith(BILLING_HEADER)]
    chat = list(_turns("system", instructions))
    for role, neighbours in itertools.groupby(shown, lambda message: message.role):
        chat += _turns(role, [block for message in neighbours for block in message.content])
    return chat


def offered_tools(declared: Sequence[Tool], messages: Sequence[Message]) -> list[Tool]:
    """The tools that the model may call, once the chat has loaded, added and removed some."""
    known = {tool.name: tool for tool in declared}
    functions = [tool.name for tool in declared if tool.is_function]
    if len(set(functions)) < len(functions):
        raise UsageError("tools: two have the same name")
    offered = {tool.name for tool in declared if not tool.defer_loading}
    for block in (block for message in messages for block in message.content):
        if isinstance(block, ToolResult):
            offered |= {found.tool_name for found in block.content if isinstance(found, FoundTool)}
        elif isinstance(block, ToolChange):
            if isinstance(block.tool, ToolDefinition):
                known[block.tool.name] = block.tool.definition
            (offered.add if block.type == "tool_addition" else offered.discard)(block.tool.name)
    return [tool for name, tool in known.items() if name in offered]


def _turns(role: str, blocks: Sequence[Any]) -> Iterator[Json]:
    texts = [block.text for block in blocks if isinstance(block, Text)]
    if role == "assistant":
        yield _assistant_turn("\n".join(filter(None, texts)), blocks)
        return
    results = [block.as_turn() for block in blocks if isinstance(block, ToolResult)]
    yield from results
    if any(texts) or (role == "user" and not results):
        parts = [{"type": "text", "text": text} for text in texts]
        yield {"role": role, "content": parts if len(texts) > 1 else "".join(texts)}


def _assistant_turn(text: str, blocks: Sequence[Any]) -> Json:
    reasoning = "".join(block.reasoning for block in blocks if isinstance(block, Thinking))
    calls = [
        {"id": use.id, "type": "function", "function": {"name": use.name, "arguments": use.input}}
        for use in blocks
        if isinstance(use, ToolUse)
    ]
    optional = {"reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": text} | {k: v for k, v in optional.items() if v}
