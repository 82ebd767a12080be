"""Where a call has put the batch's axis."""

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_lockstep.losses.calls import RESHAPES, Call, is_pointwise
from lightning_lockstep.losses.tags import Rows

_PRIME = 10007  # the number of samples in a trial, which no real axis is likely to have
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class _Blank(NamedTuple):
    """Stands for a tensor in a *trial*, which repeats a call on meta tensors with another number of samples."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def axes_after(call: Call, result: Tensor, position: int | None) -> tuple[int, ...]:
    """The axes of `result` that hold samples. There is none if the call has mixed all samples into each element.

    `position` is the result's index, if the call has returned several.
    """
    operands = [(tensor, tag) for tensor, tag in zip(call.tensors, call.tags, strict=True) if isinstance(tag, Rows)]
    if is_pointwise(call.name) or call.name in ("expand", "expand_as", "broadcast_tensors", "repeat"):
        return tuple(sorted({axis + result.dim() - tensor.dim() for tensor, rows in operands for axis in rows.axes}))
    if call.name in RESHAPES and call.name != "unsqueeze" and len(operands[0][1].axes) == 1:
        return _after_reshape(call, *operands[0], result.shape)
    if call.name in _RECURRENT and position:  # Final states have the shape (layers, batch, features).
        return (1,)

    lengths = [(tensor.shape, tensor.shape[axis]) for tensor, rows in operands for axis in rows.axes]
    if all(length > 1 and shape.count(length) == 1 == result.shape.count(length) for shape, length in lengths):
        return tuple(sorted({result.shape.index(length) for _, length in lengths}))
    tried = _shape_in_trial(call, position)
    if tried is not None and len(tried) == result.dim():
        return tuple(axis for axis, size in enumerate(tried) if size != result.shape[axis])
    tensor, rows = operands[0]
    return tuple(axis_by_size(result.shape, tensor.shape[axis], axis) for axis in rows.axes[:1] if result.dim())


def axis_by_size(shape: torch.Size, length: int, before: int) -> int:
    """The axis that has this length. The index that it had `before` is preferred, and is used if none has it."""
    before = min(before, len(shape) - 1)
    return shape.index(length) if shape[before] != length and length in shape else before


def _after_reshape(call: Call, tensor: Tensor, rows: Rows, shape: torch.Size) -> tuple[int, ...]:
    """A reshape keeps the order of the elements, so the axis is found by the number of slices that come before it."""
    (axis,) = rows.axes
    length = tensor.shape[axis]
    if call.name == "squeeze":
        dropped = [dim for dim in call.dims() if tensor.shape[dim] == 1]
        return () if axis in dropped else (axis - sum(dim < axis for dim in dropped),)
    if shape[: axis + 1] == tensor.shape[: axis + 1]:
        return (axis,)
    if length == 0:
        return (shape.index(0),)
    outer = prod(tensor.shape[:axis])
    if length == 1:
        return tuple(place for place in range(len(shape)) if prod(shape[: place + 1]) >= outer)[:1]
    # The axis may have been merged with its neighbours, or split as (samples, steps) or as (steps, samples).
    samples = length // (rows.per_sample or 1)
    ones = [place for place in range(len(shape) - 1) if shape[place] == 1 and prod(shape[:place]) == outer]
    if samples == 1 and ones:
        return (ones[0],)
    places = [place for place in range(len(shape)) if prod(shape[:place]) < outer * length]
    places = [place for place in places if prod(shape[: place + 1]) > outer]
    return (next((place for place in places if shape[place] % samples == 0), places[0]),)


def _shape_in_trial(call: Call, position: int | None) -> torch.Size | None:
    """The result's shape if there were another number of samples. None if the call needs values or spells sizes out."""
    named = tuple((name, _blank(value, call)) for name, value in call.kwargs.items())
    return _try(call.function, _blank(call.args, call), named, position)


def _blank(value: Any, call: Call) -> Any:
    """A trial's argument, in a form that can be hashed. A container becomes a tuple that starts with its type."""
    if isinstance(value, list | tuple):
        return list if isinstance(value, list) else tuple, *(_blank(each, call) for each in value)
    if isinstance(value, slice):
        return slice, *(_blank(each, call) for each in (value.start, value.stop, value.step))
    if not isinstance(value, Tensor):
        return value
    axes = tag.axes if isinstance(tag := call.tag_of(value), Rows) else ()
    return _Blank(tuple(_PRIME if axis in axes else size for axis, size in enumerate(value.shape)), value.dtype)


@lru_cache(maxsize=4096)
def _try(function: Any, args: Any, named: Any, position: int | None) -> torch.Size | None:
    def made(value: Any) -> Any:
        if isinstance(value, _Blank):
            return torch.empty(value.shape, dtype=value.dtype, device="meta")
        if not isinstance(value, tuple):
            return value
        kind = value[0]
        items = [made(each) for each in value[1:]]
        return slice(*items) if kind is slice else kind(items)

    try:
        result = function(*made(args), **{name: made(value) for name, value in named})
    except Exception:  # Torch has many ways to say that it cannot do this without data.
        return None
    return (result if position is None else result[position]).shape
