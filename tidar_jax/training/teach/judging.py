"""A lesson's last part, on held-out prompts: which drafter is the better, and a race with AR."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from tidar_jax.checkpoints.stored import StoredDrafter
from tidar_jax.engine.decode import decode, stream
from tidar_jax.engine.model import Model

REPLY_LEN, PROMPTS_AT_ONCE = 64, 8


class Race(NamedTuple):
    prompts: int
    identical: int
    tokens_per_step: float
    ar_speed: float
    speed: float
    """In tokens a second, without the prefill."""


def compare(
    drafters: list[StoredDrafter],
    placed: Callable[[StoredDrafter], Model],
    prompts: list[list[int]],
    seconds_each: float,
) -> list[float]:
    """Each one's tokens per step, on the prompts that the first gets through in its time."""
    scores, deadline = [], time.monotonic() + seconds_each
    for drafter in drafters:
        score, count = _in_a_chain(placed(drafter), prompts, deadline)
        prompts, deadline = prompts[:count], math.inf
        scores.append(score)
    return scores


def race(model: Model, prompts: list[list[int]], deadline: float) -> Race:
    """One prompt at a time, each with AR and then with drafts, until the deadline or for one."""
    seconds, tokens = {"ar": 0.0, "tidar": 0.0}, {"ar": 0, "tidar": 0}
    count = identical = steps = 0
    for mode in seconds:  # compiles
        list(stream(model, prompts[0], mode=mode, max_new_tokens=6))
    for prompt in prompts:
        began, replies = time.monotonic(), []
        for mode in seconds:
            chunks = stream(model, prompt, mode=mode, max_new_tokens=REPLY_LEN)
            first, start = next(chunks), time.perf_counter()
            reply = [first, *chunks][-1].completion
            assert reply
            seconds[mode] += time.perf_counter() - start
            tokens[mode] += len(reply.token_ids) - len(first.token_ids)
            replies.append(reply)
        count, steps = count + 1, steps + replies[1].steps
        identical += replies[0].token_ids == replies[1].token_ids
        if not _fits_again(began, deadline):
            break
    speeds = (tokens[mode] / seconds[mode] for mode in seconds)
    return Race(count, identical, tokens["tidar"] / steps if steps else 1.0, *speeds)


def _in_a_chain(model: Model, prompts: list[list[int]], deadline: float) -> tuple[float, int]:
    """Tokens per step at its trained length, so that no timing picks the plan; and how many of the
    prompts that is for."""
    chain = {"layout": "linear", "draft_len": max(model.params.drafting.draft_len, 2)}
    replies = []
    for first in range(0, len(prompts), PROMPTS_AT_ONCE):
        began, some = time.monotonic(), prompts[first : first + PROMPTS_AT_ONCE]
        replies += decode(model, some, max_new_tokens=REPLY_LEN, **chain)
        if not _fits_again(began, deadline):
            break
    tokens, steps = sum(len(r.token_ids) - 1 for r in replies), sum(r.steps for r in replies)
    return tokens / steps if steps else 1.0, len(replies)


def _fits_again(began: float, deadline: float) -> bool:
    now = time.monotonic()
    return now + (now - began) <= deadline
