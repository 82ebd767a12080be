"""The arithmetic that turns each rank's update of BatchNorm's running statistics into one process's.

A call moves the running mean and variance toward its batch's by a known weight, so the batch's own can be read off the
change. All layers are handled at once, end to end, and nothing is read back from the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

CUMULATIVE = -1.0  # Stands for `momentum=None`.


class Statistics(NamedTuple):
    """Running statistics, or a change in them, in float64."""

    moments: Tensor  # a row of means and a row of variances, with a column for each channel
    counters: Tensor  # each layer's `num_batches_tracked`

    def since(self, earlier: "Statistics") -> "Statistics":
        return Statistics(self.moments - earlier.moments, self.counters - earlier.counters)


class Pooling:
    """For layers with so many `channels` each. `size` is the length of a rank's `terms`."""

    def __init__(self, channels: Sequence[int], device: torch.device) -> None:
        self.device = device
        self.size = 2 * sum(channels) + 3 * len(channels)
        self._sections = [2 * sum(channels), 3 * len(channels)]
        self._layer_of = self._to_device(np.repeat(np.arange(len(channels)), channels))

    def terms(self, before: Statistics, change: Statistics, counts: list[float], momenta: list[float]) -> Tensor:
        """What this rank adds to the sum. `counts` are the values that each channel of a layer has seen in a call."""
        count, momentum = self._to_device(np.array([counts, momenta], np.float64))
        calls = change.counters.clamp(min=0)  # A counter that went down was reset.
        count = count * calls.sign()
        cumulative = calls / (before.counters + calls).clamp(min=1)
        weight = torch.where(momentum == CUMULATIVE, cumulative, 1 - (1 - momentum) ** calls)
        by_layer = torch.stack([count, weight, calls])

        n, w, _ = by_layer.index_select(1, self._layer_of)
        mean, variance = before.moments + change.moments / w.masked_fill(w == 0, 1)
        total = n * mean
        by_channel = torch.stack([total, (n - 1) * variance + total * mean]).masked_fill(n == 0, 0)
        by_layer[1:] *= count
        return torch.cat([by_channel.view(-1), by_layer.view(-1)])

    def update(self, running: Statistics, sums: Tensor, own_change: Statistics | None) -> Statistics:
        """Apply the ranks' summed `terms`. A layer that none has called gets `own_change`, which is the user's edit."""
        by_channel, by_layer = sums.split(self._sections)
        total, squares = by_channel.view(2, -1)
        count = by_layer.view(3, -1)[0]
        means_by_layer = by_layer.view(3, -1) / count
        n = count.index_select(0, self._layer_of)
        weight = means_by_layer[1].index_select(0, self._layer_of)

        mean = total / n
        variance = (squares - total * mean).clamp(min=0) / (n - 1).clamp(min=1)
        moments = running.moments.lerp(torch.stack([mean, variance]), weight)
        counters = running.counters + means_by_layer[2].round()
        if own_change is not None:
            running = Statistics(running.moments + own_change.moments, running.counters + own_change.counters)
        return Statistics(moments.where(n > 0, running.moments), counters.where(count > 0, running.counters))

    def _to_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=True)
