"""Which job to use: the best by its result, and among those that are level, by speed and by memory."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import takewhile
from statistics import mean, median

from lightning_lockstep.experiments.report.comparison import Comparison, Row, describe

# Two results count as level if their gap is below this share of the best, this least gap, or that of repeated jobs.
_RESULT_MARGIN, _LEAST_RESULT_GAP = 0.02, 1e-3
_BATCH_MARGIN = 1.05
_PEAK_MARGIN, _LEAST_PEAK_GAP_BYTES = 1.25, 32e6
MOST_LISTED = 6


def advice(comparison: Comparison) -> str:
    if len(comparison.finished) < 2:
        return "there is nothing to choose, as fewer than two jobs finished."
    groups = _repeats(comparison)
    if len(groups) < 2:
        return "there is nothing to choose, as the jobs differ only in their seed or in keys that have no effect."
    rows, ranking = _best_by_result(groups)
    if ranking and len(rows) == 1:
        return f"use {rows[0].label}. {ranking}"
    choices = _by_speed_and_memory(Comparison(rows))
    if ranking:
        choices = choices or f"use {listed(rows, 'or')}"
        return f"{choices}. {ranking}"
    return f"{choices}." if choices else "these figures favour none of the jobs."


def rate(row: Row) -> float:
    return row.result.samples_per_second or 0.0


def peak(row: Row) -> int:
    return max(row.result.peak_bytes or [0])


def by_speed(comparison: Comparison) -> list[Row]:
    return sorted((row for row in comparison.finished if rate(row)), key=rate, reverse=True)


def too_close(faster: Row, slower: Row) -> bool:
    lowest = min(faster.result.samples_per_second_quartiles or [rate(faster)])
    return lowest <= max(slower.result.samples_per_second_quartiles or [rate(slower)])


def listed(rows: list[Row], word: str) -> str:
    labels = [row.label for row in rows]
    if len(labels) > MOST_LISTED:
        labels[MOST_LISTED - 1 :] = [f"{len(labels) - MOST_LISTED + 1} others"]
    *others, last = labels
    return f"{', '.join(others)} {word} {last}" if others else last


def _repeats(comparison: Comparison) -> dict[str, list[Row]]:
    """Group the jobs that differ only in their seed or in keys without effect, under a label for each group."""
    groups = defaultdict(list)
    for row in comparison.finished:
        settings = {key: value for key, value in row.swept.items() if key not in ("seed", *row.result.ignored_keys)}
        groups[describe(row.result.strategy, settings)].append(row)
    return groups


def _merge_repeats(label: str, rows: list[Row]) -> Row:
    """Make one row of repeated jobs, with their median speed and a spread that covers them all."""
    if len(rows) == 1 or not all(map(rate, rows)):
        return replace(rows[0], label=label)
    ends = [end for row in rows for end in row.result.samples_per_second_quartiles or [rate(row)]]
    speeds = {"samples_per_second": median(map(rate, rows)), "samples_per_second_quartiles": [min(ends), max(ends)]}
    return replace(rows[0], label=label, result=replace(rows[0].result, **speeds))  # type: ignore[arg-type]


def _best_by_result(groups: dict[str, list[Row]]) -> tuple[list[Row], str]:
    """Return the jobs that are level with the best, and a sentence that ranks all jobs, or "" if all are level."""
    rows = {label: _merge_repeats(label, group) for label, group in groups.items()}
    results = [row.result for group in groups.values() for row in group]
    monitor = results[0].monitor if len({(each.monitor, each.monitor_mode) for each in results}) == 1 else None
    sign = -1 if monitor and results[0].monitor_mode == "max" else 1
    values = {
        label: [row.result.metrics.get(monitor) if monitor else row.result.train_loss for row in group]
        for label, group in groups.items()
    }
    finite = {label: [v for v in found if v is not None] for label, found in values.items() if None not in found}
    if not finite:
        return list(rows.values()), ""
    means = dict(sorted(((label, mean(found)) for label, found in finite.items()), key=lambda pair: sign * pair[1]))
    best = next(iter(means.values()))
    noise = max(_LEAST_RESULT_GAP, _RESULT_MARGIN * abs(best), *(max(found) - min(found) for found in finite.values()))
    level = [rows[label] for label, value in means.items() if abs(value - best) <= noise]
    if len(level) == len(rows):
        return list(rows.values()), ""
    places = [f"{label} ({value:.4g})" for label, value in means.items()]
    places += [f"{label} (no finite value)" for label in rows if label not in means]
    if len(places) > MOST_LISTED:
        places[MOST_LISTED - 1 : -1] = [f"{len(places) - MOST_LISTED} others"]
    return level, f"By the last {monitor or 'train loss'}, best first: {', '.join(places)}."


def _by_speed_and_memory(comparison: Comparison) -> str:
    choices, chosen = [], None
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
