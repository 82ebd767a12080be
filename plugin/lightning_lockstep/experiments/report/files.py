"""The report's files: report.html, results.csv and a PNG for each chart."""

import base64
import csv
from dataclasses import fields
from html import escape
from pathlib import Path
from typing import Any

from lightning_lockstep.experiments.report.charts import NAMES, figures
from lightning_lockstep.experiments.report.comparison import Comparison, with_label
from lightning_lockstep.experiments.report.tables import table
from lightning_lockstep.experiments.report.verdicts import verdict
from lightning_lockstep.experiments.result import Result
from lightning_lockstep.timing.clock import Part

_NOT_IN_CSV = ("format", "overrides", "test_metrics", "metrics", "metric_curves", "loss_curve", "step_times")
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1f2933; background: #fff; max-width: 72rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere; }
h1 { margin-bottom: 0; }
h2 { margin-top: 2rem; font-size: 1.2rem; }
.quiet { color: #52606d; font-size: .9rem; }
.verdict { background: #eef6fb; border-left: 4px solid #0072b2; padding: .75rem 1rem; font-weight: 600; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; overflow-wrap: normal; }
th, td { padding: .4rem .7rem; border-bottom: 1px solid #e5e7eb; text-align: right; }
td, th:first-child { white-space: nowrap; }
th:first-child, td.failed { text-align: left; }
td.failed { color: #b42318; white-space: normal; overflow-wrap: anywhere; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(30rem, 100%), 1fr)); gap: 1.5rem;
          align-items: start; }
img { width: 100%; }
"""
_METHOD = (
    "Throughput is the median over ten stretches of the run, without start-up, warm-up and validation. "
    "A device is busy in forward, backward and the update, and not while it waits for data or for the others. "
    "Simulated memory counts the tensors on each device in two training steps, without an allocator's overhead."
)


def write(comparison: Comparison, folder: str | Path) -> Path:
    """Write all the files into `folder`, and return the path of the page."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    images = {name: chart.png() for name, chart in figures(comparison).items()}
    for name in NAMES:
        if name in images:
            (folder / f"{name}.png").write_bytes(images[name])
        else:  # an earlier report's chart would pass for this one's
            (folder / f"{name}.png").unlink(missing_ok=True)
    _write_csv(comparison, folder / "results.csv")
    images.pop("comparison", None)
    page = folder / "report.html"
    page.write_text(_page(comparison, images), encoding="utf-8", errors="replace")
    return page


def _page(comparison: Comparison, images: dict[str, bytes]) -> str:
    *findings, advice = verdict(comparison)
    items = "\n".join(f"<li>{escape(finding)}</li>" for finding in findings)
    pictures = "\n".join(
        f'<img alt="Chart: {name.replace("_", " ")}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
        for name, png in images.items()
    )
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Lockstep comparison</title>
<style>{_STYLE}</style>
<h1>Lockstep comparison</h1>
<p class="quiet">{escape(_shared_settings(comparison))}</p>
<p class="verdict">{escape(advice)}</p>
<div class="scroll">{table(comparison)._repr_html_()}</div>
<h2>Charts</h2>
<div class="charts">{pictures}</div>
<p class="quiet">{_METHOD}</p>
<h2>What the figures say</h2>
<ul>{items}</ul>
</html>
"""


def _shared_settings(comparison: Comparison) -> str:
    settings = [
        {name: getattr(row.result, name) for name in ("model", "data", "batch_size", "seed")} | row.result.overrides
        for row in comparison.finished
    ]
    shared = [
        f"{key}={with_label(value) if key == 'strategy' else value}"
        for key, value in (settings[0] if settings else {}).items()
        if value is not None and all(other.get(key) == value for other in settings)
    ]
    return f"All jobs: {', '.join(shared)}" if shared else ""


def _write_csv(comparison: Comparison, file: Path) -> None:
    columns = [field.name for field in fields(Result) if field.name not in _NOT_IN_CSV]
    swept = list(dict.fromkeys(key for row in comparison.rows for key in row.swept if key not in columns))
    with file.open("w", newline="", encoding="utf-8", errors="replace") as stream:
        writer = csv.writer(stream)
        timed = [f"{part}_s" for part in Part]
        taken = {"job", "folder", *swept, *columns, *timed}
        metrics = comparison.metric_names
        named = [f"logged {name}" if name in taken else name for name in metrics]
        writer.writerow(map(_cell, ["job", "folder", *swept, *columns, *timed, *named]))
        for row in comparison.rows:
            values = [*map(row.swept.get, swept), *(getattr(row.result, column) for column in columns)]
            values += [[own.get(part) for own in row.result.step_times or []] for part in Part]
            writer.writerow(map(_cell, [row.label, row.folder, *values, *map(row.result.metrics.get, metrics)]))


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        value = " ".join(map(str, value))
    # A spreadsheet would run such text as a formula. An apostrophe keeps it text.
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
