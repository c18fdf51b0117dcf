"""Renders Hugging Face chat templates. They come with a download, so they run in a sandbox."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from tidar_jax.errors import UsageError

Messages = Sequence[Mapping[str, Any]]


def render(template: str, messages: Messages, special_tokens: Mapping[str, str]) -> str:
    """The conversation as text, up to where the assistant's reply begins."""
    for message in messages:
        if not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise UsageError("each chat message needs a string 'role' and a string 'content'")
    try:
        return _compile(template).render(
            messages=messages, add_generation_prompt=True, tools=None, **special_tokens
        )
    except jinja2.TemplateError as error:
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
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(template)
