"""Compares runs: their curves, their acceptance, and tokens per step with paired intervals."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tidar_jax import files
from tidar_jax.errors import UsageError
from tidar_jax.training import evaluation
from tidar_jax.training.run_folder import CONFIG, EVALUATION, METRICS
from tidar_jax.training.sweep import runs_in

log = logging.getLogger(__name__)
RESAMPLES = 10_000


class Run(NamedTuple):
    name: str
    metrics: list[dict[str, Any]]
    evaluation: dict[str, Any]


def read_runs(places: Sequence[Path], baseline: str | None = None) -> list[Run]:
    """The runs in these runs, sweeps and files of `tidar eval --json`. The baseline comes first."""
    paths = []
    for place in places:
        inside = runs_in(place)
        if inside == [place] and not (place.is_file() or (place / CONFIG).exists()):
            raise UsageError(f"{place} holds neither a run nor a sweep")
        paths += [path.resolve() for path in inside]
    common = os.path.commonpath([path.parent for path in paths])
    runs = []
    for path in dict.fromkeys(paths):
        name, alone = str(path.relative_to(common)), path.is_file()
        scores = files.read_json(path if alone else path / EVALUATION, optional=True)
        if scores or alone:
            files.check_version(scores.get("format_version"), evaluation.FORMAT_VERSION, path)
        if (metrics := files.read_log(path / METRICS)) or alone:
            runs.append(Run(name.removesuffix(".json"), metrics, scores))
        else:
            log.warning("%s has logged no step, and is left out", path)
    if not runs:
        raise UsageError("no run has logged a step yet")
    if baseline and baseline not in (names := [run.name for run in runs]):
        raise UsageError(f"--baseline {baseline} is none of {', '.join(names)}")
    return sorted(runs, key=lambda run: run.name != baseline)


def compare(runs: list[Run]) -> list[dict[str, Any]]:
    """A row for each run, from its latest evaluation.

    The intervals are 95% bootstrap intervals over prompts. A difference resamples the same prompts
    for both runs, so that the noise of easy and hard prompts cancels.
    """
    rows, baseline = [], runs[0].evaluation
    for run in runs:
        scores = run.evaluation
        last = run.metrics[-1] if run.metrics else {}
        row = {"run": run.name, "step": (last | scores).get("step")}
        row |= {name: scores.get(name) for name in ("ar_loss", "repetition", "tokens_per_step")}
        row |= {"interval": None, "over_baseline": None, "paired_interval": None}
        if "tokens_per_step" not in scores:
            log.warning("%s has decoded nothing; run tidar eval --json RUN/eval.json", run.name)
        else:
            row["interval"] = _interval(_resampled(scores))
            if all(
                scores[key] == baseline.get(key) for key in ("prompts_digest", "max_new_tokens")
            ):
                row["over_baseline"] = scores["tokens_per_step"] - baseline["tokens_per_step"]
                row["paired_interval"] = _interval(_resampled(scores) - _resampled(baseline))
            elif "tokens_per_step" in baseline:
                log.warning("%s and the baseline did not decode the same prompts", run.name)
        rows.append(row)
    return rows


def _resampled(scores: dict[str, Any]) -> np.ndarray:
    """Tokens per step on each resample. The fixed seed gives every run the same resamples."""
    tokens, steps = np.array(scores["tokens_by_prompt"]), np.array(scores["steps_by_prompt"])
    picks = np.random.default_rng(0).integers(len(steps), size=(RESAMPLES, len(steps)))
    return tokens[picks].sum(1).clip(1) / steps[picks].sum(1).clip(1)


def _interval(samples: np.ndarray) -> list[float]:
    return np.percentile(samples, [2.5, 97.5]).tolist()
