"""Turns SIGTERM and Ctrl-C into a stop request, so that training can save a checkpoint first."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Stopped(BaseException):
    """Training saved and stopped after a signal. Like KeyboardInterrupt, this is not an error."""

    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number


@contextlib.contextmanager
def caught_signals() -> Iterator[list[int]]:
    """Yields a list of the signals received. A second Ctrl-C stops at once, without saving."""
    caught: list[int] = []

    def record(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in caught:
            raise KeyboardInterrupt
        caught.append(number)

    may_catch = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if may_catch else ()
    before = {number: signal.signal(number, record) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
