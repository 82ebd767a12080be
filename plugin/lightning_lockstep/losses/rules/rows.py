"""Following the batch's rows through an ordinary call, and noticing when one relates samples to each other."""

from math import prod

from torch import Tensor

from lightning_lockstep.losses.calls import CASTS, COPIES, RESHAPES, Call, is_pointwise
from lightning_lockstep.losses.guesses import counts
from lightning_lockstep.losses.guesses.clues import Clues
from lightning_lockstep.losses.remarks import Reason, Remark
from lightning_lockstep.losses.rules.axes import axes_after
from lightning_lockstep.losses.rules.mixing import order_after, works_along_rows
from lightning_lockstep.losses.rules.reductions import PRODUCTS, reduced_dims, reduction_of
from lightning_lockstep.losses.rules.tail import fits_in_tail
from lightning_lockstep.losses.tags import Node, Number, Opaque, Order, Rows, Scale, Shared, Tag

_KEEPING_SCALE = {"mul", "neg", "sum", "mean", "where", "masked_fill", "nan_to_num", "expand", "expand_as"}
_KEEPING_SCALE |= {"matmul", "dot", "mv", "transpose", "permute", "t", "T", *RESHAPES, *CASTS, *COPIES}


def follow_rows(call: Call, result: Tensor, position: int | None, clues: Clues) -> Tag:
    """The tag for the result of a call that has rows among its tensors."""
    operands = [(tensor, tag) for tensor, tag in zip(call.tensors, call.tags, strict=True) if isinstance(tag, Rows)]
    source, rows = operands[0]
    if pairs := next((tag for _, tag in operands if len(tag.axes) > 1), None):
        return _follow_pairs(call, result, position, pairs)
    if call.name == "cat" and rows.axes == (call.argument(1, "dim", call.kwargs.get("axis", 0)) % result.dim(),):
        return _concatenated(call, rows, clues)
    scale = _scale(call, operands, clues)
    order = order_after(call, operands) if len(call.tensors) > 1 else rows.order
    if isinstance(scale, Opaque) or order is None:
        return scale if isinstance(scale, Opaque) else call.opaque(Reason.RELATES)
    if len(operands) > 1:
        own = next((tag.real_fraction for _, tag in operands if tag.real_fraction is not None), None)
        rows = Rows(rows.axes, max(tag.per_sample for _, tag in operands), order, own, scale)
    elif scale is not rows.scale or rows.compared is not None:
        rows = rows._replace(scale=scale, compared=None)

    is_first = source is call.tensors[0]
    if is_first and not is_pointwise(call.name) and works_along_rows(call, source, rows):
        if call.name in ("sort", "argsort"):
            return rows._replace(order=call.args, real_fraction=clues.sizes.unknown_fraction)
        return call.opaque(Reason.RELATES)
    dims = reduced_dims(call)
    if dims is not None and (not is_first or set(rows.axes) <= set(dims)) and (rows.axes or result.dim() == 0):
        return _reduced(call, result, position, source, rows, clues)

    axes = axes_after(call, result, position) if any(tag.axes for _, tag in operands) else ()
    if len(axes) > 1:
        return Rows(axes, place=call.site.place)
    if not axes:
        if call.name in PRODUCTS:
            return _reduced(call, result, position, source, rows, clues)
        is_squeezed = not rows.axes or (call.name in RESHAPES and source.shape[rows.axes[0]] == 1)
        return rows._replace(axes=()) if is_squeezed else call.opaque(Reason.RELATES)
    if call.name == "eq" and not rows.per_sample and source.dim() == 1 and type(call.args[1]) is int:
        return rows._replace(compared=(source, call.args[1]))
    return _resized(call, source, rows, result, axes, clues)


def _reduced(call: Call, result: Tensor, position: int | None, source: Tensor, rows: Rows, clues: Clues) -> Tag:
    if position:  # The second result of `max` or `min` is an index into this rank's samples.
        return call.opaque(Reason.RELATES)
    clues.reduced.add((source.shape, rows.axes))
    if rows.axes and not rows.per_sample:
        clues.sizes.counts.add(source.shape[rows.axes[0]])
    node = reduction_of(call, result, source, rows, clues.sizes.real_fraction) if fits_in_tail(result) else None
    return node or call.opaque(Reason.HIDDEN)


def _resized(call: Call, source: Tensor, rows: Rows, result: Tensor, axes: tuple[int, ...], clues: Clues) -> Rows:
    """A reshape or a repeat may change the number of rows that each sample has."""
    before, after = source.shape[rows.axes[0]] if rows.axes else 1, result.shape[axes[0]]
    if before == after:
        return rows if rows.axes == axes else rows._replace(axes=axes)
    per_sample, rest = divmod(rows.per_sample * after, before or 1)
    # Padding stays at the end only if each sample's rows stay together.
    outer = prod(source.shape[: rows.axes[0]]) if rows.axes else 1
    stays_together = call.name in (*RESHAPES, "repeat_interleave") and outer == prod(result.shape[: axes[0]])
    if rest or not (stays_together or call.name in RESHAPES):
        per_sample = 0
    own = rows.real_fraction if stays_together and per_sample else clues.sizes.unknown_fraction
    return rows._replace(axes=axes, per_sample=per_sample, real_fraction=own)


def _concatenated(call: Call, rows: Rows, clues: Clues) -> Tag:
    """The tag for a `cat` along the rows.

    With what other ranks have sent, the result is the same everywhere. With a memory bank, it relates samples.
    """
    if any(isinstance(tag, Shared) and tag >= Shared.SENT for tag in call.tags):
        return Shared.SENT
    others = [tensor for tensor, tag in zip(call.tensors, call.tags, strict=True) if not isinstance(tag, Rows)]
    if any(tensor.dim() > 1 and len(tensor) and clues.sizes.rows_by_size(tensor) is None for tensor in others):
        return call.opaque(Reason.RELATES)
    return (
        rows
        if len(call.tensors) == 1 and rows.per_sample
        else Rows(rows.axes, 0, Order.ANY, clues.sizes.unknown_fraction)
    )


def _follow_pairs(call: Call, result: Tensor, position: int | None, pairs: Rows) -> Tag:
    """A matrix of all pairs relates no samples if only its diagonal is used, as for the overlap of matched boxes."""
    if call.name in ("diag", "diagonal") and result.dim() == 1 and len(call.args) == 1 and not call.kwargs:
        return Rows(order=Order.ANY, real_fraction=pairs.real_fraction)
    if is_pointwise(call.name) or (call.name in ("max", "min") and len(call.tensors) == 2):
        return pairs._replace(axes=axes_after(call, result, position))
    dims = reduced_dims(call)
    if dims is not None and min(dims) > max(pairs.axes):
        return pairs
    return Opaque(Remark(Reason.RELATES, pairs.place))


def _scale(call: Call, operands: list[tuple[Tensor, Rows]], clues: Clues) -> Scale | Opaque | None:
    """The scale of the call's result, if it has one.

    Rows may be multiplied or divided by a reduction or a count before they are added up, as in `(x / n).sum()`. Any
    other use of a reduction on rows relates the samples to each other, and gives `Opaque`.
    """
    scales = [tag.scale for _, tag in operands if tag.scale is not None]
    nodes = [tag for tag in call.tags if isinstance(tag, Node)]
    is_numerator = call.name == "div" and len(call.args) == 2 and call.args[0] is operands[0][0]
    number = call.args[1] if len(call.args) == 2 and (is_numerator or call.name == "mul") else None
    if isinstance(number, float) and isinstance(source := clues.escaped_as(number), Node):
        nodes = [source]
    elif (
        type(number) in (int, float) and not scales and (scale := counts.scale(number, call.site, clues, is_numerator))
    ):
        return scale
    if nodes:
        if not nodes[0].value.is_floating_point() and not is_pointwise(call.name):
            return None  # It is a length or an index.
        is_factor = (is_numerator or call.name == "mul") and nodes[0].value.numel() == 1
        if not is_factor or scales or nodes[0].opaque is not None:
            return nodes[0].opaque or call.opaque(Reason.RELATES)
        return Scale(nodes[0], divides=is_numerator)
    if not scales:
        return None

    is_linear = call.name in _KEEPING_SCALE or (is_numerator and operands[0][1].scale is not None)
    is_shared = len(scales) == len(call.tensors) and all(each.node is scales[0].node for each in scales)
    if (is_linear and len(scales) == 1) or (call.name in ("add", "sub", "where") and is_shared and len(scales) > 1):
        return scales[0]
    if call.name in ("isnan", "isinf", "isfinite", "sign"):
        return None
    for scale in scales:
        if not isinstance(number := scale.node, Number):
            return number.opaque or call.opaque(Reason.RELATES)
        if call.name in ("add", "sub") and number.evidence.looks_like_count and type(number.value) is int:
            return Opaque(Remark(Reason.HIDDEN, number.place))
    return None
