"""Which job to use: among those whose training has the best result, the fastest and the one with least memory."""

from functools import partial
from itertools import takewhile

from lightning_lockstep.experiments.report.comparison import MOST_LISTED, Comparison, Row, listed, rate, too_close
from lightning_lockstep.experiments.report.trainings import Trainings

_BATCH_MARGIN = 1.05
_PEAK_MARGIN = 1.25
_LEAST_PEAK_GAP_BYTES = 32e6


def advice(comparison: Comparison) -> str:
    if len(comparison.finished) < 2:
        return "there is nothing to choose, as fewer than two jobs finished."
    trainings = Trainings(comparison)
    if len(trainings.options) < 2:
        return "there is nothing to choose, as the jobs differ only in their seed or in keys that have no effect."
    rows, ranking = _best_by_result(trainings)
    choices = _by_speed_and_memory(Comparison(rows))
    if not choices and len(rows) < len(trainings.options):
        choices = f"use {listed(rows, 'or')}"
    return f"{choices}. {ranking}".strip() if choices else "these figures favour none of the jobs."


def peak(row: Row) -> int:
    return max(row.result.peak_bytes or [0])


def by_speed(comparison: Comparison) -> list[Row]:
    return sorted((row for row in comparison.finished if rate(row)), key=rate, reverse=True)


def _best_by_result(trainings: Trainings) -> tuple[list[Row], str]:
    """Return the jobs whose training is level with the best, and a sentence that ranks all, or "" if all are level."""
    ranked = trainings.ranked()
    if not ranked:
        return [option.row for option in trainings.options], ""
    level = [training for training in ranked if trainings.are_level(ranked[0].value, training.value)]
    rows = [option.row for training in level for option in training.finite]
    if len(level) == len(trainings.all):
        return rows, ""
    places = [f"{training.label} ({training.value:.4g})" for training in ranked]
    places += [f"{training.label} (no finite value)" for training in trainings.all if not training.finite]
    if len(places) > MOST_LISTED:
        places[MOST_LISTED - 1 : -1] = [f"{len(places) - MOST_LISTED} others"]
    return rows, f"By the last {trainings.metric}, best first: {', '.join(places)}."


def _by_speed_and_memory(comparison: Comparison) -> str:
    choices = []
    chosen = None
    if len(timed := by_speed(comparison)) > 1:
        if len(level := list(takewhile(partial(too_close, timed[0]), timed))) > 1:
            choices.append(f"use {listed(level, 'or')} for speed, as this run cannot tell them apart")
        else:
            chosen = timed[0]
            choices.append(f"use {chosen.label} for speed")
    if best_for_memory := _best_for_memory(comparison):
        if best_for_memory is chosen:
            choices[0] += " and for memory"
        else:
            choices.append(f"use {best_for_memory.label} if memory is short")
    return "; ".join(choices)


def _best_for_memory(comparison: Comparison) -> Row | None:
    """The job that fits the largest batch or, without one budget for all, whose fullest device holds least.

    Among jobs that are about level, it is the one that takes the fewest devices, and then the fastest.
    """
    rows = comparison.having("largest_batch")
    if len(rows) > 1 and len({row.result.memory_budget_bytes for row in rows}) == 1:
        most = max(row.result.largest_batch or 0 for row in rows)
        level = [row for row in rows if (row.result.largest_batch or 0) * _BATCH_MARGIN >= most]
    else:
        rows = comparison.having("peak_bytes")
        least = min(map(peak, rows), default=0)
        level = [row for row in rows if peak(row) < max(least * _PEAK_MARGIN, least + _LEAST_PEAK_GAP_BYTES)]
    if len(level) == len(rows):
        return None
    return min(level, key=lambda row: (len(row.result.peak_bytes or []), -rate(row)))
