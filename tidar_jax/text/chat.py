"""Renders Hugging Face chat templates. They come with a download, so they run in a sandbox."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from tidar_jax.errors import UsageError

Messages = Sequence[Mapping[str, Any]]

PLAIN_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}:\n{{ turn.content }}"
    "{{ eos_token if turn.role == 'assistant' }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
"""For training on chats when the model has no template of its own."""
END_MARK = "\U0010fffe"  # a code point that Unicode reserves for a program's internal use
ROLES = ("system", "user", "assistant", "tool", "developer")


def role_of(turn: Mapping[str, Any]) -> Any:
    """Templates know the usual roles in lower case only. Any other role stays as it is."""
    usual = str(turn.get("role")).strip().lower()
    return usual if usual in ROLES else turn.get("role")


def is_plain(messages: Messages) -> bool:
    return all(isinstance(turn.get(key), str) for turn in messages for key in ("role", "content"))


def render(
    template: str,
    messages: Messages,
    variables: Mapping[str, Any],
    *,
    ask: bool = True,
) -> str:
    """The conversation as text. With `ask`, it runs on to where the assistant's reply begins."""
    if not is_plain(messages):
        raise UsageError("each chat message needs a string 'role' and a string 'content'")
    known = re.search("""["']developer["']""", template)
    unknown = {} if known else {"developer": "system"}
    messages = [{**turn, "role": unknown.get(role_of(turn), role_of(turn))} for turn in messages]
    ours = {"messages": messages, "add_generation_prompt": ask}
    try:
        return _compile(template).render({"tools": None, "documents": None, **variables, **ours})
    except Exception as error:  # a template is a program, and messages may lack what it expects
        raise UsageError(f"the chat template failed: {error}") from None


class _GenerationTag(jinja2.ext.Extension):
    """Some templates mark the assistant's words with `{% generation %}`, which adds no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    # Jinja's own tojson escapes HTML, which no model was trained on.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _refuse
    return environment.from_string(template)
