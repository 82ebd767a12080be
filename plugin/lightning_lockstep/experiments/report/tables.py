"""The figures of each job as text, for every place that shows a table."""

from collections.abc import Callable
from dataclasses import dataclass
from html import escape

from lightning_lockstep.experiments.report.comparison import Comparison
from lightning_lockstep.experiments.result import Result
from lightning_lockstep.experiments.sizes import format_bytes

ABSENT = "-"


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
    names = [name for name in _COLUMNS if any(name in text for text in texts)]
    if len(names) < 2:
        names = list(_COLUMNS)[:2]
    rows = []
    for row in comparison.rows:
        text = cells(row.result)
        figures = [f"failed: {row.result.error}"] if row.result.error else [text.get(name, ABSENT) for name in names]
        rows.append([row.label, *figures])
    return Table(["job", *names], rows)


def cells(result: Result) -> dict[str, str]:
    """The measured figures of one result, by column name."""
    return {name: text for name, write in _COLUMNS.items() if (text := write(result))}


def _devices(result: Result) -> str | None:
    if result.replicas is None:
        return None
    return f"{result.replicas}{'' if result.output_device is None else '+1'} {result.hardware or ''}".strip()


def _throughput(result: Result) -> str | None:
    if result.samples_per_second is None:
        return None
    spread = " to ".join(f"{rate:,.0f}" for rate in result.samples_per_second_quartiles or [])
    return f"{result.samples_per_second:,.{0 if result.samples_per_second >= 100 else 1}f}" + (
        spread and f" ({spread})"
    )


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


_COLUMNS: dict[str, Callable[[Result], str | None]] = {
    "devices": _devices,
    "samples/s (quartiles)": _throughput,
    "busy share": lambda result: " / ".join(f"{share:.0%}" for share in result.busy_share or []),
    "peak MB": _peaks("cuda"),
    "peak MB (simulated)": _peaks("simulated"),
    "largest batch": _largest_batch,
    "train loss": lambda result: None if result.train_loss is None else f"{result.train_loss:.4f}",
    "test accuracy": lambda result: None if result.test_accuracy is None else f"{result.test_accuracy:.2%}",
}
