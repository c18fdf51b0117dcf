"""A reply's place in its grammar, and the mask of the tokens that may come next."""

from typing import Literal, NamedTuple

import numpy as np
from llguidance import LLTokenizer

from tidar_jax.engine.grammars.bounded_matcher import BoundedMatcher
from tidar_jax.errors import UsageError


class Vocabulary(NamedTuple):
    tokens: LLTokenizer
    size: int
    """The model's, which may differ from its tokenizer's."""
    stand_in: int | None
    """For a model with no end token: one that only llguidance knows."""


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
        """If the grammar has passed one of llguidance's limits, or ours."""
        if not (cause := self._matcher.get_error()):
            return None
        return UsageError(f"the grammar is too complex to follow: {cause.splitlines()[0]}")

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.copy(), self.vocabulary)

    def after(self, draft: int) -> "Constraint | None":
        """None if the draft breaks the grammar, or ends it and so leaves nothing to verify."""
        matcher = self._matcher.copy()
        goes_on = matcher.consume(draft) and not matcher.is_stopped()
        return Constraint(matcher, self.vocabulary) if goes_on else None

    def forced_tokens(self) -> list[int]:
        """The mask allows only these, one after another."""
        return self._matcher.forced_tokens()

    def forced_text(self) -> bytes:
        """What must come next, though its last token may hold more."""
        return self._matcher.forced_text()

    def mask(self) -> np.ndarray | None:
        """None after an `error`."""
        if (words := self._matcher.mask()) is None:
            return None
        if (stand_in := self.vocabulary.stand_in) is not None:
            words[stand_in // 32] &= ~np.uint32(1 << stand_in % 32)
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
