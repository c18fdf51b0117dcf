"""The grammars of strings and numbers, relaxed where llguidance cannot enforce a constraint."""

import functools
import json
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from tidar_jax.text.json_schema import formats, validation
from tidar_jax.text.json_schema.strings import StringWriter, Text
from tidar_jax.text.json_schema.time_limit import time_left

MAX_STRING_GRAMMAR = 1 << 18
"""In characters. A longer grammar for one string is not worth its memory."""
INTEGER = "-?(0|[1-9][0-9]*)"
EXPONENT = r"[eE](-[0-9]+|\+?0?([12]?[0-9]{1,2}|30[0-8]))"
NUMBERS = {"integer": f"/{INTEGER}/", "number": rf"/{INTEGER}(\.[0-9]+)?({EXPONENT})?/"}
SMALL_NUMBER = r"/[1-9](\.[0-9]+)?[eE]-0?[1-9][0-9]?/"
"""A number such as 1e-5. llguidance's ranges have no exponents, and would end it after the 1."""


@functools.lru_cache(maxsize=256)
def string_terminal(text: Text, quote: str) -> tuple[str, dict[str, str]] | None:
    """The terminal's name and its definitions, or None if no string matches.

    If the constraints are too complex for llguidance, only the format is enforced. If a format
    contradicts a pattern, as for zod's `time` without a time zone, the pattern wins.
    """
    writer = StringWriter(quote)
    if not (name := writer.terminal(text)):
        return None
    definitions = "".join(f"\n{key}: {value}" for key, value in writer.definitions.items())
    if len(definitions) > MAX_STRING_GRAMMAR:
        error = "too long"
    else:
        error = _first_error(f'start: WHOLE\nWHOLE: "a" {name}{definitions}')
    easier = Text(tuple(p for p in text.patterns if p in formats.PATTERNS.values())[:1])
    if error and "NoExtension" not in error and text != easier:
        return string_terminal(easier, quote)
    if "NoExtension" not in error:
        return name, writer.definitions
    users = tuple(p for p in text.patterns if p not in formats.PATTERNS.values())
    has_both = 0 < len(users) < len(text.patterns)
    return string_terminal(text._replace(patterns=users), quote) if has_both else None


@functools.lru_cache(maxsize=1024)
def number_rule(option: str) -> str | None:
    """The rule for a `Number`, given as JSON. Limits that llguidance cannot enforce are omitted."""
    kind, limits = json.loads(option)

    def lark(kept: list[dict[str, Any]]) -> str:
        schema = {"type": kind, "allOf": kept, "x-guidance": {"whitespace_flexible": False}}
        return f"%json {json.dumps(schema)}" if kept else NUMBERS[kind]

    kept: list[dict[str, Any]] = []
    for limit in ({keyword: bound} for part in limits for keyword, bound in part.items()):
        time_left()
        error = _first_error(f"start: {lark([*kept, limit])}")
        if "Unsatisfiable" in error or "NoExtension" in error:
            return None
        kept += [] if error else [limit]
    is_range = kind == "number" and kept and not any("multipleOf" in limit for limit in kept)
    has_small = is_range and not any(
        validation.first_error({"allOf": kept}, n) for n in (1e-99, 10)
    )
    return f"{lark(kept)} | {SMALL_NUMBER}" if has_small else lark(kept)


def _first_error(lark: str) -> str:
    """llguidance's error from compiling the grammar and computing its first mask, or ""."""
    unforced = f'%llguidance {{"no_forcing": true}}\n{lark}'  # forced text may be of any length
    matcher = LLMatcher(_byte_tokenizer(), unforced, log_level=0)
    matcher.compute_bitmask()
    return matcher.get_error()


@functools.cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])
