"""OpenAI's kinds of tool, as the plain functions that chat templates know.

A custom tool becomes a function whose one argument is its input. A tool in a namespace becomes
`namespace.name`. A built-in tool runs on OpenAI's servers, so the model is not told of it.
"""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Discriminator, Field, Tag

from tidar_jax.errors import UsageError
from tidar_jax.serving.apis.fields import Json, Part
from tidar_jax.serving.apis.openai.content import flattened
from tidar_jax.text import lark_patterns
from tidar_jax.text.tools import MAX_TOOLS

MAX_OFFERED = 4 * MAX_TOOLS
"""`allowed_tools` may pick from more tools than the model can be told of."""
INPUT = "input"
INPUT_START = re.compile(rf'\s*\{{\s*"{INPUT}"\s*:\s*"')
WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\ud[89ab]\w\w\\u\w{4}|\\u(?!d[89ab])\w{4})*', re.IGNORECASE
)
"""The part of a JSON string that can be decoded so far."""


class Offer(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    @property
    def function_name(self) -> str:
        return f"{self.namespace}.{self.name}" if self.namespace else self.name


class _Tool(Part):
    # The model is told of every tool at the start, and waits for each result.
    HARMLESS = ("defer_loading", "async", "allowed_callers", "output_schema", "cache_control")

    name: str
    description: str | None = None


class FunctionTool(_Tool):
    type: Literal["function"]
    parameters: Json | None = None
    strict: bool | None = None

    def function(self, where: str) -> Json:
        """In the client's order of keys, which is the one that the template renders."""
        return {key: value for key, value in self.given.items() if key != "type"}


class TextFormat(Part):
    type: Literal["text"]


class GrammarFormat(Part):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str

    def constraint(self, description: str, where: str) -> Json:
        """The keys of a string's schema that enforce the grammar, and show it to the model."""
        if self.syntax == "regex":
            return {"pattern": f"^(?:{self.definition})$"}
        try:
            pattern = lark_patterns.pattern_of(self.definition)
        except ValueError as error:
            raise UsageError(f"{where}: {error}") from None
        description += f" It must follow this Lark grammar:\n{self.definition}"
        return {"description": description, "pattern": f"^{pattern}$"}


def _flat(given: Any) -> Any:
    return flattened(given, "function")


class CustomTool(_Tool):
    type: Literal["custom"]
    format: (
        Annotated[TextFormat | GrammarFormat, Field(discriminator="type"), BeforeValidator(_flat)]
        | None
    ) = None

    def function(self, where: str) -> Json:
        text: Json = {"type": "string", "description": "The tool's whole input, as plain text."}
        if isinstance(self.format, GrammarFormat):
            text |= self.format.constraint(text["description"], f"{where}.format")
        parameters: Json = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
        parameters["additionalProperties"] = False
        return {"name": self.name, "description": self.description or "", "parameters": parameters}


class Namespace(_Tool):
    type: Literal["namespace"]
    tools: list[
        Annotated[FunctionTool | CustomTool, Field(discriminator="type"), BeforeValidator(_flat)]
    ] = Field(max_length=MAX_TOOLS)


class BuiltInTool(Part):
    type: str

    @classmethod
    def is_harmless(cls, key: str) -> bool:
        return True


def _kind(tool: Any) -> str | None:
    """Any other type is taken for a built-in tool's, unless it is plainly a mistyped function."""
    if not isinstance(tool, dict) or not isinstance(kind := tool.get("type"), str):
        return None
    describes_a_function = "function" in tool or tool.keys() >= {"name", "parameters"}
    return (
        kind if kind in ("function", "custom", "namespace") or describes_a_function else "built-in"
    )


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[BuiltInTool, Tag("built-in")],
    Discriminator(_kind),
    BeforeValidator(_flat),
]


class ToolName(Part):
    """A client may give the whole tool in place of its name."""

    HARMLESS: ClassVar = (*_Tool.HARMLESS, "description", "parameters", "strict", "format")

    type: str
    name: str | None = None
    namespace: str | None = None

    def selects(self, offer: Offer) -> bool:
        if self.type == "namespace":
            return self.name == offer.namespace
        is_named = self.name in (offer.name, offer.function_name)
        return is_named and self.namespace in (None, offer.namespace) and not self.is_built_in

    @property
    def is_built_in(self) -> bool:
        return self.type not in ("function", "custom", "namespace")


class ToolChoice(ToolName):
    """One tool, or with the type `allowed_tools`, those among which the model may choose."""

    mode: Literal["auto", "required"] = "auto"
    tools: list[Annotated[ToolName, BeforeValidator(_flat)]] = Field([], max_length=MAX_OFFERED)


AnyToolChoice = str | Annotated[ToolChoice, BeforeValidator(_flat)]


class Toolbox:
    """The tools of one request."""

    def __init__(self, tools: Sequence[Any] | None, choice: str | ToolChoice | None) -> None:
        offered = list(itertools.islice(_functions(tools or []), MAX_OFFERED + 1))
        if len(offered) > MAX_OFFERED:
            raise UsageError(f"tools: exceed the limit of {MAX_OFFERED}")
        self.offers = {offer.function_name: offer for offer, _ in offered}
        self.options: Json = {} if choice is None else {"tool_choice": choice}
        """The decode options `tools` and `tool_choice`."""
        if tools and not offered and choice != "none":
            raise UsageError(f"tools: the built-in tool {tools[0].type[:64]} is not supported")
        if isinstance(choice, ToolChoice) and choice.type == "allowed_tools":
            allowed = {o for at in choice.tools if not at.is_built_in for o in self._named(at)}
            if choice.tools and not allowed:
                raise UsageError("tool_choice: built-in tools are not supported")
            offered = [(offer, function) for offer, function in offered if offer in allowed]
            self.options["tool_choice"] = choice.mode
        elif isinstance(choice, ToolChoice):
            if choice.type not in ("function", "custom"):
                raise UsageError(f"tool_choice: the type {choice.type[:64]} is not supported")
            name = min(self._named(choice), key=lambda offer: bool(offer.namespace)).function_name
            self.options["tool_choice"] = {"type": "function", "function": {"name": name}}
        if tools is not None:
            self.options["tools"] = [{"type": "function", "function": f} for _, f in offered]

    def _named(self, name: ToolName) -> list[Offer]:
        if not (found := list(filter(name.selects, self.offers.values()))):
            raise UsageError(f"tool_choice: asks for {name.name!r:.130}, which is not in tools")
        return found


def _functions(tools: Sequence[Any]) -> Iterator[tuple[Offer, Json]]:
    for at, tool in enumerate(tools):
        if isinstance(tool, FunctionTool | CustomTool):
            yield Offer(tool.name, None, tool.type == "custom"), tool.function(f"tools[{at}]")
        for place, member in enumerate(tool.tools if isinstance(tool, Namespace) else []):
            offer = Offer(member.name, tool.name, member.type == "custom")
            function = member.function(f"tools[{at}].tools[{place}]")
            function["name"] = offer.function_name
            if tool.description and not place:  # once is enough, and it can be long
                function["description"] = (
                    f"{tool.description}\n\n{member.description or ''}".strip()
                )
            yield offer, function


def earlier_call(call_id: str, offer: Offer, written: str | Json) -> Json:
    """A call that a client sends back, as the model made it."""
    arguments = json.dumps({INPUT: written}, ensure_ascii=False) if offer.is_custom else written
    function = {"name": offer.function_name, "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}


class CallReader:
    """Turns the pieces of one call's arguments into those that the client expects."""

    def __init__(self, function_name: str, offers: Mapping[str, Offer]) -> None:
        self.offer = offers.get(function_name) or Offer(function_name)
        self._unread, self._in_input = "", False

    def read(self, piece: str) -> str:
        """For a custom tool, this is the next part of its input, without JSON's escapes."""
        if not self.offer.is_custom:
            return piece
        self._unread += piece
        if not self._in_input and (start := INPUT_START.match(self._unread)):
            self._unread, self._in_input = self._unread[start.end() :], True
        if not (self._in_input and (whole := WHOLE_CHARACTERS.match(self._unread))):
            return ""
        self._unread = self._unread[whole.end() :]
        return json.loads(f'"{whole[0]}"', strict=False)
