"""Mean cross-entropies, whose divisor is the number or the weight of their labels."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_lockstep.losses.calls import Call
from lightning_lockstep.losses.guesses.clues import Clues
from lightning_lockstep.losses.remarks import Reason
from lightning_lockstep.losses.rules.reductions import (
    count_of,
    is_in_checkpoint,
    label_weights,
    loss_reduction,
    reduction_of,
)
from lightning_lockstep.losses.tags import Join, Opaque, Reduction, Rows, Tag

NAMES = ("cross_entropy", "nll_loss")
_TINY = 1e-100


def by_labels(call: Call, result: Tensor, opaque: Opaque | None, clues: Clues) -> Reduction | None:
    """The node for a mean cross-entropy whose scores could not be followed. None for any other call.

    The ranks' values can still be weighted by their numbers of labels.
    """
    if call.name not in NAMES or (weights := label_weights(call)) is None:
        return None
    count = count_of(weights) * clues.sizes.real_fraction
    remark = None if opaque is None else opaque.remark
    place, column = call.site.place, call.site.column
    return Reduction(value=result.clone(), join=Join.MEAN, place=place, column=column, count=count, remark=remark)


def has_class_weights(call: Call) -> bool:
    """Whether `run_weighted` is needed, and can be used."""
    weight = call.kwargs.get("weight")
    if weight is None or weight.dtype == torch.float16 or loss_reduction(call.kwargs) != "mean":
        return False
    has_rows = all(isinstance(tag, Rows) and len(tag.axes) == 1 and tag.scale is None for tag in call.tags[:2])
    return has_rows and not call.args[1].is_floating_point() and not is_in_checkpoint()


def run_weighted(call: Call, clues: Clues) -> tuple[Tensor, Tag]:
    """Run a mean cross-entropy with class weights, and return its result and tag.

    It is taken as a sum and a division, since a rank whose labels all weigh 0 would otherwise get NaN gradients. With
    label smoothing such labels still add to the sum, so a tiny count in the place of 0 keeps that sum in the mean.
    """
    weights = label_weights(call)
    scores = call.tags[0]
    labels = call.tags[1]
    assert weights is not None and isinstance(scores, Rows) and isinstance(labels, Rows)
    summing = replace(call, kwargs={**call.kwargs, "reduction": "sum", "size_average": None, "reduce": None})
    counting = Call(torch.sum, "sum", False, (weights,), {}, [weights], [labels], call.site)
    summed = summing.function(*summing.args, **summing.kwargs)
    counted = weights.sum()
    result = summed / counted.to(summed.dtype)

    total = reduction_of(summing, summed, call.args[0], scores, clues.sizes.real_fraction)
    units = reduction_of(counting, counted, weights, labels, clues.sizes.real_fraction)
    if not (isinstance(total, Reduction) and isinstance(units, Reduction)):
        return result, call.opaque(Reason.HIDDEN)
    if clues.has_left_torch:
        clues.add_to_checksum(call, result, has_rows=True)
    value = total.value.double()
    count = units.value.double()
    divisor = count.clamp(min=_TINY)
    return result, Reduction(
        value=value / divisor,
        join=Join.MEAN,
        place=total.place,
        column=total.column,
        count=count_of(torch.where(value.detach() == 0, count, divisor)) * total.count,
        checksum=clues.checksum,
        remark=clues.detour,
    )
