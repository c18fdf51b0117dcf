"""A count of what reading a source has left out."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Reading:
    left_out: Counter[str] = field(default_factory=Counter)
    """Rows of the source, by cause."""
    cut_short: int = 0
    """Chats and completions that lost their end."""
    skipped_tables: list[str] = field(default_factory=list)
    """A folder's, with no column that we read."""


def in_words(left_out: dict[str, int]) -> str:
    causes = ", ".join(f"{count:,} {cause}" for cause, count in left_out.items())
    return f"{sum(left_out.values()):,} rows left out" + (causes and f" ({causes})")
