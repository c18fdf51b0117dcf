"""Fair timing on a noisy machine: variants are interleaved, and compile time is kept apart."""

import contextlib
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax

from tidar_jax.progress import progress

MAX_ATTEMPTS = 4
Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass
class Compiling:
    seconds: float = 0.0
    """Time spent lowering, and compiling or reading the compilation cache."""
    programs: int = 0


@contextlib.contextmanager
def compiling() -> Iterator[Compiling]:
    spent = Compiling()

    def record(event: str, duration_secs: float, **_: Any) -> None:
        # Traces nest, so their times cannot be added up.
        if event.startswith("/jax/core/compile/") and "jaxpr_trace" not in event:
            spent.seconds += duration_secs
            spent.programs += event.endswith("jaxpr_to_mlir_module_duration")

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield spent
    finally:
        jax.monitoring.unregister_event_duration_listener(record)


def take_turns(
    runners: Mapping[Any, Callable[[Item], Result]], items: Sequence[Item]
) -> dict[Any, list[Result]]:
    """Runs each item on each runner in turn."""
    results: dict[Any, list[Result]] = {name: [] for name in runners}
    for item in progress(items, "Timing", None):
        for name, runner in runners.items():
            results[name].append(once_compiled(runner, item))
    return results


def once_compiled(runner: Callable[..., Result], *arguments: Any) -> Result:
    """Repeats a run during which JAX compiled. The planner may pick another program each time."""
    for _ in range(MAX_ATTEMPTS):
        with compiling() as spent:
            result = runner(*arguments)
        if not spent.programs:
            break
    return result


def quartiles(values: Iterable[float]) -> list[float]:
    """The lower quartile, the median and the upper quartile."""
    values = list(values) or [0.0]
    return statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3
