"""Shortens a chat that is too long, by dropping its oldest turns."""

import bisect
from collections.abc import Callable

from tidar_jax.text.chat import SYSTEM_ROLES, Turn


def shortened(turns: list[Turn], fits: Callable[[list[Turn]], bool]) -> list[Turn]:
    """The longest end of the chat that fits, or else the shortest that makes sense.

    System turns stay. So does the user's turn that the remaining ones answer, and a tool's result
    is never parted from its call.
    """

    def from_turn(start: int) -> list[Turn]:
        questions = [at for at in range(start + 1) if turns[at]["role"] == "user"][-1:]
        return [
            turn
            for at, turn in enumerate(turns)
            if at >= start or at in questions or turn["role"] in SYSTEM_ROLES
        ]

    starts = [at for at, turn in enumerate(turns) if turn["role"] in ("user", "assistant")] or [0]
    first = bisect.bisect_left(starts, True, hi=len(starts) - 1, key=lambda at: fits(from_turn(at)))
    return from_turn(starts[first])
