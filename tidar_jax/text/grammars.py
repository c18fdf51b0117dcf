"""Builds one llguidance grammar for a whole reply: reasoning, then tool calls or the answer.

A schema constrains only the answer. If a tool call is optional, the text is unconstrained up to the
marker that starts a call. Markers are matched as text, however they are tokenized. A `[lazy]` rule
ends as soon as it matches, so it takes priority over free text that could continue.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import llguidance

from tidar_jax.text.reply_parser import ReplyForm
from tidar_jax.text.tools import CallForm

Part = dict[str, Any]
"""A grammar that another can refer to by name."""
ANY_TEXT, SOME_TEXT = "/(?s:.*)/", "/(?s:.+)/"
JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |\{')
TOKEN_NAME = re.compile(r'"(?:\\.|[^"\\])*"|(?://|#).*|/(?:\\.|[^/\\])+/|(<[^<>\s]+>)')
"""Matches a token's name in Lark, skipping strings, comments and regexes."""


class Arguments(NamedTuple):
    """The grammars of one tool's arguments: in the usual syntax, and optionally as keywords."""

    usual: Part
    as_keywords: Part | None = None


def from_lark(text: str) -> Part:
    return {"lark_grammar": text}


def from_regex(regex: str) -> Part:
    return json.loads(llguidance.grammar_from("regex", regex))["grammars"][0]


def from_grammar(text: str, token_id: Callable[[str], int | None]) -> Part:
    """Converts Lark or llama.cpp's GBNF.

    Either may refer to a token by name, such as `<think>`. llguidance only knows the names of
    non-text tokens, so names are replaced by ids.
    """

    def by_id(match: re.Match[str]) -> str:
        token = token_id(match[1]) if match[1] else None
        return match[0] if token is None else f"<[{token}]>"

    lark = llguidance.grammar_from("grammar", text.removeprefix("\ufeff"))
    return from_lark(TOKEN_NAME.sub(by_id, lark))


def of_reply(
    form: ReplyForm,
    answer: Part | None,
    arguments: Mapping[str, Arguments],
    special_tokens: list[int],
    *,
    must_call: bool,
    parallel: bool,
) -> list[Part]:
    """The grammars of a reply. `special_tokens` have no text, but are allowed in free text."""
    if answer and not form.calls and not form.thinking:
        return [answer]

    is_free = not (answer or must_call)
    special = f"({SOME_TEXT}? <[{_ranges(special_tokens)}]>)*" if special_tokens else ""
    rules, named = ["start: reply"], {"answer": answer} if answer else {}
    if thinking := form.thinking:
        opening, closing = map(json.dumps, thinking[:2])
        thought = f"{special} closed" + ("" if is_free else r" /\n{1,2}/?")
        rules = [
            f"start: {thought} reply"
            if thinking.has_begun
            else f"start: (opened {thought})? reply",
            "opened[lazy]: " + (rf"/\s*/ {opening}" if is_free else opening),
            f"closed[lazy]: {ANY_TEXT} {closing}",
        ]
    if not (calls := form.calls):
        rules.append("reply: @answer")
    else:
        marker = f"({' | '.join(map(json.dumps, calls.markers))})"
        alternatives = ["@answer"] if answer and not must_call else []
        if is_free:
            alternatives.append(f"{special} ({SOME_TEXT}? | marked calls)")
            rules.append(f"marked[lazy]: {ANY_TEXT} {marker}")
        else:
            alternatives.append(f"{marker} calls")
        alternatives += ["unmarked more_calls"] if calls.marker_is_optional else []
        rules += [
            f"reply: {' | '.join(alternatives)}",
            *_call_rules(calls, arguments, is_free, parallel),
        ]
        for at, grammars in enumerate(arguments.values()):
            named[f"tool{at}"] = grammars.usual
            named |= {f"keywords{at}": grammars.as_keywords} if grammars.as_keywords else {}
    return [from_lark("\n".join(rules)), *(part | {"name": n} for n, part in named.items())]


def _call_rules(
    form: CallForm, arguments: Mapping[str, Arguments], is_free: bool, parallel: bool
) -> list[str]:
    """The rules for tool calls. `calls` follow the marker; an `unmarked` call starts a reply."""
    more = f"({form.between} call)* {form.trailer}" if parallel else '""'
    rules = [f"calls: {form.first} call more_calls {form.last}", f"more_calls: {more}"]
    marked: list[str] = []
    unmarked: list[str] = []
    for at, (name, grammars) in enumerate(arguments.items()):
        rest = f"{form.before} @tool{at} {form.after}"
        marked += [f"{json.dumps(head)} {rest}" for head in form.heads_of(name)]
        if grammars.as_keywords:
            marked.append(f"{json.dumps(form.keyword_head.replace('NAME', name))} @keywords{at}")
        for head in form.heads_of(name) if form.marker_is_optional else ():
            if is_free:
                start = f"head{len(unmarked)}"
                rules.append(rf"{start}[lazy]: /[ \n]*/ {json.dumps(head)}")
            else:  # the lexer cannot backtrack, so split the head as it would split an answer
                start = " ".join(map(json.dumps, JSON_LEXEME.findall(head)))
            unmarked.append(f"{start} {rest}")
    rules.append(f"call: {' | '.join(marked)}")
    return rules + ([f"unmarked: {' | '.join(unmarked)}"] if unmarked else [])


def _ranges(tokens: list[int]) -> str:
    given = set(tokens)
    firsts, lasts = (sorted(t for t in given if t + step not in given) for step in (-1, 1))
    return ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))
