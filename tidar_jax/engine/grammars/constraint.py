"""A reply's position in its grammar, and the mask of the tokens that may come next."""

from typing import Literal, NamedTuple

import numpy as np
from llguidance import LLTokenizer

from tidar_jax.engine.grammars.bounded_matcher import BoundedMatcher
from tidar_jax.errors import UsageError


class Vocabulary(NamedTuple):
    tokens: LLTokenizer
    size: int
    """The model's vocabulary size, which may differ from its tokenizer's."""
    placeholder_end: int | None
    """For a model with no end token, a placeholder that only llguidance uses."""


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


class Constraint:
    def __init__(self, matcher: BoundedMatcher, vocabulary: Vocabulary) -> None:
        self._matcher, self.vocabulary = matcher, vocabulary

    @property
    def slow(self) -> bool:
        """Whether its latest mask took too long for a step to wait for the next."""
        return self._matcher.slow

    @property
    def error(self) -> UsageError | None:
        """The error, if the grammar has exceeded one of llguidance's limits or one of ours."""
        if not (cause := self._matcher.get_error()):
            return None
        return UsageError(f"the grammar is too complex to follow: {cause.splitlines()[0]}")

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.copy(), self.vocabulary)

    def after(self, draft: int) -> "Constraint | None":
        """The position after this draft, or None if the draft violates or ends the grammar."""
        matcher = self._matcher.copy()
        continues = matcher.consume(draft) and not matcher.is_stopped()
        return Constraint(matcher, self.vocabulary) if continues else None

    def forced_tokens(self) -> list[int]:
        """The next tokens, for as long as the grammar allows only one at each position."""
        return self._matcher.forced_tokens()

    def forced_text(self) -> bytes:
        """The text that must come next. The token that completes it may hold more text."""
        return self._matcher.forced_text()

    def mask(self) -> np.ndarray | None:
        """A bit for each token that may come next, or None after an `error`."""
        if (words := self._matcher.mask()) is None:
            return None
        if (placeholder_end := self.vocabulary.placeholder_end) is not None:
            words[placeholder_end // 32] &= ~np.uint32(1 << placeholder_end % 32)
        return words[: mask_words(self.vocabulary.size)]

    def advance(self, tokens: list[int]) -> tuple[list[int], Literal["stop"] | None]:
        """Returns the tokens that join the reply and, if it ends with them, the reason."""
        for count, token in enumerate(tokens, 1):
            self._matcher.consume(token)
            if error := self.error:
                raise error
            if self._matcher.is_stopped():
                return tokens[:count], "stop"
        return tokens, None
