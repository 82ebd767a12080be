"""Recording an operation on the results of reductions, so that any rank can run it again on the totals."""

import re
import sys
from functools import cache
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_lockstep.losses.calls import CASTS, COPIES, RESHAPES, Call, is_pointwise
from lightning_lockstep.losses.guesses import counts
from lightning_lockstep.losses.guesses.clues import Clues
from lightning_lockstep.losses.remarks import Reason
from lightning_lockstep.losses.tags import Constant, Join, Node, Number, Opaque, Operation, Reduction, Shared, Tag

MOST_ELEMENTS = 1 << 14  # of any tensor in a tail, since each of its leaves travels

NAMESPACES: dict[str, Any] = {
    "Tensor": Tensor,
    "torch": torch,
    "functional": functional,
    "linalg": torch.linalg,
    "special": torch.special,
    "tail": sys.modules[__name__],
}

_LINEAR = {"add", "sub", "__rsub__", "neg", "stack", "cat", "sum", "mean", "__getitem__", "__setitem__", "unbind"}
_RANDOM = re.compile("dropout|rand|bernoulli|multinomial|^normal$|uniform|gumbel|^poisson$|exponential")
_PLAIN = (bool, int, str, NoneType, EllipsisType)


class _CannotReplay(Exception):
    """An argument cannot be sent to the other ranks."""


def follow_tail(call: Call, result: Tensor, position: int | None, clues: Clues) -> Node | Opaque:
    """The tag for the result of a call that has nodes among its tensors, and no rows."""
    opaque = next(
        filter(None, (getattr(tag, "opaque", tag) for tag in call.tags if isinstance(tag, Node | Opaque))), None
    )
    is_small = all(each.numel() <= MOST_ELEMENTS for each in (result, *call.tensors))
    if not is_small or _RANDOM.search(call.name):
        return opaque or call.opaque(Reason.HIDDEN)
    first = call.tags[0]
    if isinstance(first, Node) and _is_copy(call, result):
        return first if result.requires_grad == first.value.requires_grad else _detached(first)
    if _allows_for_ranks(call, clues):
        return Opaque(None)

    try:
        node = _operation(call, result, position, clues)
    except _CannotReplay:
        return opaque or call.opaque(Reason.HIDDEN)
    if opaque is not None and not _is_linear(call, node):
        return opaque
    node.opaque = opaque
    return node


def without_detach(node: Node) -> Node:
    while isinstance(node, Operation) and node.function == ("Tensor", "detach"):
        node = node.inputs[0]
    return node


# Functions that stand in a tail for what the step did in one call


def root(total: Tensor, power: float) -> Tensor:
    """As in a norm, its gradient at 0 is 0."""
    is_zero = total == 0
    return torch.where(is_zero, 0, torch.where(is_zero, 1, total) ** power)


def var(mean: Tensor, mean_square: Tensor, count: Tensor, correction: float) -> Tensor:
    return (mean_square - mean**2).clamp(min=0) * count / (count - correction)


def std(mean: Tensor, mean_square: Tensor, count: Tensor, correction: float) -> Tensor:
    return root(var(mean, mean_square, count, correction), 0.5)


def item(results: tuple[Tensor, ...], position: int) -> Tensor:
    return results[position]


def _is_copy(call: Call, result: Tensor) -> bool:
    """Tails are replayed in float64 on one device, so a cast or a move changes nothing in them."""
    source = call.tensors[0]
    is_same_kind = result.dtype == source.dtype or (result.is_floating_point() and source.is_floating_point())
    keeps_values = call.name in CASTS or call.name in COPIES or (call.name in ("mean", "sum") and not source.dim())
    return keeps_values and is_same_kind and result.shape == source.shape


def _detached(node: Node) -> Operation:
    return Operation(
        value=node.value.detach(),
        function=("Tensor", "detach"),
        args=(node,),
        inputs=[node],
        holds_sum=node.holds_sum,
        is_divided=node.is_divided,
        opaque=node.opaque,
    )


def _allows_for_ranks(call: Call, clues: Clues) -> bool:
    """Code for ddp makes up for the mean over ranks, by their number and a count that it has all-reduced."""
    if call.name not in ("mul", "div") or not clues.has_communicated:
        return False
    has_sum = any(map(_is_open_sum, call.tags))
    if any(tag is Shared.AVERAGED for tag in call.tags):
        return has_sum or call.name == "mul"
    number = call.argument(1, "other")
    if call.name != "mul" or len(call.tensors) > 1:
        return False
    return clues.is_world_size(number, call.site) if has_sum else clues.is_share(number, call.site)


def _is_open_sum(tag: Tag) -> bool:
    return isinstance(tag, Node) and tag.holds_sum and not tag.is_divided


def _operation(call: Call, result: Tensor, position: int | None, clues: Clues) -> Operation:
    inputs: list[Node] = []

    def recorded(value: Any) -> Any:
        if type(value) in (list, tuple, torch.Size):
            return [*map(recorded, value)] if type(value) is list else tuple(map(recorded, value))
        if isinstance(value, Tensor):
            inputs.append(_leaf(call, value))
        elif isinstance(value, float) or (type(value) is int and is_pointwise(call.name)):
            source = clues.escaped_as(value) if isinstance(value, float) else None
            inputs.append(_detached(source) if isinstance(source, Node) else Number(value=value))
        elif isinstance(value, torch.dtype):
            return torch.float64 if value.is_floating_point else value
        elif isinstance(value, _PLAIN) or (isinstance(value, slice) and _is_plain(value)):
            return value
        else:
            raise _CannotReplay
        return inputs[-1]

    if call.name in CASTS or call.name in COPIES:
        function, args, kwargs = ("Tensor", "to"), recorded((call.tensors[0], result.dtype)), {}
    else:
        function, args = _function_name(call), recorded(call.args)
        kwargs = {name: recorded(value) for name, value in call.kwargs.items()}
    node = Operation(value=None, function=function, args=args, kwargs=kwargs, inputs=inputs)
    if call.name in ("mul", "div", "add", "sub", "__rsub__") and len(args) == 2 and not kwargs:
        _weigh_number(call, node, clues)
    elif is_pointwise(call.name):
        for number in (each for each in inputs if isinstance(each, Number) and each.value not in call.site.literals):
            number.remark = counts.constant(number.value, call.site, clues).remark

    sums = [each for each in node.inputs if each.holds_sum]
    is_ratio = call.name == "div" and len(node.inputs) == 2 and node.inputs[1].holds_sum
    has_count = call.name in ("mul", "div") and any(
        isinstance(each, Number) and each.evidence.looks_like_count for each in node.inputs
    )
    node.holds_sum = bool(sums) and not is_ratio
    node.is_divided = has_count or all(each.is_divided for each in sums)
    if position is not None:
        flags: Any = {"holds_sum": node.holds_sum, "is_divided": node.is_divided}
        node = Operation(value=None, function=("tail", "item"), args=(node, position), inputs=[node], **flags)
    node.value = result.clone()
    return node


def _weigh_number(call: Call, node: Operation, clues: Clues) -> None:
    """See whether one of two operands may be a count. A literal never is."""
    place = 1 if call.name == "div" or isinstance(call.tag_of(call.args[0]), Node) else 0
    other, own, given = node.args[1 - place], node.args[place], call.args[place]
    is_product = call.name in ("mul", "div")
    if not isinstance(other, Node) or not isinstance(own, Node):
        return
    if isinstance(given, Tensor):
        if call.name == "div" and other.holds_sum and clues.was_compared(own):
            return _replace(node, place, _at_least(own, 0.0))
        if call.name == "div" and other.holds_sum and call.tag_of(given) is Shared.SENT:
            # Each rank stands for its part of this total, so that a stand-in's part is left out.
            return _replace(
                node, place, Reduction(value=given.double() / clues.ranks, join=Join.SUM, place="", holds_sum=True)
            )
        # A count may have been made a tensor again, or summed up from a tensor that was not known to have rows.
        if not (is_product and other.holds_sum) or call.tag_of(given) is not None or given.numel() != 1:
            return
        if not given.is_cpu:
            if call.name == "div" and not other.is_divided:
                raise _CannotReplay
            return
        given = given.item()
    elif given in call.site.literals:
        return

    is_followed = isinstance(own, Operation)  # The number has been read from a node, which stands for it.
    if not is_product:
        if not is_followed:
            is_next_to_sum = other.holds_sum and type(given) is int
            number = (
                counts.summand(given, call.site, clues) if is_next_to_sum else counts.constant(given, call.site, clues)
            )
            _replace(node, place, number)
    elif not other.holds_sum or (given == 0 and call.name == "mul"):
        if isinstance(own, Number):
            _replace(node, place, counts.constant(given, call.site, clues, is_factor=True))
    elif call.name == "mul" and not other.is_divided and clues.is_world_size(given, call.site):
        _replace(node, place, Number(value=1))  # as it is in one process
    elif call.name == "div" and (count := clues.floored(given)) is not None:
        _replace(node, place, _at_least(count, given))
    elif not is_followed or (call.name == "div" and own.holds_sum):
        _replace(node, place, counts.divisor(given, call.site, clues, other.is_divided, is_inverse=call.name == "mul"))


def _replace(node: Operation, place: int, operand: Node) -> None:
    node.inputs[place] = operand
    node.args = tuple(node.inputs)


def _at_least(count: Node, floor: float) -> Operation:
    """`max(1, count)` is the count on one rank and a 1 on another. This stands for both."""
    args = count, Number(value=floor, join=Join.FLOOR)
    return Operation(value=count.value, function=("Tensor", "clamp_min"), args=args, inputs=[*args], holds_sum=True)


def _leaf(call: Call, tensor: Tensor) -> Node:
    tag = call.tag_of(tensor)
    if isinstance(tag, Node):
        return tag
    if isinstance(tag, Opaque) and tensor.numel() != 1:
        raise _CannotReplay
    if isinstance(tag, Opaque):
        return Constant(value=tensor.clone(), join=Join.MEAN, opaque=tag)
    return Constant(value=tensor.clone())


def _is_plain(cut: slice) -> bool:
    return all(isinstance(each, _PLAIN) for each in (cut.start, cut.stop, cut.step))


def _is_linear(call: Call, node: Operation) -> bool:
    """Whether a part that counts by samples may go into this operation, while the other parts stay exact."""
    if call.name in _LINEAR or call.name in RESHAPES:
        return True
    if call.name not in ("mul", "div") or len(node.inputs) != 2:
        return False
    factors = node.inputs if call.name == "mul" else node.inputs[1:]
    return any(each.opaque is None and (type(each) is Constant or _is_fixed(each)) for each in factors)


def _is_fixed(node: Node) -> bool:
    return isinstance(node, Number) and not node.place


def _function_name(call: Call) -> tuple[str, str]:
    if call.name in ("T", "mT"):
        return "Tensor", "t" if call.tensors[0].dim() < 3 else "adjoint"
    if call.name in ("add", "sub", "mul", "div") and isinstance(call.args[0], Tensor):
        return "Tensor", call.name  # so that `a += b` on one rank matches `a + b` on another
    if (found := _find(call.function)) is None:
        raise _CannotReplay
    return found


@cache
def _find(function: Any) -> tuple[str, str] | None:
    name = getattr(function, "__name__", "")
    for candidate in (name, name.partition("_")[2], f"__{name}__", "logsigmoid"):
        for namespace, holder in NAMESPACES.items():
            if getattr(holder, candidate, None) is function:
                return namespace, candidate
    return None
