"""Recognising a reduction over the batch, and saying how the ranks' results of it join."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from math import inf
from typing import Any

import torch
from torch import Tensor

from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.losses.calls import Call
from lightning_lockstep.losses.tags import Constant, Join, Node, Number, Operation, Reduction, Rows, Scale

JOINS = {
    **dict.fromkeys(("sum", "nansum", "count_nonzero", "bincount", "histc"), Join.SUM),
    **dict.fromkeys(("mean", "nanmean"), Join.MEAN),
    **dict.fromkeys(("max", "amax", "any"), Join.MAX),
    **dict.fromkeys(("min", "amin", "all"), Join.MIN),
    "logsumexp": Join.LOGSUMEXP,
}
NORMS = {"norm": "p", "linalg_norm": "ord", "linalg_vector_norm": "ord"}
SPREADS = ("var", "std")
PRODUCTS = ("matmul", "mm", "mv", "dot", "inner", "einsum", "tensordot")
_LOSS_JOINS = {"sum": Join.SUM, "mean": Join.MEAN, "batchmean": Join.MEAN}


def loss_reduction(kwargs: dict[str, Any]) -> str | None:
    """A loss function's `reduction`, which its deprecated arguments may override. None if it reduces nothing."""
    size_average = kwargs.get("size_average")
    reduce = kwargs.get("reduce")
    if size_average is None and reduce is None:
        return how if (how := kwargs.get("reduction")) in _LOSS_JOINS else None
    if reduce is False:
        return None
    return "sum" if size_average is False else "mean"


def reduced_dims(call: Call) -> list[int] | None:
    """The dimensions of its first tensor that a call reduces. None if it is no reduction that can be joined."""
    if call.name in ("bincount", "histc") or loss_reduction(call.kwargs):
        return [*range(call.tensors[0].dim())]
    if call.name in NORMS:
        return call.dims(position=2)
    is_of_two = call.name in ("max", "min") and len(call.tensors) > 1
    return call.dims() if (call.name in JOINS or call.name in SPREADS) and not is_of_two else None


def label_weights(call: Call) -> Tensor | None:
    """What each label adds to the divisor of a mean cross-entropy. None for any other call."""
    is_entropy = call.name in ("cross_entropy", "nll_loss")
    if not is_entropy or loss_reduction(call.kwargs) != "mean" or call.args[1].is_floating_point():
        return None
    labels = call.args[1]
    weight = call.kwargs["weight"]
    is_kept = labels != call.kwargs["ignore_index"]
    return is_kept if weight is None else weight.detach()[labels.long() * is_kept] * is_kept


def count_of(weights: Tensor) -> Scalar:
    count = weights.sum(dtype=torch.float64)
    return count.item() if count.is_cpu else count


def reduction_of(call: Call, result: Tensor, source: Tensor, rows: Rows, real_fraction: float) -> Node | None:
    """The node for a call that reduces the `rows` of `source`. None if the ranks' results cannot be joined.

    `real_fraction` is the fraction of the batch that is not padding. If the padding is known to be at the end of the
    rows, the call is made again without it. Otherwise the node's count is scaled by that fraction.
    """
    if rows.real_fraction is not None and rows.real_fraction < 1 and rows.axes and not source.is_meta:
        call, source = _without_padding(call, source, rows.real_fraction)
        with _apart_from_checkpoints():
            own = call.function(*call.args, **call.kwargs)
        result = own[0] if isinstance(own, tuple) else own
        rows = rows._replace(real_fraction=1.0)
    real_fraction = 1.0 if rows.real_fraction == 1 else real_fraction
    elements = source.numel() / max(result.numel(), 1)

    def leaf(join: Join, value: Tensor, count: Scalar | None = None) -> Reduction:
        is_per_sample = join is Join.MEAN and count is None and rows.per_sample > 0
        length = source.shape[rows.axes[0]] if rows.axes else 1
        if join is not Join.MEAN:
            count = 1.0
        elif count is None:
            count = elements
        return Reduction(
            value=value,
            join=join,
            place=call.site.place,
            column=call.site.column,
            count=count if real_fraction == 1 else count * real_fraction,
            holds_sum=join is Join.SUM,
            is_per_sample=is_per_sample,
            is_empty=source.numel() == 0,
            checksum=elements * rows.per_sample / length if is_per_sample and length else 0.0,
        )

    if call.name in NORMS or call.name in SPREADS:
        with _apart_from_checkpoints():
            node = _norm(call, result, leaf) if call.name in NORMS else _spread(call, result, leaf, elements)
        return node if rows.scale is None else None

    how = loss_reduction(call.kwargs)
    join = _LOSS_JOINS[how] if how else JOINS.get(call.name, Join.SUM)
    count: Scalar | None = None
    if (weights := label_weights(call)) is not None:
        count = count_of(weights)
    elif how == "batchmean" or call.name == "ctc_loss":
        count = source.shape[0 if how == "batchmean" else 1]
    elif call.name == "nanmean" or (how == "mean" and call.name in ("mse_loss", "l1_loss") and _has_weight(call)):
        if result.dim():
            return None
        count = count_of(call.kwargs["weight"] if how else ~source.isnan())
    if rows.scale is None:
        return leaf(join, result.clone(), count)
    if how or join not in (Join.SUM, Join.MEAN) or rows.scale.node.opaque is not None:
        return None
    return rescaled(leaf(join, unscaled(result, rows.scale), count), rows.scale, result)


def tally_of(call: Call, result: Tensor, real_fraction: float) -> Operation:
    """The node for a call that adds rows to the entries of its first tensor, such as totals by class."""
    base = call.tags[0] if isinstance(call.tags[0], Node) else Constant(value=call.tensors[0])
    with _apart_from_checkpoints():
        added = call.function(torch.zeros_like(result), *call.args[1:], **call.kwargs)
    args = base, Reduction(value=added, join=Join.SUM, place=call.site.place, count=real_fraction, holds_sum=True)
    return Operation(value=result.clone(), function=("Tensor", "add"), args=args, inputs=[*args], holds_sum=True)


def unscaled(value: Tensor, scale: Scale) -> Tensor:
    """What a sum would be if its rows had not been scaled."""
    factor = scale.node.value
    factor = factor.reshape(()) if isinstance(factor, Tensor) else factor
    with _apart_from_checkpoints():
        return value * factor if scale.divides else value / factor


def rescaled(node: Reduction, scale: Scale, result: Tensor) -> Operation:
    """The node for a reduction of scaled rows, as the reduction of the unscaled ones followed by the scaling."""
    by = scale.node
    if isinstance(by, Number) and not node.holds_sum:
        by = Number(value=by.value)
    is_divided = isinstance(by, Number) and by.evidence.looks_like_count > 0
    holds_sum = node.holds_sum and not (scale.divides and by.holds_sum)
    function = "Tensor", "div" if scale.divides else "mul"
    return Operation(
        value=result.clone(),
        function=function,
        args=(node, by),
        inputs=[node, by],
        holds_sum=holds_sum,
        is_divided=is_divided,
    )


def _has_weight(call: Call) -> bool:
    return call.kwargs.get("weight") is not None


def _norm(call: Call, result: Tensor, leaf: Callable[..., Reduction]) -> Node | None:
    power = call.argument(1, NORMS[call.name])
    is_of_matrix = call.name == "linalg_norm" and len(call.dims(position=2)) == 2
    if power is None or power == "fro":
        power = 2
    elif is_of_matrix or isinstance(power, str) or power <= 0:
        return None
    if power == inf:
        return leaf(Join.MAX, result.clone())
    total = leaf(Join.SUM, result.double() ** power)
    args = total, Number(value=1 / power)
    return Operation(value=result.clone(), function=("tail", "root"), args=args, inputs=[*args], holds_sum=True)


def _spread(call: Call, result: Tensor, leaf: Callable[..., Reduction], elements: float) -> Node:
    """A variance joins by the ranks' means, mean squares and counts."""
    flags = [each for each in call.args if type(each) is bool]
    correction = call.kwargs.get("correction", call.kwargs.get("unbiased", flags[0] if flags else None))
    variance, mean = (each.double() for each in torch.var_mean(call.tensors[0], call.dims(), correction=0))
    args = (
        leaf(Join.MEAN, mean.view(result.shape)),
        leaf(Join.MEAN, (variance + mean**2).view(result.shape)),
        leaf(Join.SUM, torch.tensor(elements, dtype=torch.float64)),
        Number(value=1.0 if correction is None else float(correction)),
    )
    return Operation(value=result.clone(), function=("tail", call.name), args=args, inputs=[*args])


def _without_padding(call: Call, source: Tensor, own: float) -> tuple[Call, Tensor]:
    """The call and its `source`, with the padding cut from every argument that has rows.

    A loss function's target may have been made in the step and have no tag, so it is recognised by its length.
    """
    tag = call.tag_of(source)
    assert isinstance(tag, Rows)
    length = source.shape[tag.axes[0]]
    shortened = {}
    for tensor, tag in zip(call.tensors, call.tags, strict=True):
        is_target = any(tensor is each for each in call.args) and tensor.shape[:1] == (length,)
        target_axes = (0,) if is_target else ()
        if axes := tag.axes if isinstance(tag, Rows) else target_axes:
            shortened[id(tensor)] = tensor.narrow(axes[0], 0, round(length * own))
    call = replace(
        call,
        args=tuple(shortened.get(id(each), each) for each in call.args),
        kwargs={name: shortened.get(id(each), each) for name, each in call.kwargs.items()},
        tensors=[shortened.get(id(each), each) for each in call.tensors],
    )
    return call, shortened[id(source)]


def is_in_checkpoint() -> bool:
    """Whether activation checkpointing is on. It runs code again unrecorded, and expects the same saved tensors."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def _apart_from_checkpoints() -> AbstractContextManager[None]:
    """Wrap our own extra operations, so that activation checkpointing does not see the tensors that they save."""
    if not is_in_checkpoint():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
