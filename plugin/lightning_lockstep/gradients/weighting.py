"""The weights of losses, over ranks and over the batches of one update."""

import math
from numbers import Real
from typing import Any

import torch

from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.errors import ConfigurationError

_RESERVED = "The 'weight' key of training_step's result is the number of units (tokens, say) that the loss is a mean of"


def read_weight(value: Any, stays_on_device: bool, is_from_option: bool = False) -> Scalar:
    """Check the `"weight"` of a step's result, or what the option `loss_weight` returned."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        if stays_on_device and value.device.type != "cpu":
            return value.detach().reshape(()).double()
        value = value.item()
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        shown = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)
        if is_from_option:
            raise ConfigurationError(
                f"loss_weight returned {shown}. It must return one number from 0 up: the units of the batch (tokens, "
                "say) that the loss is a mean of."
            )
        raise ConfigurationError(f"{_RESERVED}, but it is {shown}. Give one number from 0 up, or rename the key.")
    return float(value)


class Window:
    """The micro-batches that are accumulated into one update. Each rank's share of the total goes on its loss.

    It does not go on the buckets, because sync BatchNorm and `all_gather` send gradients across ranks within
    backward. Shares average to about 1, so with even batches each rank's own gradient is what it would be under DDP.

    By sample counts, each micro-batch is normalised on its own and keeps Lightning's 1/K. By `"weight"`, the total is
    not known until the window ends: the first micro-batch's takes its place, and `correction` mends that.
    """

    def __init__(self) -> None:
        self.by_weight: bool | None = None
        self.first: Scalar = 0.0
        self.total: Scalar = 0.0

    def add(self, total: Scalar, ranks_with_loss: float, ranks_with_weight: float) -> Scalar:
        """Take in a micro-batch with this total weight, and return what each rank's weight is to be divided by."""
        if self.by_weight is None:
            self.by_weight, self.first = bool(ranks_with_weight), nonzero(total)
        if ranks_with_weight != ranks_with_loss * self.by_weight:
            raise ConfigurationError(
                f"{_RESERVED}, and only some ranks or batches of this update gave it. Return it always or never."
            )
        self.total = self.total + total
        return self.first if self.by_weight else nonzero(total)

    def correction(self, length: int) -> Scalar:
        """The factor, common to all ranks, for the gradient of a window whose losses were divided by `length`."""
        return length * self.first / nonzero(self.total) if self.by_weight else 1.0


def power_of_two_near(total: Scalar) -> Scalar:
    """A guess at a total. Dividing by it is exact, so results do not depend on which guess was made."""
    return total.double().log2().round().exp2() if isinstance(total, torch.Tensor) else 2.0 ** round(math.log2(total))


def nonzero(total: Scalar) -> Scalar:
    return torch.where(total > 0, total, 1.0) if isinstance(total, torch.Tensor) else total or 1.0
