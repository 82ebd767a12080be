"""Following a Python loop over the samples, which reduces them by adding or stacking what it makes of each."""

from collections.abc import Callable

from torch import Tensor

from lightning_lockstep.losses.calls import CASTS, COPIES, RESHAPES, Call
from lightning_lockstep.losses.guesses.counts import Clues
from lightning_lockstep.losses.reductions import loss_reduction, reduced_dims, rescaled, unscaled
from lightning_lockstep.losses.remarks import Reason
from lightning_lockstep.losses.tags import Join, Node, Order, Piece, Reduction, Rows, Scale, Tag


def follow_pieces(call: Call, result: Tensor, clues: Clues, as_tail: Callable[[], Tag]) -> Tag:
    """The tag for the result of a call on pieces. `as_tail` gives it if the call comes after the loop's end."""
    pieces = [tag for tag in call.tags if isinstance(tag, Piece)]
    first = pieces[0]
    keys = frozenset().union(*(piece.keys for piece in pieces))
    are_apart = len({piece.keys for piece in pieces if piece.keys}) > 1
    has_one_sample = clues.sizes.has_one_sample

    if call.name in ("stack", "cat", "pad_sequence", "vstack", "hstack"):
        is_whole = len(pieces) in clues.sizes.own_parts and (has_one_sample or not keys)
        if are_apart or is_whole or (len(call.tensors) == 1 and not has_one_sample):
            return _joined(call, result, pieces, clues)
    if call.name == "add" and (are_apart or first.is_sum or 0 in _numbers(call)):
        return Piece(keys, is_sum=True, scale=_common_scale(pieces))
    if call.name in CASTS or call.name in COPIES or call.name in RESHAPES:
        return first
    if any(len(piece.keys) > 1 for piece in pieces):
        return as_tail() if all(piece.is_sum for piece in pieces) else call.opaque(Reason.RELATES)
    if are_apart:
        return call.opaque(Reason.RELATES)

    is_run = any(piece.is_run for piece in pieces)
    dims = reduced_dims(call) if is_run else None
    if dims is not None and 0 in dims and "sum" not in (call.name, loss_reduction(call.kwargs)):
        return call.opaque(Reason.HIDDEN)
    number = next(iter(_numbers(call)), None) if call.name == "div" and result.numel() == 1 else None
    if number is not None and number not in call.site.literals:
        if has_one_sample and number == 1:
            return as_tail()
        if number in clues.sizes.own_parts:
            divisor = clues.divisor(number, call.site, is_divided=False, is_inverse=False)
            return Piece(keys, is_sum=first.is_sum or not keys, scale=Scale(divisor, divides=True))
    is_linear = call.name in ("mul", "div", "neg") and len(pieces) == 1
    return first if is_linear else Piece(keys, is_run)


def sum_of(tensor: Tensor, piece: Piece, clues: Clues) -> Node:
    """The reduction that a loop has made by adding up its pieces."""
    value = tensor.clone() if piece.scale is None else unscaled(tensor, piece.scale)
    total = Reduction(value=value, join=Join.SUM, place="", count=clues.sizes.kept, holds_sum=True)
    clues.assume_size_is_read()
    return total if piece.scale is None else rescaled(total, piece.scale, tensor)


def _joined(call: Call, result: Tensor, pieces: list[Piece], clues: Clues) -> Rows:
    if call.name == "pad_sequence":
        axis = 0 if call.argument(1, "batch_first") else 1
    else:
        axis = call.argument(1, "dim", call.kwargs.get("axis", 0)) % result.dim()
    is_one_each = result.shape[axis] == len(pieces) and len(pieces) in clues.sizes.own_parts
    keys = [min(piece.keys) for piece in pieces if piece.keys]
    order = Order.ANY if keys == sorted(keys) else keys
    if is_one_each and call.name != "cat":
        return Rows((axis,), 1, order, clues.sizes.own_parts[len(pieces)], _common_scale(pieces))
    return Rows((axis,), 0, order, clues.sizes.unknown_part, _common_scale(pieces))


def _numbers(call: Call) -> list[float]:
    return [each for each in call.args[1:] if type(each) in (int, float)]


def _common_scale(pieces: list[Piece]) -> Scale | None:
    """A divisor that only some pieces have is their own, and has equalled the batch size by chance."""
    divisors = {None if piece.scale is None else piece.scale.node.value for piece in pieces}
    return pieces[0].scale if len(divisors) == 1 else None
