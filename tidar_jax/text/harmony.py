"""Harmony, the chat format of gpt-oss. A reply is a series of messages, each in a channel:

    <|channel|>analysis<|message|>reasoning<|end|>
    <|start|>assistant<|channel|>commentary<|message|>text before a call<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME json<|message|>{...}<|call|>
    <|start|>assistant<|channel|>final<|message|>the answer<|return|>

A call's recipient may also come before its channel. The markers count only as tokens, so a reply
that spells one out keeps it as text.
"""

import re
from collections.abc import Callable
from typing import Any

from tidar_jax.errors import UsageError
from tidar_jax.text.reply_parser import Channels, Parts, ReplyForm, ReplyParser

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
CONSTRAIN = "<|constrain|>"
MARKERS = (START, CHANNEL, MESSAGE, END, CONSTRAIN)
ROLE, RECIPIENT = "assistant", " to=functions."
ANALYSIS, COMMENTARY, FINAL = CHANNELS = ("analysis", "commentary", "final")
EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}
"""The nearest of the three levels that the model knows."""


def is_in(template: str) -> bool:
    return CHANNEL in template and MESSAGE in template


def effort(asked: str) -> str:
    if asked == "none":
        raise UsageError("reasoning_effort: this model always reasons; give low, medium or high")
    return EFFORTS.get(asked, asked)


def messages_of(reasoning: str, answer: str) -> list[tuple[str, str]]:
    """A reply as the model writes it: each message's markers, and the text that follows them."""
    final = CHANNEL + FINAL + MESSAGE
    if not reasoning:
        return [(final, answer)]
    return [(CHANNEL + ANALYSIS + MESSAGE, reasoning), (END + START + ROLE + final, answer)]


def channels_after(prompt_end: str, token_id: Callable[[str], int | None]) -> Channels | None:
    """Where a reply begins, or None if the prompt does not end in a message of the assistant's."""
    tokens = {marker: at for marker in MARKERS if (at := token_id(marker)) is not None}
    if tokens.keys() < set(MARKERS):
        return None
    if prompt_end.endswith(START + ROLE):
        return Channels(tokens)
    header, has_body, body = prompt_end.rpartition(START)[2].rpartition(MESSAGE)
    channel = _channel_of(header)[0]
    is_open = has_body and channel in (ANALYSIS, FINAL) and END not in body
    return Channels(tokens, channel) if is_open else None


def _channel_of(header: str) -> tuple[str | None, str]:
    """The last channel that a header names, if it has one, and the text after the name."""
    _, found, rest = header.rpartition(CHANNEL)
    if not found:
        return None, header.removeprefix(START + ROLE)
    name = next((name for name in CHANNELS if rest.lstrip().startswith(name)), "")
    return name or ANALYSIS, rest.lstrip().removeprefix(name)  # an unknown channel is no answer


class HarmonyParser(ReplyParser):
    def __init__(self, form: ReplyForm, call_id_seed: bytes) -> None:
        super().__init__(form, call_id_seed)
        assert form.channels
        self._state, self._channel, self._has_text = self._header, "", False
        if form.channels.begun:
            self._begin_body(form.channels.begun)

    def feed(self, text: str, *, last: bool, marker: str = "") -> Parts:
        parts, self.has_ended = super().feed(text, last=last), False
        if self._state == self._header and marker == MESSAGE:
            self._begin_message()
        elif self._state == self._header and marker == END:
            self._end_in_header()
        elif self._state == self._header:
            self._held += marker
        elif marker in (START, CHANNEL, END):
            self.has_ended = marker == END and self._channel == FINAL
            self._state, self._held = self._header, "" if marker == END else marker
        return parts

    def _header(self) -> Any:
        """Holds a header up to its marker. Text that cannot begin a header is the answer."""
        if any(marker in self._held for marker in MARKERS):
            return self._end_in_header() if self._last else None
        rest = self._held.lstrip().removeprefix(ROLE).lstrip()
        if rest.startswith("to=") or self._may_become(rest, [ROLE, "to="]):
            return None
        return self._begin_body(FINAL)

    def _begin_message(self) -> None:
        header, self._held = self._held, ""
        called = re.search(rf"{re.escape(RECIPIENT.lstrip())}([\w.:-]+)", header)
        if called and self.form.calls:
            self._begin_call(called[1], "compact")
            self._state = self._arguments
        else:
            self._begin_body(_channel_of(header)[0] or FINAL)

    def _end_in_header(self) -> None:
        """Keeps the text of a message that lacks `MESSAGE`. A truncated header has no text."""
        channel, text = _channel_of(self._held)
        words = (START + ROLE, *CHANNELS, "to=", "json")
        is_header = any(word.startswith(text.strip()) for word in words)
        if not (is_header or CONSTRAIN in text or text.lstrip().startswith("to=")):
            self._begin_body(channel or FINAL)
            self._held = text.lstrip()
            self._body()
        self._state, self._held = self._header, ""

    def _begin_body(self, channel: str) -> Any:
        self._state, self._channel, self._is_new_part = self._body, channel, True
        if channel == ANALYSIS:
            self.reasoning = self.reasoning or ""
        return self._state

    def _body(self) -> None:
        text, self._held = self._held, ""
        if self._channel == ANALYSIS:
            self._add_reasoning(text)
        elif text:
            self._new.text += "\n\n" * (self._is_new_part and self._has_text) + text
            self._is_new_part, self._has_text = False, True
