"""A whole conversation as text, with the places of the assistant's turns, for training on those.

Templates rewrite turns: they trim them, drop the reasoning of all but the last, or move the tools
to the last question. So the template itself shows each place, by a mark at the end of a turn.
"""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from tidar_jax.errors import UsageError
from tidar_jax.text import chat, conversation
from tidar_jax.text.chat import END_MARK, Messages
from tidar_jax.text.conversation import Turn


def transcript(
    template: str,
    messages: Messages,
    variables: Mapping[str, Any],
    offered: list[dict[str, Any]] | None = None,
) -> tuple[str, list[tuple[int, int]]]:
    """Also returns, for each of the assistant's turns that counts, where it begins and a place in
    the token that closes it."""
    turns, variables = conversation.for_template(
        template, messages, variables, offered, any_form=True
    )
    render = functools.partial(chat.render, template, variables=variables)
    text, replies = render(turns, ask=False), []
    for index, turn in enumerate(turns):
        unusual = turn["role"] not in chat.ROLES
        if unusual and END_MARK not in render(_marked(turns, index), ask=False):
            raise UsageError(f"the chat template leaves out turns of the role {turn['role']!r}")
        if chat.role_of(turn) != "assistant" or not index:
            continue
        if not turn.get("weight", 1):
            continue
        prompt = render(turns[:index])
        first = _shared(prompt, text)
        if first < len(prompt):
            first = max(first, _past_turn(render, text, turns, index - 1, ask=True))
        if turn.get("tool_calls"):
            closing = _past_turn(render, text, turns, index, ask=False) - 1
        elif (closing := render(_marked(turns, index), ask=False).find(END_MARK)) >= 0:
            closing = len(text) - len(text[closing:].lstrip())
        if closing < 0:
            raise UsageError("the chat template leaves out one of the assistant's turns")
        replies.append((first, closing))
    return text, replies


def _past_turn(
    render: Callable[..., str], text: str, turns: list[Turn], index: int, ask: bool
) -> int:
    """Where the conversation would end if this turn were its last; 0 if the turn is not shown."""
    marked = _marked(turns, index)
    if (at := render(marked, ask=False).find(END_MARK)) < 0:
        return 0
    rest = render(marked[: index + 1], ask=ask).partition(END_MARK)[2].replace(END_MARK, "")
    at = len(text) - len(text[at:].lstrip())  # the mark came before the turn's last white space
    return at + _shared(rest.lstrip() if ask else rest.strip(), text[at:])


def _marked(turns: list[Turn], index: int) -> list[Turn]:
    """With a mark after a turn's text or, if it calls tools, after the last one's name."""
    turn = turns[index]
    if turn.get("tool_calls"):
        *others, last = turn["tool_calls"]
        function = last["function"] | {"name": last["function"]["name"] + END_MARK}
        turn = turn | {"tool_calls": [*others, last | {"function": function}]}
    else:
        turn = turn | {"content": turn["content"].rstrip() + END_MARK}
    return [*turns[:index], turn, *turns[index + 1 :]]


def _shared(one: str, other: str) -> int:
    """The length of their common start."""
    return len(one if other.startswith(one) else os.path.commonprefix([one, other]))  # noqa: RUF071
