"""What the figures say, in sentences."""

from collections import defaultdict
from itertools import takewhile, zip_longest

from lightning_lockstep.experiments.report import remarks
from lightning_lockstep.experiments.report.advice import advice, by_speed, peak
from lightning_lockstep.experiments.report.comparison import MOST_LISTED, Comparison, Row, listed, rate, too_close
from lightning_lockstep.experiments.report.tables import speed_at_largest
from lightning_lockstep.experiments.result import Result
from lightning_lockstep.experiments.sizes import format_bytes

_CURVE_TOLERANCE = 1e-3
# Curves that stay this near for this many batches differ by rounding alone.
_ROUNDING = 1e-5
_LONG_TOGETHER = 20
_MOST_OUTPUT_DEVICES = 3  # the table has the others' figures


def verdict(comparison: Comparison) -> list[str]:
    """Paragraphs on failures, loss curves, speed and memory, and last the advice that follows from them."""
    failed = [row.label for row in comparison.rows if row.result.error]
    paragraphs = [
        f"{len(failed)} of {len(comparison.rows)} jobs failed: {', '.join(failed)}." if failed else "",
        *_notes(comparison),
        _curves(comparison),
        remarks.unequal_batches(comparison),
        *remarks.result_gaps(comparison),
        _speed(comparison),
        *remarks.balance_gains(comparison),
        *remarks.lost_time(comparison),
        _hardware(comparison),
        _memory(comparison),
        *map(_output_device, comparison.having("output_device")[:_MOST_OUTPUT_DEVICES]),
        _largest_batch(comparison),
        f"Verdict: {advice(comparison)}",
    ]
    return [paragraph for paragraph in paragraphs if paragraph]


def _notes(comparison: Comparison) -> list[str]:
    """Give each distinct note once, and name the jobs that have it unless all do."""
    rows_of = defaultdict(list)
    for row in comparison.finished:
        for note in row.result.notes:
            rows_of[note].append(row)
    is_of_all = {note: len(rows) == len(comparison.finished) > 1 for note, rows in rows_of.items()}
    return [note if is_of_all[note] else f"{listed(rows, 'and')}: {note}" for note, rows in rows_of.items()]


def _curves(comparison: Comparison) -> str:
    rows = _with_curves(comparison)
    if len(rows) < 2:
        return ""
    groups = _alike(rows)
    if not groups:
        return "The loss curves are not expected to coincide: the jobs differ in seed, initial weights or global batch."
    first, other = max(((group[0], row) for group in groups for row in group[1:]), key=lambda pair: _gap(*pair))
    gap = _gap(first, other)
    among = "" if len(groups[0]) == len(rows) else " of jobs with the same seed, initial weights and global batch"
    if gap == 0:
        return f"The loss curves{among} coincide exactly."
    if gap <= _CURVE_TOLERANCE:
        return f"The loss curves{among} coincide: at no step do they differ by more than {gap:.1e}."
    amount = "in length, or in where they are finite" if gap == float("inf") else f"by up to {gap:.2g}"
    explanation = _drift(first, other)
    trains_the_same = first.result.training_hash and first.result.training_hash == other.result.training_hash
    if not explanation and trains_the_same and not remarks.result_gaps(comparison):  # which would give the cause too
        explanation = f" The likely cause is {remarks.likely_cause(first.result, other.result)}."
    explanation += _name_those_that_coincide(groups[0]) if len(groups) == 1 else ""
    return f"The loss curves{among} do not coincide: {first.label} and {other.label} differ {amount}.{explanation}"


def _name_those_that_coincide(rows: list[Row]) -> str:
    """A sentence on the largest set of jobs whose curves agree, so that one odd job does not hide them."""
    agreeing = max(([row for row in rows if _gap(one, row) <= _CURVE_TOLERANCE] for one in rows), key=len)
    return f" The curves of {listed(agreeing, 'and')} do coincide." if len(agreeing) > 1 else ""


def _drift(first: Row, other: Row) -> str:
    """Say if two curves part so gradually that rounding explains it. A real difference would show at once."""
    gaps = _gaps(first, other)
    together = len(list(takewhile(lambda gap: gap <= _ROUNDING, gaps)))
    if together < _LONG_TOGETHER or gaps[together] > 10 * _ROUNDING:
        return ""
    return (
        f" They agree within {_ROUNDING:.0e} for {together} batches and part gradually, "
        "as when training magnifies rounding errors."
    )


def _with_curves(comparison: Comparison) -> list[Row]:
    return [row for row in comparison.finished if any(loss is not None for loss in row.result.loss_curve)]


def _alike(rows: list[Row]) -> list[list[Row]]:
    """Groups of two or more jobs that started alike."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.result.seed, row.result.initial_weights, row.result.batch_size, row.result.data].append(row)
    return [group for group in groups.values() if len(group) > 1]


def _gap(first: Row, other: Row) -> float:
    return max(_gaps(first, other))


def _gaps(first: Row, other: Row) -> list[float]:
    pairs = zip_longest(first.result.loss_curve, other.result.loss_curve)
    return [0.0 if a == b else float("inf") if a is None or b is None else abs(a - b) for a, b in pairs]


def _speed(comparison: Comparison) -> str:
    rows = by_speed(comparison)
    if len(rows) < 2:
        return ""
    best, *others = rows
    ratios = [f"{rate(best) / rate(row):.2f} times {row.label}" for row in others]
    span = ", ".join(ratios) if len(ratios) < MOST_LISTED else f"from {ratios[0]} to {ratios[-1]}"
    caveat = f" Its spread overlaps that of {others[0].label}." if too_close(best, others[0]) else ""
    return f"{best.label} was fastest, at {rate(best):,.0f} samples a second: {span}.{caveat}"


def _hardware(comparison: Comparison) -> str:
    """Warn where the hardware makes the comparison of speeds misleading."""
    rows = by_speed(comparison)
    on_cpu = [row for row in rows if row.result.hardware == "cpu"]
    if on_cpu and any(row.result.hardware == "cuda" for row in rows):
        return f"The jobs had different hardware: {listed(on_cpu, 'and')} ran on the CPU, and the others on GPUs."
    if len({row.swept.get("replicas") for row in on_cpu}) > 1:
        return (
            "On a CPU the replicas divide the same cores among them, so this shows their cost, and not GPUs' scaling."
        )
    return ""


def _label_simulated(results: list[Result]) -> str:
    return " (simulated)" if any(result.memory_source == "simulated" for result in results) else ""


def _memory(comparison: Comparison) -> str:
    rows = sorted(comparison.having("peak_bytes"), key=peak)
    if len(rows) < 2:
        return ""
    peaks = [f"{format_bytes(peak(row))} under {row.label}" for row in rows]
    span = ", ".join(peaks) if len(peaks) <= MOST_LISTED else f"between {peaks[0]} and {peaks[-1]}"
    return f"The fullest device peaked{_label_simulated([row.result for row in rows])} at {span}."


def _output_device(row: Row) -> str:
    """Say how much memory the output device took off the others, and how long it was idle."""
    result = row.result
    index = row.result.output_device
    parts = []
    peaks = dict(enumerate(result.peak_bytes or []))
    shares = dict(enumerate(result.busy_share or []))
    if index in peaks and len(peaks) > 1:
        output = format_bytes(peaks.pop(index))
        computing = format_bytes(max(peaks.values()))
        parts.append(f"held {output}{_label_simulated([result])}, leaving {computing} on each computing device")
    if index in shares:
        parts.append(f"was idle {1 - shares[index]:.0%} of the time")
    return f"Under {row.label}, the extra device {', and '.join(parts)}." if parts else ""


def _largest_batch(comparison: Comparison) -> str:
    rows = sorted(comparison.having("largest_batch"), key=lambda row: -(row.result.largest_batch or 0))
    if not rows:
        return ""
    speeds = [speed and f" at {speed} samples a second" for speed in (speed_at_largest(row.result) for row in rows)]
    pairs = zip(rows, speeds, strict=True)
    batches = ", ".join(f"{row.result.largest_batch:,} under {row.label}{speed or ''}" for row, speed in pairs)
    simulated = _label_simulated([row.result for row in rows])
    caveat = " Those speeds are the CPU's." if simulated and any(speeds) else ""
    return f"The largest global batch within the budget{simulated} is {batches}.{caveat}"
