"""Handles the reasoning in an assistant's turn, whether under a separate key or in the content."""

import re

from tidar_jax.text import chat
from tidar_jax.text.chat import END_MARK, REASONING_KEYS, Turn
from tidar_jax.text.reply_parser import (
    THINKING_MARKERS,
    THOUGHT,
    THOUGHT_CHANNEL,
    thinking_markers_in,
    up_to_marker,
)


def split_reasoning(turn: Turn) -> tuple[str, Turn]:
    """The turn's reasoning, empty if it has none, and the turn without it."""
    rest = {key: value for key, value in turn.items() if key not in REASONING_KEYS}
    if reasoning := turn.get(REASONING_KEYS[0], "").strip():
        return reasoning, rest
    for opening, closing in THINKING_MARKERS:
        before, found, answer = turn["content"].rpartition(closing)
        if found:  # the opening marker is missing where the prompt wrote it
            named = opening + THOUGHT * ((opening, closing) == THOUGHT_CHANNEL)
            return before.replace(named, "", 1).strip(), rest | {"content": answer.lstrip()}
    return "", rest


def with_marked_reasoning(turn: Turn) -> Turn:
    """Appends `END_MARK` to the turn's reasoning, to test whether a template renders it."""
    if turn.get(REASONING_KEYS[0], "").strip():
        return turn | dict.fromkeys(REASONING_KEYS, turn[REASONING_KEYS[0]] + END_MARK)
    closing = next(closing for _, closing in THINKING_MARKERS if closing in turn["content"])
    before, _, answer = turn["content"].rpartition(closing)
    return turn | {"content": before + END_MARK + closing + answer}


def opens_reasoning(prompt: str) -> bool:
    return up_to_marker(prompt).endswith(tuple(opening for opening, _ in THINKING_MARKERS))


def written_reasoning(template: str, prompt: str, reasoning: str) -> str:
    """The reasoning with its markers, as the model would generate it after this prompt."""
    opening, closing = (thinking_markers_in(template) or THINKING_MARKERS)[0]
    if (opening, closing) == THOUGHT_CHANNEL:
        opening, closing = f"{opening}{THOUGHT}\n", f"\n{closing}"
    if opening != "<think>":  # Mistral's models put no white space around their markers
        return ("" if opens_reasoning(prompt) else opening) + reasoning + closing
    # A template that can turn thinking off shows what the model writes after the closing marker.
    not_thinking = chat.probe(template, [{"role": "user", "content": "Hi"}], enable_thinking=False)
    gap = re.search(rf"{closing}(\s+)\Z", not_thinking)
    start = "" if opens_reasoning(prompt) else f"{opening}\n"
    return f"{start}{reasoning}\n{closing}" + (gap[1] if gap else "\n\n")
