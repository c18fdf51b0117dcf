"""Compiles a request's schema, regex, grammar or tools, before the request takes a row."""

import contextlib
import time
from collections.abc import Iterator

from tidar_jax.engine.grammars.constraint import Constraint
from tidar_jax.engine.grammars.matchers import new_matcher, with_deep_stack
from tidar_jax.engine.grammars.vocabulary import silent_tokens, vocabulary_of
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.errors import UsageError
from tidar_jax.text import grammars, schemas
from tidar_jax.text.grammars import Arguments, Part
from tidar_jax.text.reply_parser import ReplyForm
from tidar_jax.text.schemas import Schema
from tidar_jax.text.tools import LLAMA_BUILT_IN_TOOLS

TOOLS_SECONDS = 5.0
"""The CPU seconds allowed for the schemas of all of a request's tools."""


def schemas_of(options: DecodeOptions) -> tuple[Schema | None, dict[str, Schema]]:
    """Returns the answer's schema, and the tools' schemas by name. Refuses a malformed one."""

    def read() -> tuple[Schema | None, dict[str, Schema]]:
        with _refusing("json_schema"):
            answer = None if options.json_schema is None else Schema(options.json_schema)
        tools, start = {}, time.thread_time()
        for tool in options.callable_tools:
            with _refusing_tool(tool["name"], start):
                tools[tool["name"]] = schemas.of_arguments(tool.get("parameters"))
        return answer, tools

    return with_deep_stack(read).result()


def compiled(model: Model, options: DecodeOptions, form: ReplyForm) -> Constraint:
    """Returns the position at the start of the reply's grammar."""
    return with_deep_stack(lambda: _compile(model, options, form)).result()


def _compile(model: Model, options: DecodeOptions, form: ReplyForm) -> Constraint:
    vocabulary, start = vocabulary_of(model), time.thread_time()
    with _refusing(str(options.answer_option)):
        answer = _answer(model, options, form)
    arguments = {}
    for name, schema in form.tools.items():
        with _refusing_tool(name, start):
            arguments[name] = _arguments(name, schema, form, options)

    parallel = options.parallel_tool_calls and not isinstance(options.tool_choice, dict)
    how = {"must_call": options.must_call, "parallel": parallel}
    whole = grammars.of_reply(form, answer, arguments, silent_tokens(model), **how)
    matcher = new_matcher(vocabulary, whole)
    # Compiling the answer's grammar alone finds errors that would otherwise appear in mid-reply.
    if answer and len(whole) > 1 and (cause := new_matcher(vocabulary, [answer]).get_error()):
        raise _refusal(str(options.answer_option), cause)
    if matcher.is_error():
        raise _refusal("tools" if form.calls else str(options.answer_option), matcher.get_error())
    return Constraint(matcher, vocabulary)


def _answer(model: Model, options: DecodeOptions, form: ReplyForm) -> Part | None:
    assert model.tokenizer
    if form.answer:
        return grammars.from_lark(form.answer.lark("answer"))
    if options.regex is not None:
        return grammars.from_regex(options.regex)
    if options.grammar is not None:
        return grammars.from_grammar(options.grammar, model.tokenizer.backend.token_to_id)
    return None


def _arguments(name: str, schema: Schema, form: ReplyForm, options: DecodeOptions) -> Arguments:
    assert form.calls
    usual = grammars.from_lark(schema.lark(form.calls.syntax))
    named = (options.chat_template_kwargs or {}).get("builtin_tools")
    is_built_in = name in LLAMA_BUILT_IN_TOOLS or (isinstance(named, list) and name in named)
    if form.calls.keyword_head and is_built_in:
        return Arguments(usual, grammars.from_lark(schema.lark("keywords")))
    return Arguments(usual)


@contextlib.contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise _refusal(what, str(error)) from None


def _refusing_tool(name: str, start: float) -> contextlib.AbstractContextManager[None]:
    if time.thread_time() - start > TOOLS_SECONDS:
        raise _refusal("tools", f"compiling them takes more than the limit of {TOOLS_SECONDS:g} s")
    return _refusing(f"tools: the parameters of {name}")


def _refusal(what: str, cause: str) -> UsageError:
    return UsageError(f"{what} cannot be enforced: {' '.join(cause.split())[:300]}")
