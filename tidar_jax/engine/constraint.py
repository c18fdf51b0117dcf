"""A reply's place in its grammar, and the mask of the tokens that may come next."""

import logging
import time
from typing import Literal, NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer

log = logging.getLogger(__name__)
SLOWEST_MASK = 1.0
"""In seconds of the processor. Every other reply waits for a mask, so a slower one ends its own."""


class Vocabulary(NamedTuple):
    tokens: LLTokenizer
    size: int
    """The model's, which may differ from its tokenizer's."""
    stand_in: int | None
    """For a model with no end token: one that only llguidance knows."""

    def is_special(self, token: int) -> bool:
        return self.tokens.is_special_token(token)


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


class Constraint:
    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary) -> None:
        self._matcher, self.vocabulary = matcher, vocabulary
        self._too_slow = False

    @property
    def failed(self) -> bool:
        """The grammar has passed one of llguidance's limits, or ours."""
        return self._too_slow or self._matcher.is_error()

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self.vocabulary)

    def after(self, draft: int) -> "Constraint | None":
        """None if the draft breaks the grammar, or ends it and so leaves nothing to verify."""
        following = self.copy()
        goes_on = following._matcher.consume_token(draft) and not following._matcher.is_stopped()
        return following if goes_on else None

    def forced_tokens(self) -> list[int]:
        """The mask allows only these, one after another."""
        return self._matcher.compute_ff_tokens()

    def forced_text(self) -> bytes:
        """What must come next, though its last token may hold more."""
        return self._matcher.compute_ff_bytes()

    def mask(self) -> np.ndarray:
        start = time.thread_time()
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32).copy()
        self._too_slow = time.thread_time() - start > SLOWEST_MASK
        if (stand_in := self.vocabulary.stand_in) is not None:
            words[stand_in // 32] &= ~np.uint32(1 << stand_in % 32)
        return words[: mask_words(self.vocabulary.size)]

    def advance(self, tokens: list[int]) -> tuple[list[int], Literal["stop", "length"] | None]:
        """Returns the tokens that join the reply and, if it ends with them, the reason."""
        for count, token in enumerate(tokens):
            if self.failed or not self._matcher.consume_token(token):
                log.warning("A reply ends early, since its grammar has become too complex")
                return tokens[:count], "length"
            if self._matcher.is_stopped():
                return tokens[: count + 1], "stop"
        return tokens, None
