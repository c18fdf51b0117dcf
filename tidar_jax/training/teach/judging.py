"""On held-out prompts: whether a new drafter beats what the model had, and a race with AR."""

import contextlib
import math
import time
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import scipy.stats

from tidar_jax.engine.decode import decode, stream
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.planning.plans import UNTRAINED
from tidar_jax.errors import UsageError

LEAST_PROMPTS = 8
"""A comparison and a race have at least this many, whatever the time. It is also a batch."""
REPLY_LEN, SHORTEST_REPLY = 64, 16
"""In a race that is short of time, replies are cut down as far as the second."""
GAIN_OVER_LOOKUP = 0.05
"""A drafter makes each step longer, so it must beat prompt lookup alone by this share."""


class Measured(NamedTuple):
    """How a drafter did on some prompts."""

    prompts: list[list[int]]
    tokens: list[int]
    """For each prompt, less the one token that its prefill gives."""
    steps: list[int]
    seconds_by_batch: list[float]

    @property
    def tokens_per_step(self) -> float:
        return sum(self.tokens) / max(sum(self.steps), 1)


class Comparison(NamedTuple):
    prompts: int
    before: float
    after: float
    """In tokens per step."""
    low: float
    high: float
    """The 95% interval of the gain."""
    needed: float = 0.0
    """The gain that it takes to be better."""

    @property
    def is_better(self) -> bool:
        return self.low > self.needed

    @property
    def is_worse(self) -> bool:
        return self.high < 0


class Race(NamedTuple):
    prompts: int
    identical: int
    tokens_per_step: float
    ar_speed: float
    speed: float
    """In tokens a second, without the prefill."""


def measure_baseline(
    model: Model, candidates: Iterator[list[int]], most: int, draft_len: int, deadline: float
) -> Measured:
    """On as many prompts as time allows. One whose reply ends at once says nothing about drafting,
    and is passed over."""
    measured, began = Measured([], [], [], []), time.monotonic()
    while batch := list(islice(candidates, min(LEAST_PROMPTS, most - len(measured.prompts)))):
        part = measure(model, batch, draft_len)
        measured.seconds_by_batch.extend(part.seconds_by_batch)
        for prompt, tokens, steps in zip(batch, part.tokens, part.steps, strict=True):
            if steps:
                measured.prompts.append(prompt)
                measured.tokens.append(tokens)
                measured.steps.append(steps)
        if len(measured.prompts) >= LEAST_PROMPTS and _is_out_of_time(measured, began, deadline):
            break
        began = time.monotonic()
    if len(measured.prompts) < LEAST_PROMPTS:
        raise UsageError(
            f"judging a drafter takes {LEAST_PROMPTS} new prompts that the model replies to, and "
            f"there are only {len(measured.prompts)}; give more with --prompts"
        )
    return measured


def measure(
    model: Model, prompts: list[list[int]], draft_len: int, deadline: float = math.inf
) -> Measured:
    """Greedily, in the layout that the model is served in. K is fixed, so no timing picks the plan.
    It takes the first batch of the prompts, and as many more as time allows."""
    measured = Measured([], [], [], [])
    for first in range(0, len(prompts), LEAST_PROMPTS):
        began, batch = time.monotonic(), prompts[first : first + LEAST_PROMPTS]
        with _without_advice_to_teach():
            replies = decode(model, batch, max_new_tokens=REPLY_LEN, draft_len=draft_len)
        measured.prompts.extend(batch)
        measured.tokens.extend(len(reply.token_ids) - 1 for reply in replies)
        measured.steps.extend(reply.steps for reply in replies)
        measured.seconds_by_batch.append(time.monotonic() - began)
        if _is_out_of_time(measured, began, deadline):
            break
    return measured


def _is_out_of_time(measured: Measured, batch_began: float, deadline: float) -> bool:
    """The first batch also compiles, so its time says little about the next one's."""
    is_first = len(measured.seconds_by_batch) == 1
    return time.monotonic() > deadline if is_first else not _fits_again(batch_began, deadline)


def compare(baseline: Measured, new: Measured, is_lookup: bool = False) -> Comparison:
    """Student's t over the prompts, paired, so that the noise of easy and hard prompts cancels.
    The baseline may have had time for more of them than the new drafter."""
    count = len(new.steps)
    baseline = baseline._replace(tokens=baseline.tokens[:count], steps=baseline.steps[:count])
    gains = _by_prompt(new) - _by_prompt(baseline)
    margin = float(scipy.stats.t.ppf(0.975, len(gains) - 1) * scipy.stats.sem(gains))
    before, after = baseline.tokens_per_step, new.tokens_per_step
    gain, needed = after - before, GAIN_OVER_LOOKUP * before if is_lookup else 0.0
    return Comparison(len(gains), before, after, gain - margin, gain + margin, needed)


def _by_prompt(measured: Measured) -> np.ndarray:
    """Values whose mean is the tokens per step, a ratio of sums, and has its variance: the delta
    method."""
    tokens, steps = np.array(measured.tokens), np.array(measured.steps)
    return measured.tokens_per_step + (tokens - measured.tokens_per_step * steps) / steps.mean()


def race(model: Model, prompts: list[list[int]], deadline: float) -> Race:
    """One prompt at a time, each with AR and then with drafts, until the deadline."""
    seconds, tokens = {"ar": 0.0, "tidar": 0.0}, {"ar": 0, "tidar": 0}
    count = identical = steps = 0
    reply_len = 2 * SHORTEST_REPLY
    with _without_advice_to_teach():
        for mode in seconds:  # compiles
            list(stream(model, prompts[0], mode=mode, max_new_tokens=6))
        for prompt in prompts:
            began, replies = time.monotonic(), []
            for mode in seconds:
                chunks = stream(model, prompt, mode=mode, max_new_tokens=reply_len)
                first, start = next(chunks), time.perf_counter()
                reply = [first, *chunks][-1].completion
                assert reply
                seconds[mode] += time.perf_counter() - start
                tokens[mode] += len(reply.token_ids) - len(first.token_ids)
                replies.append(reply)
            count, steps = count + 1, steps + replies[1].steps
            identical += replies[0].token_ids == replies[1].token_ids
            if count < LEAST_PROMPTS:
                now = time.monotonic()
                fitting = reply_len * (deadline - now) / (LEAST_PROMPTS - count) / (now - began)
                reply_len = int(np.clip(fitting, SHORTEST_REPLY, REPLY_LEN))
            elif not _fits_again(began, deadline):
                break
    speeds = (tokens[mode] / seconds[mode] for mode in seconds)
    return Race(count, identical, tokens["tidar"] / steps if steps else 1.0, *speeds)


@contextlib.contextmanager
def _without_advice_to_teach() -> Iterator[None]:
    """The engine gives it when a model with no drafter is asked to draft."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", UNTRAINED)
        yield


def _fits_again(began: float, deadline: float) -> bool:
    now = time.monotonic()
    return now + (now - began) <= deadline
