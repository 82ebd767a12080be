"""Adding up a record's numbers that are on an accelerator, in one all-reduce that the host does not wait for."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lightning_lockstep.comm.agreement import Agreement, Scalar
from lightning_lockstep.comm.all_reduce import AllReduce
from lightning_lockstep.comm.flat import copy_all


class Weighted(NamedTuple):
    """One rank's number or vector, with its weight. With a weight of 0 it does not count, even if it is NaN."""

    value: torch.Tensor
    weight: Scalar = 1.0


class Total(NamedTuple):
    """The ranks' weighted sum. `divisor` is `weight`, or 1 where that is 0, and `mean` is the sum divided by it."""

    weighted_sum: Scalar
    weight: Scalar
    divisor: Scalar
    mean: Scalar
    is_empty: torch.Tensor | bool  # whether the weight is 0


def add_up(agreement: Agreement, phase: str, given: Sequence[Weighted | None], sizes: list[int]) -> list[Total]:
    """Each value's `Total`. All ranks call this with the same `sizes`, and with None for a value that they lack.

    The values and weights go into the two rows of one table, so more values do not take more kernels.
    """

    def cut(row: torch.Tensor) -> Sequence[torch.Tensor]:
        """One view of a table's row for each value."""
        return row.unbind() if len(row) == len(sizes) else [piece.squeeze(0) for piece in row.split(sizes)]

    def firsts(row: torch.Tensor) -> Sequence[torch.Tensor]:
        """The first element of each such view, since all elements of a value have the same weight."""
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
