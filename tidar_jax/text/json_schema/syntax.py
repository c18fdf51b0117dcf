"""The syntaxes in which a model writes a schema's values, with their punctuation in Lark.

answer, json   {"city": "Oslo", "exact": true}       an answer's required keys keep their order
compact        {"city":"Oslo","exact":true}          the spaces are optional
keywords       (city="Oslo", exact=true)
python         (city='Oslo', exact=True)             or JSON's strings and constants
gemma          {city:<|"|>Oslo<|"|>,exact:true}      a string has no escapes
xml            <parameter=city>Oslo</parameter>      other values than strings are JSON
"""

import json
from typing import Literal, NamedTuple

Syntax = Literal["answer", "json", "compact", "keywords", "python", "gemma", "xml"]
XML_VALUE_END, XML_END = "</parameter>\n", "</function>"
GEMMA_QUOTE = '<|"|>'
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
"""Chat templates that render arguments one by one use these Python spellings."""
BARE_KEY = r"""^[^\s'"<=:(){}][^=:{}\n]*$"""
"""The keys that can be read back without quotes."""


class Notation(NamedTuple):
    """How values are written. White space is limited, because a small model might otherwise emit it
    up to the token limit."""

    comma: str = '", "'
    colon: str = '": "'
    quotes: tuple[str, ...] = ('"',)
    has_python_constants: bool = False


COMPACT = Notation(comma="/, ?/", colon="/: ?/")
NOTATIONS: dict[Syntax, Notation] = {
    "compact": COMPACT,
    "python": Notation(comma="/, ?/", quotes=('"', "'"), has_python_constants=True),
    "gemma": COMPACT._replace(quotes=(GEMMA_QUOTE,), has_python_constants=True),
}


def spellings(scalar: object, notation: Notation) -> list[str]:
    """The ways to write a constant that is neither an object nor an array."""
    if not isinstance(scalar, str):
        as_python = [str(scalar)] if notation.has_python_constants else []
        return list(dict.fromkeys([json.dumps(scalar), *as_python]))
    quoted = (
        quote + escaped(scalar, quote, only_ascii=only_ascii) + quote
        for quote in notation.quotes
        for only_ascii in (False, True)
    )
    return list(dict.fromkeys(quoted))


def escaped(string: str, quote: str, *, only_ascii: bool = False) -> str:
    """A string as it is written between these quotes."""
    if quote not in ('"', "'"):
        return string
    as_json = json.dumps(string, ensure_ascii=only_ascii)[1:-1]
    return as_json if quote == '"' else as_json.replace('\\"', '"').replace("'", "\\'")
