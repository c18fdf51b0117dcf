"""How a source is being read, and a count of what that has left out."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Reading:
    first_release: bool = False
    """Whatever release 0.1.0 could read is read as it was then, faults and all, so that its runs
    resume on the same rows. docs/data.md lists the differences."""
    left_out: Counter[str] = field(default_factory=Counter)
    """Rows of the source, by cause."""
    cut_short: int = 0
    """Chats and completions that lost their end."""
    skipped_tables: list[str] = field(default_factory=list)
    """A folder's, with no column that we read."""


def in_words(left_out: dict[str, int]) -> str:
    causes = ", ".join(f"{count:,} {cause}" for cause, count in left_out.items())
    return f"{sum(left_out.values()):,} rows left out" + (causes and f" ({causes})")
