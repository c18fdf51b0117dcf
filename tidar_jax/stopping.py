"""Turns SIGTERM and Ctrl-C into a request that the loop answers with a checkpoint."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Stopped(BaseException):
    """Training has saved and stopped, as a signal asked. Like KeyboardInterrupt, it is no error."""

    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number


@contextlib.contextmanager
def caught_signals() -> Iterator[list[int]]:
    """Yields the signals so far. A second Ctrl-C is not caught, and so stops without saving."""
    caught: list[int] = []

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in caught:
            raise KeyboardInterrupt
        caught.append(number)

    may_catch = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if may_catch else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
