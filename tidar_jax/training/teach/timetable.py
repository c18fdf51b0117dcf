"""How a teaching run's time is shared out. All times are by `time.monotonic`."""

import time
from typing import NamedTuple

COMPILING = 10
BASELINE_SHARE, LONGEST_BASELINE = 0.06, 90
RACE_SHARE, LONGEST_RACE = 0.04, 60
"""Measuring the baseline, and the race, each get some seconds for compiling, and a share of the
whole time up to a number of seconds."""
MOST_FOR_BASELINE = 0.1
"""In a short run, it gets no more than this share unless its first batch takes that."""
READING_SHARE = 0.1
"""The most that is spent on sampling a very large source of prompts."""
LEAST_LEARNING_SHARE = 0.4
"""Writing and training get this much even if the run then ends late."""
WRITING_SHARE = 0.73
"""Of those two. Writing a token costs more than training on it, but new text teaches the most."""
SHORTEST_RACE = 1.5
"""The time of the shortest race, in units of the time to decode its prompts as one batch."""
NEW_DRAFTER_COMPILING = 1.5
"""A drafter's programs take this much longer to compile than those of prompt lookup, in units of
that time."""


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
        return time.monotonic() + min(seconds, MOST_FOR_BASELINE * self.seconds)

    def writing_and_training_end(
        self, loading: float, batches: list[float], compiles_anew: bool
    ) -> tuple[float, float]:
        """Leaves time to measure the new drafter, and for the race.

        Args:
            loading: The seconds that it took to put the baseline on the device.
            batches: The seconds of each batch of its prompts. The first includes compiling.
            compiles_anew: The new drafter has another shape than the baseline.
        """
        now, race = time.monotonic(), min(RACE_SHARE * self.seconds, LONGEST_RACE)
        judging = loading + sum(batches) + COMPILING + max(race, SHORTEST_RACE * min(batches))
        if compiles_anew:
            judging += NEW_DRAFTER_COMPILING * max(batches[0] - min(batches), COMPILING)
        learning = max(self.ends - now - judging, LEAST_LEARNING_SHARE * self.seconds)
        return now + WRITING_SHARE * learning, now + learning

    def measuring_ends(self, batches: list[float]) -> float:
        """Leaves time for the shortest race."""
        return self.ends - SHORTEST_RACE * min(batches)
