"""Writes the one grammar of a whole reply, for llguidance: reasoning, then calls or the answer.

A schema binds only the answer. Where the model may choose whether to call a tool, its text is free
up to the marker of a call. Markers are text here, whatever tokens they are. A `[lazy]` rule ends as
soon as it matches, and so wins over free text that could go on.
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
"""Finds a token's name in Lark, and passes over strings, comments and regexes."""


class Arguments(NamedTuple):
    """The grammars of one tool's."""

    usual: Part
    as_keywords: Part | None = None


def from_lark(text: str) -> Part:
    return {"lark_grammar": text}


def from_regex(regex: str) -> Part:
    return json.loads(llguidance.grammar_from("regex", regex))["grammars"][0]


def from_grammar(text: str, token_id: Callable[[str], int | None]) -> Part:
    """Lark, or llama.cpp's GBNF. Either may name a token, such as `<think>`. llguidance knows the
    names of only those that are not text, so it gets their ids."""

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
    """`special_tokens` are those that spell no text, which free text may hold all the same."""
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
        marker, ways = json.dumps(calls.marker), ["@answer"] if answer and not must_call else []
        if is_free:
            ways += [f"{special} ({SOME_TEXT}? | marked calls)"]
            rules.append(f"marked[lazy]: {ANY_TEXT} {marker}")
        else:
            ways.append(f"{marker} calls")
        more = f"({calls.between} call)* {calls.trailer}" if parallel else ""
        rules.append(f"calls: {calls.first} call {more} {calls.last}")

        marked, unmarked = [], []
        for at, (name, grammars) in enumerate(arguments.items()):
            named[f"tool{at}"] = grammars.usual
            rest = f"{calls.before} @tool{at} {calls.after}"
            for head in calls.heads_of(name):
                marked.append(f"{json.dumps(head)} {rest}")
                if calls.marker_is_optional:
                    unmarked.append(f"{_unmarked_head(head, is_free, rules)} {rest}")
            if grammars.as_keywords:
                named[f"keywords{at}"] = grammars.as_keywords
                marked.append(f"{_keyword_head(calls, name)} @keywords{at}")
        ways += [f"({' | '.join(unmarked)}) {more}"] if unmarked else []
        rules += [f"call: {' | '.join(marked)}", f"reply: {' | '.join(ways)}"]
    return [from_lark("\n".join(rules)), *(part | {"name": n} for n, part in named.items())]


def _unmarked_head(head: str, is_free: bool, rules: list[str]) -> str:
    """Of a call that begins the reply. It may add a rule."""
    if not is_free:  # the lexer never goes back, so it must split the head as it would an answer
        return " ".join(map(json.dumps, JSON_LEXEME.findall(head)))
    name = f"head{len(rules)}"
    rules.append(rf"{name}[lazy]: /[ \n]*/ {json.dumps(head)}")
    return name


def _keyword_head(calls: CallForm, name: str) -> str:
    return json.dumps(calls.keyword_head.replace("NAME", name))


def _ranges(tokens: list[int]) -> str:
    given = set(tokens)
    firsts, lasts = (sorted(t for t in given if t + step not in given) for step in (-1, 1))
    return ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))
