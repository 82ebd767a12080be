"""The results as Markdown and as JSON."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import lightning
import psutil
import torch

from lightning_lockstep.experiments.benchmark.race import Race, Spread
from lightning_lockstep.experiments.benchmark.suite import Suite
from lightning_lockstep.experiments.benchmark.targets import (
    NAMES,
    Verdict,
    collectives_per_step,
    judge,
    memory_mb,
    times,
)


def hardware(suite: Suite) -> str:
    described = Path("/proc/cpuinfo")
    lines = described.read_text().splitlines() if described.exists() else []
    cpu = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    devices = f"{torch.cuda.get_device_name()} GPUs, with " if suite.device_type == "cuda" else ""
    return (
        f"{suite.ranks} ranks on {devices}{suite.cores} cores of {cpu}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, Lightning {lightning.__version__}."
    )


def race_table(title: str, race: Race) -> str:
    """Each contender's time, and its ratio to the first contender's."""
    if race.skipped_because:
        return f"The race '{title}' is left out, since {race.skipped_because}."
    unit, scale = ("µs", 1e6) if title.startswith("all-reduce") else ("ms", 1e3)
    first = next(iter(race.seconds), "")
    rows = []
    for name, seconds in race.seconds.items():
        median, low, high = (_figure(scale * value) for value in Spread.of(seconds))
        ratio = "" if name == first else times(race.ratio(name, first))
        memory, collectives = memory_mb(race, name), collectives_per_step(race, name)
        facts = [f"{memory:,.0f}" if memory else "", "" if collectives is None else f"{collectives:g}"]
        rows.append([NAMES.get(name, name), f"{median} ({low} to {high})", ratio, *facts])
    rows += [[NAMES.get(name, name), "failed", "", "", ""] for name in race.failed]
    header = [title, unit, f"Time against {NAMES.get(first, first)}", "MB a process", "Collectives a step"]
    shown = [column for column in range(len(header)) if column < 3 or any(row[column] for row in rows)]
    return _table([header[column] for column in shown], [[row[column] for column in shown] for row in rows])


def target_table(races: Mapping[str, Race]) -> str:
    rows = [[verdict.work, verdict.target, verdict.measured, _word(verdict)] for verdict in judge(races)]
    return _table(["Work", "Target", "Measured", "Verdict"], rows) if rows else ""


def as_json(suite: Suite, races: Mapping[str, Race], missing: Mapping[str, str]) -> dict[str, Any]:
    return {
        "format": 1,
        "hardware": hardware(suite),
        "settings": asdict(suite),
        "not_installed": list(missing),
        "races": {
            title: {**asdict(race), "median_seconds": {name: Spread.of(s).median for name, s in race.seconds.items()}}
            for title, race in races.items()
        },
        "targets": [verdict._asdict() for verdict in judge(races)],
    }


def _word(verdict: Verdict) -> str:
    if verdict.met is None:
        return "not run"
    return ("met" if verdict.met else "**missed**") + (", within the spread" if verdict.narrowly else "")


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
