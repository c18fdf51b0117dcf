"""The body of `/v1/responses`."""

import dataclasses
import json
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, StrictBool

from tidar_jax.decoding.settings import NO_LIMIT
from tidar_jax.engine.request import Caller
from tidar_jax.errors import UsageError
from tidar_jax.serving.apis.call import Context
from tidar_jax.serving.apis.fields import Body, Json, parsed
from tidar_jax.serving.apis.openai.chat_requests import ChatCall
from tidar_jax.serving.apis.openai.decoding_fields import AnyResponseFormat, DecodingBody
from tidar_jax.serving.apis.openai.response_items import (
    AdditionalTools,
    AnyItem,
    Item,
    ItemReference,
    Items,
    chat_of,
)
from tidar_jax.serving.apis.openai.tools import AnyTool, AnyToolChoice, Toolbox
from tidar_jax.serving.apis.refusals import NotFoundError
from tidar_jax.serving.apis.response_store import ResponseStore
from tidar_jax.text import schemas
from tidar_jax.text.conversation import with_system

ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})\d+")
"""An output item's id holds its response's."""
MAX_ECHOED_CHARACTERS = 1 << 19
NOT_STORED = "is not among the responses that this server keeps for you; send the whole input"


@dataclasses.dataclass(frozen=True)
class ResponseCall(ChatCall):
    items: list[str] = dataclasses.field(default_factory=list)
    """The whole input, with what it referred to, as JSON texts for the store."""


class TextSettings(Body):
    HARMLESS = ("verbosity",)

    format: AnyResponseFormat | None = None


class ReasoningSettings(Body):
    """The reasoning comes whole, in place of any summary."""

    HARMLESS = ("summary", "generate_summary", "context")
    UNSUPPORTED: ClassVar = {"mode": ["standard"], "experimental": [{}]}

    effort: str | None = None


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponseBody(DecodingBody):
    PASSED_ON = tuple(key for key in DecodingBody.PASSED_ON if not key.endswith("logprobs"))
    HARMLESS = (
        *DecodingBody.HARMLESS,
        *("access_programs", "storage_routing", "background_options", "image"),
        "max_tool_calls",  # it counts built-in tools alone
    )
    UNSUPPORTED: ClassVar = DecodingBody.UNSUPPORTED | {
        "background": [False],
        "context_management": [[]],
        "conversation": [],
        "logprobs": [False],
        "prompt_logprobs": [],
    }

    input: Annotated[list[AnyItem], BeforeValidator(_as_items)] = Field([], fail_fast=True)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: StrictBool = True
    metadata: Json = Field(default={})
    tools: list[AnyTool] | None = None
    tool_choice: AnyToolChoice | None = None
    text: TextSettings = Field(default_factory=TextSettings)
    reasoning: ReasoningSettings = Field(default_factory=ReasoningSettings)
    include: list[str] = Field(default=[])
    truncation: Literal["auto", "disabled"] = "disabled"
    cache_salt: str | None = None

    def call(self, context: Context) -> ResponseCall:
        if "message.output_text.logprobs" in self.include:
            raise UsageError("include: message.output_text.logprobs is not supported")
        defaults = context.defaults
        self._check_echoed()
        items = self._items(context.store or ResponseStore(0), context.caller(self.cache_salt))
        if not (turns := chat_of(items)):
            raise UsageError("input: give text, or a list with at least one message")
        if self.instructions is not None:
            turns.insert(0, {"role": "system", "content": self.instructions})

        added = [tool for item in items if isinstance(item, AdditionalTools) for tool in item.tools]
        tools = Toolbox([*(self.tools or []), *added] if added else self.tools, self.tool_choice)
        effort, form = self.reasoning.effort, self.text.format
        translated = {
            "tools": tools.options,
            "text.format": form.options("text.format") if form else {},
            "reasoning.effort": {"reasoning_effort": effort} if effort else {},
            "cache_salt": {} if self.cache_salt is None else {"cache_salt": self.cache_salt},
        }
        route_defaults = {"max_new_tokens": NO_LIMIT, "separate_reasoning": True}
        return ResponseCall(
            self,
            [with_system(turns, defaults.system)],
            self.decode_options(route_defaults | defaults.options | {"logprobs": None}, translated),
            stream=self.stream,
            truncates=self.truncation == "auto",
            offers=tools.offers,
            items=_as_texts(items),
        )

    def _check_echoed(self) -> None:
        """Several events repeat these as the client sent them, so each must be small and valid."""
        for key in ("metadata", "reasoning", "text", "tool_choice", "tools"):
            try:
                schemas.check_size(self.given.get(key), MAX_ECHOED_CHARACTERS)
            except ValueError as error:
                raise UsageError(f"{key}: {error}") from None

    def _items(self, store: ResponseStore, caller: Caller) -> list[Item]:
        """The input, after that of any previous response, and with its references looked up."""
        items: list[Item] = []
        if previous := self.previous_response_id:
            if (earlier := store.conversation(caller, previous)) is None:
                raise NotFoundError(f"previous_response_id: {previous!r:.80} {NOT_STORED}")
            items += parsed(Items, {"items": earlier}).items
        referenced: set[str] = set()
        for at, item in enumerate(self.input):
            if not isinstance(item, ItemReference):
                items.append(item)
            elif item.id in referenced:  # or a small request could build a prompt of any size
                raise UsageError(f"input[{at}].id: an earlier item refers to the same one")
            else:
                referenced.add(item.id)
                items.append(_stored_item(store, caller, item.id, f"input[{at}].id"))
        return items


def _as_texts(items: list[Item]) -> list[str]:
    try:
        return [json.dumps(item.given) for item in items]
    except RecursionError:
        raise UsageError("input: is nested too deeply") from None


def _stored_item(store: ResponseStore, caller: Caller, item_id: str, where: str) -> Item:
    found = ITEM_ID.fullmatch(item_id)
    response = store.response(caller, f"resp_{found[1]}") if found else None
    for item in response["output"] if response else []:
        if item["id"] == item_id:
            return parsed(Items, {"items": [item]}).items[0]
    raise NotFoundError(f"{where}: {item_id!r:.80} {NOT_STORED}")
