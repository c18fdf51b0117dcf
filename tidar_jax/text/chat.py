"""Renders Hugging Face chat templates in a sandbox, because they are downloaded code."""

import functools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from tidar_jax.errors import UsageError

Messages = Sequence[Mapping[str, Any]]
Turn = dict[str, Any]

PLAIN_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}:\n{{ turn.content }}"
    "{{ eos_token if turn.role == 'assistant' }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
"""For training on chats when the model has no template of its own."""
END_MARK = str(secrets.randbits(96))
"""A sentinel that is inserted into a turn to find where the template renders it. Digits pass
through any Jinja filter unchanged, and no message can guess a random number."""
ROLES = ("system", "user", "assistant", "tool", "developer")
SYSTEM_ROLES = ("system", "developer")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""Clients, data sets and templates each use one of these for an assistant's reasoning."""


class TextParts(str):
    """Message content that arrived as a list of text parts, joined by newlines.

    A template that accepts such lists receives the original parts. Any string operation returns an
    ordinary string.
    """

    parts: tuple[str, ...]

    @classmethod
    def of(cls, parts: Sequence[str]) -> "TextParts":
        joined = cls("\n".join(parts))
        joined.parts = tuple(parts)
        return joined


class Chat(NamedTuple):
    """All the inputs that a caller passes to a chat template."""

    turns: list[Turn]
    tools: list[dict[str, Any]] | None
    variables: Mapping[str, Any]


class Rendered(NamedTuple):
    """A chat rendered as text."""

    text: str
    replies: Sequence[tuple[int, int]] = ()
    """For training: the offsets of each scored reply's start and of the token that closes it."""
    literal_starts: Sequence[int] = ()
    """The offsets of control-token text that came from a message, and must stay plain text."""


def role_of(turn: Mapping[str, Any]) -> Any:
    """The turn's role. Standard roles are lower-cased for templates, and others are unchanged."""
    standard = str(turn.get("role")).strip().lower()
    return standard if standard in ROLES else turn.get("role")


def render(
    template: str,
    messages: Messages,
    variables: Mapping[str, Any],
    *,
    generation_prompt: bool = True,
) -> str:
    """Renders the chat. With `generation_prompt`, the text ends by opening an assistant turn."""
    knows_developer = re.search("""["']developer["']""", template)
    turns = []
    for turn in messages:
        role, content = role_of(turn), turn["content"]
        role = "system" if role == "developer" and not knows_developer else role
        if isinstance(content, TextParts):
            as_list = content.parts and _accepts_parts(template, role)
            content = _as_part_list(content.parts) if as_list else str(content)
        turns.append({**turn, "role": role, "content": content})
    inputs = {"messages": turns, "add_generation_prompt": generation_prompt}
    try:
        return _compile(template).render({"tools": None, "documents": None, **variables, **inputs})
    except Exception as error:  # a template is a program, and messages may lack what it expects
        raise UsageError(f"the chat template failed: {error}") from None


def probe(template: str, turns: Messages, **variables: Any) -> str:
    """Renders a test chat, to learn how the template behaves. Returns "" if the template raises."""
    defaults = {"bos_token": "", "eos_token": "", "strftime_now": str}
    try:
        return render(template, turns, defaults | variables)
    except UsageError:
        return ""


def _as_part_list(parts: Sequence[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": part} for part in parts]


@functools.lru_cache(maxsize=64)
def _accepts_parts(template: str, role: str) -> bool:
    """Whether the template renders a list of text parts for this role, instead of its `repr`."""
    turn = {"role": role, "content": _as_part_list(["FIRST_PART", "SECOND_PART"])}
    user = {"role": "user", "content": "Hello"}
    text = probe(
        template,
        [turn] if role == "user" else [turn, user] if role in SYSTEM_ROLES else [user, turn],
    )
    return bool(re.search(r"FIRST_PART\s*SECOND_PART", text))


class _GenerationTag(jinja2.ext.Extension):
    """Some templates mark the assistant's words with `{% generation %}`, which adds no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """As in transformers. Jinja's own `tojson` escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    return environment.from_string(template)
