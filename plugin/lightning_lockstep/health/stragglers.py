"""Finding a rank that keeps the others waiting."""

from collections.abc import Sequence

_LEAST_STEPS = 5
_STEADY_SHARE = 0.8
_LEAST_COST_SHARE = 0.2
_LEAST_COST_S = 0.3


class Stragglers:
    """The rank that waits least in a step is the one that the others waited for."""

    def __init__(self, size: int) -> None:
        self._steps = 0
        self._last = [0] * size
        self._cost_s = [0.0] * size

    def note(self, waited_s: Sequence[float]) -> None:
        least = min(waited_s)
        rank = waited_s.index(least)
        self._steps += 1
        self._last[rank] += 1
        self._cost_s[rank] += (sum(waited_s) - least * len(waited_s)) / max(1, len(waited_s) - 1)

    def report(self, elapsed_s: float) -> str | None:
        rank = self._last.index(max(self._last))
        cost_s = self._cost_s[rank]
        if self._steps < _LEAST_STEPS or self._last[rank] < _STEADY_SHARE * self._steps:
            return None
        if cost_s < max(_LEAST_COST_S, _LEAST_COST_SHARE * elapsed_s):
            return None
        return (
            f"Rank {rank} was the slowest in {self._last[rank]} of {self._steps} steps, and waiting for it cost "
            f"{cost_s:.1f} s of {elapsed_s:.1f} s. Look at its data loading, its device and any work that only it does."
        )
