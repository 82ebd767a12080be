"""Finding a rank that keeps the others waiting."""

import time
from collections.abc import Sequence
from typing import NamedTuple

_LEAST_STEPS = 5
_STEADY_SHARE = 0.8
_LEAST_COST_SHARE = 0.2
_LEAST_COST_S = 0.3


class Tally(NamedTuple):
    steps: int
    steps_late: int
    cost_s: float
    elapsed_s: float


class Lateness:
    """A rank that waits much less in a step than the others do is one that they waited for."""

    def __init__(self, waited_s: float) -> None:
        self.steps = self.steps_late = 0
        self.cost_s = 0.0
        self._waited_s = waited_s
        self._started = self._read_at = time.perf_counter()

    def own_wait_s(self, waited_s: float) -> float:
        """The part of the total `waited_s` since the last call. Threads' waits that overlap count once."""
        now = time.perf_counter()
        own_s = min(waited_s - self._waited_s, now - self._read_at)
        self._waited_s, self._read_at = waited_s, now
        return own_s

    def ended(self) -> Tally:
        return Tally(self.steps, self.steps_late, self.cost_s, time.perf_counter() - self._started)

    def note(self, own_wait_s: float, total_wait_s: float, size: int) -> None:
        others_wait_s = (total_wait_s - own_wait_s) / max(1, size - 1)
        self.steps += 1
        if own_wait_s < others_wait_s / 2:
            self.steps_late += 1
            self.cost_s += others_wait_s - own_wait_s


def describe_straggler(everyone: Sequence[Tally]) -> str | None:
    elapsed_s = max(tally.elapsed_s for tally in everyone)  # the cost was measured by the other ranks' clocks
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
