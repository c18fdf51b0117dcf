"""The pictures of `tidar report`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from tidar_jax.bench.report import Run
from tidar_jax.bench.results import Table
from tidar_jax.training.config import MASK_TERMS

CURVES = ("loss", "ar", *MASK_TERMS, "eval_ar_loss", "eval_tokens_per_step", "eval_repetition")
SCORES = {
    "tokens_per_step": "interval",
    "over_baseline": "paired_interval",
    "repetition": "",
    "ar_loss": "",
}
"""Columns of the report's table, each with the column of its interval."""
MOST_POINTS, COLUMNS = 200, 3
Curve = dict[int, float]
"""Values by their place on the horizontal axis."""


def draw(runs: list[Run], table: Table, folder: Path) -> list[Path]:
    """The first run is the baseline. Returns the files, which are fewer if some would be empty."""

    def logged(run: Run, key: str) -> Curve:
        return {row["step"]: row[key] for row in run.metrics if row.get(key) is not None}

    def difference(run: Run, key: str) -> Curve:
        own, baseline = {} if run is runs[0] else logged(run, key), logged(runs[0], key)
        return {step: own[step] - baseline[step] for step in own if step in baseline}

    def by_position(run: Run, key: str) -> Curve:
        if key == "drafts accepted in decoding":
            return dict(enumerate(run.evaluation.get("acceptance", []), 1))
        recent = [row["agreement"] for row in run.metrics if "agreement" in row][-10:]
        same_k = [agreement for agreement in recent if len(agreement) == len(recent[-1])]
        return dict(enumerate(np.mean(same_k, axis=0), 1)) if same_k else {}

    positions = ("drafts accepted in decoding", "masks that agree with AR in training")
    comparable = CURVES[1:]  # the total's terms differ between runs
    pictures = {
        "curves": ("Metrics", "step", logged, CURVES),
        "difference": (f"Each run less {runs[0].name}", "step", difference, comparable),
        "acceptance": ("Shares by position", "position", by_position, positions),
    }
    written = []
    with matplotlib.rc_context({"text.parse_math": False}):  # a run's name is plain text
        figures = {name: _figure(runs, *picture) for name, picture in pictures.items()}
        for name, figure in {"scores": _scores(table), **figures}.items():
            if figure:
                figure.savefig(folder / f"{name}.png", dpi=110)
                written.append(folder / f"{name}.png")
    return written


def _scores(table: Table) -> Figure | None:
    """A line for each run, with the baseline's score marked through them all."""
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
    panels[0].set_yticks(range(len(table)), [row["run"] for row in table])
    panels[0].set_ylim(len(table) - 0.5, -0.5)
    return figure


def _figure(
    runs: list[Run],
    title: str,
    axis: str,
    curve: Callable[[Run, str], Curve],
    keys: tuple[str, ...],
) -> Figure | None:
    curves = {key: [curve(run, key) for run in runs] for key in keys}
    panels = {key: own for key, own in curves.items() if any(own)}
    if not panels:
        return None
    rows, columns = -(-len(panels) // COLUMNS), min(len(panels), COLUMNS)
    figure = Figure((4.4 * columns + 2, 3.2 * rows + 0.5), layout="constrained")
    styles: list[dict[str, Any]] = [
        {"color": f"C{i % 10}", "linestyle": ("-", "--", ":")[i // 10 % 3]}
        for i in range(len(runs))
    ]
    for index, (key, own) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index, title=key, xlabel=axis)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.grid(alpha=0.3)
        for values, style in zip(own, styles, strict=True):
            _plot(axes, values, style)
    handles = [Line2D([], [], **style) for style in styles]
    figure.legend(handles, [run.name for run in runs], loc="outside right center")
    figure.suptitle(title)
    return figure


def _plot(axes: Axes, curve: Curve, style: dict[str, Any]) -> None:
    """Long curves are averaged in runs of neighbouring points."""
    if curve:
        groups = np.array_split(np.array(list(curve.items())), min(len(curve), MOST_POINTS))
        x, y = np.array([group.mean(axis=0) for group in groups]).T
        axes.plot(x, y, marker="." if len(x) < 30 else "", linewidth=1.2, **style)
