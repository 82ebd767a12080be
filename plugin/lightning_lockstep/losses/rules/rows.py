"""Following the batch's rows through an ordinary call, and noticing when one relates samples to each other."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from lightning_lockstep.losses.calls import CASTS, COPIES, RESHAPES, Call, is_pointwise
from lightning_lockstep.losses.guesses import counts
from lightning_lockstep.losses.guesses.clues import Clues
from lightning_lockstep.losses.remarks import Reason, Remark
from lightning_lockstep.losses.rules.axes import axes_after
from lightning_lockstep.losses.rules.reductions import PRODUCTS, reduced_dims, reduction_of
from lightning_lockstep.losses.rules.tail import MOST_ELEMENTS
from lightning_lockstep.losses.tags import Node, Number, Opaque, Order, Rows, Scale, Shared, Tag

# These mix the entries along a dimension. Each has the position of that argument, and its default.
_MIXING: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "flip", "unique"), (1, None)),
    **dict.fromkeys(("softmax", "log_softmax", "softmin", "gumbel_softmax", "sort", "argsort"), (1, -1)),
    **dict.fromkeys(("median", "nanmedian", "argmax", "argmin", "prod", "std_mean", "var_mean"), (1, None)),
    **dict.fromkeys(("roll", "quantile", "nanquantile"), (2, None)),
    **dict.fromkeys(("topk", "kthvalue", "diff", "fft_fft", "fft_rfft"), (2, -1)),
    **dict.fromkeys(("pdist", "flipud", "cov", "corrcoef", "linalg_svd", "linalg_svdvals", "svd"), (9, None)),
    "normalize": (2, 1),
}
_KEEPING_SCALE = {"mul", "neg", "sum", "mean", "where", "masked_fill", "nan_to_num", "expand", "expand_as"}
_KEEPING_SCALE |= {"transpose", "permute", "t", "T", *RESHAPES, *CASTS, *COPIES}


def follow_rows(call: Call, result: Tensor, position: int | None, clues: Clues) -> Tag:
    """The tag for the result of a call that has rows among its tensors."""
    operands = [(tensor, tag) for tensor, tag in zip(call.tensors, call.tags, strict=True) if isinstance(tag, Rows)]
    source, rows = operands[0]
    if pairs := next((tag for _, tag in operands if len(tag.axes) > 1), None):
        return _follow_pairs(call, result, position, pairs)
    if call.name == "cat" and rows.axes == (call.argument(1, "dim", call.kwargs.get("axis", 0)) % result.dim(),):
        return _concatenated(call, rows, clues)
    scale = _scale(call, operands, clues)
    order = _order(call, operands, result)
    if isinstance(scale, Opaque) or order is None:
        return scale if isinstance(scale, Opaque) else call.opaque(Reason.RELATES)
    if len(operands) > 1:
        own = next((tag.own for _, tag in operands if tag.own is not None), None)
        rows = Rows(rows.axes, max(tag.per_sample for _, tag in operands), order, own, scale)
    elif scale is not rows.scale or rows.compared is not None:
        rows = rows._replace(scale=scale, compared=None)

    is_first = source is call.tensors[0]
    if call.name in _MIXING and is_first and not set(rows.axes).isdisjoint(call.dims(*_MIXING[call.name])):
        is_sorting = call.name in ("sort", "argsort")
        if is_sorting:
            return rows._replace(order=call.args, own=clues.sizes.unknown_part)
        are_lengths = source.dim() == 1 and source.dtype in (torch.int32, torch.int64) and rows.per_sample < 2
        if not (call.name == "cumsum" and are_lengths):  # That gives the samples' offsets.
            return call.opaque(Reason.RELATES)
    if call.name == "batch_norm" and call.argument(5, "training"):  # The calls of BatchNorm layers are skipped.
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
    if position:  # where the largest element is, and not what it is
        return call.opaque(Reason.RELATES)
    clues.reduced.add((source.shape, rows.axes))
    node = reduction_of(call, result, source, rows, clues.sizes.kept) if result.numel() <= MOST_ELEMENTS else None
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
    own = rows.own if stays_together and per_sample else clues.sizes.unknown_part
    return rows._replace(axes=axes, per_sample=per_sample, own=own)


def _concatenated(call: Call, rows: Rows, clues: Clues) -> Tag:
    """Rows that are joined to the other ranks' are the same everywhere. Those joined to a memory bank are related."""
    if any(isinstance(tag, Shared) and tag >= Shared.SENT for tag in call.tags):
        return Shared.SENT
    others = [tensor for tensor, tag in zip(call.tensors, call.tags, strict=True) if not isinstance(tag, Rows)]
    if any(tensor.dim() > 1 and len(tensor) and clues.sizes.rows_by_size(tensor) is None for tensor in others):
        return call.opaque(Reason.RELATES)
    return (
        rows if len(call.tensors) == 1 and rows.per_sample else Rows(rows.axes, 0, Order.ANY, clues.sizes.unknown_part)
    )


def _follow_pairs(call: Call, result: Tensor, position: int | None, pairs: Rows) -> Tag:
    """A matrix of all pairs relates no samples if only its diagonal is used, as for the overlap of matched boxes."""
    if call.name in ("diag", "diagonal") and result.dim() == 1 and len(call.args) == 1 and not call.kwargs:
        return Rows(order=Order.ANY, own=pairs.own)
    if is_pointwise(call.name) or call.name in ("max", "min") and len(call.tensors) == 2:
        return pairs._replace(axes=axes_after(call, result, position))
    dims = reduced_dims(call)
    if dims is not None and min(dims) > max(pairs.axes):
        return pairs
    return Opaque(Remark(Reason.RELATES, pairs.place))


def _order(call: Call, operands: list[tuple[Tensor, Rows]], result: Tensor) -> Any:
    """The order of the result's rows. None if the call pairs rows that are in different orders."""
    orders = [tag.order for _, tag in operands]
    if not all(isinstance(order, Order) for order in orders) and is_pointwise(call.name):
        # Sorted rows may be weighted by their places.
        tensor, rows = operands[0]
        back = rows.axes[0] - tensor.dim() if rows.axes else 0
        others = (each for each, tag in zip(call.tensors, call.tags, strict=True) if not isinstance(tag, Rows))
        if back and any(each.dim() >= -back and each.shape[back] > 1 for each in others):
            return None
    known = [order for order in orders if order is not Order.ANY]
    if any(order is not known[0] for order in known):
        return None
    if len(known) < len(orders):
        # Rows that came from the whole batch are in its order, whatever has happened to them.
        is_whole = any(tag.per_sample and tag.order is Order.ANY for _, tag in operands)
        if known and not isinstance(known[0], Order):
            return None if is_whole else Order.ANY
    return known[0] if known else Order.ANY


def _scale(call: Call, operands: list[tuple[Tensor, Rows]], clues: Clues) -> Scale | Opaque | None:
    """Rows may be divided by a count before they are added up. Any other way back from a reduction relates them."""
    scales = [tag.scale for _, tag in operands if tag.scale is not None]
    nodes = [tag for tag in call.tags if isinstance(tag, Node)]
    is_numerator = call.name == "div" and len(call.args) == 2 and call.args[0] is operands[0][0]
    if is_numerator and not nodes and type(number := call.args[1]) in (int, float):
        if isinstance(source := clues.escaped_as(number), Node) and isinstance(number, float):
            nodes = [source]
        elif number == int(number) > 0 and not scales and number not in call.site.literals:
            return Scale(counts.divisor(number, call.site, clues), divides=True)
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
