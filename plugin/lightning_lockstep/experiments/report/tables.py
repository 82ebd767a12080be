"""The figures of each job as text, for every place that shows a table."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from html import escape

from lightning_lockstep.experiments.report.comparison import Comparison
from lightning_lockstep.experiments.result import Result
from lightning_lockstep.experiments.sizes import format_bytes

_ABSENT = "-"


@dataclass(repr=False)
class Table:
    """Shows as text when printed, and as HTML in a notebook. A failed job's row is its label and its reason."""

    header: list[str]
    rows: list[list[str]]

    def __repr__(self) -> str:
        whole = [row for row in [self.header, *self.rows] if len(row) == len(self.header)]
        widths = [max(map(len, column)) for column in zip(*whole, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in [self.header, *self.rows])

    def _repr_html_(self) -> str:
        lines = ["<table>", "<tr>" + "".join(f"<th>{escape(name)}</th>" for name in self.header) + "</tr>"]
        for label, *cells in self.rows:
            spread = f' class="failed" colspan="{len(self.header) - 1}"' if len(cells) < len(self.header) - 1 else ""
            tags = "".join(f"<td{spread}>{escape(cell)}</td>" for cell in cells)
            lines.append(f"<tr><th>{escape(label)}</th>{tags}</tr>")
        return "\n".join([*lines, "</table>"])


def table(comparison: Comparison) -> Table:
    """A row for each job, and a column for each figure that any job has."""
    texts = [cells(row.result) for row in comparison.finished]
    names = [name for name in dict.fromkeys([*_COLUMNS, *comparison.metric_names]) if any(name in t for t in texts)]
    if len(names) < 2:
        names = list(_COLUMNS)[:2]
    rows = []
    for row in comparison.rows:
        text = cells(row.result)
        figures = [f"failed: {row.result.error}"] if row.result.error else [text.get(name, _ABSENT) for name in names]
        rows.append([row.label, *figures])
    return Table(["job", *names], rows)


def cells(result: Result) -> dict[str, str]:
    """The measured figures of one result, by column name."""
    logged = {name: "not finite" if value is None else f"{value:.4g}" for name, value in result.metrics.items()}
    figures = {name: text for name, write in _COLUMNS.items() if (text := write(result))}
    return figures | {name: logged[name] for name in distinct(logged) if name not in figures}


def distinct(names: Collection[str]) -> list[str]:
    """Leave out the metrics that other columns show, and Lightning's `_step` and `_epoch` copies of a metric."""
    copies = {f"{name}_{suffix}" for name in names for suffix in ("step", "epoch")}
    return [name for name in names if name not in (*copies, "train_loss", "test_accuracy")]


def speed_at_largest(result: Result) -> str | None:
    speed = result.largest_batch_samples_per_second
    return None if speed is None else _speed_text(speed)


def _speed_text(speed: float) -> str:
    return f"{speed:,.0f}" if speed >= 100 else f"{speed:.1f}"


def _devices(result: Result) -> str | None:
    if result.replicas is None:
        return None
    return f"{result.replicas}{'' if result.output_device is None else '+1'} {result.hardware or ''}".strip()


def _throughput(result: Result) -> str | None:
    if result.samples_per_second is None:
        return None
    median = _speed_text(result.samples_per_second)
    spread = " to ".join(f"{rate:,.0f}" for rate in result.samples_per_second_quartiles or [])
    return f"{median} ({spread})" if spread else median


def _peaks(source: str) -> Callable[[Result], str | None]:
    def write(result: Result) -> str | None:
        if not result.peak_bytes or (result.memory_source == "simulated") != (source == "simulated"):
            return None
        return " / ".join(f"{peak / 1e6:,.1f}" for peak in result.peak_bytes)

    return write


def _largest_batch(result: Result) -> str | None:
    if result.largest_batch is None:
        return None
    label = ", simulated" if result.memory_source == "simulated" else ""
    return f"{result.largest_batch:,} (in {format_bytes(result.memory_budget_bytes or 0)}{label})"


def _speed_at_largest(result: Result) -> str | None:
    speed = speed_at_largest(result)
    return f"{speed} (CPU)" if speed and result.memory_source == "simulated" else speed


_COLUMNS: dict[str, Callable[[Result], str | None]] = {
    "devices": _devices,
    "samples/s (quartiles)": _throughput,
    "busy share": lambda result: " / ".join(f"{share:.0%}" for share in result.busy_share or []),
    "peak MB": _peaks("cuda"),
    "peak MB (simulated)": _peaks("simulated"),
    "largest batch": _largest_batch,
    "samples/s at that batch": _speed_at_largest,
    "train loss": lambda result: None if result.train_loss is None else f"{result.train_loss:.4f}",
    "test accuracy": lambda result: None if result.test_accuracy is None else f"{result.test_accuracy:.2%}",
}
