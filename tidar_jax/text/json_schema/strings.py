"""Writes the Lark terminal for a string with patterns, a format and limits on its length.

A pattern describes characters, but the model writes their JSON encoding: `ń` may appear as
`\\u0144`. Each character set therefore becomes an expression for all of its encodings. A look-ahead
becomes an intersection with the rest of the pattern. What a terminal cannot express, such as a
back-reference, is relaxed so that it only allows more strings, and is left to validation.
"""

import functools
import hashlib
import json
from typing import NamedTuple

from tidar_jax.text.json_schema import patterns
from tidar_jax.text.json_schema.patterns import Characters, Group, Node, Ranges, Repeat
from tidar_jax.text.json_schema.syntax import escaped
from tidar_jax.text.json_schema.time_limit import time_left

ALL: Ranges = ((0, 0x10FFFF),)
UNESCAPED: dict[str, Ranges] = {
    '"': ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0x7E), (0x80, 0x10FFFF)),
    "'": ((0x09, 0x0A), (0x20, 0x26), (0x28, 0x5B), (0x5D, 0x7E), (0x80, 0x10FFFF)),
}
"""The characters that need no escape, by the string's quote. Some of LFM2's templates put tabs and
newlines between single quotes as they are."""
SCALARS: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))
"""The code points that are characters. The others are halves of a surrogate pair."""
SHORT_ESCAPES = {'"': '"', "\\": r"\\", "/": r"\/", "\b": "b", "\f": "f"}
SHORT_ESCAPES |= {"\n": "n", "\r": "r", "\t": "t"}
EMPTY = '""'


class Text(NamedTuple):
    """The strings that match all of `patterns` and the length limits, and are not excluded."""

    patterns: tuple[str, ...] = ()
    minimum: int = 0
    maximum: int | None = None
    excluded_patterns: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()


class StringWriter:
    """Its methods return a Lark expression, or None for one that nothing matches."""

    def __init__(self, quote: str) -> None:
        """A string has escapes between JSON's or Python's quotes. Any other appears verbatim."""
        self.definitions: dict[str, str] = {}
        self._quote, self._omissions = quote, 0
        self._character = self._name(_spellings(ALL, quote))
        self._anything = self._name(f"{self._character}*")

    def terminal(self, text: Text) -> str | None:
        """The terminal for the string's contents, without its quotes."""
        wanted = [self._search(pattern) for pattern in text.patterns]
        if text.minimum or text.maximum is not None or not wanted:
            wanted.append(self._repeat(self._character, text.minimum, text.maximum))
        if None in wanted:
            return None
        unwanted = [json.dumps(escaped(string, self._quote)) for string in text.excluded]
        for pattern in text.excluded_patterns:
            omissions, matching = self._omissions, self._search(pattern)
            unwanted += [matching] if matching and omissions == self._omissions else []
        if excluded := self._either(unwanted):
            wanted.append(f"~{excluded}")
        return self._name(" & ".join(map(str, wanted)))

    def _search(self, pattern: str) -> str | None:
        """A pattern may match anywhere in the string, unless it has anchors."""
        group = patterns.parsed(pattern)
        first, later = (self._then([group], self._anything, start) for start in (True, False))
        if first == later:
            return first and self._name(f"{self._anything} {first}")
        return self._either([first, later and f"{self._character} {self._anything} {later}"])

    def _then(self, nodes: list[Node], rest: str | None, at_start: bool | None) -> str | None:
        """Matches the nodes followed by `rest`, which extends to the end of the string.

        `at_start` says whether the nodes are at the start of the string, and is None if that is
        unknown.
        """
        leading = next((at for at, node in enumerate(nodes) if not _is_assertion(node)), len(nodes))
        for at, node in reversed(list(enumerate(nodes))):
            if rest is None:
                break
            rest = self._before(node, rest, at_start if at <= leading else None)
        return rest

    def _before(self, node: Node, rest: str, at_start: bool | None) -> str | None:
        if node == "start" and at_start is not None:
            return rest if at_start else None
        if node == "end":
            return EMPTY if rest in (EMPTY, self._anything) else self._name(f"{EMPTY} & {rest}")
        if isinstance(node, Group) and node.kind in ("=", "!"):
            omissions = self._omissions
            ahead = self._before(Group(node.branches), self._anything, at_start)
            if node.kind == "=":
                return ahead and self._name(f"{ahead} & {rest}")
            is_exact = omissions == self._omissions
            return self._name(f"{rest} & ~{ahead}") if ahead and is_exact else rest
        if isinstance(node, Group) and not node.kind and _has_assertion(node):
            return self._either([self._then(branch, rest, at_start) for branch in node.branches])
        alone = self._alone(node)
        return alone and self._name(f"{alone} {rest}")

    def _alone(self, node: Node) -> str | None:
        """Matches the node in isolation, ignoring anchors and look-arounds."""
        if isinstance(node, Characters):
            spellings = _spellings(patterns.ranges_of(node), self._quote)
            return self._name(spellings) if spellings else None
        if isinstance(node, Repeat):
            return self._repeat(self._alone(node.item), node.minimum, node.maximum)
        if isinstance(node, Group) and not node.kind:
            branches = ([self._alone(item) for item in branch] for branch in node.branches)
            return self._either([" ".join(map(str, b)) or EMPTY for b in branches if None not in b])
        self._omissions += 1
        return self._anything if node == "reference" else EMPTY

    def _repeat(self, item: str | None, minimum: int, maximum: int | None) -> str | None:
        if maximum is not None and minimum > maximum:
            return None
        if item is None or maximum == 0:
            return None if minimum else EMPTY
        return self._name(f"{item}{{{minimum},{'' if maximum is None else maximum}}}")

    def _either(self, options: list[str | None] | list[str]) -> str | None:
        possible = [option for option in options if option]
        return self._name(" | ".join(possible)) if possible else None

    def _name(self, expression: str) -> str:
        """Equal expressions get one name, which also keeps the grammar's nesting flat."""
        time_left()
        if expression in self.definitions:
            return expression
        name = "T" + hashlib.sha256(expression.encode()).hexdigest()[:12].upper()
        self.definitions[name] = expression
        return name


def _is_assertion(node: Node) -> bool:
    return bool(node.kind) if isinstance(node, Group) else node in ("start", "end", "boundary")


def _has_assertion(node: Node) -> bool:
    inner = node.branches if isinstance(node, Group) else []
    return _is_assertion(node) or any(_has_assertion(item) for branch in inner for item in branch)


@functools.lru_cache(maxsize=256)
def _spellings(ranges: Ranges, quote: str) -> str:
    """A regex for every way to write the characters in `ranges`.

    A model that starts an escape must be able to finish it, so a set allows all escapes of its
    characters, or none if they are all printable ASCII.
    """
    ranges = _intersection(ranges, SCALARS)
    plain = _intersection(ranges, UNESCAPED.get(quote, ALL))
    options = ["[" + "".join(rf"\x{{{a:x}}}-\x{{{b:x}}}" for a, b in plain) + "]"] if plain else []
    if (
        quote in UNESCAPED
        and ranges
        and (plain != ranges or ranges[0][0] < 0x20 or ranges[-1][1] > 0x7F)
    ):
        escapes = SHORT_ESCAPES | {quote: quote}
        short = [s for c, s in escapes.items() if _intersection(ranges, ((ord(c), ord(c)),))]
        options += [rf"\\[{''.join(short)}]"] if short else []
        units = [_hex(low, high) for low, high in _intersection(ranges, ((0, 0xFFFF),))]
        for low, high in _intersection(ranges, ((0x10000, 0x10FFFF),)):
            units += _surrogate_pairs(low, high)
        options.append(rf"\\u(?:{'|'.join(units)})")
    return f"/{'|'.join(options)}/" if options else ""


def _intersection(first: Ranges, second: Ranges) -> Ranges:
    overlaps = ((max(a, c), min(b, d)) for a, b in first for c, d in second)
    return tuple((low, high) for low, high in overlaps if low <= high)


def _blocks(low: int, high: int, size: int) -> list[tuple[int, int, int, int]]:
    """A range of two-digit numbers in base `size`, as ranges of the first and the second digit."""
    (first, start), (last, end) = divmod(low, size), divmod(high, size)
    if first == last or (start, end) == (0, size - 1):
        return [(first, last, start, end)]
    between = [(first + 1, last - 1, 0, size - 1)] if last - first > 1 else []
    return [(first, first, start, size - 1), *between, (last, last, 0, end)]


def _hex(low: int, high: int, digits: int = 4) -> str:
    """A regex for the numbers of this range in hexadecimal, in either case."""
    options = []
    for first, last, start, end in _blocks(low, high, 16 ** (digits - 1)):
        leading = "0123456789abcdef"[first : last + 1]
        rest = _hex(start, end, digits - 1) if digits > 1 else ""
        options.append(f"[{leading}{leading.upper().lstrip('0123456789')}]{rest}")
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"


def _surrogate_pairs(low: int, high: int) -> list[str]:
    return [
        _hex(0xD800 + first, 0xD800 + last) + r"\\u" + _hex(0xDC00 + start, 0xDC00 + end)
        for first, last, start, end in _blocks(low - 0x10000, high - 0x10000, 0x400)
    ]
