"""Pairs of a value and its weight in a record. They travel on the host, or on the accelerator if they are there."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.comm.device_numbers import Total, Weighted
from lightning_lockstep.comm.records import Field, Part
from lightning_lockstep.losses.weighting import nonzero


def as_number(value: torch.Tensor | float, stays_on_device: bool) -> Scalar:
    """A tensor's one element as a float, unless reading it would make the host wait."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().reshape(()) if stays_on_device and not value.is_cpu else float(value.item())


def as_numbers(value: torch.Tensor, stays_on_device: bool) -> Any:
    """Like `as_number`, for a tensor of any size. Several elements are returned as a flat array or tensor."""
    if value.numel() == 1:
        return as_number(value, stays_on_device)
    flat = value.detach().flatten()
    return flat if stays_on_device and not value.is_cpu else flat.cpu().double().numpy()


def pair_field(name: Hashable, spec: Hashable, value: Any, weight: Scalar, per_rank: bool = False) -> dict[Field, Any]:
    """The field for a `value` from `as_numbers` and its weight. With a weight of 0 it does not count, even if NaN."""
    if isinstance(weight, torch.Tensor) and not isinstance(value, torch.Tensor):
        value = torch.full_like(weight, value, dtype=torch.float64)
    if isinstance(value, torch.Tensor):
        return {Field(name, value.numel() + 1, spec, per_rank, on_device=True): Weighted(value, weight)}
    if isinstance(value, np.ndarray):
        weighted = value * weight if weight else np.zeros_like(value)
        return {Field(name, len(value) + 1, spec, per_rank): np.append(weighted, weight)}
    return {Field(name, 2, spec, per_rank): (value * weight if weight else 0.0, weight)}


def total_of(pairs: Sequence[Part]) -> Total:
    """The sum of the ranks' `pair_field`s."""
    if len(pairs) == 1 and type(pairs[0].value) is Total:
        return pairs[0].value
    weighted_sum, weight = sum_and_weight(pairs[0])
    for pair in pairs[1:]:
        more, its_weight = sum_and_weight(pair)
        weighted_sum = weighted_sum + more
        weight = weight + its_weight
    divisor = nonzero(weight)
    return Total(weighted_sum, weight, divisor, weighted_sum / divisor, weight == 0)


def sum_and_weight(pair: Part) -> tuple[Any, Scalar]:
    numbers = pair.value
    if type(numbers) is Total:
        return numbers[:2]
    return (float(numbers[0]) if len(numbers) == 2 else np.asarray(numbers[:-1])), float(numbers[-1])
