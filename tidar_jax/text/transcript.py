"""Renders a conversation for training, and locates the assistant's turns in the text.

Templates rewrite turns: they trim them, drop the reasoning of all but the last, or move the tools
to the last question. Each turn is therefore located by rendering it with a sentinel at its end.

If the template drops a reply's reasoning, that reply is scored in a shorter text that ends with it:

    user: A  assistant: [<think>why</think>B]
    user: A  assistant: B  user: C  assistant: [<think>why</think>D]
"""

import functools
import os
from collections.abc import Callable

from tidar_jax.errors import UsageError
from tidar_jax.text import chat, conversation
from tidar_jax.text.chat import END_MARK, Chat, Rendered, Turn
from tidar_jax.text.reasoning import (
    opens_reasoning,
    split_reasoning,
    with_marked_reasoning,
    written_reasoning,
)

Render = Callable[..., str]


def transcripts(template: str, given: Chat) -> list[Rendered]:
    """Returns one text for most chats. Each scored reply is scored in exactly one of the texts."""
    if any(split_reasoning(turn)[0] for turn in given.turns if turn["role"] == "assistant"):
        given = given._replace(variables={"enable_thinking": True, **given.variables})
    turns, variables = conversation.for_template(
        template, given, generation_prompt=False, any_form=True
    )
    render = functools.partial(chat.render, template, variables=variables)
    for index, turn in enumerate(turns):
        is_unusual = turn["role"] not in chat.ROLES
        if is_unusual and END_MARK not in render(_marked(turns, index), generation_prompt=False):
            raise UsageError(f"the chat template leaves out turns of the role {turn['role']!r}")

    texts: list[Rendered] = []
    pending = [index for index, turn in enumerate(turns) if index and is_scored(turn)]
    while pending:  # from the last reply to the first
        shown = turns[: pending[-1] + 1] if texts else turns
        text, replies = render(shown, generation_prompt=False), list[tuple[int, int]]()
        while pending and _shows_reasoning(render, text, shown, pending[-1]):
            replies.insert(0, _reply_offsets(render, text, shown, pending.pop()))
        if replies:
            texts.insert(0, Rendered(text, replies))
        elif len(shown) > pending[-1] + 1:  # the turns after the last reply hide its reasoning
            turns = turns[: pending[-1] + 1]
        else:
            texts.insert(0, _with_reasoning_written(template, render, shown))
            pending.pop()
    return texts or [Rendered(render(turns, generation_prompt=False))]


def is_scored(turn: Turn) -> bool:
    return turn["role"] == "assistant" and bool(turn.get("weight", 1))


def _shows_reasoning(render: Render, text: str, turns: list[Turn], index: int) -> bool:
    """Whether the text has this turn's reasoning, if any, where the model would write it."""
    if not split_reasoning(turns[index])[0]:
        return True
    marked = [*turns[:index], with_marked_reasoning(turns[index]), *turns[index + 1 :]]
    if END_MARK not in render(marked, generation_prompt=False):
        return False
    prompt = render(turns[:index])
    return text.startswith(prompt) or not opens_reasoning(prompt)


def _with_reasoning_written(template: str, render: Render, turns: list[Turn]) -> Rendered:
    """Inserts the last turn's reasoning, for a template that never renders it.

    The text is the prompt as in decoding, then the reasoning, then the rest of the turn as the
    template renders it.
    """
    *earlier, last = turns
    reasoning, answer = split_reasoning(last)
    text, prompt = render([*earlier, answer], generation_prompt=False), render(earlier)
    _, closing = _reply_offsets(render, text, [*earlier, answer], len(earlier))
    before_answer = render(
        [*earlier, {"role": "assistant", "content": END_MARK}], generation_prompt=False
    )
    start = _common_prefix_len(before_answer.partition(END_MARK)[0], text)
    head = prompt + written_reasoning(template, prompt, reasoning)
    return Rendered(head + text[start:], [(len(prompt), len(head) + closing - start)])


def _reply_offsets(render: Render, text: str, turns: list[Turn], index: int) -> tuple[int, int]:
    """The offset of this turn's start, and an offset inside the token that closes it."""
    prompt = render(turns[:index])
    if (first := _common_prefix_len(prompt, text)) < len(prompt):
        first = max(first, _end_of_turn(render, text, turns, index - 1, generation_prompt=True))
    if turns[index].get("tool_calls"):
        closing = _end_of_turn(render, text, turns, index, generation_prompt=False) - 1
    elif (closing := render(_marked(turns, index), generation_prompt=False).find(END_MARK)) >= 0:
        closing = len(text) - len(text[closing:].lstrip())
    if closing < 0:
        raise UsageError("the chat template leaves out one of the assistant's turns")
    return first, closing


def _end_of_turn(
    render: Render, text: str, turns: list[Turn], index: int, generation_prompt: bool
) -> int:
    """Where the conversation would end if this turn were its last; 0 if the turn is not shown."""
    marked = _marked(turns, index)
    if (at := render(marked, generation_prompt=False).find(END_MARK)) < 0:
        return 0
    rest = (
        render(marked[: index + 1], generation_prompt=generation_prompt)
        .partition(END_MARK)[2]
        .replace(END_MARK, "")
    )
    # The sentinel preceded the turn's trailing white space.
    at = len(text) - len(text[at:].lstrip())
    return at + _common_prefix_len(rest.lstrip() if generation_prompt else rest.strip(), text[at:])


def _marked(turns: list[Turn], index: int) -> list[Turn]:
    """Appends `END_MARK` to a turn's text or, if it calls tools, to the last call's name."""
    turn = turns[index]
    if turn.get("tool_calls"):
        *others, last = turn["tool_calls"]
        function = last["function"] | {"name": last["function"]["name"] + END_MARK}
        turn = turn | {"tool_calls": [*others, last | {"function": function}]}
    else:
        turn = turn | {"content": turn["content"].rstrip() + END_MARK}
    return [*turns[:index], turn, *turns[index + 1 :]]


def _common_prefix_len(one: str, other: str) -> int:
    """The length of the common prefix."""
    return len(one if other.startswith(one) else os.path.commonprefix([one, other]))  # noqa: RUF071
