"""Makes llguidance's matchers, within limits on their time and memory."""

import functools
import json
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import llguidance
import tokenizers
from llguidance import LLMatcher, LLTokenizer

from tidar_jax.engine.constraint import SLOWEST_MASK, Constraint, Vocabulary
from tidar_jax.engine.model import Model
from tidar_jax.errors import UsageError, first_line
from tidar_jax.text.grammars import Part

STACK_BYTES = 256 << 20
"""llguidance follows references by recursion, and a chain of 2,500 overflows a usual stack."""
PARSER_LIMITS: dict[str, Any] = {"max_items_in_row": 20_000, "step_max_items": 1_000_000}
"""Its own would end a reply at an object of 2,000 optional properties, which ours let in."""
STAND_IN_END = "<|tidar-jax has no end token|>"
_STARTING_A_THREAD = threading.Lock()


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


def new_matcher(vocabulary: Vocabulary, parts: list[Part]) -> LLMatcher:
    limits = llguidance.LLParserLimits(**PARSER_LIMITS, verbose_errors=False)
    text = json.dumps({"grammars": parts})
    matcher = LLMatcher(vocabulary.tokens, text, log_level=0, limits=limits)
    (first := Constraint(matcher, vocabulary)).mask()  # which finds a grammar that no text fits
    if first.failed and not matcher.is_error():
        raise UsageError(f"the grammar's first mask is past the limit of {SLOWEST_MASK:g} s")
    return matcher


def with_deep_stack(function: Callable[[], Any]) -> Future:
    with _STARTING_A_THREAD:
        usual, pool = threading.stack_size(STACK_BYTES), ThreadPoolExecutor(1)
        try:
            return pool.submit(function)
        finally:
            threading.stack_size(usual)
            pool.shutdown(wait=False)
