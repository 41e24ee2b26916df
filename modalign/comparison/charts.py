"""The report's charts. Legends are HTML, so no user's text passes through matplotlib."""

from collections.abc import Iterable
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from modalign.comparison.verdict import METRIC_NAMES, Results
from modalign.pages import figure_uri

# Blue against orange stays distinct under the common kinds of colour blindness.
COLOURS = {
    "converter": "#2563c9",
    "perceiver": "#e2700f",
    "converter-linear": "#6fb7e6",
    "pool": "#6b7686",
    "cca": "#b3bac5",
    "zero-shot": "#1c2330",
    "lookup": "#6b7686",
    "blind": "#6b7686",
}
SPARE_COLOURS = ("#169873", "#b5519c", "#a38a00", "#7a5230")
MUTED, GRID = "#5d6777", "#e8ebf0"


def method_colours(names: Iterable[str]) -> dict[str, str]:
    spare = cycle(SPARE_COLOURS)
    return COLOURS | {name: next(spare) for name in names if name not in COLOURS}


def curve_charts(results: Results, colours: dict[str, str]) -> dict[str, str]:
    """Title to data URI; empty where nothing was trained."""
    curves = [(name, curve) for name, row in results["methods"].items() for curve in row["curves"]]
    if not curves:
        return {}
    on_loss = any(row.get("validated_on") == "loss" for row in results["methods"].values())
    validation = METRIC_NAMES["loss" if on_loss else results["metric"]]
    charts = {}
    for key, title, label in (("validation", "Validation", validation), ("loss", "Training", "loss")):
        figure, axes = _chart("epoch", label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        for name, curve in reversed(curves):  # The strategies come first, and are drawn on top.
            points = [point for point in curve if point[key] is not None]
            epochs, values = [point["epoch"] for point in points], [point[key] for point in points]
            marker = "o" if len(points) < 4 else ""
            axes.plot(epochs, values, color=colours[name], linewidth=1.4, alpha=0.85, marker=marker)
        charts[title] = figure_uri(figure)
    return charts


def sweep_charts(results: Results, colours: dict[str, str]) -> dict[str, str]:
    """Title to data URI; empty without a sweep."""
    sweep, metric = sorted(results["sweep"], key=lambda point: point["tokens"]), results["metric"]
    if not sweep:
        return {}
    charts = {}
    for key, title, label in (
        ("tokens", "By token budget", "tokens out"),
        ("inference_mflops", "By computation", "MFLOPs per item"),
    ):
        figure, axes = _chart(label, METRIC_NAMES[metric])
        for name in sweep[0]["methods"]:
            rows = [point["methods"][name] for point in sweep]
            costs = [row[key] for row in rows]
            lows, highs = zip(*(row["intervals"][metric] for row in rows), strict=True)
            axes.plot(costs, [row[metric] for row in rows], "o-", color=colours[name], markersize=5)
            axes.vlines(costs, lows, highs, color=colours[name], alpha=0.4, linewidth=3)
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(FuncFormatter(lambda cost, _: f"{cost:,g}"))
        if key == "tokens":
            axes.set_xticks(sorted({row[key] for point in sweep for row in point["methods"].values()}))
        else:
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        charts[title] = figure_uri(figure)
    return charts


def _chart(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.8, 2.9))
    axes = figure.add_axes((0.135, 0.16, 0.845, 0.81))  # Automatic layout would draw everything twice.
    axes.set_xlabel(x_label, color=MUTED)
    axes.set_ylabel(y_label, color=MUTED)
    axes.tick_params(colors=MUTED, length=0, labelsize=9)
    axes.spines[:].set_visible(False)
    axes.grid(color=GRID)
    axes.set_axisbelow(True)
    return figure, axes
