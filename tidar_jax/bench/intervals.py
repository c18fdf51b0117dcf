"""95% intervals for tokens per step, and for a difference in it, over prompts and over seeds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.stats

RESAMPLES = 10_000
Scores = dict[str, Any]
"""An evaluation, with each prompt's counts."""


def interval(
    own: Sequence[Scores], baseline: Sequence[Scores] = (), repeats_a_run: bool = False
) -> list[float]:
    """Of the mean over seeds, less the baseline's at the same seeds. All have the same prompts.

    With `repeats_a_run`, one side is a lone run that stands for every seed. Its own luck is then
    taken to be as large as the other side's spread.
    """
    if len(own) == 1:
        resampled = _resampled(own[0]) - (_resampled(baseline[0]) if baseline else 0)
        return np.percentile(resampled, [2.5, 97.5]).tolist()
    return _over_seeds(_by_prompt(own) - (_by_prompt(baseline) if baseline else 0), repeats_a_run)


def _resampled(scores: Scores) -> np.ndarray:
    """A bootstrap over prompts. The fixed seed gives every run the same resamples, so that in a
    difference the noise of easy and hard prompts cancels."""
    tokens, steps = np.array(scores["tokens_by_prompt"]), np.array(scores["steps_by_prompt"])
    picks = np.random.default_rng(0).integers(len(steps), size=(RESAMPLES, len(steps)))
    return tokens[picks].sum(1).clip(1) / steps[picks].sum(1).clip(1)


def _by_prompt(runs: Sequence[Scores]) -> np.ndarray:
    """`[seeds, prompts]`: each run's ratio of sums as a mean over prompts, by the delta method."""
    tokens, steps = (np.array([run[f"{k}_by_prompt"] for run in runs]) for k in ("tokens", "steps"))
    ratio = tokens.sum(1, keepdims=True) / steps.sum(1, keepdims=True)
    return ratio + (tokens - ratio * steps) / steps.mean(1, keepdims=True)


def _over_seeds(values: np.ndarray, repeats_a_run: bool) -> list[float]:
    """Student's t over the seeds' means, since a bootstrap of a few seeds is far too narrow. It is
    widened by what the prompts do to every seed alike, which that spread cannot show."""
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
