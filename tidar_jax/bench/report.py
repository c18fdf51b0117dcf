"""Compares training runs.

Runs that differ only in their seed form one setting, and settings are compared seed by seed.
"""

import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tidar_jax import buckets, files
from tidar_jax.bench.intervals import interval
from tidar_jax.errors import UsageError
from tidar_jax.training.evaluation.results import read_evaluation
from tidar_jax.training.run_folder import origin
from tidar_jax.training.run_folder.folder import CONFIG, EVALUATION, METRICS
from tidar_jax.training.sweeps.sweep import runs_in

log = logging.getLogger(__name__)
SCORES = ("ar_loss", "repetition", "tokens_per_step")
SAME_PROMPTS = ("prompts_digest", "max_new_tokens")
SAME_EVALUATION = (*SAME_PROMPTS, "layout", "draft_len", "temperature", "step")


class Run(NamedTuple):
    name: str
    metrics: list[dict[str, Any]]
    evaluation: dict[str, Any]
    seed: int | None = None
    setting: str | None = None
    """A digest of the run's config without the seed, or None if it is unknown."""


class Setting(NamedTuple):
    name: str
    runs: list[Run]
    """One run per seed."""


def read_runs(places: Sequence[Path], baseline: str | None = None) -> list[Run]:
    """Reads run folders, sweep folders and `tidar eval --json` files, the baseline's runs first."""
    paths = []
    for place in map(buckets.fetched, places):
        inside = runs_in(place)
        if inside == [place] and not (place.is_file() or (place / CONFIG).exists()):
            raise UsageError(f"{buckets.display_path(place)} holds neither a run nor a sweep")
        paths += [path.resolve() for path in inside]
    common = os.path.commonpath([path.parent for path in paths])
    runs = []
    for path in dict.fromkeys(paths):
        name, is_file = str(path.relative_to(common)), path.is_file()
        evaluation = path if is_file else path / EVALUATION
        scores = read_evaluation(evaluation) if evaluation.exists() else {}
        if (metrics := files.read_log(path / METRICS)) or is_file:
            made_by = scores.get("origin", {}) if is_file else origin.setting_of(path)
            seed, setting = made_by.get("seed"), made_by.get("setting")
            runs.append(Run(name.removesuffix(".json"), metrics, scores, seed, setting))
        else:
            log.warning("%s has logged no step, and is left out", buckets.display_path(path))
    if not runs:
        raise UsageError("no run has logged a step yet")
    names = [[group.name, *(run.name for run in group.runs)] for group in settings_of(runs)]
    if baseline and not (names := [group for group in names if baseline in group]):
        raise UsageError(f"--baseline {baseline} is not one of {', '.join(r.name for r in runs)}")
    return sorted(runs, key=lambda run: run.name not in names[0])


def settings_of(runs: list[Run]) -> list[Setting]:
    """Groups runs by setting. Runs that were evaluated differently, or share a seed, stay apart."""
    groups: dict[Any, list[Run]] = {}
    seen: Counter[Any] = Counter()
    for run in runs:
        key = (run.setting or run.name, *map(run.evaluation.get, SAME_EVALUATION))
        seen[key, run.seed] += 1
        groups.setdefault((key, seen[key, run.seed]), []).append(run)
    names = [_common_name(group) for group in groups.values()]
    return [
        Setting(name if names.count(name) == 1 else group[0].name, group)
        for name, group in zip(names, groups.values(), strict=True)
    ]


def compare(runs: list[Run]) -> list[dict[str, Any]]:
    """A row for each setting, with the means of its runs' latest evaluations."""
    rows, settings = [], settings_of(runs)
    for setting in settings:
        first, scores = setting.runs[0], [run.evaluation for run in setting.runs]
        _warn_of_other_origins(setting)
        last = first.metrics[-1] if first.metrics else {}
        row = {"run": setting.name, "seeds": len(scores), "step": (last | scores[0]).get("step")}
        row["decoding"] = decoding_of(setting)
        row |= {name: _mean([score.get(name) for score in scores]) for name in SCORES}
        row |= dict.fromkeys(("interval", "over_baseline", "paired_interval", "intervals_cover"))
        if "tokens_per_step" not in first.evaluation:
            log.warning("%s has decoded nothing; run tidar eval --json RUN/eval.json", setting.name)
        else:
            row["interval"], seeds, single_run = interval(scores), len(scores), False
            if pairs := _pairs(setting, settings[0]):
                ours, baseline = [a.evaluation for a, _ in pairs], [b.evaluation for _, b in pairs]
                means = [np.mean([e["tokens_per_step"] for e in each]) for each in (ours, baseline)]
                row["over_baseline"] = float(means[0] - means[1])
                single_run = len(pairs) > min(len(setting.runs), len(settings[0].runs))
                row["paired_interval"], seeds = interval(ours, baseline, single_run), len(pairs)
            cover = "prompts and seeds" if seeds > 1 else "prompts only: one seed"
            row["intervals_cover"] = f"{cover}: one side has one seed" if single_run else cover
        rows.append(row)
    return rows


def decoding_of(setting: Setting) -> str | None:
    """A short description of how the setting was decoded, or None if it was not."""
    evaluation = setting.runs[0].evaluation
    if "tokens_per_step" not in evaluation:
        return None
    sampled = f", T={temperature:g}" if (temperature := evaluation.get("temperature")) else ""
    return f"{evaluation['layout']}, K={evaluation['draft_len']}{sampled}"


def by_seed(settings: list[Setting]) -> list[dict[str, Any]]:
    """Each run's individual scores, and the record of what produced it."""
    return [
        {"setting": setting.name, "run": run.name, "seed": run.seed}
        | {name: run.evaluation.get(name) for name in (*SCORES, "origin")}
        for setting in settings
        for run in setting.runs
    ]


def paired(setting: Setting, baseline: Setting) -> list[tuple[Run, Run]]:
    """Pairs runs by seed. One with an unknown seed, such as a published model, pairs with all."""
    return [
        (run, other)
        for run in setting.runs
        for other in baseline.runs
        if run.seed == other.seed or None in (run.seed, other.seed)
    ]


def _pairs(setting: Setting, baseline: Setting) -> list[tuple[Run, Run]]:
    """The pairs of runs that can be compared. Logs a warning about any others."""
    evaluation, other = setting.runs[0].evaluation, baseline.runs[0].evaluation
    if any(evaluation[key] != other.get(key) for key in SAME_PROMPTS):
        if "tokens_per_step" in other:
            log.warning("%s and the baseline did not decode the same prompts", setting.name)
        return []
    if (decoding := decoding_of(setting)) != decoding_of(baseline):
        notice = "%s was decoded as %s and the baseline as %s, which is part of their difference"
        log.warning(notice, setting.name, f"({decoding})", f"({decoding_of(baseline)})")
    pairs = paired(setting, baseline)
    for run in setting.runs:
        if not any(run is matched for matched, _ in pairs):
            log.warning("The baseline has no run at the seed of %s, to compare it with", run.name)
    return pairs


def _warn_of_other_origins(setting: Setting) -> None:
    """Warns if the seeds of a setting used different data or pretrained models.

    Equal configs can name files whose contents changed. A drafter's data is not compared, because
    it depends on the seed.
    """
    origins = [record for run in setting.runs if (record := run.evaluation.get("origin"))]
    facts = {
        str([record["model"]["fingerprint"], _is_joint(record["drafter"]) and record["data"]])
        for record in origins
        if "documents" not in setting.runs[0].evaluation
    }
    if len(facts) > 1:
        log.warning(
            "The seeds of %s used different data or different pretrained models", setting.name
        )


def _is_joint(drafter: dict[str, Any]) -> bool:
    return drafter.get("joint", not drafter["shift"])  # the key is omitted when `shift` implies it


def _common_name(runs: list[Run]) -> str:
    """The name that a setting's runs share, without `seed=N` or the per-seed parent folder."""
    if len(runs) == 1:
        return runs[0].name
    names = {re.sub(r"(^|,)seed=\d+", "", Path(run.name).name).strip(",") for run in runs}
    return (names.pop() if len(names) == 1 else "") or runs[0].name


def _mean(values: list[Any]) -> float | None:
    return None if None in values else float(np.mean(values))
