"""Times training: its speed between logged steps, and a profiler trace on request."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

STEPS_BEFORE_PROFILE = 2
STEPS_BETWEEN_PEAK_MEASUREMENTS = 100  # a shared machine's speed drifts


class Meter:
    def __init__(self, find_peak_flops: Callable[[], float]) -> None:
        self.find_peak_flops, self.peak_flops = find_peak_flops, find_peak_flops()
        self.steps = self.steps_on_this_peak = 0
        self.restart()

    def restart(self) -> None:
        self.steps_on_this_peak += self.steps
        if self.steps_on_this_peak >= STEPS_BETWEEN_PEAK_MEASUREMENTS:
            self.peak_flops, self.steps_on_this_peak = self.find_peak_flops(), 0
        self.since = time.perf_counter()
        self.steps, self.tokens, self.flops, self.waited = 0, 0, 0.0, 0.0

    def count(self, tokens: int, flops: float) -> None:
        self.steps, self.tokens, self.flops = (
            self.steps + 1,
            self.tokens + tokens,
            self.flops + flops,
        )

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.waited += time.perf_counter() - start

    def read(self) -> dict[str, float]:
        seconds = time.perf_counter() - self.since
        return {
            "seconds_per_step": seconds / self.steps,
            "tokens_per_second": self.tokens / seconds,
            "mfu": self.flops / seconds / self.peak_flops,
            "peak_flops": self.peak_flops,
            "data_wait": self.waited / seconds,
        }


class Profile(contextlib.ExitStack):
    """Traces some steps of a stage after a warm-up. Leaving the `with` block ends the trace."""

    def __init__(self, folder: Path, steps: int, steps_left: int) -> None:
        super().__init__()
        self.folder, self.steps = folder, steps
        self.first = max(min(STEPS_BEFORE_PROFILE, steps_left - steps), 0)

    def before_step(self, taken: int, state: object) -> None:
        if self.steps and taken in (self.first, self.first + self.steps):
            jax.block_until_ready(state)
            if taken == self.first:
                self.enter_context(jax.profiler.trace(self.folder))
            else:
                self.close()
