"""A time limit for processing one schema, since references and patterns can make it exponential."""

import time
from contextvars import ContextVar
from typing import Any

_deadline: ContextVar[float] = ContextVar("deadline")


class TimeLimit:
    """Inside this context, work on a schema raises a `ValueError` after `seconds` of CPU time."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def __enter__(self) -> None:
        self._before = _deadline.set(time.thread_time() + self._seconds)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        _deadline.reset(self._before)
        if kind is TimeoutError:
            raise ValueError(f"the work on it is past the limit of {self._seconds:.1f} s") from None
        if kind is RecursionError:
            raise ValueError("it is nested too deeply") from None


def time_left() -> float:
    """The seconds left. Raises `TimeoutError` if there are none."""
    if (left := _deadline.get() - time.thread_time()) <= 0:
        raise TimeoutError
    return left
