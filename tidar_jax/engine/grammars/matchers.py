"""Makes llguidance's matchers, within limits on their time and memory."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tidar_jax.engine.grammars.bounded_matcher import BoundedMatcher
from tidar_jax.engine.grammars.constraint import Vocabulary
from tidar_jax.text.grammars import Part

STACK_BYTES = 256 << 20
"""llguidance follows references by recursion, and a chain of 2,500 overflows a usual stack."""
LOW_PRIORITY = 10


def _lower_priority() -> None:
    """Lowers this thread's priority. Only Linux gives each thread a separate one."""
    if sys.platform == "linux":
        with contextlib.suppress(PermissionError):  # it is lower already
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), LOW_PRIORITY)


_STARTING_A_THREAD = threading.Lock()
_COMPILERS = ThreadPoolExecutor(2, "tidar-grammar", _lower_priority)


def new_matcher(vocabulary: Vocabulary, parts: list[Part]) -> BoundedMatcher:
    matcher = BoundedMatcher.of(vocabulary.tokens, parts)
    matcher.mask()  # this detects a grammar that no text can match
    return matcher


def with_deep_stack(function: Callable[[], Any]) -> Future:
    """Only a few grammars are compiled at once, which bounds the memory that they take."""
    with _STARTING_A_THREAD:
        usual = threading.stack_size(STACK_BYTES)
        try:
            return _COMPILERS.submit(function)
        finally:
            threading.stack_size(usual)
