"""Telling the user where a step's time went, and the one thing to do about it."""

import logging
from enum import Enum, auto

from lightning_lockstep.timing.clock import Part
from lightning_lockstep.timing.step_times import StepTimes

log = logging.getLogger("lightning.pytorch.lockstep")

_WORTH_MENDING_SHARE = 0.1
_WORTH_SAYING_SHARE = 1 / 3
_WORTH_SAYING_S = 0.25  # over the whole fit
_STEADY_SHARE = 0.8  # A rank that is the slowest in this share of the steps is named.
# Loading that takes this much of the time that other ranks wait is taken for the cause of their waiting.
_EXPLAINS_WAITING_SHARE = 0.75


class Balance(Enum):
    """What `balance_by` did to the training batches."""

    NOT_ASKED = auto()
    APPLIED = auto()
    HELD_BACK = auto()


def report(times: StepTimes, prints_table: bool, balance: Balance = Balance.NOT_ASKED) -> None:
    """Call this on one rank at the end of a fit. Without `prints_table` it warns only if much time was lost."""
    if prints_table:
        print(table(times, balance), flush=True)
    elif times.steps:
        lost_s = max(_most_s(times, Part.DATA), _most_s(times, Part.WAITING))
        if lost_s > _WORTH_SAYING_SHARE * _step_s(times) and lost_s * times.steps > _WORTH_SAYING_S:
            log.warning("Lockstep: %s", advise(times, balance))


def table(times: StepTimes, balance: Balance) -> str:
    if not times.steps:
        return "No training step was timed."
    rows = [["rank", *Part, "total"]]
    for rank, own in enumerate(times.by_rank):
        rows.append([str(rank), *(f"{seconds * 1000:.2f}" for seconds in (*own.values(), sum(own.values())))])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
    title = f"Milliseconds in a training step, as the mean of {times.steps}:"
    return "\n".join([title, *lines, advise(times, balance)])


def advise(times: StepTimes, balance: Balance = Balance.NOT_ASKED) -> str:
    """One sentence on the largest loss of time."""
    step_s = _step_s(times)
    data, waiting, exchange = (_most_s(times, part) / step_s for part in (Part.DATA, Part.WAITING, Part.EXCHANGE))
    if max(data, waiting, exchange) < _WORTH_MENDING_SHARE:
        return "Loading, waiting and exchanging each take under a tenth of a step, so only less computing would help."
    if exchange > max(data, waiting) and max(data, waiting) <= _WORTH_SAYING_SHARE:
        cure = "accumulate gradients over several batches, or use larger ones"
        if len(times.by_rank) == 1:  # DataParallel copies the model in every call, so accumulating saves nothing.
            cure = "use larger batches, or strategy='lockstep'"
        return f"Exchanging between the devices takes {exchange:.0%} of a step, so {cure}."
    if data >= _EXPLAINS_WAITING_SHARE * waiting:
        loading_s = [own[Part.DATA] for own in times.by_rank]
        where = f" on rank {loading_s.index(max(loading_s))}" if max(loading_s) > 2 * min(loading_s) else ""
        return f"Loading data takes {data:.0%} of a step{where}, so give the DataLoader more workers with num_workers."

    check_lengths = "check that the lengths and batch_cost describe a sample's work"
    if (share := max(times.slowest_shares)) >= _STEADY_SHARE:
        if balance is Balance.APPLIED:  # The longest samples always go to the same rank, and so does a wrong cost.
            cure = f"{check_lengths}, and then look at its device and any work that only it does"
        else:
            cure = "look at its device, its samples and any work that only it does"
        return (
            f"Rank {times.slowest_shares.index(share)} is the slowest in {share:.0%} of the steps and others wait for "
            f"{waiting:.0%} of a step, so {cure}."
        )
    cure = {
        Balance.NOT_ASKED: "if your samples differ in length, pass balance_by to the strategy",
        Balance.APPLIED: f"{check_lengths}, or use larger batches",
        Balance.HELD_BACK: "remove what keeps balance_by from balancing the training batches, which its warning names",
    }[balance]
    return f"The ranks wait for each other in turn for {waiting:.0%} of a step, so {cure}."


def _step_s(times: StepTimes) -> float:
    return max(sum(own.values()) for own in times.by_rank)


def _most_s(times: StepTimes, part: Part) -> float:
    """The most seconds a step that any rank has spent in this part."""
    return max(own[part] for own in times.by_rank)
