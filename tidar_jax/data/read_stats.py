"""Counts what was left out while reading a source."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class ReadStats:
    left_out: Counter[str] = field(default_factory=Counter)
    """The number of source rows left out, by cause."""
    cut_short: int = 0
    """The number of chats and completions that were truncated."""
    skipped_tables: list[str] = field(default_factory=list)
    """The tables in a folder that have no known column."""


def describe_left_out(left_out: dict[str, int]) -> str:
    causes = ", ".join(f"{count:,} {cause}" for cause, count in left_out.items())
    return f"{sum(left_out.values()):,} rows left out" + (causes and f" ({causes})")
