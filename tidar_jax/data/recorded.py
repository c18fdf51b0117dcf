"""The file of `tidar serve --record`: one JSON object on a line for each reply.

A row holds the prompt and the reply twice: as text, under the keys of a batch file, and as the
exact token ids. Every row begins with the format's version, so files can be joined or filtered.
"""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from tidar_jax import files
from tidar_jax.errors import UsageError
from tidar_jax.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)
FORMAT_VERSION, VERSION_KEY = 1, "tidar_record_version"
ROW_START = f'{{"{VERSION_KEY}":'.encode()


def is_recording(head: bytes) -> bool:
    """Judges by a file's first bytes. Its first row may have been cut short within `ROW_START`."""
    return ROW_START in head[: 2 * len(ROW_START)]


def read_rows(lines: Iterable[bytes], name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each row with its location. A kill can cut a line short, so such lines are skipped."""
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = files.parse_object(line, where := f"{name} line {number}")
        except UsageError:
            log.warning("Skipped %s line %d, which is damaged or cut short", name, number)
            continue
        if VERSION_KEY in row:
            files.check_version(row[VERSION_KEY], FORMAT_VERSION, where)
        yield where, row


def tokens_digest(tokenizer: Tokenizer, token_ids: Iterable[int]) -> str:
    """Hashes what these ids stand for. A digest of the whole vocabulary would differ between a
    model and its GGUF file, which renames unused tokens."""
    tokens = [tokenizer.backend.id_to_token(token) for token in sorted(set(token_ids))]
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:16]


def exact_tokens(row: dict[str, Any], tokenizer: Tokenizer) -> tuple[list[int], list[int]] | None:
    """Returns a row's prompt and reply, or None if its ids are another tokenizer's."""
    prompt, reply = _ids(row, "prompt_token_ids"), _ids(row, "token_ids")
    is_same = row.get("tokens_digest") == tokens_digest(tokenizer, prompt + reply)
    return (prompt, reply) if is_same else None


def _ids(row: dict[str, Any], key: str) -> list[int]:
    ids = row.get(key)
    if not (isinstance(ids, list) and all(type(id_) is int and 0 <= id_ < 1 << 31 for id_ in ids)):
        raise UsageError(f"a recorded row needs {key}, a list of token ids")
    return ids
