"""The ways in which a call relates samples to each other and still leaves a row for each."""

import re
from typing import Any

import torch
from torch import Tensor

from lightning_lockstep.losses.calls import Call, is_pointwise
from lightning_lockstep.losses.tags import Order, Rows, Shared

# These mix the entries along the dimensions that they are given. Each maps to that argument's position and default.
_ALONG_DIMS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "flip", "unique"), (1, None)),
    **dict.fromkeys(("softmax", "log_softmax", "softmin", "gumbel_softmax", "sort", "argsort"), (1, -1)),
    **dict.fromkeys(("median", "nanmedian", "argmax", "argmin", "prod", "std_mean", "var_mean"), (1, None)),
    **dict.fromkeys(("roll", "quantile", "nanquantile"), (2, None)),
    **dict.fromkeys(("topk", "kthvalue", "diff", "fft_fft", "fft_rfft"), (2, -1)),
    "normalize": (2, 1),
}
# These mix the entries along their last two dimensions.
_ALONG_LAST = dict.fromkeys(("pdist", "cov", "svd", "linalg_svd", "linalg_svdvals", "scaled_dot_product_attention"), 2)
_WINDOWED = re.compile(r"(?:conv|pool)\w*(\d)d")


def works_along_rows(call: Call, source: Tensor, rows: Rows) -> bool:
    """Whether a call mixes the entries of `source`, its first tensor, along the batch's axis."""
    if not rows.axes:
        return False
    name = call.name
    (axis,) = rows.axes
    if name in _ALONG_DIMS:
        are_lengths = source.dim() == 1 and source.dtype in (torch.int32, torch.int64) and rows.per_sample < 2
        gives_offsets = name == "cumsum" and are_lengths
        return axis in call.dims(*_ALONG_DIMS[name]) and not gives_offsets
    if name == "batch_norm":  # The calls of BatchNorm layers are skipped, so this one is the step's own.
        return bool(call.argument(5, "training"))
    last = _ALONG_LAST.get(name, 0)
    if name in ("layer_norm", "rms_norm"):
        last = len(call.argument(1, "normalized_shape"))
    elif name[-1] == "d" and (windowed := _WINDOWED.search(name)):
        last = int(windowed[1])
    return axis >= source.dim() - last and source.shape[axis] > 1 and (rows.per_sample > 0 or name == "pdist")


def order_after(call: Call, operands: list[tuple[Tensor, Rows]]) -> Any:
    """The order of the result's rows. None if the call pairs rows in different orders, or weighs them by position."""
    known = [tag.order for _, tag in operands if tag.order is not Order.ANY]
    is_reordered = bool(known) and known[0] is not Order.OWN
    if len(operands) < len(call.tensors) and is_pointwise(call.name) and _weighs_places(call, operands, is_reordered):
        return None
    for order in known:
        if order is not known[0]:
            return None
    if is_reordered and len(known) < len(operands):
        # Rows that still have an entry for each sample are in the batch's order, whatever has happened to them.
        return None if any(tag.per_sample and tag.order is Order.ANY for _, tag in operands) else Order.ANY
    return known[0] if known else Order.ANY


def _weighs_places(call: Call, operands: list[tuple[Tensor, Rows]], is_reordered: bool) -> bool:
    """Whether the rows are combined with weights that depend on a sample's position in the batch.

    That is so for a `Shared.RAMP` along their axis, and for any tensor along it once they have been reordered.
    """
    source, rows = operands[0]
    from_end = source.dim() - rows.axes[0] if rows.axes else 0
    for tensor, tag in zip(call.tensors, call.tags, strict=True):
        is_along = 0 < from_end <= tensor.dim() and tensor.shape[-from_end] > 1 and not isinstance(tag, Rows)
        if is_along and (is_reordered or (tag is Shared.RAMP and tensor.is_floating_point())):
            return True
    return False
