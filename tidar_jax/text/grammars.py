"""Builds one llguidance grammar for a whole reply: reasoning, then tool calls or the answer.

A schema constrains only the answer. If a tool call is optional, the text is unconstrained up to the
marker that starts a call. Markers are matched as text, however they are tokenized. A `[lazy]` rule
ends as soon as it matches, so it takes priority over free text that could continue.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import llguidance

from tidar_jax.text import harmony
from tidar_jax.text.reply_parser import Channels, ReplyForm
from tidar_jax.text.tools import CallForm

Part = dict[str, Any]
"""A grammar that another can refer to by name."""
Ending = Literal["text", "answer", "calls"]
"""What follows the reasoning: free text, a constrained answer, or only calls. If there are tools,
the first two allow calls too."""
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
    if answer and not (form.calls or form.thinking or form.channels):
        return [answer]

    named = {"answer": answer} if answer else {}
    for at, grammars in enumerate(arguments.values()):
        named[f"tool{at}"] = grammars.usual
        named |= {f"keywords{at}": grammars.as_keywords} if grammars.as_keywords else {}
    ending: Ending = "calls" if must_call else "answer" if answer else "text"
    silent = set(special_tokens).difference(form.channels.tokens.values() if form.channels else ())
    special = f"({SOME_TEXT}? <[{_ranges(silent)}]>)*" if silent else ""
    if form.channels:
        rules = _harmony_rules(form.channels, list(arguments), special, ending)
    else:
        rules = _reply_rules(form, arguments, special, ending, parallel)
    return [from_lark("\n".join(rules)), *(part | {"name": n} for n, part in named.items())]


def _reply_rules(
    form: ReplyForm,
    arguments: Mapping[str, Arguments],
    special: str,
    ending: Ending,
    parallel: bool,
) -> list[str]:
    is_free, rules = ending == "text", ["start: reply"]
    if thinking := form.thinking:
        opening, closing = map(json.dumps, thinking[:2])
        closed = "closed reply" if is_free else r"closed /\n{1,2}/? reply"
        or_calls = " | marked calls" if form.calls and thinking.is_channel else ""
        rules = [
            "start: thought" if thinking.has_begun else "start: opened thought | reply",
            f"thought: {special} ({closed}{or_calls})",
            "opened[lazy]: " + (rf"/\s*/ {opening}" if is_free else opening),
            f"closed[lazy]: {ANY_TEXT} {closing}",
        ]
    if not (calls := form.calls):
        rules.append("reply: @answer")
    else:
        marker = f"({' | '.join(map(json.dumps, calls.markers))})"
        alternatives = ["@answer"] if ending == "answer" else []
        if is_free:
            alternatives.append(f"{special} ({SOME_TEXT}? | marked calls)")
        else:
            alternatives.append(f"{marker} calls")
        alternatives += ["unmarked more_calls"] if calls.marker_is_optional else []
        rules += [
            f"reply: {' | '.join(alternatives)}",
            f"marked[lazy]: {ANY_TEXT} {marker}",
            *_call_rules(calls, arguments, is_free, parallel),
        ]
    return rules


def _harmony_rules(channels: Channels, tools: list[str], special: str, ending: Ending) -> list[str]:
    """Harmony's markers are matched as tokens, so no text can be mistaken for one. Where the answer
    has a constraint or a call is required, only one message of reasoning may come first."""
    start, channel, message, end, constrain = (f"<[{channels.tokens[m]}]>" for m in harmony.MARKERS)
    following = f'{end} {start} "{harmony.ROLE}"'
    if ending == "text":
        bodies = {
            harmony.ANALYSIS: f"text {following} any_message",
            harmony.COMMENTARY: f"text ({following} any_message)?",
            harmony.FINAL: f"text {end}?",
        }
    else:
        bodies = {harmony.ANALYSIS: f"text {following} last_message"}
        bodies |= {harmony.FINAL: "@answer"} if ending == "answer" else {}
    messages = {
        name: f'{channel} "{name}" {"kind?" * (name == harmony.FINAL)} {message} {body}'
        for name, body in bodies.items()
    }
    either = f'{channel} ("{harmony.COMMENTARY}" | "{harmony.ANALYSIS}")'
    calls = [
        f"({recipient} {either} | {either} {recipient}) kind? {message} @tool{at}"
        for at, recipient in enumerate(json.dumps(harmony.RECIPIENT + name) for name in tools)
    ]
    last = [*calls, *([messages[harmony.FINAL]] if harmony.FINAL in messages else [])]
    others = [rule for name, rule in messages.items() if name != harmony.FINAL]
    return [
        f"start: {bodies[channels.begun] if channels.begun else 'any_message'}",
        f"any_message: {' | '.join(others)} | last_message",
        f"last_message: {' | '.join(last)}",
        f'kind: " json" | " code" | " "? {constrain} "json"',
        f"text: {special} {SOME_TEXT}?",
    ]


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


def _ranges(given: set[int]) -> str:
    firsts, lasts = (sorted(t for t in given if t + step not in given) for step in (-1, 1))
    return ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))
