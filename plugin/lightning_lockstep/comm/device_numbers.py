"""Adding up a record's numbers that are on an accelerator, in one call there and with no wait for it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lightning_lockstep.comm.agreement import Agreement, Scalar
from lightning_lockstep.comm.all_reduce import AllReduce
from lightning_lockstep.comm.flat import copy_all


class Weighted(NamedTuple):
    """One rank's number, or several in one dimension. With a weight of 0 they do not count, even if they are NaN."""

    value: torch.Tensor
    weight: Scalar = 1.0


class Total(NamedTuple):
    """The sum of the ranks' numbers. `divisor` is the weight, or 1 where that is 0, and `mean` is divided by it."""

    weighted_sum: Scalar
    weight: Scalar
    divisor: Scalar
    mean: Scalar
    is_empty: torch.Tensor | bool  # whether the weight is 0


def add_up(agreement: Agreement, phase: str, given: Sequence[Weighted | None], sizes: list[int]) -> list[Total]:
    """All ranks call this with the same `sizes`. The number of kernels does not depend on how many there are."""

    def cut(row: torch.Tensor) -> Sequence[torch.Tensor]:
        return row.unbind() if len(row) == len(sizes) else [piece.squeeze(0) for piece in row.split(sizes)]

    def firsts(row: torch.Tensor) -> Sequence[torch.Tensor]:
        return row.unbind() if len(row) == len(sizes) else [piece[0] for piece in row.split(sizes)]

    table = torch.zeros(2, sum(sizes), dtype=torch.float64, device=agreement.world.device)
    sums, weights = table
    places = zip(cut(sums), cut(weights), given, strict=True)
    mine = [(value, weight, own) for value, weight, own in places if own is not None]
    copy_all([value for value, _, _ in mine], [own.value for _, _, own in mine])
    tensors = [(weight, own.weight) for _, weight, own in mine if isinstance(own.weight, torch.Tensor)]
    copy_all([weight for weight, _ in tensors], [its_weight for _, its_weight in tensors])
    if numbers := [(weight, float(own.weight)) for _, weight, own in mine if not torch.is_tensor(own.weight)]:
        torch._foreach_add_([weight for weight, _ in numbers], [its_weight for _, its_weight in numbers])
    sums.mul_(weights).masked_fill_(weights == 0, 0)

    all_reduce = AllReduce(agreement, agreement.group("scalars"), "scalars")
    all_reduce.start(table.view(-1))
    all_reduce.wait(phase)
    are_empty = weights == 0
    divisors = weights + are_empty
    return list(map(Total, cut(sums), firsts(weights), firsts(divisors), cut(sums / divisors), firsts(are_empty)))
