"""The items of a Responses conversation, and the chat that they amount to."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from tidar_jax.serving.apis.fields import Json, Part
from tidar_jax.serving.apis.openai.content import Content, Role, texts_of
from tidar_jax.serving.apis.openai.tools import AnyTool, Offer, earlier_call


class Item(Part):
    HARMLESS: ClassVar[tuple[str, ...]] = (
        "id",
        "status",
        "phase",
        "caller",
        "async",
        "parsed_arguments",
    )

    def turn(self) -> Json | None:
        return None


class Message(Item):
    UNSUPPORTED: ClassVar = {"tool_calls": [[]], "reasoning_content": [""]}  # each is an item here

    type: Literal["message"]
    role: Role
    content: Content

    def turn(self) -> Json:
        return {"role": self.role, "content": "\n".join(texts_of(self.content))}


class Reasoning(Item):
    HARMLESS = (*Item.HARMLESS, "summary", "encrypted_content")

    type: Literal["reasoning"]
    content: Content = ""

    def turn(self) -> Json | None:
        text = "\n".join(texts_of(self.content))
        return {"role": "assistant", "reasoning_content": text} if text else None


class FunctionCall(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | Json

    def turn(self) -> Json:
        call = earlier_call(self.call_id, Offer(self.name, self.namespace), self.arguments)
        return {"role": "assistant", "tool_calls": [call]}


class CustomToolCall(Item):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def turn(self) -> Json:
        offer = Offer(self.name, self.namespace, is_custom=True)
        return {"role": "assistant", "tool_calls": [earlier_call(self.call_id, offer, self.input)]}


class CallOutput(Item):
    HARMLESS = (*Item.HARMLESS, "name", "namespace")

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Content

    def turn(self) -> Json:
        text = "\n".join(texts_of(self.output))
        return {"role": "tool", "tool_call_id": self.call_id, "content": text}


class AdditionalTools(Item):
    HARMLESS = (*Item.HARMLESS, "role")

    type: Literal["additional_tools"]
    tools: list[AnyTool]


class ItemReference(Item):
    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    """A message and a reference may leave out their type."""
    if isinstance(item, dict) and not item.get("type"):
        is_reference = "id" in item and not item.keys() & {"role", "content"}
        return item | {"type": "item_reference" if is_reference else "message"}
    return item


AnyItem = Annotated[
    Message
    | Reasoning
    | FunctionCall
    | CustomToolCall
    | CallOutput
    | AdditionalTools
    | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


class Items(Part):
    items: list[AnyItem]


def chat_of(items: Sequence[Item]) -> list[Json]:
    """An assistant's reasoning, text and calls are separate items, and become one turn."""
    turns: list[Json] = []
    for turn in filter(None, (item.turn() for item in items)):
        last = turns[-1] if turns else {}
        repeats = (turn.keys() & last.keys()) - {"role", "tool_calls"}
        if turn["role"] == last.get("role") == "assistant" and not repeats:
            if calls := turn.pop("tool_calls", None):
                last.setdefault("tool_calls", []).extend(calls)
            last |= turn
        else:
            turns.append(turn)
    return turns
