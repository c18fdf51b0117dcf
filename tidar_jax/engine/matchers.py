"""Makes llguidance's matchers, within limits on their time and memory."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import tokenizers
from llguidance import LLTokenizer

from tidar_jax.engine.bounded_matcher import BoundedMatcher
from tidar_jax.engine.constraint import Vocabulary
from tidar_jax.engine.grammar_threads import lower_priority
from tidar_jax.engine.model import Model
from tidar_jax.errors import UsageError, first_line
from tidar_jax.text.grammars import Part

STACK_BYTES = 256 << 20
"""llguidance follows references by recursion, and a chain of 2,500 overflows a usual stack."""
STAND_IN_END = "<|tidar-jax has no end token|>"
_STARTING_A_THREAD = threading.Lock()
_COMPILERS = ThreadPoolExecutor(2, "tidar-grammar", lower_priority)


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


def new_matcher(vocabulary: Vocabulary, parts: list[Part]) -> BoundedMatcher:
    matcher = BoundedMatcher.of(vocabulary.tokens, parts)
    matcher.mask()  # which finds a grammar that no text fits
    return matcher


def with_deep_stack(function: Callable[[], Any]) -> Future:
    """Only a few grammars are compiled at once, which bounds the memory that they take."""
    with _STARTING_A_THREAD:
        usual = threading.stack_size(STACK_BYTES)
        try:
            return _COMPILERS.submit(function)
        finally:
            threading.stack_size(usual)
