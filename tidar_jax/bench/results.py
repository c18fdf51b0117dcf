"""What every suite returns: tables, and the charts to draw from them."""

from pathlib import Path
from typing import Any, NamedTuple

Table = list[dict[str, Any]]


class Chart(NamedTuple):
    """The columns of a table to plot. A numeric `x` gives lines, and a text `x` gives bars."""

    x: str
    y: str
    series: str | None = None
    table: str = "results"


class Results(NamedTuple):
    tables: dict[str, Table]
    """The tables by name. The main one is named "results"."""
    charts: list[Chart]
    note: str = ""
    """A caveat about the figures. It is shown wherever they are printed, saved or plotted."""
    compute_path: str = ""
    """Set by suites that create their own weights instead of loading a model."""
    decimals: int = 2


def draw(results: Results, title: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False}):  # names are plain text
        figure = Figure((6 * len(results.charts), 4.4), layout="constrained")
        for index, chart in enumerate(results.charts, 1):
            axes = figure.add_subplot(1, len(results.charts), index)
            _plot(axes, chart, results.tables[chart.table])
        figure.suptitle(f"{title}\n{results.note}".strip(), fontsize="medium", wrap=True)
        figure.savefig(path, dpi=110)


def _plot(axes: Any, chart: Chart, table: Table) -> None:
    curves: dict[str, dict[Any, float]] = {}
    for row in table:
        if None not in (row[chart.x], row[chart.y]):
            name = f"{chart.series} {row[chart.series]}" if chart.series else ""
            curves.setdefault(name.removeprefix("mode "), {})[row[chart.x]] = row[chart.y]
    places = list(dict.fromkeys(x for curve in curves.values() for x in curve))
    for index, (name, curve) in enumerate(curves.items()):
        if isinstance(places[0], str):
            width = 0.8 / len(curves)
            lefts = [places.index(x) - 0.4 + index * width for x in curve]
            axes.bar(lefts, curve.values(), width, align="edge", label=name)
            axes.set_xticks(range(len(places)), places, rotation=25, ha="right")
        else:
            axes.plot(*zip(*sorted(curve.items()), strict=True), marker=".", label=name)
    axes.set(xlabel=chart.x.replace("_", " "), ylabel=chart.y.replace("_", " "), ylim=(0, None))
    axes.grid(alpha=0.3)
    if chart.series and curves:
        axes.legend(fontsize="small")
