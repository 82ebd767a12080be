"""Combining the numbers that ranks logged under one name."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.comm.device_numbers import Term, Total
from lightning_lockstep.comm.records import Field, Part
from lightning_lockstep.gradients.weighting import nonzero


def reduce_values(reduction: str, values: Sequence[Scalar]) -> Scalar:
    """The largest or the least of the values, or else their sum."""
    if reduction not in ("max", "min"):
        return sum(values)
    device = next((value.device for value in values if isinstance(value, torch.Tensor)), None)
    stacked = torch.stack([torch.as_tensor(value, dtype=torch.float64, device=device) for value in values])
    return stacked.max() if reduction == "max" else stacked.min()


def value_field(
    name: Hashable, spec: Hashable, reduction: str, value: torch.Tensor, weight: Scalar, on_device: bool
) -> tuple[Field, Any]:
    """One rank's value for a record. `weight` counts only for a mean, where it is a number of samples."""
    factor = weight if reduction == "mean" else 1.0
    field = Field(name, 2, spec, reduction in ("max", "min"), on_device, value.dtype is torch.float64 and not on_device)
    if on_device:
        is_there = isinstance(factor, torch.Tensor) and factor.device == value.device
        return field, Term(
            value.detach().reshape(()), torch.as_tensor(factor).reshape(()) if is_there else float(factor)
        )
    return field, (value.item() * float(factor) if factor else 0.0, float(factor))


def merged_value(reduction: str, parts: Sequence[Part]) -> Scalar:
    """What one process would have logged, from the parts of a `value_field`."""
    if len(parts) == 1 and isinstance(total := parts[0].value, Total):
        return total.mean if reduction == "mean" else total.weighted_sum
    if reduction != "mean":
        return reduce_values(reduction, [part.value[0] for part in parts])
    total, weight = weighted_sums(parts)
    return total / nonzero(weight)


def weighted_sums(parts: Sequence[Part]) -> tuple[Scalar, Scalar]:
    """The sum of a mean's weighted values, and the sum of their weights."""
    return sum(part.value[0] for part in parts), sum(part.value[1] for part in parts)
