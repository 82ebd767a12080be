"""Printing a job's summary and a sweep's comparison."""

import os
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable

from lightning_lockstep.experiments.report.comparison import Comparison, with_label
from lightning_lockstep.experiments.report.files import write
from lightning_lockstep.experiments.report.tables import cells, table
from lightning_lockstep.experiments.report.verdicts import verdict
from lightning_lockstep.experiments.result import FILE, Result


def publish(comparison: Comparison, folder: Path) -> None:
    """Write the report's files, and print the table, where they are, and the verdict."""
    page = write(comparison, folder)
    console = _console()
    console.print(_grid(comparison, console.width))
    for row in comparison.rows:
        if row.result.error:  # too long for a cell
            console.print(f"{row.label} failed: {row.result.error}", style="red", soft_wrap=True)
    console.print(f"Report: {_near(page)}\n", soft_wrap=True)
    *findings, advice = verdict(comparison)
    for finding in findings:
        console.print(finding, soft_wrap=True)
    console.print(advice, style="bold", soft_wrap=True)


def print_summary(result: Result, folder: Path) -> None:
    grid = RichTable.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    grid.add_row("job", f"strategy={with_label(result.strategy)} model={result.model} data={result.data}")
    for name, text in cells(result).items():
        grid.add_row(name, text)
    console = _console()
    console.line()
    console.print(grid)
    for line in [*result.notes, f"Result: {_near(folder / FILE)}"]:
        console.print(line, soft_wrap=True)


def _grid(comparison: Comparison, width: int) -> RichTable:
    """A row for each job or, where that is too wide and the jobs are few, a column."""
    text = table(comparison)
    lines: list[Sequence[str]] = [text.header]
    for row, line in zip(comparison.rows, text.rows, strict=True):
        lines.append([row.label, "failed", *[""] * (len(text.header) - 2)] if row.result.error else line)
    columns: list[Sequence[str]] = list(zip(*lines, strict=True))
    if sum(max(map(len, column)) + 2 for column in columns) > width and len(lines) < len(columns):
        lines = columns
    headers = (Column(name, overflow="fold") for name in lines[0])
    grid = RichTable(*headers, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for cells_of_line in lines[1:]:
        grid.add_row(*cells_of_line)
    return grid


def _console() -> Console:
    # Labels come from configs, where square brackets are lists and not markup.
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:  # a log file has no edge to wrap at
        console.width = 200
    return console


def _near(path: Path) -> Path:
    path = path.absolute()
    return path.relative_to(os.getcwd()) if path.is_relative_to(os.getcwd()) else path
