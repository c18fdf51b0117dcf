"""Compiles a request's schema, regex, grammar or tools, before the request takes a row."""

import functools
import logging
from typing import Any

from tidar_jax.engine.constraint import Constraint
from tidar_jax.engine.matchers import new_matcher, vocabulary_of, with_deep_stack
from tidar_jax.engine.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.errors import UsageError
from tidar_jax.text import grammars, schemas
from tidar_jax.text.grammars import Part
from tidar_jax.text.reply_parser import ReplyForm

log = logging.getLogger(__name__)


def compiled(model: Model, options: DecodeOptions, form: ReplyForm) -> Constraint:
    """At the start of the reply. What cannot be enforced is refused by name."""
    return with_deep_stack(lambda: _compile(model, options, form)).result()


def _compile(model: Model, options: DecodeOptions, form: ReplyForm) -> Constraint:
    assert model.tokenizer
    vocabulary, tools = vocabulary_of(model), options.callable_tools
    ids = {marker: model.tokenizer.backend.token_to_id(marker) for marker in form.markers}
    special = {m: i for m, i in ids.items() if i is not None and vocabulary.is_special(i)}
    answer = _answer(options)
    arguments = [grammars.from_schema(schemas.of_arguments(t.get("parameters"))) for t in tools]

    def whole() -> Any:
        parallel = options.parallel_tool_calls and not isinstance(options.tool_choice, dict)
        how = {"must_call": options.must_call, "parallel": parallel}
        return new_matcher(vocabulary, grammars.of_reply(form, answer, arguments, special, **how))

    if not (matcher := whole()).is_error() and not (form.calls or form.thinking):
        return Constraint(matcher, vocabulary)

    # Each part alone shows which is at fault, and what the whole would find only in mid-reply.
    if answer and (cause := new_matcher(vocabulary, [answer]).get_error()):
        raise _refusal(str(options.answer_option), cause)
    relaxed = False
    for at, tool in enumerate(tools):
        if cause := new_matcher(vocabulary, [arguments[at]]).get_error():
            if options.must_call or tool.get("strict"):
                raise _refusal(f"tools: the parameters of {tool['name']}", cause)
            _warn_once(tool["name"])
            arguments[at], relaxed = grammars.from_schema({"type": "object"}), True
    if (matcher := whole() if relaxed else matcher).is_error():
        raise _refusal(options.answer_option or "tools", matcher.get_error())
    return Constraint(matcher, vocabulary)


def _answer(options: DecodeOptions) -> Part | None:
    try:
        if options.json_schema is not None:
            return grammars.from_schema(options.json_schema)
        if options.regex is not None:
            return grammars.from_regex(options.regex)
        return None if options.grammar is None else grammars.from_grammar(options.grammar)
    except ValueError as error:
        raise _refusal(str(options.answer_option), str(error)) from None


def _refusal(what: str, cause: str) -> UsageError:
    return UsageError(f"{what} cannot be enforced: {' '.join(cause.split())[:300]}")


@functools.lru_cache(maxsize=256)
def _warn_once(name: str) -> None:
    log.warning("The parameters of %s cannot be enforced, so any object passes for them", name)
