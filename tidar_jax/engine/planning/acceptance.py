"""How often drafts are accepted: an estimate to start from, and a row's running record."""

import copy
import heapq

import numpy as np

from tidar_jax.decoding.burst import expected_gains
from tidar_jax.decoding.settings import Plan
from tidar_jax.model.config import DrafterConfig

SOURCES = 4
MASKS, COPIED, FORCED, GUESSED = range(SOURCES)
"""Where a draft comes from."""
UNSEEN = 0.7
"""How often the masks' drafts stand on users' prompts, as a share of how often in training."""
SAMPLED = 0.8
"""The same for sampled text, as a share of greedy text's."""
COPIES = 0.25
"""The share of the masks' misses that copying mends."""
COPY_STARTS, COPY_GOES_ON = 0.24, 0.65
"""With copying alone: how often the first draft stands, and how often each later one then does."""
SIBLINGS = (0.28, 0.12)
"""Where a first guess is wrong, how often the second is right, and the third."""
MEMORY, FADING, PRIOR_DRAFTS = 24, 500, 3.0
"""In steps: how far back a record reaches, and how soon it fades while its row does not draft. And
the accepted drafts that the drafter's own chances count for."""
PRIOR_STEPS = 6
"""What a row's first usual chances count for."""


def estimated(drafting: DrafterConfig, plan: Plan, sampled: bool = False) -> np.ndarray:
    """The chance of each of a step's drafts, as if each stood as often as the first, once those
    before it have."""
    size, share = plan.draft_len - 1, SAMPLED if sampled else 1
    if not drafting.mask_embeddings:
        return share * COPY_STARTS * COPY_GOES_ON ** np.arange(size)
    miss = 1 - share * (
        1 - (1 - UNSEEN * drafting.acceptance) * (1 - COPIES * bool(drafting.copy_match))
    )
    doubt = min(miss, 1 - miss)  # a drafter whose first guess is poor has no good second
    children = [1 - miss, *(doubt * own for own in SIBLINGS if plan.layout == "tree")]
    probabilities, tips = [], [(-1.0, 0)]
    for _ in range(size + 1):
        probability, depth = heapq.heappop(tips) if tips else (0.0, drafting.draft_len)
        probabilities.append(-probability)
        for child in children if depth < drafting.draft_len - 1 else ():
            heapq.heappush(tips, (probability * child, depth + 1))
    return np.array(probabilities[1:])


class Acceptance:
    def __init__(self, estimate: np.ndarray) -> None:
        self._estimate, self.usual = estimate, estimate.copy()
        """The running mean of each draft's chance, the likeliest first."""
        self._weight = PRIOR_STEPS
        self.accepted, self.expected = np.zeros(SOURCES), np.zeros(SOURCES)
        """By source: drafts that stood, and their summed chances."""

    @property
    def calibration(self) -> np.ndarray:
        return (self.accepted + PRIOR_DRAFTS) / (self.expected + PRIOR_DRAFTS)

    def probabilities(self, own: np.ndarray, source: np.ndarray) -> np.ndarray:
        """The drafter's own chances for a step's drafts, corrected by each source's record."""
        return expected_gains(own, self.calibration[source.astype(int)])

    def learn(self, own: np.ndarray, source: np.ndarray, verified: int, stood: list[int]) -> None:
        """Of a step's drafts, the first `verified` ran, and those with these indices stood."""
        self._weight = min(self._weight + 1, MEMORY)
        latest = np.minimum.accumulate(self.probabilities(own, source))
        self.usual += (latest - self.usual) / self._weight
        expected = np.bincount(source[:verified], own[:verified], SOURCES)
        self.expected += expected - self.expected / MEMORY
        self.accepted += np.bincount(source[stood], None, SOURCES) - self.accepted / MEMORY

    def fade(self) -> None:
        """So that a row that has stopped drafting tries again some time."""
        self.usual += (self._estimate - self.usual) / FADING

    def for_new_request(self) -> "Acceptance":
        """A row starts from the record of the last one like it, which it trusts less."""
        new = copy.copy(self)
        new.usual, new._weight = (self.usual + self._estimate) / 2, PRIOR_STEPS
        new.accepted, new.expected = self.accepted / 2, self.expected / 2
        return new
