"""`--template`: text with a row's columns in braces."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tidar_jax.errors import UsageError

BRACES = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")
"""Anything between two braces is a column name. Unlike `str.format`, nothing is evaluated."""


class Template:
    def __init__(self, text: str) -> None:
        self._text, found = text, list(BRACES.finditer(text))
        if any(len(match[0]) == 1 for match in found):
            raise UsageError("--template has a lone brace; write {{ or }} for a brace in the text")
        self.columns = list(dict.fromkeys(match[1].strip() for match in found if match[1]))
        if not self.columns:
            raise UsageError('--template needs a column in braces, as in "Translate: {text}"')

    def fill(self, values: Mapping[str, Any]) -> str:
        def replacement(match: re.Match[str]) -> str:
            return as_text(values[match[1].strip()]) if match[1] else match[0][0]

        return BRACES.sub(replacement, self._text)


def as_text(value: Any) -> str:
    """Text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
