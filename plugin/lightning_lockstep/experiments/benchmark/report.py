"""The results as Markdown and as JSON."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import mean
from typing import Any

import lightning
import psutil
import torch

from lightning_lockstep.experiments.benchmark.race import Race, Spread
from lightning_lockstep.experiments.benchmark.suite import Suite
from lightning_lockstep.experiments.benchmark.training import PEERS

_NAMES = {
    **PEERS,
    "mpi": "MPI",
    "balanced": "Lockstep with `balance_by`",
    "rebalance": "`ddp` with `BatchRebalanceSampler`",
}
_FACT_COLUMNS = ("MB a process", "MB of optimizer state", "Collectives a step")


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
        ratio = "" if name == first else _times(race.ratio(name, first))
        facts = _fact_cells(race.facts.get(name, [{}]))
        rows.append([_NAMES.get(name, name), f"{median} ({low} to {high})", ratio, *facts])
    rows += [[_NAMES.get(name, name), "failed", "", *_fact_cells([{}])] for name in race.failed]
    header = [title, unit, f"Time against {_NAMES.get(first, first)}", *_FACT_COLUMNS]
    shown = [column for column in range(len(header)) if column < 3 or any(row[column] for row in rows)]
    return _table([header[column] for column in shown], [[row[column] for column in shown] for row in rows])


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
    }


def _fact_cells(ranks: Sequence[Mapping[str, Any]]) -> list[str]:
    """Memory is the mean over the ranks, and collectives are the most of any. What was not measured stays empty."""
    memory, state, collectives = (
        [rank[fact] for rank in ranks if rank.get(fact) is not None]
        for fact in ("memory_bytes", "optimizer_state_bytes", "collectives_per_step")
    )
    return [
        f"{mean(memory) / 1e6:,.0f}" if memory else "",
        _figure(mean(state) / 1e6) if state else "",
        f"{round(max(collectives), 2):g}" if collectives else "",
    ]


def _times(ratio: Spread) -> str:
    return f"{ratio.median:.2f}x ({ratio.low:.2f} to {ratio.high:.2f})"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
