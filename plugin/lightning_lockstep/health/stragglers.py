"""Finding a rank that keeps the others waiting."""

from collections.abc import Sequence
from dataclasses import dataclass

_LEAST_STEPS = 5
_STEADY_SHARE = 0.8
_LEAST_COST_SHARE = 0.2
_LEAST_COST_S = 0.3


@dataclass
class Lateness:
    """One rank's tally. A rank that waits much less in a step than the others do is one that they waited for."""

    steps: int = 0
    steps_late: int = 0
    cost_s: float = 0.0

    def note(self, own_wait_s: float, total_wait_s: float, size: int) -> None:
        others_wait_s = (total_wait_s - own_wait_s) / max(1, size - 1)
        self.steps += 1
        if own_wait_s < others_wait_s / 2:
            self.steps_late += 1
            self.cost_s += others_wait_s - own_wait_s


def describe_straggler(everyone: Sequence[Lateness], elapsed_s: float) -> str | None:
    rank, worst = max(enumerate(everyone), key=lambda entry: entry[1].cost_s)
    if worst.steps < _LEAST_STEPS or worst.steps_late < _STEADY_SHARE * worst.steps:
        return None
    if worst.cost_s < max(_LEAST_COST_S, _LEAST_COST_SHARE * elapsed_s):
        return None
    return (
        f"Rank {rank} was the slowest in {worst.steps_late} of {worst.steps} steps, and waiting for it cost "
        f"{worst.cost_s:.1f} s of {elapsed_s:.1f} s. Look at its data loading, its device and any work that only "
        "it does."
    )
