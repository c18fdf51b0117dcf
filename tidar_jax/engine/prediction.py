"""Follows a reply through the text that its caller predicted, and finds its place after an edit.

While the reply matches, its place advances. Otherwise the place is chosen again, among those that
follow the reply's last token in the prediction. A place's evidence is the number of tokens that
match before it, less a penalty for its distance from where the reply left the prediction. So the
nearest of several equal lines is chosen, and a block that has moved is still found.
"""

import math
from collections import deque

import numpy as np

from tidar_jax.decoding.sources.prediction import PROBABILITY_BY_EVIDENCE
from tidar_jax.decoding.state import NO_TOKEN

MAX_MATCH = 32
"""Places are compared on up to this many tokens."""
SURE_MATCH = 6
"""After this many matching tokens, the reply is taken to be at that place."""
COUNTED_MATCH = 3
"""A shorter match may be a coincidence, so its tokens do not count as having appeared."""
FIRST_EVIDENCE = 4
"""That the reply starts as the prediction does."""
EXITS = 3
"""A reply may return near any of the last few places where it left, as after it copied a line."""
MAX_CANDIDATES = 256
"""A search compares only this many places, the nearest to the latest exit."""
PENALTY_PER_DOUBLING = 0.18
"""In tokens of evidence: for the distance from an exit, and for the tokens written since then."""
BACKWARD_FACTOR = 8
"""An edit seldom goes back, so a place before an exit counts as this many times as far."""


class Prediction:
    """A prediction's tokens, with an index. Several requests may share it."""

    def __init__(self, tokens: list[int]) -> None:
        self._padded = np.array([NO_TOKEN] * MAX_MATCH + tokens, np.int32)
        self.tokens = self._padded[MAX_MATCH:]
        self._positions = np.argsort(self.tokens, kind="stable")
        self._sorted_tokens = self.tokens[self._positions]

    def matches(self, suffix: np.ndarray, near: int) -> tuple[np.ndarray, np.ndarray]:
        """The places that follow the suffix's last token, and how many tokens match before each."""
        first, last = self._sorted_tokens.searchsorted(suffix[-1] + np.arange(2, dtype=np.int32))
        places = self._positions[first:last]
        middle = int(places.searchsorted(near))
        places = places[max(middle - MAX_CANDIDATES // 2, 0) :][:MAX_CANDIDATES] + 1
        before = self._padded[MAX_MATCH + places[:, None] - np.arange(1, len(suffix) + 1)]
        return places, np.logical_and.accumulate(before == suffix[::-1], axis=1).sum(1)


class Follower:
    """One reply's place in a prediction. It depends only on the tokens, and not on the steps."""

    def __init__(self, prediction: Prediction) -> None:
        self.prediction, self.reply_len = prediction, 0
        self.place: int | None = 0
        """The index of the predicted token that should come next, or None if there is no guess."""
        self.evidence = FIRST_EVIDENCE
        self.jumps = 0
        """How often the place has changed, other than by advancing."""
        self.tokens_since_exit = 0
        self._matched = 0
        self._suffix: deque[int] = deque(maxlen=MAX_MATCH)
        self._exits = deque([0], EXITS)
        self._appeared = np.zeros(len(prediction.tokens), bool)

    @property
    def appeared(self) -> int:
        """How many of the prediction's tokens have appeared in the reply."""
        return int(self._appeared.sum())

    @property
    def is_sure(self) -> bool:
        return self.evidence >= FIRST_EVIDENCE and len(self.upcoming) > 0

    @property
    def upcoming(self) -> np.ndarray:
        return self.prediction.tokens[slice(0) if self.place is None else slice(self.place, None)]

    def probabilities(self, size: int) -> np.ndarray:
        """The probability that each of the next `size` tokens, and all before it, are right."""
        each = PROBABILITY_BY_EVIDENCE.take(self.evidence + np.arange(size), mode="clip")
        return each.cumprod() * (np.arange(size) < len(self.upcoming))

    def extend(self, tokens: list[int]) -> None:
        for token in tokens:
            self._suffix.append(token)
            self.reply_len += 1
            self.tokens_since_exit += 1
            if self.place is not None and token in self.upcoming[:1]:
                self.place += 1
                self.evidence += 1
                self._matched += 1
                if self._matched < SURE_MATCH and self._matched < self.reply_len:
                    self._search()
            else:
                self._leave()
            self._note_match()

    def _leave(self) -> None:
        was_sure = self.place is not None and self.tokens_since_exit == 1
        # Until there is a better guess, one token has taken the place of another.
        self.place = self.place + 1 if was_sure and self.place is not None else None
        self.evidence = self._matched = 0
        self.jumps += 1
        self._search()

    def _search(self) -> None:
        """Moves to the place with the most evidence, if it has any."""
        places, matched = self.prediction.matches(np.array(self._suffix, np.int32), self._exits[-1])
        if not len(places):
            return
        ahead = places[:, None] - matched[:, None] - np.array(self._exits)
        # A match may reach back past an exit, when the edit ends like the text before it.
        distance = np.where(
            ahead >= 0, ahead, -BACKWARD_FACTOR * np.minimum(ahead + matched[:, None], 0)
        )
        distance = (distance + np.arange(len(self._exits))[::-1]).min(1)
        evidence = matched - PENALTY_PER_DOUBLING * np.log2((1 + distance) * self.tokens_since_exit)
        best = int(evidence.argmax())
        if places[best] != self.place and evidence[best] > 0:
            self.jumps += 1
            self.place, self._matched = int(places[best]), int(matched[best])
            self.evidence = math.floor(evidence[best] + 0.5)

    def _note_match(self) -> None:
        if self.place is None:
            return
        is_from_start = self._matched == self.reply_len == self.place
        if self._matched >= COUNTED_MATCH or is_from_start:
            self._appeared[self.place - min(self._matched, MAX_MATCH) : self.place] = True
        if self._matched >= SURE_MATCH or is_from_start:
            if self.tokens_since_exit == 1 and self._exits[-1] == self.place - 1:
                self._exits.pop()
            self._exits.append(self.place)
            self.tokens_since_exit = 0
