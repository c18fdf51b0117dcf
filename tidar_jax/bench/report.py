"""Compares settings: runs that differ only in their seed are one, and are paired by that seed."""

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
    """A digest of its config, less the seed. None if that is not known."""


class Setting(NamedTuple):
    name: str
    runs: list[Run]
    """One for each seed."""


def read_runs(places: Sequence[Path], baseline: str | None = None) -> list[Run]:
    """The runs in these runs, sweeps and files of `tidar eval --json`. The baseline's are first."""
    paths = []
    for place in map(buckets.fetched, places):
        inside = runs_in(place)
        if inside == [place] and not (place.is_file() or (place / CONFIG).exists()):
            raise UsageError(f"{buckets.shown(place)} holds neither a run nor a sweep")
        paths += [path.resolve() for path in inside]
    common = os.path.commonpath([path.parent for path in paths])
    runs = []
    for path in dict.fromkeys(paths):
        name, alone = str(path.relative_to(common)), path.is_file()
        evaluation = path if alone else path / EVALUATION
        scores = read_evaluation(evaluation) if evaluation.exists() else {}
        if (metrics := files.read_log(path / METRICS)) or alone:
            made_by = scores.get("origin", {}) if alone else origin.setting_of(path)
            seed, setting = made_by.get("seed"), made_by.get("setting")
            runs.append(Run(name.removesuffix(".json"), metrics, scores, seed, setting))
        else:
            log.warning("%s has logged no step, and is left out", buckets.shown(path))
    if not runs:
        raise UsageError("no run has logged a step yet")
    names = [[own.name, *(run.name for run in own.runs)] for own in settings_of(runs)]
    if baseline and not (names := [own for own in names if baseline in own]):
        raise UsageError(f"--baseline {baseline} is none of {', '.join(r.name for r in runs)}")
    return sorted(runs, key=lambda run: run.name not in names[0])


def settings_of(runs: list[Run]) -> list[Setting]:
    """Runs that were evaluated otherwise stay apart, and so do two of the same seed."""
    groups: dict[Any, list[Run]] = {}
    seen: Counter[Any] = Counter()
    for run in runs:
        key = (run.setting or run.name, *map(run.evaluation.get, SAME_EVALUATION))
        seen[key, run.seed] += 1
        groups.setdefault((key, seen[key, run.seed]), []).append(run)
    names = [_common_name(own) for own in groups.values()]
    return [
        Setting(name if names.count(name) == 1 else own[0].name, own)
        for name, own in zip(names, groups.values(), strict=True)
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
        row |= {name: _mean([own.get(name) for own in scores]) for name in SCORES}
        row |= dict.fromkeys(("interval", "over_baseline", "paired_interval", "intervals_cover"))
        if "tokens_per_step" not in first.evaluation:
            log.warning("%s has decoded nothing; run tidar eval --json RUN/eval.json", setting.name)
        else:
            row["interval"], seeds, lone = interval(scores), len(scores), False
            if pairs := _pairs(setting, settings[0]):
                own, baseline = [a.evaluation for a, _ in pairs], [b.evaluation for _, b in pairs]
                means = [np.mean([e["tokens_per_step"] for e in each]) for each in (own, baseline)]
                row["over_baseline"] = float(means[0] - means[1])
                lone = len(pairs) > min(len(setting.runs), len(settings[0].runs))
                row["paired_interval"], seeds = interval(own, baseline, lone), len(pairs)
            cover = "prompts and seeds" if seeds > 1 else "prompts only: one seed"
            row["intervals_cover"] = f"{cover}: one side has one seed" if lone else cover
        rows.append(row)
    return rows


def decoding_of(setting: Setting) -> str | None:
    """How its tokens per step were measured, in a few words. None if they were not."""
    evaluation = setting.runs[0].evaluation
    if "tokens_per_step" not in evaluation:
        return None
    sampled = f", T={temperature:g}" if (temperature := evaluation.get("temperature")) else ""
    return f"{evaluation['layout']}, K={evaluation['draft_len']}{sampled}"


def by_seed(settings: list[Setting]) -> list[dict[str, Any]]:
    """Each run's own scores, and what made it."""
    return [
        {"setting": setting.name, "run": run.name, "seed": run.seed}
        | {name: run.evaluation.get(name) for name in (*SCORES, "origin")}
        for setting in settings
        for run in setting.runs
    ]


def paired(setting: Setting, baseline: Setting) -> list[tuple[Run, Run]]:
    """By seed. A model whose seed is not known, such as a published one, stands for every seed."""
    return [
        (run, other)
        for run in setting.runs
        for other in baseline.runs
        if run.seed == other.seed or None in (run.seed, other.seed)
    ]


def _pairs(setting: Setting, baseline: Setting) -> list[tuple[Run, Run]]:
    """Those that can be compared, with a warning about the others."""
    own, other = setting.runs[0].evaluation, baseline.runs[0].evaluation
    if any(own[key] != other.get(key) for key in SAME_PROMPTS):
        if "tokens_per_step" in other:
            log.warning("%s and the baseline did not decode the same prompts", setting.name)
        return []
    if (decoding := decoding_of(setting)) != decoding_of(baseline):
        notice = "%s was decoded as %s and the baseline as %s, which is part of their difference"
        log.warning(notice, setting.name, f"({decoding})", f"({decoding_of(baseline)})")
    pairs = paired(setting, baseline)
    for run in setting.runs:
        if not any(run is own for own, _ in pairs):
            log.warning("The baseline has no run at the seed of %s, to compare it with", run.name)
    return pairs


def _warn_of_other_origins(setting: Setting) -> None:
    """Equal configs may name files that have changed. A drafter's data differs by seed anyway."""
    origins = [own for run in setting.runs if (own := run.evaluation.get("origin"))]
    facts = {
        str([own["model"]["fingerprint"], _is_joint(own["drafter"]) and own["data"]])
        for own in origins
        if "documents" not in setting.runs[0].evaluation
    }
    if len(facts) > 1:
        log.warning("The seeds of %s had other data, or another pretrained model", setting.name)


def _is_joint(drafter: dict[str, Any]) -> bool:
    return drafter.get("joint", not drafter["shift"])  # it is left out where the shift tells it


def _common_name(runs: list[Run]) -> str:
    """Without what tells its seeds apart: a part of a sweep's name for it, or the folder above."""
    if len(runs) == 1:
        return runs[0].name
    names = {re.sub(r"(^|,)seed=\d+", "", Path(run.name).name).strip(",") for run in runs}
    return (names.pop() if len(names) == 1 else "") or runs[0].name


def _mean(values: list[Any]) -> float | None:
    return None if None in values else float(np.mean(values))
