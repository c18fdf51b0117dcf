"""llguidance's matcher, with limits on the text that a grammar may force and on the time for masks.

Before each mask, llguidance writes out all the text that is forced from there on, and none of its
limits counts those bytes. Nine short rules can force a gigabyte. So a second matcher, which is told
not to force anything, first walks ahead to the next choice, and gives up at the limit.
"""

import copy
import functools
import itertools
import json
import time
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_FORCED_BYTES = 8192
SLOW_MASK, SLOWEST_MASK = 0.01, 1.0
"""In CPU seconds, like the times below. Steps do not wait for a slow mask."""
MASK_ALLOWANCE, MASK_ALLOWANCE_PER_TOKEN, MAX_OVERTIME = 0.02, 4e-7, 0.1
"""llguidance's limits count items, and not the time that an ambiguous grammar spends on each. So a
reply's masks get an average time allowance, which grows with the vocabulary. In total they may
exceed it by `MAX_OVERTIME`."""
OVERTIME_PER_MASK = 0.04
"""The most overtime that one mask counts for, so that a pause of the machine ends no reply."""
NO_FORCING = '%llguidance {"no_forcing": true}\nstart: @reply_without_forcing'
"""A grammar that wraps the real one. Its option applies to both."""
COMMON_CHARACTERS = ("a", "e", " ", "A", "1", "2", '"', ",")


def parser_limits(vocab_size: int) -> LLParserLimits:
    """Parser rows exceed llguidance's default width for objects of 2,000 optional properties. A
    grammar of single characters needs items in proportion to the vocabulary."""
    items = max(50_000, 2 * vocab_size)
    return LLParserLimits(max_items_in_row=20_000, step_max_items=items, verbose_errors=False)


class BoundedMatcher:
    def __init__(self, tokenizer: LLTokenizer, matcher: LLMatcher, lookahead: LLMatcher) -> None:
        self._tokenizer, self._matcher, self._lookahead = tokenizer, matcher, lookahead
        self._error, self._overtime, self.slow = "", 0.0, False
        self._mask: np.ndarray | None = None
        self._forced_bytes: int | None = None
        """The bytes of forced text that remain, or None if the lookahead has not checked them."""

    @classmethod
    def of(cls, tokenizer: LLTokenizer, grammars: list[dict[str, Any]]) -> "BoundedMatcher":
        """The first of `grammars` is the main one, and may refer to the others by name."""
        first, *others = grammars
        unforced = [{"lark_grammar": NO_FORCING}, first | {"name": "reply_without_forcing"}]
        limits = parser_limits(tokenizer.vocab_size)
        matcher, lookahead = (
            LLMatcher(tokenizer, json.dumps({"grammars": parts}), log_level=0, limits=limits)
            for parts in (grammars, [*unforced, *others])
        )
        return cls(tokenizer, matcher, lookahead)

    def get_error(self) -> str:
        return self._error or self._matcher.get_error() or self._lookahead.get_error()

    def is_error(self) -> bool:
        return bool(self.get_error())

    def is_stopped(self) -> bool:
        return self._matcher.is_stopped()

    def copy(self) -> "BoundedMatcher":
        other = copy.copy(self)
        other._matcher, other._lookahead = self._matcher.deep_copy(), self._lookahead.deep_copy()
        return other

    def consume(self, token: int) -> bool:
        if self.is_error() or not self._matcher.consume_token(token):
            return False
        left = (self._forced_bytes or 0) - len(self._tokenizer.decode_bytes([token]))
        self._forced_bytes, self._mask = left if left > 0 else None, None
        return self._matcher.is_stopped() or self._lookahead.consume_token(token)

    def mask(self) -> np.ndarray | None:
        """A bit for each token that may come next, or None after an error."""
        start = time.thread_time()
        if self._mask is None and self._within_limit():
            self._mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32).copy()
            self._count_time(time.thread_time() - start)
        return None if self.is_error() else self._mask

    def forced_tokens(self) -> list[int]:
        return self._matcher.compute_ff_tokens() if self._within_limit() else []

    def forced_text(self) -> bytes:
        return self._matcher.compute_ff_bytes() if self._within_limit() else b""

    def _count_time(self, seconds: float) -> None:
        allowance = max(MASK_ALLOWANCE, MASK_ALLOWANCE_PER_TOKEN * self._tokenizer.vocab_size)
        self._overtime = max(self._overtime + min(seconds - allowance, OVERTIME_PER_MASK), 0)
        self.slow = seconds > SLOW_MASK
        if self._overtime > MAX_OVERTIME or seconds > SLOWEST_MASK:
            self._error = f"its masks take more than {allowance:.2g} s a token"

    def _within_limit(self) -> bool:
        if self._forced_bytes is None and not (self.is_error() or self.is_stopped()):
            if self._forces_too_much():
                self._error = f"it forces more than {MAX_FORCED_BYTES} bytes of text in a row"
            else:
                self._forced_bytes = len(self._matcher.compute_ff_bytes())
        return not self.is_error()

    def _forces_too_much(self) -> bool:
        lookahead, length = self._lookahead, 0
        while (
            not self._offers_a_choice(lookahead)
            and (token := self._only_continuation(lookahead)) is not None
        ):
            lookahead = lookahead if length else lookahead.deep_copy()
            length += len(self._tokenizer.decode_bytes([token])) or 1
            if length > MAX_FORCED_BYTES:
                return True
            lookahead.consume_token(token)
        return False

    def _offers_a_choice(self, lookahead: LLMatcher) -> bool:
        """A quick test that avoids computing a mask where that is slowest. False proves nothing."""
        allowed = (t for t in _common_tokens(self._tokenizer) if lookahead.validate_tokens([t]))
        return len(list(itertools.islice(allowed, 2))) == 2

    def _only_continuation(self, lookahead: LLMatcher) -> int | None:
        """The longest token that may come next, if all the others are its prefixes."""
        bits = np.unpackbits(
            np.frombuffer(lookahead.compute_bitmask(), np.uint8), bitorder="little"
        )
        longest, longest_text = None, b""
        for token in () if lookahead.is_stopped() else map(int, np.flatnonzero(bits.view(bool))):
            if (text := self._tokenizer.decode_bytes([token])).startswith(longest_text):
                longest, longest_text = token, text
            elif not longest_text.startswith(text):
                return None
        return longest


@functools.lru_cache(maxsize=4)
def _common_tokens(tokenizer: LLTokenizer) -> list[int]:
    found = (tokenizer.greedy_tokenize(character) for character in COMMON_CHARACTERS)
    return [tokens[0] for tokens in found if len(tokens) == 1]
