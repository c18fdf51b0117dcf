"""Keeps Python's garbage collector out of a start-up, where it takes a sixth of the time.

Importing and tracing create millions of objects that stay alive. Each full collection visits all of
them, which in a running server would also pause every reply.
"""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Collects nothing within the block. What it has created then counts as long-lived."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # together, these move every object to the oldest generation
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def ignoring_existing() -> Iterator[None]:
    """Within the block, collections skip the objects that exist now."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
