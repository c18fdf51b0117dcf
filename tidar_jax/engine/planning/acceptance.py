"""How often drafts are accepted: a first estimate, and the running statistics of each request."""

import copy
import heapq

import numpy as np

from tidar_jax.decoding.burst import expected_gains
from tidar_jax.decoding.settings import Plan
from tidar_jax.decoding.state import SOURCES
from tidar_jax.model.drafter import Drafter

# For the first estimate.
UNSEEN = 0.7
"""The drafter's acceptance rate on users' prompts, as a fraction of its rate in training."""
SAMPLED = 0.8
"""The acceptance rate for sampled text, as a fraction of that for greedy text."""
LOOKUP_RECOVERS = 0.25
"""The fraction of the drafter's misses that prompt lookup gets right."""
LOOKUP_FIRST, LOOKUP_NEXT = 0.24, 0.65
"""With prompt lookup alone: the acceptance rate of the first draft, and of each one after it."""
SIBLINGS = (0.28, 0.12)
"""When the likeliest draft is wrong, how often the second likeliest is right, and the third."""

# For the running statistics.
MEMORY_STEPS = 24
"""The number of recent steps that they average over."""
FADING_STEPS = 500
"""While a request does not draft, they return to the first estimate over this many steps."""
HISTORY_STEPS = 128
"""The number of recent steps whose probabilities are kept one by one."""
PRIOR_STEPS = 6
"""The probabilities that a request starts from count as this many steps."""
CALIBRATION_STEPS = 64
"""The number of recent steps that the calibration averages over."""
PRIOR_DRAFTS = 6.0
"""The calibration starts at 1, with the weight of this many accepted drafts."""


def estimated(drafter: Drafter, plan: Plan, sampled: bool = False) -> np.ndarray:
    """The probability that each of a step's drafts is accepted, the likeliest first.

    It assumes that a draft whose parent is accepted does as well at any depth.
    """
    size, factor = plan.draft_len - 1, SAMPLED if sampled else 1
    if not drafter.is_learned:
        return factor * LOOKUP_FIRST * LOOKUP_NEXT ** np.arange(size)
    recovered = LOOKUP_RECOVERS * bool(drafter.lookup_match)
    best = factor * (1 - (1 - UNSEEN * drafter.acceptance) * (1 - recovered))
    others = min(best, 1 - best)  # a drafter whose first guess is poor has no good second guess
    children = [best, *(others * rate for rate in SIBLINGS if plan.layout == "tree")]
    probabilities, frontier = [], [(-1.0, 0)]
    for _ in range(size + 1):
        probability, depth = heapq.heappop(frontier) if frontier else (0.0, drafter.draft_len)
        probabilities.append(-probability)
        for child in children if depth < drafter.draft_len - 1 else ():
            heapq.heappush(frontier, (probability * child, depth + 1))
    return np.array(probabilities[1:])


def _varied(estimate: np.ndarray) -> np.ndarray:
    """A history whose mean is the estimate. In some of its steps the drafter is confident."""
    quantiles = np.random.default_rng(0).permutation(HISTORY_STEPS) / HISTORY_STEPS
    return (estimate + (quantiles[:, None] < estimate)) / 2


class Acceptance:
    """One request's running statistics."""

    def __init__(self, estimate: np.ndarray) -> None:
        self._estimate, self.usual = estimate, estimate.copy()
        """The running mean of each draft's probability of acceptance, the likeliest first."""
        self._weight = PRIOR_STEPS
        self._first_history = _varied(estimate)
        self.history, self._age = self._first_history.copy(), 0
        """`[steps, drafts]`: the same probabilities at each recent step, in no order."""
        self.accepted, self.expected = np.zeros(SOURCES), np.zeros(SOURCES)
        """For each source: the drafts that were accepted, and how many the source predicted."""
        self._foreseen: np.ndarray | None = None

    @property
    def upcoming(self) -> np.ndarray:
        """The probability of each of the next step's drafts, before they are made."""
        return self.usual if self._foreseen is None else np.maximum(self.usual, self._foreseen)

    @property
    def is_foreseen(self) -> bool:
        return self._foreseen is not None

    def foresee(self, predicted: np.ndarray | None, source: int) -> None:
        """The host knows that this source will offer a chain with these probabilities, or with None
        that it will not. Such steps say nothing about the others, so `usual` leaves them out."""
        known = None if predicted is None else expected_gains(predicted, self.calibration[source])
        self._foreseen = known

    @property
    def calibration(self) -> np.ndarray:
        """For each source, the factor that corrects the probabilities that it predicts."""
        return (self.accepted + PRIOR_DRAFTS) / (self.expected + PRIOR_DRAFTS)

    def probabilities(self, predicted: np.ndarray, source: np.ndarray) -> np.ndarray:
        """Calibrates the predicted probabilities of a step's drafts."""
        return expected_gains(predicted, self.calibration[source.astype(int)])

    def learn(
        self, predicted: np.ndarray, source: np.ndarray, verified: int, accepted: list[int]
    ) -> None:
        """A step verified its first `verified` drafts, and accepted those with these indices."""
        if not self.is_foreseen:
            self._weight = min(self._weight + 1, MEMORY_STEPS)
            latest = np.minimum.accumulate(self.probabilities(predicted, source))
            self.usual += (latest - self.usual) / self._weight
            self._age += 1
            self.history[self._age % HISTORY_STEPS] = latest
        expected = np.bincount(source[:verified], predicted[:verified], SOURCES)
        self.expected += expected - self.expected / CALIBRATION_STEPS
        self.accepted += (
            np.bincount(source[accepted], None, SOURCES) - self.accepted / CALIBRATION_STEPS
        )

    def fade(self) -> None:
        """Moves back toward the estimate, so that a request that stopped drafting tries again."""
        self.usual += (self._estimate - self.usual) / FADING_STEPS
        self.history += (self._first_history - self.history) / FADING_STEPS

    def for_new_request(self) -> "Acceptance":
        """Returns a copy in which these statistics have moved back toward the estimate."""
        new = copy.copy(self)
        new.usual, new._weight = (self.usual + self._estimate) / 2, PRIOR_STEPS
        new.history, new._foreseen = self.history.copy(), None
        new.history[::4] = self._first_history[::4]
        new.accepted, new.expected = self.accepted / 2, self.expected / 2
        return new
