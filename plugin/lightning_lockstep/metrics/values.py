"""Combining the numbers that ranks logged under one name."""

from collections.abc import Sequence

import torch

from lightning_lockstep.comm.agreement import Scalar


def combine(reduction: str, values: Sequence[Scalar], weights: Sequence[Scalar]) -> Scalar:
    """What one process would have logged. `weights` count only for a mean, where they are numbers of samples."""
    if reduction == "sum":
        return sum(values)
    if reduction == "mean":
        total = sum(weights)
        if not isinstance(total, torch.Tensor) and total == 0:
            return sum(values) / len(values)
        return sum(value * weight for value, weight in zip(values, weights, strict=True)) / total
    device = next((value.device for value in values if isinstance(value, torch.Tensor)), None)
    stacked = torch.stack([torch.as_tensor(value, dtype=torch.float64, device=device) for value in values])
    return stacked.max() if reduction == "max" else stacked.min()
