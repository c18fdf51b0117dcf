"""Tools as OpenAI's API describes them, and the formats in which models write tool calls."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from pydantic import Field

from tidar_jax.errors import Section
from tidar_jax.text.json_schema.syntax import GEMMA_QUOTE, Syntax

MAX_TOOLS = 128
ID_LEN = 9
"""The length of a call id. Mistral's templates require exactly nine letters and digits."""


class Function(Section):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Section):
    type: Literal["function"] = "function"
    function: Function


class CallForm(NamedTuple):
    """`marker first CALL between CALL ... last`, where a call is `head before ARGUMENTS after`.

    `marker` and `head` are text. The other parts are in Lark, llguidance's grammar language.
    """

    marker: str
    head: str
    after: str
    between: str
    first: str = ""
    before: str = ""
    last: str = ""
    trailer: str = ""
    """A prefix of `between` that may also end the reply, so that it does not force another call."""
    pattern: str = r'\{"name": "([^"]+)", "(?:arguments|parameters)": (?=\{)'
    """A regex that captures a call's name, and ends where its arguments begin."""
    syntax: Syntax = "json"
    """The syntax of the arguments."""
    other_heads: tuple[str, ...] = ()
    keyword_head: str = ""
    """The head of a call with Python-style arguments: `(name="value")`."""
    marker_is_optional: bool = False
    """Whether calls at the start of a reply may omit the marker."""
    other_markers: tuple[str, ...] = ()
    """What the model may write in place of `marker`."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.marker, *self.other_markers)

    def heads_of(self, name: str) -> list[str]:
        return [head.replace("NAME", name) for head in (self.head, *self.other_heads)]


CALL_ID = f"/[A-Za-z0-9]{{{ID_LEN}}}/"
HERMES = CallForm(
    "<tool_call>",
    '\n{"name": "NAME", "arguments": ',
    after=r'"}\n" "</tool_call>"',
    between=r'"\n" "<tool_call>"',
    trailer=r'"\n"?',
)
"""The format of Qwen3, SmolLM and Granite 4, and the fallback for a template without tools."""
MISTRAL_LIST = CallForm(
    "[TOOL_CALLS]",
    '{"name": "NAME", "arguments": ',
    first='" "? "["',
    after=rf'(", \"id\": \"" {CALL_ID} "\"")? "}}"',
    between='", "',
    last='"]"',
)
GRANITE = MISTRAL_LIST._replace(marker="<|tool_call|>", other_markers=("<tool_call>",), after='"}"')
"""Granite 3.1's template asks for the first marker, and the model writes the second."""
MISTRAL_NAMED = CallForm(
    "[TOOL_CALLS]",
    "NAME",
    before=f'("[CALL_ID]" {CALL_ID})? "[ARGS]"',
    after="",
    between='"[TOOL_CALLS]"',
    pattern=r"([\w.:-]+)(?:\[CALL_ID\]\w+)?\[ARGS\](?=\{)",
)
LLAMA = CallForm(
    "<|python_tag|>",
    '{"name": "NAME", "parameters": ',
    after='"}"',
    between='"; "',
    pattern=r'\{(?:"type": "function", )?"name": "([^"]+)", "parameters": (?=\{)'
    r"|([\w.:-]+)\.call(?=\()",
    other_heads=('{"type": "function", "name": "NAME", "parameters": ',),
    keyword_head="NAME.call",
    marker_is_optional=True,
)
LLAMA_BUILT_IN_TOOLS = ("brave_search", "wolfram_alpha", "code_interpreter")
"""Llama 3.1 calls these, and any tools passed as `builtin_tools`, with keyword arguments."""
QWEN_XML = HERMES._replace(
    head="\n<function=NAME>\n",
    after=r'"\n" "</tool_call>"',
    pattern=r"<function=([^>]+)>\n",
    syntax="xml",
)
"""Qwen3-Coder's and Qwen3.5's. An argument is `<parameter=KEY>\\nVALUE\\n</parameter>\\n`."""
GEMMA = CallForm(
    "<|tool_call>",
    "call:NAME",
    after='"<tool_call|>"',
    between='"<|tool_call>"',
    pattern=r"call:([\w.:-]+)(?=\{)",
    syntax="gemma",
)
LFM_END = "<|tool_call_end|>"
LFM = CallForm(
    "<|tool_call_start|>",
    "NAME",
    first='"["',
    after="",
    between='", "',
    last=f'"]" "{LFM_END}"',
    pattern=r"([\w.:-]+)(?=\()",
    syntax="python",
)
LFM_LISTING = re.compile(r"List of tools: (<\|tool_list_start\|>)?\[")
"""Some of LFM2's templates list the tools like this, and show the format nowhere."""
HARMONY = CallForm(" to=functions.", "NAME<|channel|>", after="", between="", syntax="compact")
"""A call is a message of its own, so `harmony` parses it. This only identifies it in a template."""
MARKERS = (
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    *("<|python_tag|>", "<|tool_call|>", GEMMA.marker, "<tool_call|>", GEMMA_QUOTE),
    *(LFM.marker, LFM_END),
)
"""The markers of tool calls. Many tokenizers have them as special tokens."""


def form_in(rendered: str, name: str) -> CallForm | None:
    """The format in which a template has rendered a call of this tool, if it is a known one."""
    for form in (
        HERMES,
        QWEN_XML,
        MISTRAL_LIST,
        MISTRAL_NAMED,
        GRANITE,
        LLAMA,
        GEMMA,
        LFM,
        HARMONY,
    ):
        marker = "" if form.marker_is_optional else re.escape(form.marker) + r" ?\[?"
        if re.search(marker + re.escape(form.heads_of(name)[0]), rendered):
            return form
    return None


def call_id(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:ID_LEN]


def instructions(tools: list[dict[str, Any]]) -> str:
    """The system text that describes the tools, for a template without tool support."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return (
        f"You can call these tools:\n<tools>\n{listed}\n</tools>\n\n"
        "To call one, write its name and its arguments as JSON, like this:\n"
        f"{written_call('tool_name', {'argument_name': 'value'})}\n\n"
        "Its result will come between <tool_response> tags. If you need no tool, just answer."
    )


def written_call(name: str, arguments: Any) -> str:
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def written_calls(functions: list[dict[str, Any]], form: CallForm | None) -> str:
    """A turn's calls as text, for a template that does not write them itself."""
    if form == GRANITE:
        return GRANITE.marker + json.dumps(functions, ensure_ascii=False)
    if form == LFM:
        return f"{LFM.marker}[{', '.join(_python_call(**each) for each in functions)}]{LFM_END}"
    return "\n".join(written_call(**function) for function in functions)


def _python_call(name: str, arguments: Any) -> str:
    def written(value: Any) -> str:
        is_constant = value is None or isinstance(value, bool)
        return str(value) if is_constant else json.dumps(value, ensure_ascii=False)

    named = arguments if isinstance(arguments, Mapping) else {"arguments": arguments}
    return f"{name}({', '.join(f'{key}={written(value)}' for key, value in named.items())})"


def written_result(content: str) -> str:
    return f"<tool_response>\n{content}\n</tool_response>"
