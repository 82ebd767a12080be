"""Adding up a record's numbers that are on an accelerator, in one call there and with no wait for it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lightning_lockstep.comm.agreement import Agreement, Scalar
from lightning_lockstep.comm.all_reduce import AllReduce
from lightning_lockstep.comm.flat import copy_all


class Term(NamedTuple):
    """One rank's number, as a tensor with no dimensions. With a weight of 0 it does not count, even if it is NaN."""

    value: torch.Tensor
    weight: Scalar = 1.0


class Total(NamedTuple):
    """The sum of the ranks' terms. `divisor` is the weight, or 1 where that is 0, and `mean` is divided by it."""

    weighted_sum: Scalar
    weight: Scalar
    divisor: Scalar
    mean: Scalar
    is_empty: torch.Tensor | bool  # whether the weight is 0


def add_up(agreement: Agreement, phase: str, terms: Sequence[Term | None]) -> list[Total]:
    """All ranks call this with lists of one length. The number of kernels does not depend on that length."""
    table = torch.zeros(2, len(terms), dtype=torch.float64, device=agreement.world.device)
    sums, weights = table
    places = zip(sums.unbind(), weights.unbind(), terms, strict=True)
    mine = [(value, weight, term) for value, weight, term in places if term is not None]
    copy_all([value for value, _, _ in mine], [term.value for _, _, term in mine])
    tensors = [(weight, term.weight) for _, weight, term in mine if isinstance(term.weight, torch.Tensor)]
    copy_all([weight for weight, _ in tensors], [given for _, given in tensors])
    if numbers := [(weight, float(term.weight)) for _, weight, term in mine if not torch.is_tensor(term.weight)]:
        torch._foreach_add_([weight for weight, _ in numbers], [given for _, given in numbers])
    sums.mul_(weights).masked_fill_(weights == 0, 0)

    all_reduce = AllReduce(agreement, agreement.group("scalars"), "scalars")
    all_reduce.start(table.view(-1))
    all_reduce.wait(phase)
    are_empty = weights == 0
    divisors = weights + are_empty
    columns = sums, weights, divisors, sums / divisors, are_empty
    return list(map(Total, *(column.unbind() for column in columns)))
