"""Divides a teaching run's time among its phases. All deadlines are by `time.monotonic`."""

import time
from typing import NamedTuple

COMPILING = 10
BASELINE_SHARE, LONGEST_BASELINE = 0.06, 90
SPEED_TEST_SHARE, LONGEST_SPEED_TEST = 0.04, 60
"""The baseline and the speed test each get `COMPILING` seconds, plus a share of the total time
that is capped at the second number, in seconds."""
MAX_BASELINE_SHARE = 0.1
"""In a short run, the baseline gets at most this share, unless its first batch takes longer."""
READING_SHARE = 0.1
"""The largest share that is spent on sampling a very large source of prompts."""
MIN_LEARNING_SHARE = 0.4
"""Generation and training together get this share, even if the run then ends late."""
GENERATION_SHARE = 0.73
"""Generation's part of that time. Generating a token costs more than training on it, but new text
improves a drafter most."""
SHORTEST_SPEED_TEST = 1.5
"""The shortest speed test takes this many times as long as decoding its prompts in one batch."""
NEW_DRAFTER_COMPILING = 1.5
"""Compiling a new drafter's programs takes this multiple of the baseline's compile time."""


class Timetable(NamedTuple):
    began: float
    seconds: float

    @property
    def ends(self) -> float:
        return self.began + self.seconds

    def reading_ends(self) -> float:
        return time.monotonic() + READING_SHARE * self.seconds

    def baseline_ends(self) -> float:
        seconds = COMPILING + min(BASELINE_SHARE * self.seconds, LONGEST_BASELINE)
        return time.monotonic() + min(seconds, MAX_BASELINE_SHARE * self.seconds)

    def generation_and_training_end(
        self, loading: float, batches: list[float], needs_compiling: bool
    ) -> tuple[float, float]:
        """Leaves time to measure the new drafter, and for the speed test.

        Args:
            loading: The seconds that it took to put the baseline on the device.
            batches: The seconds of each batch of its prompts. The first includes compiling.
            needs_compiling: The new drafter has another shape than the baseline.
        """
        now, speed_test = time.monotonic(), min(SPEED_TEST_SHARE * self.seconds, LONGEST_SPEED_TEST)
        evaluation = (
            loading + sum(batches) + COMPILING + max(speed_test, SHORTEST_SPEED_TEST * min(batches))
        )
        if needs_compiling:
            evaluation += NEW_DRAFTER_COMPILING * max(batches[0] - min(batches), COMPILING)
        learning = max(self.ends - now - evaluation, MIN_LEARNING_SHARE * self.seconds)
        return now + GENERATION_SHARE * learning, now + learning

    def measuring_ends(self, batches: list[float]) -> float:
        """Leaves time for the shortest speed test."""
        return self.ends - SHORTEST_SPEED_TEST * min(batches)
