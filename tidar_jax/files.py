"""Reading users' text files, and writing ours so that a kill never leaves half of one."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tidar_jax.errors import UsageError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from None


def parse_object(text: str, where: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise UsageError(f"{where} is not a JSON object")
    return parsed


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    return {} if optional and not path.exists() else parse_object(read_text(path), str(path))


def read_log(path: Path) -> list[dict[str, Any]]:
    """The rows of a JSONL file that we append to, less a last line that a kill cut short."""
    lines = read_text(path).split("\n")[:-1] if path.exists() else []
    return [parse_object(line, f"{path} line {number}") for number, line in enumerate(lines, 1)]


def write_log(path: Path, rows: list[dict[str, Any]]) -> None:
    with replacing(path) as partial:
        partial.write_text("".join(json.dumps(row) + "\n" for row in rows))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, which takes the place of `path` once it is whole."""
    partial = path.with_name(f"partial-{path.name}")
    yield partial
    partial.replace(path)


def check_version(found: Any, supported: int, where: Path) -> None:
    if found != supported:
        raise UsageError(
            f"{where} has format version {found}, and this tidar-jax reads version {supported}"
        )
