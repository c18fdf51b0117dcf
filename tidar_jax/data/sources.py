"""Reads documents and prompts from local JSONL or text files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tidar_jax import files
from tidar_jax.errors import UsageError
from tidar_jax.text.tokenizer import END_OF_TEXT

BUILTIN = {
    "builtin:stories": Path(__file__).with_name("stories.txt"),
    "builtin:prompts": Path(__file__).with_name("prompts.jsonl"),
}
JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")


def read_documents(source: str) -> list[str]:
    """JSONL with a "text" in each row, or text with `<|endoftext|>` between documents."""
    path = _locate(source)
    if path.suffix.lower() in JSONL_SUFFIXES:
        documents = [text for _, text in _values(path, {"text": str})]
    else:
        documents = [text.strip() for text in files.read_text(path).split(END_OF_TEXT)]
    return _not_empty([text for text in documents if text.strip()], path)


def read_prompts(source: str) -> list[tuple[str, Any]]:
    """Each prompt after the words for where it is: JSONL, or text with a prompt on each line."""
    path = _locate(source)
    if path.suffix.lower() in JSONL_SUFFIXES:
        kinds = {"messages": list, "prompt": (str, list), "text": str}
        return _not_empty(list(_values(path, kinds)), path)
    return _not_empty(list(_lines(path)), path)


def _locate(source: str) -> Path:
    path = BUILTIN.get(source) or Path(source).expanduser()
    if not path.is_file():
        raise UsageError(f"there is no data file at {source}")
    return path


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    # Not splitlines(), which also splits at characters that a JSON string may hold.
    for number, line in enumerate(files.read_text(path).split("\n"), 1):
        if line.strip():
            yield f"{path} line {number}", line


def _values(path: Path, kinds: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """From each row, the value of the first of these keys that it has."""
    for where, line in _lines(path):
        row = files.parse_object(line, where)
        key = next((key for key in kinds if row.get(key) is not None), None)
        if key is None:
            raise UsageError(f"{where} has no {' or '.join(map(repr, kinds))}, only {list(row)}")
        if not isinstance(row[key], kinds[key]):
            raise UsageError(f"{where}: {key!r} cannot be of type {type(row[key]).__name__}")
        yield where, row[key]


def _not_empty(items: list[Any], path: Path) -> list[Any]:
    if not items:
        raise UsageError(f"{path} is empty")
    return items
