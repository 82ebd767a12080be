"""The charts. They never touch pyplot, so they need no display and leave a notebook's settings alone."""

import io
import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

from lightning_lockstep.experiments.report.comparison import Comparison, Row, describe
from lightning_lockstep.experiments.report.tables import distinct
from lightning_lockstep.timing.clock import Part

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # labels come from configs, and may hold dollar signs
    "text.usetex": False,
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
    "legend.fontsize": 9,
}
# Okabe and Ito's palette, which stays distinct under colour blindness.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555")
# Computing is blue, and lost time is warm.
_PART_COLOURS = {
    Part.DATA: "#e69f00",
    Part.FORWARD: "#56b4e9",
    Part.BACKWARD: "#0072b2",
    Part.UPDATE: "#003f63",
    Part.EXCHANGE: "#cc79a7",
    Part.WAITING: "#d55e00",
    Part.OTHER: "#bbbbbb",
}
_MOST_RANKS_DRAWN = 4
_TIGHT_LEGEND: dict[str, Any] = {"handlelength": 1, "columnspacing": 1, "labelspacing": 0.2, "borderaxespad": 0}
_DASHES = ("-", (0, (4, 2)), (0, (1, 2)), "-.")
_CURVE_POINTS = 300
_PANEL_INCHES = (6.0, 3.6)
_FEW_JOBS = 5  # beyond this, labels no longer fit side by side


class Chart(Figure):
    """A matplotlib figure that a notebook shows without pyplot."""

    def png(self) -> bytes:
        buffer = io.BytesIO()
        with matplotlib.rc_context(_STYLE):
            self.savefig(buffer, format="png", dpi=130, facecolor="white")
        return buffer.getvalue()

    _repr_png_ = png


def figures(comparison: Comparison) -> dict[str, Chart]:
    """Draw each chart in NAMES for which the jobs have figures. "comparison" combines all but "metrics"."""
    drawings = {name: draw for name, (applies, draw) in _CHARTS.items() if applies(comparison)}
    charts = {name: _chart(comparison, [draw]) for name, draw in drawings.items()}
    if drawings:
        charts["comparison"] = _chart(comparison, list(drawings.values()))
    if names := distinct(comparison.metric_names):
        charts["metrics"] = _chart(comparison, [partial(_metric, name) for name in names], columns=1)
    return charts


def _chart(comparison: Comparison, drawings: list[Callable[[Axes, Comparison], None]], columns: int = 2) -> Chart:
    columns = min(columns, len(drawings))
    lines = math.ceil(len(drawings) / columns)
    jobs = len(comparison.finished)
    width = max(_PANEL_INCHES[0], min(jobs, 60) * 0.25)
    height = max(_PANEL_INCHES[1], min(jobs, 60) * 0.25)
    with matplotlib.rc_context(_STYLE):
        layout = ConstrainedLayoutEngine(h_pad=0.1, w_pad=0.1)
        chart = Chart(figsize=(width * columns, height * lines), layout=layout)
        for place, draw in enumerate(drawings, start=1):
            draw(chart.add_subplot(lines, columns, place), comparison)
    return chart


def _colour(comparison: Comparison, row: Row) -> str:
    return _COLOURS[comparison.rows.index(row) % len(_COLOURS)]


def _short(label: str, width: int) -> str:
    """The label on a few lines. A setting that is too long for one is broken after its equals sign or a dot."""
    words = [re.sub(r"(=|\.(?=[a-z]))", r"\1 ", word) if len(word) > width else word for word in label.split()]
    return re.sub(
        r"([=.]) ", r"\1", textwrap.fill(" ".join(words), width, max_lines=4, placeholder="…", break_on_hyphens=False)
    )


def _legend(axes: Axes, lines: list[Any], rows: list[Row]) -> None:
    if len(rows) <= _FEW_JOBS:
        axes.legend(lines, [_short(row.label, 50) for row in rows])
    else:  # it would cover the curves
        labels = [_short(row.label, 35) for row in rows]
        axes.legend(lines, labels, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, handlelength=3)


def _throughput(axes: Axes, comparison: Comparison) -> None:
    rows = comparison.having("samples_per_second")
    for place, row in enumerate(rows):
        rate = row.result.samples_per_second or 0.0
        spread = row.result.samples_per_second_quartiles or [rate]
        axes.barh(place, rate, height=0.6, color=_colour(comparison, row))
        axes.plot([min(spread), max(spread)], [place, place], color="black", marker="|", linewidth=1)
        axes.annotate(f"{rate:,.0f}", (max(spread), place), xytext=(5, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(rows)), [_short(row.label, 30) for row in rows])
    axes.set(title="Throughput", xlabel="samples a second: median and quartiles")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.margins(x=0.15)
    axes.invert_yaxis()
    axes.grid(axis="x")


def _by_device(axes: Axes, comparison: Comparison, figure: str, scale: float, text: str) -> None:
    """A cluster of bars for each job, a bar for each of its devices."""
    rows = comparison.having(figure)
    most = max(len(getattr(row.result, figure)) for row in rows)
    width = 0.85 / max(most, 2)
    for place, row in enumerate(rows):
        values = np.array(getattr(row.result, figure)) * scale
        colour = _colour(comparison, row)
        offsets = (np.arange(len(values)) - (len(values) - 1) / 2) * width
        bars = axes.bar(place + offsets, values, width * 0.9, color=colour, edgecolor=colour)
        for index, bar in enumerate(bars):
            if index == row.result.output_device:
                bar.set(facecolor="white", hatch="////")
        if most * len(rows) <= 30:
            axes.bar_label(bars, fmt=text, fontsize=8 if most * len(rows) <= 12 else 7, padding=1)
    if len(rows) <= _FEW_JOBS:
        axes.set_xticks(range(len(rows)), [_short(row.label, 16) for row in rows], fontsize=10 if len(rows) < 5 else 8)
    else:
        axes.set_xticks(range(len(rows)), [_short(row.label, 30) for row in rows], rotation=90)
    axes.set_xlabel("one bar for each device")
    if any(row.result.output_device is not None for row in rows):
        sample = Patch(facecolor="white", edgecolor="#555555", hatch="////")
        axes.legend([sample], ["output device"], loc="upper right", borderaxespad=0)
    axes.margins(y=0.22)
    axes.grid(axis="y")


def _memory(axes: Axes, comparison: Comparison) -> None:
    _by_device(axes, comparison, "peak_bytes", 1e-6, "{:,.1f}")
    rows = comparison.having("peak_bytes")
    simulated = [row for row in rows if row.result.memory_source == "simulated"]
    axes.set(title="Peak memory per device" + (" (simulated)" if len(simulated) == len(rows) else ""), ylabel="MB")
    if 0 < len(simulated) < len(rows):
        labels = [_short(row.label, 16) + ("\n(simulated)" if row in simulated else "") for row in rows]
        axes.set_xticklabels(labels)


def _busy_share(axes: Axes, comparison: Comparison) -> None:
    _by_device(axes, comparison, "busy_share", 1, "{:.0%}")
    axes.set(title="Busy share per device", ylabel="of training time", ylim=(0, 1.2), yticks=np.linspace(0, 1, 5))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _step_times(axes: Axes, comparison: Comparison) -> None:
    """A cluster of stacked bars for each job, a bar for each of its ranks."""
    rows = comparison.having("step_times")
    drawn = [_ranks_to_draw(row.result.step_times or []) for row in rows]
    height = 0.75 / max(2, *map(len, drawn))
    for place, ranks in enumerate(drawn):
        places = place + (np.arange(len(ranks)) - (len(ranks) - 1) / 2) * height
        left_ms = np.zeros(len(ranks))
        for part, colour in _PART_COLOURS.items():
            widths_ms = np.array([own.get(part, 0.0) * 1000 for own in ranks])
            axes.barh(places, widths_ms, height * 0.9, left=left_ms, color=colour)
            left_ms += widths_ms
        total = f"{left_ms.max():,.{0 if left_ms.max() >= 100 else 1}f}"
        axes.annotate(total, (left_ms.max(), place), xytext=(5, 0), textcoords="offset points", va="center")
    # A job of several ranks has no busy share if its waits cannot be told from its computing.
    hides_waits = [row.result.busy_share is None and len(row.result.step_times or []) > 1 for row in rows]
    labels = [_short(row.label, 30) + " *" * hides for row, hides in zip(rows, hides_waits, strict=True)]
    axes.set_yticks(range(len(rows)), labels)
    caption = "milliseconds, one bar for each rank"
    if any(len(row.result.step_times or []) > _MOST_RANKS_DRAWN for row in rows):
        caption += ", or for those that wait least and most"
    if any(hides_waits):
        caption += "\n* forward and backward include waits"
    axes.set_xlabel(caption)
    axes.set_title("Where a step's time goes", pad=34)
    samples = [Patch(color=colour) for colour in _PART_COLOURS.values()]
    names = [part.value for part in _PART_COLOURS]
    axes.legend(samples, names, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, **_TIGHT_LEGEND)
    axes.set_xlim(0, 1.13 * max(sum(own.values()) * 1000 for ranks in drawn for own in ranks) or 1)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.grid(axis="x")


def _ranks_to_draw(ranks: list[dict[str, float]]) -> list[dict[str, float]]:
    if len(ranks) <= _MOST_RANKS_DRAWN:
        return ranks
    by_waiting = sorted(ranks, key=lambda own: own.get(Part.WAITING, 0.0))
    return [by_waiting[0], by_waiting[-1]]


def _loss(axes: Axes, comparison: Comparison) -> None:
    rows = comparison.having("loss_curve")
    window = math.ceil(max(len(row.result.loss_curve) for row in rows) / _CURVE_POINTS)
    sizes = {row.result.batch_size for row in rows}
    by_samples = len(sizes) > 1 and all(sizes)
    lines = []
    # Curves that coincide would hide each other, so each is thinner than the one before and dashed differently.
    for row, dashes, width in zip(rows, cycle(_DASHES), np.linspace(3.5, 1.5, len(rows))):
        losses = np.array(row.result.loss_curve, dtype=float)
        starts = np.arange(0, len(losses), window)
        means = np.add.reduceat(losses, starts) / np.diff([*starts, len(losses)])
        seen = (starts + 1) * (row.result.batch_size or 1) if by_samples else starts + 1
        lines += axes.plot(seen, means, color=_colour(comparison, row), linestyle=dashes, linewidth=width)
    _legend(axes, lines, rows)
    unit = "batches times batch size" if by_samples else "batch"
    axes.set(title="Training loss", xlabel=unit if window == 1 else f"{unit} (means of {window})")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.grid()


def _metric(name: str, axes: Axes, comparison: Comparison) -> None:
    """Draw a logged metric as curves over training, or as bars if it was logged only once."""
    rows = [row for row in comparison.finished if name in row.result.metrics]
    curves = [np.array(row.result.metric_curves.get(name, []), dtype=float).reshape(-1, 2) for row in rows]
    axes.set_title(name)
    if max(map(len, curves)) < 2:
        values = np.array([row.result.metrics[name] for row in rows], dtype=float)
        bars = axes.barh(range(len(rows)), values, height=0.6, color=[_colour(comparison, row) for row in rows])
        axes.bar_label(bars, fmt="{:.4g}", padding=5)
        axes.set_yticks(range(len(rows)), [_short(row.label, 30) for row in rows])
        axes.margins(x=0.15)
        axes.invert_yaxis()
        return
    lines = []
    for row, curve, dashes in zip(rows, curves, cycle(_DASHES)):
        lines += axes.plot(*curve.T, color=_colour(comparison, row), linestyle=dashes, marker=".")
    _legend(axes, lines, rows)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.grid()


def _series(comparison: Comparison) -> dict[str, dict[int, float]]:
    """Throughput by number of replicas, for each set of jobs that differ in nothing else."""
    series: dict[str, dict[int, float]] = defaultdict(dict)
    for row in comparison.finished:
        if "replicas" in row.swept and row.result.replicas and row.result.samples_per_second:
            name = describe(row.result.strategy, {k: v for k, v in row.swept.items() if k != "replicas"})
            series[name][row.result.replicas] = row.result.samples_per_second
    return series


def _scaling(axes: Axes, comparison: Comparison) -> None:
    series = _series(comparison)
    lines = []
    for points, colour in zip(series.values(), cycle(_COLOURS)):
        lines += axes.plot(sorted(points), [points[replicas] for replicas in sorted(points)], "o-", color=colour)
    axes.legend(lines, [_short(name, 50) for name in series])
    axes.set(title="Scaling", xlabel="replicas", ylabel="samples a second")
    axes.set_xticks(sorted({replicas for points in series.values() for replicas in points}))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.set_ylim(bottom=0)
    axes.grid()


_CHARTS: dict[str, tuple[Callable[[Comparison], object], Callable[[Axes, Comparison], None]]] = {
    "throughput": (lambda comparison: comparison.having("samples_per_second"), _throughput),
    "step_times": (lambda comparison: comparison.having("step_times"), _step_times),
    "memory": (lambda comparison: comparison.having("peak_bytes"), _memory),
    "busy_share": (lambda comparison: comparison.having("busy_share"), _busy_share),
    "loss": (lambda comparison: comparison.having("loss_curve"), _loss),
    "scaling": (_series, _scaling),
}
NAMES = (*_CHARTS, "comparison", "metrics")
