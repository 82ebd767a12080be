"""Each rank's share of the loss, such that the averaged gradient is one process's."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch

from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.errors import ConfigurationError

_RESERVED = "The 'weight' key of training_step's result is the number of units (tokens, say) that the loss is a mean of"


def read_weight(value: Any, stays_on_device: bool) -> Scalar:
    """Check the `"weight"` of a step's result."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        if stays_on_device and value.device.type != "cpu":
            return value.detach()
        value = value.item()
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        shown = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)
        raise ConfigurationError(f"{_RESERVED}, but it is {shown}. Give one number from 0 up, or rename the key.")
    return float(value)


def weighted_mean(values: Sequence[Scalar], weights: Sequence[Scalar]) -> Scalar:
    """A value whose weight is 0 is left out, since a mean over nothing is NaN."""
    terms = (
        torch.where(weight > 0, value * weight, 0.0) if isinstance(weight, torch.Tensor) else value * weight
        for value, weight in zip(values, weights, strict=True)
    )
    return sum(terms) / _nonzero(sum(weights))


class Window:
    """The micro-batches that are accumulated into one update.

    The share goes on the loss, before backward, because sync BatchNorm and `all_gather` send gradients across ranks
    within it. Shares average to 1, so with even batches each rank's own gradient is what it would be under DDP.

    By sample counts, each micro-batch is normalised on its own and keeps Lightning's 1/K. By `"weight"`, the total is
    not known until the window ends: the first micro-batch's stands in for the mean, and `correction` mends that.
    """

    def __init__(self) -> None:
        self.by_weight: bool | None = None
        self.first: Scalar = 0.0
        self.total: Scalar = 0.0

    def share(self, weights: Sequence[Scalar], rank: int, by_weight: Sequence[bool]) -> Scalar:
        """The factor for this rank's loss. `by_weight` has an entry for each rank that gave a loss."""
        if self.by_weight is None:
            self.by_weight, self.first = by_weight[0], _nonzero(sum(weights))
        if any(flag != self.by_weight for flag in by_weight):
            raise ConfigurationError(
                f"{_RESERVED}, and only some ranks or batches of this update gave it. Return it always or never."
            )
        self.total = self.total + sum(weights)
        return weights[rank] * len(weights) / (self.first if self.by_weight else sum(weights))

    def correction(self, length: int) -> Scalar:
        """The factor, common to all ranks, for the gradient of a window whose losses were divided by `length`."""
        return length * self.first / _nonzero(self.total) if self.by_weight else 1.0


def _nonzero(total: Scalar) -> Scalar:
    return torch.where(total > 0, total, 1.0) if isinstance(total, torch.Tensor) else total or 1.0
