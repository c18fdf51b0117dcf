"""Compares a new drafter with the baseline on held-out prompts, and times it against AR."""

import contextlib
import math
import time
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

from tidar_jax.engine.decode import decode, stream
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.planning.plans import UNTRAINED
from tidar_jax.engine.reply import Completion
from tidar_jax.engine.timing import once_compiled
from tidar_jax.errors import UsageError

MIN_PROMPTS = 8
"""A comparison or speed test uses at least this many prompts. It is also the batch size."""
REPLY_LEN, SHORTEST_REPLY = 64, 16
"""A speed test that is short of time shortens its replies, down to `SHORTEST_REPLY` tokens."""
GAIN_OVER_LOOKUP = 0.05
"""A drafter makes each step longer, so it must beat prompt lookup alone by this fraction."""
UNAIDED: dict[str, Any] = {"reuse_cache": False}
"""Prompts are decoded more than once, and the suffix index would draft from the earlier replies."""


class Measurement(NamedTuple):
    """The tokens and steps that a drafter took to decode some prompts."""

    prompts: list[list[int]]
    tokens: list[int]
    """Each reply's length, without the one token that the prefill produces."""
    steps: list[int]
    seconds_by_batch: list[float]

    @property
    def tokens_per_step(self) -> float:
        return sum(self.tokens) / max(sum(self.steps), 1)


class Comparison(NamedTuple):
    prompts: int
    before: float
    after: float
    """`before` and `after` are in tokens per step."""
    low: float
    high: float
    """The 95% interval of the gain."""
    needed: float = 0.0
    """The interval must lie above this gain for the new drafter to count as better."""

    @property
    def is_better(self) -> bool:
        return self.low > self.needed

    @property
    def is_worse(self) -> bool:
        return self.high < 0


class SpeedTest(NamedTuple):
    prompts: int
    identical: int
    tokens_per_step: float
    ar_speed: float
    speed: float
    """Both speeds are in tokens per second, and exclude the prefill."""


def measure_baseline(
    model: Model, candidates: Iterator[list[int]], max_prompts: int, draft_len: int, deadline: float
) -> Measurement:
    """Measures as many prompts as time allows. A prompt with an empty reply says nothing about
    drafting, and is skipped."""
    measured, began = Measurement([], [], [], []), time.monotonic()
    while batch := list(islice(candidates, min(MIN_PROMPTS, max_prompts - len(measured.prompts)))):
        part = measure(model, batch, draft_len)
        measured.seconds_by_batch.extend(part.seconds_by_batch)
        for prompt, tokens, steps in zip(batch, part.tokens, part.steps, strict=True):
            if steps:
                measured.prompts.append(prompt)
                measured.tokens.append(tokens)
                measured.steps.append(steps)
        if len(measured.prompts) >= MIN_PROMPTS and _is_out_of_time(measured, began, deadline):
            break
        began = time.monotonic()
    if len(measured.prompts) < MIN_PROMPTS:
        raise UsageError(
            f"evaluation takes {MIN_PROMPTS} new prompts that the model replies to, and "
            f"there are only {len(measured.prompts)}; give more with --prompts"
        )
    return measured


def measure(
    model: Model, prompts: list[list[int]], draft_len: int, deadline: float = math.inf
) -> Measurement:
    """Decodes greedily, in the layout that the model is served in. K is fixed, so the result does
    not depend on timing. The first batch always runs, and further batches run as time allows."""
    measured = Measurement([], [], [], [])
    for first in range(0, len(prompts), MIN_PROMPTS):
        began, batch = time.monotonic(), prompts[first : first + MIN_PROMPTS]
        with _without_advice_to_teach():
            replies = decode(model, batch, max_new_tokens=REPLY_LEN, draft_len=draft_len, **UNAIDED)
        measured.prompts.extend(batch)
        measured.tokens.extend(len(reply.token_ids) - 1 for reply in replies)
        measured.steps.extend(reply.steps for reply in replies)
        measured.seconds_by_batch.append(time.monotonic() - began)
        if _is_out_of_time(measured, began, deadline):
            break
    return measured


def _is_out_of_time(measured: Measurement, batch_began: float, deadline: float) -> bool:
    """The first batch also compiles, so its time says little about the next one's."""
    is_first = len(measured.seconds_by_batch) == 1
    return time.monotonic() > deadline if is_first else not _fits_again(batch_began, deadline)


def compare(baseline: Measurement, new: Measurement, is_lookup: bool = False) -> Comparison:
    """Uses a paired t interval, so that differences between easy and hard prompts cancel. The
    baseline may have been measured on more prompts than the new drafter."""
    count = len(new.steps)
    baseline = baseline._replace(tokens=baseline.tokens[:count], steps=baseline.steps[:count])
    gains = _by_prompt(new) - _by_prompt(baseline)
    margin = float(scipy.stats.t.ppf(0.975, len(gains) - 1) * scipy.stats.sem(gains))
    before, after = baseline.tokens_per_step, new.tokens_per_step
    gain, needed = after - before, GAIN_OVER_LOOKUP * before if is_lookup else 0.0
    return Comparison(len(gains), before, after, gain - margin, gain + margin, needed)


def _by_prompt(measured: Measurement) -> np.ndarray:
    """Tokens per step is a ratio of sums. The delta method turns it into one value per prompt,
    whose mean equals that ratio and has the same variance."""
    tokens, steps = np.array(measured.tokens), np.array(measured.steps)
    return measured.tokens_per_step + (tokens - measured.tokens_per_step * steps) / steps.mean()


def speed_test(model: Model, prompts: list[list[int]], deadline: float) -> SpeedTest:
    """Decodes one prompt at a time, first with AR and then with drafts, until the deadline."""
    seconds, tokens = {"ar": 0.0, "tidar": 0.0}, {"ar": 0, "tidar": 0}
    count = identical = steps = 0
    reply_len = 2 * SHORTEST_REPLY
    with _without_advice_to_teach():
        for mode in seconds:  # compiles
            list(stream(model, prompts[0], mode=mode, max_new_tokens=6, **UNAIDED))
        for prompt in prompts:
            began, replies = time.monotonic(), []
            for mode in seconds:
                reply, decoded, took = once_compiled(_timed, model, prompt, mode, reply_len)
                seconds[mode] += took
                tokens[mode] += decoded
                replies.append(reply)
            count, steps = count + 1, steps + replies[1].steps
            identical += replies[0].token_ids == replies[1].token_ids
            if count < MIN_PROMPTS:
                now = time.monotonic()
                fitting = reply_len * (deadline - now) / (MIN_PROMPTS - count) / (now - began)
                reply_len = int(np.clip(fitting, SHORTEST_REPLY, REPLY_LEN))
            elif not _fits_again(began, deadline):
                break
    speeds = (tokens[mode] / seconds[mode] for mode in seconds)
    return SpeedTest(count, identical, tokens["tidar"] / steps if steps else 1.0, *speeds)


def _timed(
    model: Model, prompt: list[int], mode: str, reply_len: int
) -> tuple[Completion, int, float]:
    """Returns the reply, and the tokens and the seconds that followed its first chunk."""
    chunks = stream(model, prompt, mode=mode, max_new_tokens=reply_len, **UNAIDED)
    first, start = next(chunks), time.perf_counter()
    reply = [first, *chunks][-1].completion
    assert reply
    return reply, len(reply.token_ids) - len(first.token_ids), time.perf_counter() - start


@contextlib.contextmanager
def _without_advice_to_teach() -> Iterator[None]:
    """Hides the engine's warning that a model without a drafter was asked to draft."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", UNTRAINED)
        yield


def _fits_again(began: float, deadline: float) -> bool:
    now = time.monotonic()
    return now + (now - began) <= deadline
