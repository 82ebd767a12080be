"""Remarks that explain a sweep's figures: gaps between like jobs, time lost in a step, and what balancing gained."""

from lightning_lockstep.experiments.report.comparison import Comparison, Row, listed, rate, too_close
from lightning_lockstep.experiments.report.trainings import Trainings
from lightning_lockstep.experiments.result import Result

_LARGE_SHARE = 1 / 3
_EFFECTS = {
    "dropout": "dropout, whose masks depend on how a batch is divided",
    "BatchNorm": "BatchNorm, which sees only its own device's samples",
}


def result_gaps(comparison: Comparison) -> list[str]:
    """For jobs that train the same thing and yet end apart: by how much, and the likely cause."""
    trainings = Trainings(comparison)
    remarks = []
    for training in trainings.ranked():
        if diverged := [option.row for option in training.options if not option.values]:
            remarks.append(
                f"{listed(diverged, 'and')} ended with no finite {trainings.metric}, unlike other jobs that train the "
                "same thing, so the verdict advises only those."
            )
        options = trainings.best_first(training)
        best, worst = options[0], options[-1]
        if not trainings.are_level(best.value, worst.value):
            remarks.append(
                f"{best.row.label} and {worst.row.label} train the same thing, yet end with a {trainings.metric} of "
                f"{best.value:.4g} and {worst.value:.4g}. The likely cause is "
                f"{likely_cause(best.row.result, worst.row.result)}. The verdict ranks such jobs by speed and memory. "
                "To see whether the gap is chance, add seed=0,1,2."
            )
    return remarks


def unequal_batches(comparison: Comparison) -> str:
    """Warn if like jobs had different global batches, as when a DataModule has a batch size of its own."""
    rows = comparison.having("batch_size")
    for row in rows:
        for other in rows:
            are_set_alike = row.swept | {"replicas": ""} == other.swept | {"replicas": ""}
            are_trained_alike = row.result.training_hash == other.result.training_hash
            if are_set_alike and not are_trained_alike and row.result.batch_size != other.result.batch_size:
                return (
                    f"{row.label} trained at a global batch of {row.result.batch_size} and {other.label} at "
                    f"{other.result.batch_size}. To compare like with like, give the DataModule a batch_size argument."
                )
    return ""


def lost_time(comparison: Comparison) -> list[str]:
    """Name the jobs that spent much of a step on loading, or on waiting that loading does not explain."""
    rows = comparison.having("step_times")
    starved = [row for row in rows if _share(row, "data") > _LARGE_SHARE]
    waiting = [row for row in rows if _share(row, "waiting") > _LARGE_SHARE and row not in starved]
    remarks = []
    if starved:
        remarks.append(
            f"Under {listed(starved, 'and')}, loading data took up to {_most(starved, 'data'):.0%} of a step. "
            "Give the DataLoader more workers with num_workers before you choose a strategy."
        )
    if waiting:
        is_balanced = any(row.result.balance_by for row in rows)
        remarks.append(
            f"Under {listed(waiting, 'and')}, a rank waited for a slower one for up to "
            f"{_most(waiting, 'waiting'):.0%} of a step."
            + ("" if is_balanced else " If the samples differ in length, set strategy.balance_by.")
        )
    return remarks


def balance_gains(comparison: Comparison) -> list[str]:
    """Compare each job that has `balance_by` with the same job without it."""
    remarks = []
    for training in Trainings(comparison).all:
        rows = [option.row for option in training.options if rate(option.row)]
        for balanced in (row for row in rows if row.result.balance_by):
            if plain := next((row for row in rows if _is_plain_twin(row.result, balanced.result)), None):
                remarks.append(_balance_gain(plain, balanced))
    return remarks


def _balance_gain(plain: Row, balanced: Row) -> str:
    faster, slower = sorted((plain, balanced), key=rate, reverse=True)
    caveat = ", which is within this run's spread" if too_close(faster, slower) else ""
    gain = f"With balance_by, {plain.label} ran {rate(balanced) / rate(plain):.2f} times as fast{caveat}."
    if not (plain.result.step_times and balanced.result.step_times):
        return gain
    before, after = (_share(row, "waiting") for row in (plain, balanced))
    return f"{gain} Waiting for a slower rank took {before:.0%} of a step without it, and {after:.0%} with it."


def _is_plain_twin(plain: Result, balanced: Result) -> bool:
    names = {plain.strategy, balanced.strategy}
    has_same_strategy = len(names) == 1 or names <= {"ddp", "lockstep", "balanced"}
    has_same_devices = (plain.replicas, plain.hardware) == (balanced.replicas, balanced.hardware)
    return has_same_strategy and has_same_devices and not plain.balance_by


def likely_cause(first: Result, other: Result) -> str:
    layers = dict.fromkeys([*first.split_dependent_layers, *other.split_dependent_layers])
    causes = [_EFFECTS.get(layer, layer) for layer in layers]
    if (first.strategy == "lightning_ddp") != (other.strategy == "lightning_ddp"):
        causes.append("that Lightning's ddp shuffles and pads the data its own way, and weighs all ranks' losses alike")
    if first.hardware != other.hardware:
        causes.append("that other hardware rounds differently and draws other random numbers")
    return ", or ".join(causes) or "dropout, augmentation or BatchNorm, or else rounding that training magnifies"


def _share(row: Row, part: str) -> float:
    """The largest share of a step that any of the job's ranks spent in `part`."""
    return max(own.get(part, 0.0) / (sum(own.values()) or 1.0) for own in row.result.step_times or [{}])


def _most(rows: list[Row], part: str) -> float:
    return max(_share(row, part) for row in rows)
