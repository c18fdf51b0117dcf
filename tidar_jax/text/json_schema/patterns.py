"""Reads the regular expressions in a schema, which have JavaScript's syntax and meaning."""

import functools
import re
import sys
from typing import NamedTuple

import regex

MAX_UNROLLED = 20_000
"""`regex` makes a copy of an expression for each repetition that is required of it."""
TOKEN = re.compile(
    r"""
      (?P<set> \[\^\] | \[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\] )
    | (?P<start> \^ | \\A )
    | (?P<end> \$ | \\[zZ] )
    | (?P<boundary> \\[bB] )
    | (?P<reference> \\[1-9] | \\k<\w+> | \(\?P=\w+\) )
    | (?P<escape> \\[pPux]\{[^}]*\} | \\[pP]\w | \\x\w\w | \\u\w{4} | \\U\w{8} | \\. )
    | (?P<flags> \(\?[imsux]+\) )
    | (?P<open> \((?:\?(?:[ims]*(?:-[ims]+)?:|<?[=!]|P?<\w+>))? )
    | (?P<repeat> (?:[*+?]|\{\d+(?:,\d*)?\}|\{,\d+\})[?+]? )
    | (?P<other> . )
    """,
    re.VERBOSE | re.DOTALL,
)
ESCAPE = re.compile(r"\\[ux]\{([0-9a-fA-F]+)\}|-?\\[dDwW]-?|\\.", re.DOTALL)
SURROGATE_PAIR = re.compile(r"\\u(d[89ab][\da-f]{2})\\u(d[c-f][\da-f]{2})|\\.", re.IGNORECASE)
ASCII_CLASSES = {r"\d": "0-9", r"\w": "0-9A-Za-z_"}
ASCII_CLASSES |= {r"\D": r"\x00-/:-\U0010ffff", r"\W": r"\x00-/:-@\[-\^`{-\U0010ffff"}
BEYOND_ASCII = re.compile(r"^\.|^\[\^|\[:|\\[pPsSuUx]|[^\x00-\x7f]")
Ranges = tuple[tuple[int, int], ...]
"""Inclusive ranges of code points."""


class Characters(NamedTuple):
    """Any one character that this expression matches."""

    source: str


class Repeat(NamedTuple):
    item: "Node"
    minimum: int
    maximum: int | None


class Group(NamedTuple):
    branches: list[list["Node"]]
    kind: str = ""
    """For a look-around: `=`, `!`, `<=` or `<!`."""


Node = Characters | Repeat | Group | str
"""A string is "start", "end", "boundary", or "reference" for a back-reference."""


@functools.lru_cache(maxsize=64)
def compiled(pattern: str) -> regex.Pattern[str]:
    """Compiles the pattern with `regex`, whose searches accept a timeout, unlike `re`'s."""
    if _unrolled_size(parsed(pattern)) > MAX_UNROLLED + len(pattern):
        raise ValueError(f"the pattern {pattern} repeats past the limit of {MAX_UNROLLED}")
    try:
        return regex.compile("".join(source for _, source in _tokens(pattern)), cache_pattern=False)
    except regex.error as error:
        raise ValueError(f"the pattern {pattern} is malformed: {error}") from None


def parsed(pattern: str) -> Group:
    open_groups, flags = [Group([[]])], [""]
    for kind, source in _tokens(pattern):
        sequence = open_groups[-1].branches[-1]
        if kind == "open":
            look_around = source[2:] if source[-1] in "=!" else ""
            open_groups.append(Group([[]], look_around))
            sets_flags = source.endswith(":") and source != "(?:"
            flags.append(flags[-1] + (f"(?{source[2:-1]})" if sets_flags else ""))
            sequence.append(open_groups[-1])
        elif source == ")" and len(open_groups) > 1:
            del open_groups[-1], flags[-1]
        elif source == "|":
            open_groups[-1].branches.append([])
        elif kind == "flags":
            flags[-1] += source
        elif kind == "repeat":
            if not sequence:
                raise ValueError(f"the pattern {pattern} has an unknown group or a stray {source}")
            sequence.append(Repeat(sequence.pop(), *_bounds(source)))
        elif kind in ("start", "end", "boundary", "reference"):
            sequence.append(kind)
        else:
            sequence.append(Characters(f"(?:{flags[-1]}{source})" if flags[-1] else source))
    return open_groups[0]


@functools.lru_cache(maxsize=256)
def ranges_of(characters: Characters) -> Ranges:
    source = characters.source
    if len(source) == 1 and source != ".":
        return ((ord(source), ord(source)),)
    is_wide = source.startswith("(") or BEYOND_ASCII.search(source)
    candidates = _first_characters(sys.maxunicode + 1 if is_wide else 128)
    return tuple((run.start(), run.end() - 1) for run in regex.finditer(f"{source}+", candidates))


@functools.cache
def _first_characters(count: int) -> str:
    return "".join(map(chr, range(count)))


def _tokens(pattern: str) -> list[tuple[str, str]]:
    """Splits a pattern into tokens: each one's kind, and its source for the `regex` module."""
    tokens, is_verbose, in_comment = [], False, False
    for match in TOKEN.finditer(SURROGATE_PAIR.sub(_joined_surrogates, pattern)):
        kind, source = str(match.lastgroup), match[0]
        if is_verbose and (in_comment or source == "#" or source.isspace()):
            in_comment = source == "#" or (in_comment and "\n" not in source)
            continue
        if kind == "flags":
            is_verbose = is_verbose or "x" in source
            source = source.replace("x", "u")  # `u` changes nothing, and keeps the group valid
        elif source == "[^]":
            source = r"[\s\S]"
        elif kind == "set" or source in ASCII_CLASSES:
            source = ESCAPE.sub(_escape_in_a_set, source if kind == "set" else f"[{source}]")
        elif kind == "escape":
            source = ESCAPE.sub(_escape_in_a_set, source)
        elif kind == "end":
            source = r"\Z"  # Python's `$` also matches before a last newline
        elif kind == "reference":
            source = source.replace(r"\k", r"\g")
        elif source in "{}":
            source = "\\" + source
        tokens.append((kind, source))
    return tokens


def _escape_in_a_set(escape: re.Match[str]) -> str:
    """Translates an escape. A hyphen beside a class, as in `[\\w-.]`, is a literal hyphen."""
    if escape[1]:
        return rf"\U{int(escape[1], 16):08x}"
    if ranges := ASCII_CLASSES.get(escape[0].strip("-")):
        return ranges + (r"\-" if "-" in escape[0] else "")
    return escape[0]


def _joined_surrogates(escape: re.Match[str]) -> str:
    return bytes.fromhex(escape[1] + escape[2]).decode("utf-16-be") if escape[1] else escape[0]


def _bounds(repeat: str) -> tuple[int, int | None]:
    if repeat[0] != "{":
        return {"*": (0, None), "+": (1, None), "?": (0, 1)}[repeat[0]]
    minimum, comma, maximum = repeat[1 : repeat.index("}")].partition(",")
    return int(minimum or 0), int(maximum) if maximum else None if comma else int(minimum)


def _unrolled_size(node: Node) -> int:
    if isinstance(node, Repeat):
        return (node.minimum + 1) * _unrolled_size(node.item)
    if isinstance(node, Group):
        return 1 + sum(_unrolled_size(item) for branch in node.branches for item in branch)
    return 1
