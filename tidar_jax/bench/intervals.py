"""95% confidence intervals for tokens per step and its differences, over prompts and seeds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.stats

RESAMPLES = 10_000
Scores = dict[str, Any]
"""The result of one evaluation, including the token and step counts of each prompt."""


def interval(
    runs: Sequence[Scores], baseline: Sequence[Scores] = (), repeats_a_run: bool = False
) -> list[float]:
    """The interval of the mean over seeds, minus the baseline's mean at the same seeds.

    All runs must have decoded the same prompts. With `repeats_a_run`, one side is a single run that
    is paired with every seed. Its variance is then assumed to equal the other side's variance over
    seeds.
    """
    if len(runs) == 1:
        resampled = _resampled(runs[0]) - (_resampled(baseline[0]) if baseline else 0)
        return np.percentile(resampled, [2.5, 97.5]).tolist()
    return _over_seeds(_by_prompt(runs) - (_by_prompt(baseline) if baseline else 0), repeats_a_run)


def _resampled(scores: Scores) -> np.ndarray:
    """A bootstrap over prompts. The fixed seed gives every run the same resamples, so that in a
    difference the noise of easy and hard prompts cancels."""
    tokens, steps = np.array(scores["tokens_by_prompt"]), np.array(scores["steps_by_prompt"])
    picks = np.random.default_rng(0).integers(len(steps), size=(RESAMPLES, len(steps)))
    return tokens[picks].sum(1).clip(1) / steps[picks].sum(1).clip(1)


def _by_prompt(runs: Sequence[Scores]) -> np.ndarray:
    """Linearises each run's ratio of sums (the delta method), so that it is the mean of one value
    per prompt. The shape is `[seeds, prompts]`."""
    tokens, steps = (np.array([run[f"{k}_by_prompt"] for run in runs]) for k in ("tokens", "steps"))
    ratio = tokens.sum(1, keepdims=True) / steps.sum(1, keepdims=True)
    return ratio + (tokens - ratio * steps) / steps.mean(1, keepdims=True)


def _over_seeds(values: np.ndarray, repeats_a_run: bool) -> list[float]:
    """A Student's t interval over the seeds' means, since a bootstrap of a few seeds is too narrow.

    It is widened by the variance from the choice of prompts, which is common to all seeds and so
    does not show in their spread.
    """
    (seeds, prompts), mean = values.shape, values.mean()
    by_seed, by_prompt = values.mean(1), values.mean(0)
    squared = scipy.stats.t.ppf(0.975, seeds - 1) ** 2 * by_seed.var(ddof=1)
    squared *= 1 / seeds + repeats_a_run
    if prompts > 1:
        residuals = values - by_seed[:, None] - by_prompt + mean
        noise = np.square(residuals).sum() / ((seeds - 1) * (prompts - 1))
        shared = max(by_prompt.var(ddof=1) - noise / seeds, 0)
        squared += scipy.stats.t.ppf(0.975, prompts - 1) ** 2 * shared / prompts
    return [float(mean - squared**0.5), float(mean + squared**0.5)]
