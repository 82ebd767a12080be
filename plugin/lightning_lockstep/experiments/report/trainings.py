"""Sorting a sweep's jobs by what they train. Only different trainings are ranked by their results."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from statistics import mean, median

from lightning_lockstep.experiments.report.comparison import Comparison, Row, describe, listed, rate
from lightning_lockstep.experiments.result import Result
from lightning_lockstep.experiments.training import changes_training

# Two results are *level*, or tied, if their gap is at most this share of the best result. They are also level if it is
# at most the least gap, or no more than the gap between repeats of one job.
_RESULT_MARGIN = 0.02
_LEAST_RESULT_GAP = 1e-3


@dataclass
class Option:
    """One job with its repeats, which differ from it only in their seed or in keys that have no effect.

    `row` stands for them all. `values` has each one's result, and is empty unless all are finite.
    """

    row: Row
    values: list[float]

    @property
    def value(self) -> float:
        return mean(self.values)


@dataclass
class Training:
    """The options that train the same thing, and differ only in how they run, as in strategy, replicas or hardware."""

    options: list[Option]

    @property
    def finite(self) -> list[Option]:
        return [option for option in self.options if option.values]

    @property
    def value(self) -> float:
        return mean(option.value for option in self.finite)

    @property
    def label(self) -> str:
        rows = [option.row for option in self.options]
        shared = [
            f"{key}={value}"
            for key, value in _settings(rows[0]).items()
            if all(row.swept.get(key) == value for row in rows)
        ]
        return " ".join(shared) if shared and len(rows) > 1 else listed(rows, "or")


class Trainings:
    """`all` has the trainings of a sweep's finished jobs, and `metric` names the result by which they are compared."""

    def __init__(self, comparison: Comparison) -> None:
        results = [row.result for row in comparison.finished]
        agree = len({(result.monitor, result.monitor_mode) for result in results}) == 1
        self._monitor = results[0].monitor if agree else None
        self._sign = -1 if self._monitor and results[0].monitor_mode == "max" else 1
        self.metric = self._monitor or "train loss"

        have_hashes = all(result.training_hash for result in results)
        alike: dict[Hashable, list[Option]] = defaultdict(list)
        for label, rows in _repeats(comparison).items():
            found = [self._value(row.result) for row in rows]
            values = [] if None in found else [value for value in found if value is not None]
            identity = frozenset(row.result.training_hash if have_hashes else _by_overrides(row) for row in rows)
            alike[identity].append(Option(_merge_repeats(label, rows), values))
        self.all = [Training(options) for options in alike.values()]

    @property
    def options(self) -> list[Option]:
        return [option for training in self.all for option in training.options]

    def ranked(self) -> list[Training]:
        """Those that have a finite result, the best first."""
        return sorted((each for each in self.all if each.finite), key=lambda each: self._sign * each.value)

    def best_first(self, training: Training) -> list[Option]:
        return sorted(training.finite, key=lambda option: self._sign * option.value)

    def are_level(self, best: float, other: float) -> bool:
        ranges = [max(option.values) - min(option.values) for option in self.options if option.values]
        return abs(other - best) <= max(_LEAST_RESULT_GAP, _RESULT_MARGIN * abs(best), *ranges)

    def _value(self, result: Result) -> float | None:
        return result.metrics.get(self._monitor) if self._monitor else result.train_loss


def _settings(row: Row) -> dict[str, str]:
    return {key: value for key, value in row.swept.items() if key not in ("seed", *row.result.ignored_keys)}


def _repeats(comparison: Comparison) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in comparison.finished:
        groups[describe(row.result.strategy, _settings(row))].append(row)
    return groups


def _by_overrides(row: Row) -> Hashable:
    """What a job trained, as far as a result of format 1 or 2 tells."""
    decisive = frozenset((key, value) for key, value in _settings(row).items() if changes_training(key))
    return decisive, row.result.model, row.result.data, row.result.batch_size


def _merge_repeats(label: str, rows: list[Row]) -> Row:
    """Make one row of repeated jobs, with their median speed and a spread that covers them all."""
    if len(rows) == 1 or not all(map(rate, rows)):
        return replace(rows[0], label=label)
    ends = [end for row in rows for end in row.result.samples_per_second_quartiles or [rate(row)]]
    merged = replace(
        rows[0].result, samples_per_second=median(map(rate, rows)), samples_per_second_quartiles=[min(ends), max(ends)]
    )
    return replace(rows[0], label=label, result=merged)
