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
    """The `length` micro-batches that are accumulated into one update.

    Without a `"weight"`, each micro-batch is normalised on its own, and Lightning divides it by `length`. With one, the
    whole window is one mean, whose `total` weight is known only at its last backward. So each micro-batch is divided by
    the weight of the `first`, and `factor` corrects that when the gradients are all-reduced.
    """

    def __init__(self, length: int = 1) -> None:
        self.length = length
        self.by_weight: bool | None = None  # None until a micro-batch has had a loss
        self.first: Scalar = 0.0
        self.total: Scalar = 0.0

    def add(self, total: Scalar, divisor: Scalar, ranks_with_loss: float, ranks_with_weight: float) -> Scalar:
        """Take in a micro-batch, and return what each rank's weight is divided by.

        `total` is the sum of the ranks' weights, and `divisor` is `nonzero(total)`.
        """
        if self.by_weight is None:
            self.by_weight = bool(ranks_with_weight)
            self.first = divisor
        if ranks_with_weight != ranks_with_loss * self.by_weight:
            raise ConfigurationError(
                f"{_RESERVED}, and only some ranks or batches of this update gave it. Return it always or never."
            )
        if not self.is_one_mean:
            return divisor
        self.total = self.total + total
        return self.first

    @property
    def is_one_mean(self) -> bool:
        return bool(self.by_weight) and self.length > 1

    def factor(self) -> Scalar:
        """What to multiply the window's whole gradient by. Lightning has divided each loss in it by `length`."""
        return self.length * self.first / nonzero(self.total) if self.is_one_mean else 1.0


def nonzero(total: Scalar) -> Scalar:
    """`total`, or 1 if it is 0, so that it is safe to divide by."""
    return torch.where(total > 0, total, 1.0) if isinstance(total, torch.Tensor) else total or 1.0
