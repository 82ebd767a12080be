"""When the values that two fits have logged count as equal, and how a value follows from those of the ranks' parts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

_EPS = torch.finfo(torch.float32).eps
_RELATIVE = 1e-5
_NOISE_FACTOR = 8


class Moment(NamedTuple):
    """A point in a fit. A *pass* is one epoch's training or validation.

    `batch` counts within the pass, and is None at its end. `loader` is set if several loaders are read one by one.
    """

    stage: str
    epoch: int
    loader: int | None = None
    batch: int | None = None

    def describe(self) -> str:
        place = f"at the end of {self.stage}" if self.batch is None else f"in {self.stage} batch {self.batch + 1}"
        return f"{place} of epoch {self.epoch}" if self.epoch else place

    def includes(self, other: "Moment") -> bool:
        """Whether the batch at `other` goes into a value that is logged at this moment."""
        is_same_pass = (self.stage, self.epoch) == (other.stage, other.epoch)
        return is_same_pass and self.loader in (None, other.loader) and self.batch in (None, other.batch)


@dataclass
class Logs:
    """Each logged name's values. `eps` is that of the least precise weights, which they may be computed from."""

    values: dict[str, dict[Moment, float]] = field(default_factory=dict)
    eps: float = _EPS

    def get(self, name: str, moment: Moment) -> float | None:
        return self.values.get(name, {}).get(moment)


def differences(found: Logs, expected: Logs, jittered: Logs | None = None) -> dict[str, list[Moment]]:
    """The names that differ by more than rounding, each with the moments at which it does.

    `jittered` is the expected fit from weights whose last bits were changed. It shows how much rounding can do.
    """
    differing = {}
    for name in expected.values | found.values:
        noise = _noise(name, expected, jittered) if jittered else 0.0
        moments = [
            moment
            for moment in expected.values.get(name, {}) | found.values.get(name, {})
            if not _is_close(found.get(name, moment), expected.get(name, moment), expected.eps, noise)
        ]
        if moments:
            differing[name] = moments
    return differing


def describe(name: str, moment: Moment, on_ranks: Logs, alone: Logs) -> str:
    values = (on_ranks.get(name, moment), alone.get(name, moment))
    found, expected = ("missing" if value is None else f"{value:.7g}" for value in values)
    return f"The logged `{name}` is {found} on the ranks and {expected} in one process, {moment.describe()}."


def kind_of(
    name: str, moments: Sequence[Moment], whole: Logs, parts: Sequence[Logs], counts_at: Callable[[Moment], list[int]]
) -> str | None:
    """Why the mean of the ranks' values is not the whole batch's value, or None if it is.

    `parts` are the logs of fits in one process on each rank's samples alone. `counts_at` gives each rank's number of
    samples.
    """
    is_mean = True
    is_sum = True
    for moment in moments:
        expected = whole.get(name, moment)
        pairs = [(part.get(name, moment), count) for part, count in zip(parts, counts_at(moment), strict=True)]
        counted = [(value, count) for value, count in pairs if value is not None and count]
        if expected is None or not counted:
            continue
        mean = sum(value * count for value, count in counted) / sum(count for _, count in counted)
        is_mean &= _is_close(mean, expected, whole.eps)
        is_sum &= _is_close(sum(value for value, _ in counted), expected, whole.eps)
    if is_mean:
        return None
    return "summed_loss" if is_sum else "couples_samples"


def _noise(name: str, expected: Logs, jittered: Logs) -> float:
    """The largest gap at any moment, since a single number may round the same way twice by chance."""
    others = jittered.values.get(name, {})
    gaps = [abs(value - others.get(moment, value)) for moment, value in expected.values.get(name, {}).items()]
    return max(filter(math.isfinite, gaps), default=0.0)


def _is_close(found: float | None, expected: float | None, eps: float, noise: float = 0.0) -> bool:
    if found is None or expected is None:
        return found is expected
    if math.isnan(found) and math.isnan(expected):
        return True
    return math.isclose(found, expected, rel_tol=max(_RELATIVE, 2 * eps), abs_tol=eps + _NOISE_FACTOR * noise)
