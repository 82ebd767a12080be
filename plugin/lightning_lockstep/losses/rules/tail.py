"""Recording an operation on the results of reductions, so that any rank can run it again on the totals."""

import re
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor

from lightning_lockstep.losses import functions
from lightning_lockstep.losses.calls import CASTS, COPIES, RESHAPES, Call, is_pointwise
from lightning_lockstep.losses.guesses import counts
from lightning_lockstep.losses.guesses.clues import Clues
from lightning_lockstep.losses.remarks import Reason
from lightning_lockstep.losses.rules.operands import ARITHMETIC, is_written_for_ddp, operand
from lightning_lockstep.losses.tags import FOR_DDP, Constant, Join, Node, Number, Opaque, Operation

MOST_ELEMENTS = 1 << 14

_LINEAR = {"add", "sub", "__rsub__", "neg", "stack", "cat", "sum", "mean", "__getitem__", "__setitem__", "unbind"}
_RANDOM = re.compile("dropout|rand|bernoulli|multinomial|^normal$|uniform|gumbel|^poisson$|exponential")
_PLAIN = (bool, int, str, NoneType, EllipsisType)


class _CannotReplay(Exception):
    """The function or an argument cannot be sent to the other ranks."""


def follow_tail(call: Call, result: Tensor, position: int | None, clues: Clues) -> Node | Opaque:
    """The tag for the result of a call that has nodes among its tensors, and no rows."""
    opaque = None
    are_fit = fits_in_tail(result)
    for tensor, tag in zip(call.tensors, call.tags, strict=True):
        opaque = opaque or (tag if isinstance(tag, Opaque) else getattr(tag, "opaque", None))
        are_fit &= fits_in_tail(tensor)
    if not are_fit or _RANDOM.search(call.name):
        return opaque or call.opaque(Reason.HIDDEN)
    first = call.tags[0]
    if isinstance(first, Node) and _is_copy(call, result):
        return first if result.requires_grad == first.value.requires_grad else _detached(first)
    if is_written_for_ddp(call, clues):
        return FOR_DDP

    try:
        node = _operation(call, result, clues)
    except _CannotReplay:
        return opaque or call.opaque(Reason.HIDDEN)
    if opaque is not None and not _is_linear(call, node):
        return opaque
    if position is not None:
        node = _derived(node, ("tail", "item"), position)
    node.value = result.clone()
    node.opaque = opaque
    return node


def fits_in_tail(tensor: Tensor) -> bool:
    """Each of a tail's leaves travels in a record, which has room for only so many real numbers."""
    return tensor.numel() <= MOST_ELEMENTS and tensor.layout is torch.strided and not tensor.is_complex()


def without_detach(node: Node) -> Node:
    while isinstance(node, Operation) and node.function == ("Tensor", "detach"):
        node = node.inputs[0]
    return node


def _is_copy(call: Call, result: Tensor) -> bool:
    """Tails are replayed in float64 on one device, so a cast or a move changes nothing in them."""
    source = call.tensors[0]
    if not (call.name in CASTS or call.name in COPIES or (call.name in ("mean", "sum") and not source.dim())):
        return False
    is_same_kind = result.dtype == source.dtype or (result.is_floating_point() and source.is_floating_point())
    return is_same_kind and result.shape == source.shape


def _derived(node: Node, function: functions.Name, *more: Any) -> Operation:
    """The node for a function of one other node. The caller sets its value."""
    return Operation(
        value=None,
        function=function,
        args=(node, *more),
        inputs=[node],
        holds_sum=node.holds_sum,
        is_divided=node.is_divided,
        opaque=node.opaque,
    )


def _detached(node: Node) -> Operation:
    detached = _derived(node, ("Tensor", "detach"))
    detached.value = node.value.detach()
    return detached


def _operation(call: Call, result: Tensor, clues: Clues) -> Operation:
    inputs: list[Node] = []
    if call.name in CASTS or call.name in COPIES:
        function, given, named = ("Tensor", "to"), (call.tensors[0], result.dtype), {}
    else:
        function, given, named = _function_name(call), call.args, call.kwargs
    args = _recorded(given, call, inputs, clues)
    kwargs = {name: _recorded(value, call, inputs, clues) for name, value in named.items()} if named else {}

    has_count = False
    if call.name in ARITHMETIC and len(args) == len(inputs) == 2 and not kwargs:
        place = 1 if call.name == "div" or isinstance(call.tag_of(given[0]), Node) else 0
        if (found := operand(call, given[place], inputs[place], inputs[1 - place], clues)) is None:
            raise _CannotReplay
        inputs[place] = found
        args = tuple(inputs)
        has_count = call.name in ("mul", "div") and isinstance(found, Number) and found.evidence.looks_like_count > 0
    elif is_pointwise(call.name):
        for number in inputs:
            if isinstance(number, Number) and number.value not in call.site.literals:
                number.remark = counts.constant(number.value, call.site, clues).remark

    node = Operation(value=None, function=function, args=args, kwargs=kwargs, inputs=inputs, is_divided=True)
    for each in inputs:
        node.holds_sum |= each.holds_sum
        node.is_divided &= has_count or each.is_divided or not each.holds_sum
    node.holds_sum &= not (call.name == "div" and len(inputs) == 2 and inputs[1].holds_sum)
    return node


def _recorded(value: Any, call: Call, inputs: list[Node], clues: Clues) -> Any:
    """An argument with nodes in the place of its tensors, and of numbers that may change. They join `inputs` too."""
    if type(value) in (list, tuple, torch.Size):
        items = [_recorded(each, call, inputs, clues) for each in value]
        return items if type(value) is list else tuple(items)
    if isinstance(value, Tensor):
        inputs.append(_node_of(value, call))
        return inputs[-1]
    if isinstance(value, float) or (type(value) is int and is_pointwise(call.name)):
        source = clues.escaped_as(value) if isinstance(value, float) else None
        inputs.append(_detached(source) if isinstance(source, Node) else Number(value=value))
        return inputs[-1]
    if isinstance(value, torch.dtype):
        return torch.float64 if value.is_floating_point else value
    parts = (value.start, value.stop, value.step) if isinstance(value, slice) else (value,)
    if not all(isinstance(each, _PLAIN) for each in parts):
        raise _CannotReplay
    return value


def _node_of(tensor: Tensor, call: Call) -> Node:
    tag = call.tag_of(tensor)
    if isinstance(tag, Node):
        return tag
    if not isinstance(tag, Opaque):
        return Constant(value=tensor.clone())
    if tensor.numel() != 1:
        raise _CannotReplay
    return Constant(value=tensor.clone(), join=Join.MEAN, opaque=tag)


def _is_linear(call: Call, node: Operation) -> bool:
    """Whether the operation is linear, so that an opaque input can count by samples while the others stay exact."""
    if call.name in _LINEAR or call.name in RESHAPES:
        return True
    if call.name not in ("mul", "div") or len(node.inputs) != 2:
        return False
    factors = node.inputs if call.name == "mul" else node.inputs[1:]
    return any(getattr(each, "join", None) in (Join.CONSTANT, Join.NUMBER) for each in factors)


def _function_name(call: Call) -> functions.Name:
    if call.name in ("T", "mT"):
        return "Tensor", "t" if call.tensors[0].dim() < 3 else "adjoint"
    if call.name in ARITHMETIC and isinstance(call.args[0], Tensor):
        return "Tensor", call.name  # so that `a += b` on one rank matches `a + b` on another
    if (found := functions.name_for(call.function)) is None:
        raise _CannotReplay
    return found
