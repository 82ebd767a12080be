"""The results of a sweep, each with a label that says how its job differs from the others."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.experiments.masking import mask
from lightning_lockstep.experiments.result import FILE, Result

MOST_LISTED = 6
# Under its key `ddp`, readers would take our strategy for Lightning's.
STRATEGY_LABELS = {"ddp": "Lockstep", "lockstep": "Lockstep", "balanced": "Lockstep with balance_by"}


@dataclass
class Row:
    """`swept` has this job's value for each key, the strategy aside, in which the jobs differ."""

    label: str
    folder: str
    swept: dict[str, str]
    result: Result


@dataclass
class Comparison:
    rows: list[Row]

    @property
    def finished(self) -> list[Row]:
        return [row for row in self.rows if row.result.error is None]

    @property
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.finished for name in row.result.metrics))

    def having(self, figure: str) -> list[Row]:
        """The finished jobs for which that field of the result was measured."""
        return [row for row in self.finished if getattr(row.result, figure) not in (None, [])]


def load(folder: str | Path, jobs: list[Path] | None = None) -> Comparison:
    """Read the results under `folder`, or only those of `jobs`. One that cannot be read becomes a failed row."""
    folder = Path(folder)
    jobs = job_folders(folder) if jobs is None else jobs
    results: list[Result] = []
    readable = []
    for job in jobs:
        try:
            readable.append(Result.read(job))
            results.append(readable[-1])
        except ConfigurationError as error:
            results.append(Result(strategy="unreadable", error=mask(str(error))))
    keys = dict.fromkeys(key for result in readable for key in result.overrides if key != "strategy")
    varying = [key for key in keys if len({result.overrides.get(key) for result in readable}) > 1]
    rows = []
    for job, result in zip(jobs, results, strict=True):
        swept = {key: result.overrides[key] for key in varying if key in result.overrides}
        shown = {key: value + " (no effect)" * (key in result.ignored_keys) for key, value in swept.items()}
        place = mask(job.relative_to(folder).as_posix())  # Hydra can name a folder after the overrides.
        rows.append(Row(describe(result.strategy, shown), place, swept, result))
    uses = Counter(row.label for row in rows)
    for row in rows:
        if uses[row.label] > 1:
            row.label += f" ({row.folder})"
    return Comparison(rows)


def job_folders(folder: Path) -> list[Path]:
    """The folders under `folder` that hold a result, with 2 before 10."""
    if not folder.is_dir():
        raise ConfigurationError(f"{folder} is not a folder. Give the folder of a sweep, as in multirun/DATE/TIME.")
    found = [file.parent for file in folder.rglob(FILE)]
    if not found:
        raise ConfigurationError(f"There is no {FILE} under {folder}. Give the folder of a `lockstep -m` sweep.")
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))


def describe(strategy: str, settings: dict[str, str]) -> str:
    name = STRATEGY_LABELS.get(strategy, strategy)
    return " ".join([name, *(f"{key}={value}" for key, value in settings.items())])


def with_label(strategy: str) -> str:
    """A strategy's key, and what the report calls it if that is something else."""
    return f"{strategy} ({STRATEGY_LABELS[strategy]})" if strategy in STRATEGY_LABELS else strategy


def listed(rows: list[Row], word: str) -> str:
    labels = [row.label for row in rows]
    if len(labels) > MOST_LISTED:
        labels[MOST_LISTED - 1 :] = [f"{len(labels) - MOST_LISTED + 1} others"]
    *others, last = labels
    return f"{', '.join(others)} {word} {last}" if others else last


def rate(row: Row) -> float:
    return row.result.samples_per_second or 0.0


def too_close(faster: Row, slower: Row) -> bool:
    """Whether the two jobs' speeds cannot be told apart, since their quartiles overlap."""
    lowest = min(faster.result.samples_per_second_quartiles or [rate(faster)])
    return lowest <= max(slower.result.samples_per_second_quartiles or [rate(slower)])
