"""The arithmetic that turns each rank's update of BatchNorm's running statistics into one process's.

A call moves the running mean and variance toward its batch's by a known weight, so the batch's own can be read off the
change. All layers are handled at once, end to end. An accelerator does it without a wait. The CPU does it in NumPy,
whose calls cost a fraction of torch's.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

Array = Any  # a NumPy array for the CPU, and otherwise a tensor
CUMULATIVE = -1.0  # Stands for `momentum=None`.


class Statistics(NamedTuple):
    """Running statistics, or a change in them, in float64."""

    moments: Array  # a row of means and a row of variances, with a column for each channel
    counters: Array  # each layer's `num_batches_tracked`


class Pooling:
    """Each rank computes its `terms`, the ranks add those up, and each passes the sum to `update`.

    `channels` has each layer's number of channels, and `size` is the length of a rank's terms.
    """

    def __init__(self, channels: Sequence[int], device: torch.device) -> None:
        self._device = device
        self._library: Any = np if device.type == "cpu" else torch
        self._channel_terms = 2 * sum(channels)
        self._layer_of = self.on_device(np.repeat(np.arange(len(channels)), channels))
        self.size = self._channel_terms + 3 * len(channels)

    @np.errstate(all="ignore")
    def terms(
        self, before: Statistics, after: Statistics, counts: list[float], momenta: list[float]
    ) -> tuple[Array, Statistics]:
        """Return what this rank adds to the ranks' sum, and the change from `before` to `after`.

        `counts` has, for each layer, the number of values that one of its channels has seen. The terms are each
        channel's sum and sum of squares, followed by each layer's count, weight and number of calls. The last two are
        multiplied by the count, so that `update` gets their means over the ranks that had samples.
        """
        where = self._library.where
        change = Statistics(after.moments - before.moments, after.counters - before.counters)
        count, momentum = self.on_device(np.array([counts, momenta]))
        was_called = change.counters > 0  # A counter that has not gone up was reset, or put back.
        count = count * was_called
        calls = change.counters * was_called
        weight = 1 - (1 - momentum) ** calls
        if CUMULATIVE in momenta:
            weight = where(was_called & (momentum == CUMULATIVE), calls / after.counters, weight)

        n, w = count[self._layer_of], weight[self._layer_of]
        mean, variance = where(n * w > 0, before.moments + change.moments / w, 0)
        total = n * mean
        squares = (n - 1) * variance + total * mean
        return self._library.concatenate([total, squares, count, count * weight, count * calls]), change

    @np.errstate(all="ignore")
    def update(self, running: Statistics, sums: Array, own_change: Statistics | None) -> Statistics:
        """Apply the ranks' summed `terms`. A layer that none has called gets `own_change`, which is the user's edit."""
        where = self._library.where
        total, squares = sums[: self._channel_terms].reshape(2, -1)
        by_layer = sums[self._channel_terms :].reshape(3, -1)
        count, (weight, calls) = by_layer[0], by_layer[1:] / by_layer[0]

        n = count[self._layer_of]
        mean = total / n
        variance = abs(squares - total * mean) / (n - 1)  # Rounding can take a variance of 0 just below that.
        batch = self._library.concatenate([mean, variance]).reshape(2, -1)
        moments = (batch - running.moments) * weight[self._layer_of]
        edited = own_change or Statistics(0, 0)
        return Statistics(
            running.moments + where(n > 1, moments, edited.moments),
            running.counters + where(count > 1, calls.round(), edited.counters),
        )

    def on_device(self, values: np.ndarray) -> Array:
        return values if self._library is np else torch.from_numpy(values).to(self._device, non_blocking=True)
