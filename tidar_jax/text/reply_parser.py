"""Splits a streaming reply into its reasoning, its answer and its tool calls.

Text that could be the start of a marker is held back, so the result never depends on where chunks
end.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from tidar_jax.errors import UsageError
from tidar_jax.text import tools
from tidar_jax.text.call_arguments import Reader, reader_of
from tidar_jax.text.json_schema.syntax import Syntax
from tidar_jax.text.schemas import Schema
from tidar_jax.text.tools import CallForm

THOUGHT_CHANNEL, THOUGHT = ("<|channel>", "<channel|>"), "thought"
"""Gemma 4's markers, and the channel's name, which follows the first."""
THINKING_MARKERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), THOUGHT_CHANNEL)
ALL_MARKERS = (*(marker for pair in THINKING_MARKERS for marker in pair), *tools.MARKERS)


class Thinking(NamedTuple):
    opening: str
    closing: str
    has_begun: bool
    """The prompt ends with the opening marker."""

    @property
    def is_channel(self) -> bool:
        """Gemma 4 may open its channel again in an answer, and may leave it open before a call."""
        return self[:2] == THOUGHT_CHANNEL


class Channels(NamedTuple):
    """A reply in the Harmony format."""

    tokens: Mapping[str, int]
    """Its markers' token ids."""
    begun: str | None = None
    """The channel of the message that the prompt ends in. If None, a header comes first."""


class ReplyForm(NamedTuple):
    """Describes what a reply may contain besides its answer."""

    thinking: Thinking | None = None
    calls: CallForm | None = None
    tools: Mapping[str, Schema] = MappingProxyType({})
    """The schema of each tool's arguments, by tool name."""
    calls_follow_text: bool = False
    answer: Schema | None = None
    has_grammar: bool = False
    """A grammar matches every marker as text, so even special-token markers must be decoded."""
    keeps_reasoning_in_text: bool = False
    """If true, reasoning is only detected so that stop strings inside it are ignored."""
    channels: Channels | None = None
    """If set, it replaces `thinking`."""


def thinking_markers_in(template: str) -> list[tuple[str, str]]:
    return [pair for pair in THINKING_MARKERS if pair[0] in template or pair[1] in template]


def thinking_after(template: str, prompt_end: str, asked: bool) -> Thinking | None:
    """The reasoning markers to expect after a prompt.

    Unless `asked`, it is None if the model has no such markers or the prompt has already closed
    them.
    """
    end = up_to_marker(prompt_end)
    known = [pair for pair in THINKING_MARKERS if end.endswith(pair)]
    known += thinking_markers_in(template)
    if not template:
        known += [pair for pair in THINKING_MARKERS if pair[0] in end]
    if not asked and (not known or end.endswith(known[0][1])):
        return None
    opening, closing = (known or THINKING_MARKERS)[0]
    return Thinking(opening, closing, has_begun=end.endswith(opening))


def up_to_marker(prompt: str) -> str:
    """The prompt without the white space or channel name that may follow a reasoning marker."""
    end = prompt.rstrip()
    return end.removesuffix(THOUGHT) if end.endswith(THOUGHT_CHANNEL[0] + THOUGHT) else end


def last_thinking_marker(text: str) -> str | None:
    found = [marker for pair in THINKING_MARKERS for marker in pair if marker in text]
    return max(found, key=text.rfind, default=None)


def invalid(what: str, cause: ValueError) -> UsageError:
    return UsageError(f"{what} failed the check against its schema: {str(cause)[:300]}")


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """Deltas as OpenAI streams them, each with an `index`. A call's first has its id and name."""
    before_answer: str = ""
    """The raw reasoning with its markers, when it is kept in the text."""

    def add_to_call(self, piece: dict[str, Any]) -> None:
        """Adds a delta, merging it with the previous one if both belong to the same call."""
        if self.tool_calls and self.tool_calls[-1]["index"] == piece["index"]:
            self.tool_calls[-1]["function"]["arguments"] += piece["function"]["arguments"]
        else:
            self.tool_calls.append(piece)


class ReplyParser:
    """A state machine. Each state is a method that consumes held text and may return the next."""

    def __init__(self, form: ReplyForm, call_id_seed: bytes) -> None:
        self.form, self._call_id_seed = form, call_id_seed
        self.reasoning: str | None = None
        self.calls: list[dict[str, Any]] = []
        self._state: Callable[[], Any] = self._before_thinking if form.thinking else self._first
        self._held, self._new, self._last = "", Parts(), False
        self._reader: Reader | None = None
        self._is_new_part = True
        self.has_ended = False
        """Whether the latest marker ends the reply, although it is no end token."""

    @property
    def is_within_a_call(self) -> bool:
        return self._reader is not None

    def feed(self, text: str, *, last: bool, marker: str = "") -> Parts:
        """Raises a `UsageError` at the end of a call that does not fit its tool's schema.

        `marker` is the token of `form.channels` that follows the text.
        """
        unread = self._held + text
        self._held, self._new, self._last = unread, Parts(), last
        while following := self._state():
            self._state = following
        if not self.form.keeps_reasoning_in_text:
            return self._new
        passed = len(unread) - len(self._held) - len(self._new.text)
        return Parts(self._new.text, before_answer=unread[:passed])

    def _before_thinking(self) -> Any:
        """Looks for the opening marker. Some models repeat it although the prompt ends with it."""
        assert self.form.thinking
        opening, _, has_begun = self.form.thinking
        if (text := self._held.lstrip()).startswith(opening):
            self._held = text.removeprefix(opening)
            return self._opened
        if self._may_become(text, [opening]):
            return None
        self.reasoning = "" if has_begun else None
        return self._thinking if has_begun else self._first

    def _opened(self) -> Any:
        assert self.form.thinking
        self.reasoning, self._is_new_part = self.reasoning or "", True
        if self.form.thinking.is_channel:
            if self._held.startswith(opening := self.form.thinking.opening):
                self._held = self._held.removeprefix(opening)
                return self._opened
            if not self._held.startswith(THOUGHT) and self._may_become(
                self._held, [THOUGHT, opening]
            ):
                return None
            self._held = "" if THOUGHT.startswith(self._held) else self._held.removeprefix(THOUGHT)
        return self._thinking

    def _thinking(self) -> Any:
        thinking = self.form.thinking
        assert thinking
        self._held = self._held.lstrip() if self._is_new_part else self._held
        calls = self.form.calls.markers if self.form.calls and thinking.is_channel else ()
        text, found = self._take_until(thinking.closing, *calls)
        self._add_reasoning(text.rstrip() if found else text)
        return self._between_calls if found in calls else self._after_thinking if found else None

    def _add_reasoning(self, text: str) -> None:
        """A blank line separates the parts of a reply that reasons more than once."""
        if text:
            text = "\n\n" * bool(self._is_new_part and self.reasoning) + text
            self.reasoning, self._is_new_part = (self.reasoning or "") + text, False
            self._new.reasoning += text

    def _after_thinking(self) -> Any:
        self._held = self._held.lstrip("\n")
        return self._first if self._held else None

    def _first(self) -> Any:
        """Decides whether tool calls or the answer come first after the reasoning."""
        if not (calls := self.form.calls):
            return self._answer
        starts = [] if self.form.calls_follow_text else [*calls.markers]
        if calls.marker_is_optional:
            starts += [head for name in self.form.tools for head in calls.heads_of(name)]
        if (text := self._held.lstrip(" \n")).startswith(tuple(starts)):
            return self._between_calls
        return None if self._may_become(text, starts) else self._answer

    def _answer(self) -> Any:
        form = self.form
        calls = form.calls.markers if form.calls and form.calls_follow_text else ()
        is_free = form.calls_follow_text or not form.has_grammar
        channel = THOUGHT_CHANNEL if is_free and form.thinking and form.thinking.is_channel else ()
        if not (calls or channel):
            self._new.text, self._held = self._held, ""
            return None
        text, found = self._take_until(*calls, *channel)
        self._new.text += text.rstrip() if found in calls else text
        if found in channel:
            return self._opened if found == THOUGHT_CHANNEL[0] else self._answer
        return self._between_calls if found else None

    def _between_calls(self) -> Any:
        """Finds the next call's name. The grammar has already enforced the format around it."""
        assert self.form.calls
        if not (head := re.search(self.form.calls.pattern, self._held)):
            return None
        self._held, syntax = self._held[head.end() :], self.form.calls.syntax
        has_keywords = self.form.calls.keyword_head and self._held.startswith("(")
        self._begin_call(head[head.lastindex or 0], "keywords" if has_keywords else syntax)
        return self._arguments

    def _begin_call(self, name: str, syntax: Syntax) -> None:
        if (schema := self.form.tools.get(name)) is None:
            raise UsageError(f"the model called {name}, which is not among the tools")
        self._reader, index = reader_of(syntax, schema), len(self.calls)
        call = {"id": tools.call_id(self._call_id_seed + str(index).encode()), "type": "function"}
        self.calls.append(call | {"function": {"name": name, "arguments": ""}})
        self._new.add_to_call({"index": index, **call, "function": {"name": name, "arguments": ""}})

    def _arguments(self) -> Any:
        assert self._reader
        function = self.calls[-1]["function"]
        try:
            new, self._held = self._reader.read(self._held)
            if self._reader.is_complete:
                new += "}"
                self._reader.schema.check(function["arguments"] + new, repeated_keys=False)
                self._reader = None
        except ValueError as error:
            raise invalid(f"the model's call of {function['name']}", error) from None
        if new:
            function["arguments"] += new
            self._new.add_to_call({"index": len(self.calls) - 1, "function": {"arguments": new}})
        return None if self._reader else self._between_calls

    def _take_until(self, *markers: str) -> tuple[str, str]:
        """Consumes and returns the text before the first marker, and that marker if there is one.

        Text that could still become a marker, or the white space before it, is held back.
        """
        text = self._held
        if found := re.search("|".join(map(re.escape, markers)), text):
            self._held = text[found.end() :]
            return text[: found.start()], found[0]
        if not self._last:
            starts = range(max(len(text) - max(map(len, markers)), 0), len(text) + 1)
            text = text[: next(s for s in starts if self._may_become(text[s:], markers))].rstrip()
        self._held = self._held[len(text) :]
        return text, ""

    def _may_become(self, text: str, markers: Iterable[str]) -> bool:
        return not self._last and any(marker.startswith(text) for marker in markers)
