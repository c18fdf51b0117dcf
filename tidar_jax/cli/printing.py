"""Tables for the terminal."""

import itertools
import textwrap
from typing import Any

COLUMN_WIDTH = 46


def table(rows: list[dict[str, Any]], decimals: int = 2) -> str:
    lines = [[name.replace("_", " ") for name in rows[0]]]
    lines += [[cell(value, decimals) for value in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)


def cell(value: Any, decimals: int) -> str:
    if isinstance(value, list):
        return f"[{', '.join(cell(part, decimals) for part in value)}]"
    if isinstance(value, float):
        return f"{value:.{decimals}{'f' if abs(value) < 1e6 else 'e'}}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def side_by_side(texts: dict[str, str]) -> str:
    columns = [
        [title, "-" * COLUMN_WIDTH]
        + [part for line in text.splitlines() for part in textwrap.wrap(line, COLUMN_WIDTH) or [""]]
        for title, text in texts.items()
    ]
    lines = itertools.zip_longest(*columns, fillvalue="")
    return "\n".join(" | ".join(cell.ljust(COLUMN_WIDTH) for cell in line) for line in lines)
