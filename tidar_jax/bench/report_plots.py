"""The plots of `tidar report`."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from tidar_jax.bench.report import Run, Setting, decoding_of, paired
from tidar_jax.bench.results import Table
from tidar_jax.training.config.stages import MASK_TERMS

CURVES = ("loss", "ar", *MASK_TERMS, "eval_ar_loss", "eval_tokens_per_step", "eval_repetition")
SCORES = {
    "tokens_per_step": "interval",
    "over_baseline": "paired_interval",
    "repetition": "",
    "ar_loss": "",
}
"""Columns of the report's table, each with the column of its interval."""
MAX_POINTS, COLUMNS = 200, 3
Curve = dict[int, float]
"""Maps x to y."""


def draw(settings: list[Setting], table: Table, folder: Path, formats: Sequence[str]) -> list[Path]:
    """Draws the non-empty plots and returns their paths. The first setting is the baseline."""

    labels = _labels(settings)

    def logged(run: Run, key: str) -> Curve:
        return {row["step"]: row[key] for row in run.metrics if row.get(key) is not None}

    def curves(setting: Setting, key: str) -> list[Curve]:
        return [logged(run, key) for run in setting.runs]

    def differences(setting: Setting, key: str) -> list[Curve]:
        pairs = [] if setting is settings[0] else paired(setting, settings[0])
        both = ((logged(run, key), logged(other, key)) for run, other in pairs)
        return [{step: a[step] - b[step] for step in a if step in b} for a, b in both]

    def by_position(setting: Setting, key: str) -> list[Curve]:
        if key == "drafts accepted in decoding":
            return [dict(enumerate(r.evaluation.get("acceptance", []), 1)) for r in setting.runs]
        return list(map(_agreement, setting.runs))

    positions = ("drafts accepted in decoding", "masks that agree with AR in training")
    comparable, ends = CURVES[1:], _stage_ends(settings)  # the total's terms differ between runs
    pictures = {
        "curves": ("Metrics", "step", curves, CURVES, ends),
        "difference": (f"Difference from {labels[0]}", "step", differences, comparable, ends),
        "acceptance": ("Shares by position", "position", by_position, positions, set[int]()),
    }
    written = []
    # A run's name is plain text. Journals refuse the PDF fonts that matplotlib uses by default.
    with matplotlib.rc_context({"text.parse_math": False, "pdf.fonttype": 42}):
        figures = {name: _figure(settings, *picture) for name, picture in pictures.items()}
        for name, figure in {"scores": _scores(table, labels), **figures}.items():
            for format in formats if figure else ():
                written.append(folder / f"{name}.{format}")
                figure.savefig(written[-1], dpi=110)  # type: ignore[union-attr]
    return written


def _labels(settings: list[Setting]) -> list[str]:
    """The settings' names, with how each was decoded if that differs between them."""
    decodings = list(map(decoding_of, settings))
    differ = len(set(decodings) - {None}) > 1
    return [
        f"{setting.name} ({decoding})" if differ and decoding else setting.name
        for setting, decoding in zip(settings, decodings, strict=True)
    ]


def _agreement(run: Run) -> Curve:
    recent = [row["agreement"] for row in run.metrics if "agreement" in row][-10:]
    same_k = [agreement for agreement in recent if len(agreement) == len(recent[-1])]
    return dict(enumerate(np.mean(same_k, axis=0), 1)) if same_k else {}


def _stage_ends(settings: list[Setting]) -> set[int]:
    """The steps at which a stage ends. The last step of a stage is always logged."""
    return {
        row["step"]
        for setting in settings
        for row, after in itertools.pairwise(setting.runs[0].metrics)
        if row.get("stage") != after.get("stage")
    }


def _scores(table: Table, labels: list[str]) -> Figure | None:
    """One line per setting, with the baseline's score as a vertical rule."""
    keys = [key for key in SCORES if any(row[key] is not None for row in table)]
    if not keys:
        return None
    figure = Figure((2.3 * len(keys) + 1.2, min(0.3 * len(table) + 0.9, 60)), layout="constrained")
    [panels] = figure.subplots(1, len(keys), sharey=True, squeeze=False)
    for axes, key in zip(panels, keys, strict=True):
        axes.set_title(key.replace("_", " "), fontsize="medium")
        axes.grid(alpha=0.3)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        if table[0][key] is not None:
            axes.axvline(table[0][key], color="grey", linewidth=0.8)
        for line, row in enumerate(table):
            axes.plot(row.get(SCORES[key]) or [np.nan] * 2, [line, line], color="C0")
            axes.plot(np.array(row[key], float), line, "o", color="C0")
    panels[0].set_yticks(range(len(table)), labels)
    panels[0].set_ylim(len(table) - 0.5, -0.5)
    return figure


def _figure(
    settings: list[Setting],
    title: str,
    axis: str,
    by_seed: Callable[[Setting, str], list[Curve]],
    keys: tuple[str, ...],
    stage_ends: set[int],
) -> Figure | None:
    curves = {
        key: [list(filter(None, by_seed(setting, key))) for setting in settings] for key in keys
    }
    panels = {key: panel for key, panel in curves.items() if any(panel)}
    if not panels:
        return None
    rows, columns = -(-len(panels) // COLUMNS), min(len(panels), COLUMNS)
    figure = Figure((4.4 * columns + 2, 3.2 * rows + 0.5), layout="constrained")
    styles: list[dict[str, Any]] = [
        {"color": f"C{i % 10}", "linestyle": ("-", "--", ":")[i // 10 % 3]}
        for i in range(len(settings))
    ]
    for index, (key, panel) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index, title=key, xlabel=axis)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.grid(alpha=0.3)
        for seeds, style in zip(panel, styles, strict=True):
            _plot(axes, seeds, style)
        first, last = axes.get_xlim()
        for step in (step for step in stage_ends if first < step < last):
            axes.axvline(step, color="grey", linestyle="--", linewidth=0.8, gid="stage-end")
    handles = [Line2D([], [], **style) for style in styles]
    figure.legend(handles, _labels(settings), loc="outside right center")
    figure.suptitle(title)
    return figure


def _plot(axes: Axes, seeds: list[Curve], style: dict[str, Any]) -> None:
    """Plots the mean over seeds, with a band from their minimum to their maximum.

    Long curves are smoothed by averaging neighbouring points.
    """
    if not (seeds and (xs := [at for at in seeds[0] if all(at in curve for curve in seeds)])):
        return
    points = np.array([[at, *(curve[at] for curve in seeds)] for at in xs], float)
    groups = np.array_split(points, min(len(points), MAX_POINTS))
    x, *each = np.array([group.mean(axis=0) for group in groups]).T
    axes.plot(x, np.mean(each, 0), marker="." if len(x) < 30 else "", linewidth=1.2, **style)
    if len(each) > 1:
        band = {"color": style["color"], "alpha": 0.2, "linewidth": 0, "gid": "seed-band"}
        axes.fill_between(x, np.min(each, 0), np.max(each, 0), **band)
