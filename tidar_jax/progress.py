"""Progress bars that suit both a terminal and a job's log file."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(items: Iterable[Any] | None, title: str, total: int | None, **settings: Any) -> tqdm:
    """Shows nothing for work that ends within two seconds."""
    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm(items, title, total, delay=2, mininterval=interval, **settings)
