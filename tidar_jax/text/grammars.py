"""Writes the one grammar of a whole reply, for llguidance: reasoning, then calls or the answer.

A schema binds only the answer. Where the model may choose whether to call a tool, its text is free
up to the marker of a call.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import llguidance

from tidar_jax.text import schemas
from tidar_jax.text.reply_parser import ReplyForm

Part = dict[str, Any]
"""A grammar that another can refer to by name."""
ANY_TEXT = "/(?s:.*)/"
JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |\{')


def from_schema(schema: dict[str, Any]) -> Part:
    return {"json_schema": schemas.enforced(schema)}


def from_regex(regex: str) -> Part:
    return json.loads(llguidance.grammar_from("regex", regex))["grammars"][0]


def from_grammar(text: str) -> Part:
    """Lark, or llama.cpp's GBNF."""
    return {"lark_grammar": llguidance.grammar_from("grammar", text.removeprefix("\ufeff"))}


def of_reply(
    form: ReplyForm,
    answer: Part | None,
    arguments: list[Part],
    special: Mapping[str, int],
    *,
    must_call: bool,
    parallel: bool,
) -> list[Part]:
    """`arguments` has a part for each tool. `special` has the markers that are special tokens."""
    if answer and not form.calls and not form.thinking:
        return [answer]

    def with_tokens(lark: str) -> str:
        for marker, token in special.items():
            lark = lark.replace(json.dumps(marker), f"<[{token}]>")
        return lark

    def text_until(marker: str, name: str) -> list[str]:
        """The rule `name` ends with the marker. The terminal `NAME` is any text without it."""
        text, quoted = name.upper(), json.dumps(marker)
        rule = f"{name}: {text} {with_tokens(quoted)}"
        return [
            rule if marker in special else f"{name}[lazy]: {ANY_TEXT} {quoted}",
            f"{text}: {ANY_TEXT} & ~({ANY_TEXT} {quoted} {ANY_TEXT})",
        ]

    rules, free = ["start: reply"], not (answer or must_call)
    if thinking := form.thinking:
        thought = "thought" if free else r"thought /\n{1,2}/?"
        opened = f"({with_tokens(json.dumps(thinking.opening))} {thought})?"
        rules = [f"start: {thought if thinking.has_begun else opened} reply"]
        rules += text_until(thinking.closing, "thought")

    if not (calls := form.calls):
        rules.append("reply: @answer")
    else:
        heads = [json.dumps(calls.head_of(name)) for name in form.tool_names]
        if not free:
            marker = with_tokens(json.dumps(calls.marker)) if calls.marker else ""
            rules.append(f"reply: {marker} calls" + ("" if must_call else " | @answer"))
        elif calls.marker:
            rules += ["reply: SAID | said calls", *text_until(calls.marker, "said")]
        else:
            starts = rf"/[ \n]*/ ({' | '.join(heads)})"
            rules += ["reply: SAID | calls", f"SAID: {ANY_TEXT} & ~({starts} {ANY_TEXT})"]
            rules += [rf"HEAD{at}: /[ \n]{{0,2}}/ {head}" for at, head in enumerate(heads)]
            heads = [f"HEAD{at}" for at in range(len(heads))]
        if answer and not calls.marker:  # the lexer never goes back, so both must be split alike
            pieces = (JSON_LEXEME.findall(calls.head_of(name)) for name in form.tool_names)
            heads = [" ".join(map(json.dumps, own)) for own in pieces]
        more = f"({calls.between} call)*" if parallel else ""
        before, after = with_tokens(calls.before), with_tokens(calls.after)
        each = (f"{head} {before} @tool{at} {after}" for at, head in enumerate(heads))
        rules.append(with_tokens(f"calls: {calls.first} call {more} {calls.last}"))
        rules.append(f"call: {' | '.join(each)}")

    named = {f"tool{at}": part for at, part in enumerate(arguments)}
    named |= {"answer": answer} if answer else {}
    return [{"lark_grammar": "\n".join(rules)}, *(p | {"name": n} for n, p in named.items())]
