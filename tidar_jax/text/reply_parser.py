"""Splits a reply, as it streams, into its reasoning, its answer and its tool calls.

What may be the start of a marker is held back, so the parts never depend on where chunks end.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tidar_jax.text import tools
from tidar_jax.text.tools import CallForm

THINKING_MARKERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
JSON_PIECE = re.compile(r'"(?:[^"\\]|\\.)*"|[^"]', re.DOTALL)


class Thinking(NamedTuple):
    opening: str
    closing: str
    has_begun: bool
    """The prompt ends with the opening marker."""


class ReplyForm(NamedTuple):
    """What a reply may hold beside its answer."""

    thinking: Thinking | None = None
    calls: CallForm | None = None
    tool_names: tuple[str, ...] = ()
    calls_follow_text: bool = False

    @property
    def markers(self) -> list[str]:
        thinking = [self.thinking.opening, self.thinking.closing] if self.thinking else []
        return [*thinking, *(tools.MARKERS if self.calls else ())]


def thinking_after(template: str, prompt_end: str, asked: bool) -> Thinking | None:
    """None if the model has no such markers and was not `asked`, or the prompt has closed them."""
    end = prompt_end.rstrip()
    known = (p for p in THINKING_MARKERS if p[0] in template + end or p[1] in template)
    pair = next(known, THINKING_MARKERS[0] if asked else None)
    return Thinking(*pair, end.endswith(pair[0])) if pair and not end.endswith(pair[1]) else None


def last_thinking_marker(text: str) -> str | None:
    found = [marker for pair in THINKING_MARKERS for marker in pair if marker in text]
    return max(found, key=text.rfind, default=None)


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """As OpenAI streams them: each has an `index`, and a call's first has its id and name."""


class ReplyParser:
    """Each state is a method, which takes what it can of the held text and may name the next."""

    def __init__(self, form: ReplyForm, id_source: bytes) -> None:
        self.form, self._id_source = form, id_source
        self.reasoning: str | None = None
        self.calls: list[dict[str, Any]] = []
        self._state: Callable[[], Any] = self._before_thinking if form.thinking else self._first
        self._held, self._new, self._last = "", Parts(), False
        self._scanned = self._depth = 0

    def feed(self, text: str, *, last: bool) -> Parts:
        self._held, self._new, self._last = self._held + text, Parts(), last
        while following := self._state():
            self._state = following
        return self._new

    def _before_thinking(self) -> Any:
        assert self.form.thinking
        opening, _, has_begun = self.form.thinking
        if not has_begun and not self._held.lstrip().startswith(opening):
            return None if self._may_become(self._held.lstrip(), [opening]) else self._first
        self._held = self._held if has_begun else self._held.lstrip().removeprefix(opening)
        self.reasoning = ""
        return self._thinking

    def _thinking(self) -> Any:
        assert self.form.thinking and self.reasoning is not None
        self._held = self._held if self.reasoning else self._held.lstrip()
        text, found = self._take_until(self.form.thinking.closing)
        self._new.reasoning, self.reasoning = text, self.reasoning + text
        return self._after_thinking if found else None

    def _after_thinking(self) -> Any:
        self._held = self._held.lstrip("\n")
        return self._first if self._held else None

    def _first(self) -> Any:
        """The reply proper begins: with calls, or with the answer."""
        if not (calls := self.form.calls) or self.form.calls_follow_text:
            return self._answer
        starts = [calls.marker] if calls.marker else list(map(calls.head_of, self.form.tool_names))
        if (text := self._held.lstrip(" \n")).startswith(tuple(starts)):
            return self._between_calls
        return None if self._may_become(text, starts) else self._answer

    def _answer(self) -> Any:
        if not (self.form.calls and self.form.calls_follow_text):
            self._new.text, self._held = self._held, ""
            return None
        self._new.text, found = self._take_until(self.form.calls.marker)
        return self._between_calls if found else None

    def _between_calls(self) -> Any:
        """The grammar has kept the text to the form, so only the names are of interest."""
        assert self.form.calls
        if not (head := re.search(self.form.calls.pattern, self._held)):
            return None
        own_id = tools.call_id(self._id_source + str(len(self.calls)).encode())
        call = {"id": own_id, "type": "function"}
        self.calls.append(call | {"function": {"name": head[1], "arguments": ""}})
        self._new.tool_calls.append(
            {"index": len(self.calls) - 1, **call, "function": dict(self.calls[-1]["function"])}
        )
        self._held, self._scanned = self._held[head.end() :], 0
        return self._arguments

    def _arguments(self) -> Any:
        """Up to the brace that closes the first one. A string is passed only once it is whole."""
        function, whole = self.calls[-1]["function"], False
        while not whole and (piece := JSON_PIECE.match(self._held, self._scanned)):
            self._depth += (piece[0] == "{") - (piece[0] == "}")
            self._scanned, whole = piece.end(), not self._depth
        arguments = self._held[: self._scanned] if whole else self._held
        new, function["arguments"] = arguments[len(function["arguments"]) :], arguments
        index, deltas = len(self.calls) - 1, self._new.tool_calls
        if deltas and deltas[-1]["index"] == index:
            deltas[-1]["function"]["arguments"] += new
        elif new:
            deltas.append({"index": index, "function": {"arguments": new}})
        self._held = self._held[self._scanned :] if whole else self._held
        return self._between_calls if whole else None

    def _take_until(self, marker: str) -> tuple[str, bool]:
        """The text that is surely before the marker and its blanks, and whether the marker came."""
        text, found, rest = self._held.partition(marker)
        if found:
            self._held = rest
            return text.rstrip(), True
        if not self._last:
            starts = range(max(len(text) - len(marker), 0), len(text) + 1)
            text = text[: next(at for at in starts if marker.startswith(text[at:]))].rstrip()
        self._held = self._held[len(text) :]
        return text, False

    def _may_become(self, text: str, markers: Iterable[str]) -> bool:
        return not self._last and any(marker.startswith(text) for marker in markers)
