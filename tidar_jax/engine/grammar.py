"""Compiles a request's schema, regex, grammar or tools, before the request takes a row."""

import functools
import json
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import llguidance
import tokenizers
from llguidance import LLMatcher, LLTokenizer

from tidar_jax.engine.constraint import SLOWEST_MASK, Constraint, Vocabulary
from tidar_jax.engine.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.errors import UsageError, first_line
from tidar_jax.text import grammars, schemas
from tidar_jax.text.grammars import Part
from tidar_jax.text.reply_parser import ReplyForm

log = logging.getLogger(__name__)
STACK_BYTES = 256 << 20
"""llguidance follows references by recursion, and a chain of 2,500 overflows a usual stack."""
PARSER_LIMITS: dict[str, Any] = {"max_items_in_row": 20_000, "step_max_items": 1_000_000}
"""Its own would end a reply at an object of 2,000 optional properties, which ours let in."""
STAND_IN_END = "<|tidar-jax has no end token|>"
_STARTING_A_THREAD = threading.Lock()


def compiled(model: Model, options: DecodeOptions, form: ReplyForm) -> Constraint:
    """At the start of the reply. What cannot be enforced is refused by name."""
    return _with_deep_stack(lambda: _compile(model, options, form)).result()


def vocabulary_of(model: Model) -> Vocabulary:
    """The first call for a tokenizer takes a second or so."""
    assert model.tokenizer
    config = model.params.config
    return _vocabulary(model.tokenizer.backend, config.vocab_size, config.end_tokens)


@functools.lru_cache(maxsize=4)
def _vocabulary(backend: tokenizers.Tokenizer, size: int, ends: tuple[int, ...]) -> Vocabulary:
    stand_in = None
    if not (known := [token for token in ends if backend.id_to_token(token) is not None]):
        backend = tokenizers.Tokenizer.from_str(backend.to_str())  # llguidance needs an end token
        backend.add_special_tokens([STAND_IN_END])
        stand_in = backend.get_vocab_size() - 1
        known = [stand_in]
    try:
        tokens = LLTokenizer(backend.to_str(), max(size, backend.get_vocab_size()), known)
    except ValueError as error:
        raise UsageError(f"this tokenizer cannot follow a grammar: {first_line(error)}") from None
    return Vocabulary(tokens, size, stand_in)


def _compile(model: Model, options: DecodeOptions, form: ReplyForm) -> Constraint:
    assert model.tokenizer
    vocabulary, tools = vocabulary_of(model), options.callable_tools
    ids = {marker: model.tokenizer.backend.token_to_id(marker) for marker in form.markers}
    special = {m: i for m, i in ids.items() if i is not None and vocabulary.is_special(i)}
    answer = _answer(options)
    arguments = [grammars.from_schema(schemas.of_arguments(t.get("parameters"))) for t in tools]

    def whole() -> LLMatcher:
        parallel = options.parallel_tool_calls and not isinstance(options.tool_choice, dict)
        how = {"must_call": options.must_call, "parallel": parallel}
        return _matcher(vocabulary, grammars.of_reply(form, answer, arguments, special, **how))

    if not (matcher := whole()).is_error() and not (form.calls or form.thinking):
        return Constraint(matcher, vocabulary)

    # Each part alone shows which is at fault, and what the whole would find only in mid-reply.
    if answer and (cause := _matcher(vocabulary, [answer]).get_error()):
        raise _refusal(str(options.answer_option), cause)
    relaxed = False
    for at, tool in enumerate(tools):
        if cause := _matcher(vocabulary, [arguments[at]]).get_error():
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


def _matcher(vocabulary: Vocabulary, parts: list[Part]) -> LLMatcher:
    limits = llguidance.LLParserLimits(**PARSER_LIMITS, verbose_errors=False)
    text = json.dumps({"grammars": parts})
    matcher = LLMatcher(vocabulary.tokens, text, log_level=0, limits=limits)
    (first := Constraint(matcher, vocabulary)).mask()  # which finds a grammar that no text fits
    if first.failed and not matcher.is_error():
        raise UsageError(f"the grammar's first mask is past the limit of {SLOWEST_MASK:g} s")
    return matcher


def _refusal(what: str, cause: str) -> UsageError:
    return UsageError(f"{what} cannot be enforced: {' '.join(cause.split())[:300]}")


@functools.lru_cache(maxsize=256)
def _warn_once(name: str) -> None:
    log.warning("The parameters of %s cannot be enforced, so any object passes for them", name)


def _with_deep_stack(function: Callable[[], Any]) -> Future:
    with _STARTING_A_THREAD:
        usual, pool = threading.stack_size(STACK_BYTES), ThreadPoolExecutor(1)
        try:
            return pool.submit(function)
        finally:
            threading.stack_size(usual)
            pool.shutdown(wait=False)
