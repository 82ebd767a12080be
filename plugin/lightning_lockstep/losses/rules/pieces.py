"""Following a Python loop over the samples, which reduces them by adding or stacking what it makes of each."""

from torch import Tensor

from lightning_lockstep.losses.calls import CASTS, COPIES, RESHAPES, Call
from lightning_lockstep.losses.guesses import counts
from lightning_lockstep.losses.guesses.clues import Clues
from lightning_lockstep.losses.remarks import Reason, Remark
from lightning_lockstep.losses.rules.reductions import loss_reduction, reduced_dims, rescaled, unscaled
from lightning_lockstep.losses.sites import calling_site
from lightning_lockstep.losses.tags import Join, Opaque, Order, Piece, Reduction, Rows, Scale, Tag

_JOINING = ("stack", "cat", "pad_sequence", "vstack", "hstack")
_KEEPING = {*CASTS, *COPIES, *RESHAPES}


def ends_loop(call: Call, result: Tensor, clues: Clues) -> bool:
    """Whether a call on pieces alone does something with the sum of a whole loop, other than add to it."""
    pieces = [tag for tag in call.tags if isinstance(tag, Piece)]
    if call.name == "add" or call.name in _KEEPING:
        return False
    if clues.sizes.has_one_sample:
        return _divisor(call, result) == 1
    return any(len(piece.keys) > 1 for piece in pieces) and all(piece.is_sum for piece in pieces)


def follow_pieces(call: Call, result: Tensor, clues: Clues) -> Tag:
    """The tag for the result of a call within a loop."""
    pieces = [tag for tag in call.tags if isinstance(tag, Piece)]
    first = pieces[0]
    has_one_sample = clues.sizes.has_one_sample
    keys = frozenset[int]().union(*(piece.keys for piece in pieces))
    are_apart = len({piece.keys for piece in pieces if piece.keys}) > 1

    if call.name in _JOINING:
        has_all = len(pieces) in clues.sizes.real_fractions and (has_one_sample or not keys)
        if are_apart or has_all or (len(call.tensors) == 1 and not has_one_sample):
            return _joined(call, result, pieces, clues)
    starts_sum = any(type(each) in (int, float) and each == 0 for each in call.args)
    if call.name == "add" and (are_apart or first.is_sum or starts_sum):
        return Piece(keys, is_sum=True, scale=_common_scale(pieces))
    if call.name in _KEEPING:
        return first
    if len(keys) > 1:
        return call.opaque(Reason.RELATES)

    is_run = any(piece.is_run for piece in pieces)
    if is_run and 0 in (reduced_dims(call) or ()) and "sum" not in (call.name, loss_reduction(call.kwargs)):
        return call.opaque(Reason.HIDDEN)
    if (number := _divisor(call, result)) is not None and number in clues.sizes.real_fractions:
        scale = Scale(counts.divisor(number, call.site, clues), divides=True)
        return Piece(keys, is_sum=first.is_sum or not keys, scale=scale)
    is_linear = call.name in ("mul", "div", "neg") and len(pieces) == 1
    return first if is_linear else Piece(keys, is_run)


def as_whole(tensor: Tensor, piece: Piece, clues: Clues) -> Tag:
    """The tag of a piece that is used outside its loop. A sum of all the pieces becomes a `Reduction`."""
    has_one_sample = clues.sizes.has_one_sample
    has_all = clues.has_taken_last and (len(piece.keys) > 1 or has_one_sample)
    if not piece.is_sum or not (has_all or piece.scale is not None):
        if len(piece.keys) > 1:
            return Opaque(Remark(Reason.HIDDEN, calling_site().place))
        return None if has_one_sample else piece
    value = tensor.clone() if piece.scale is None else unscaled(tensor, piece.scale)
    total = Reduction(value=value, join=Join.SUM, place="", count=clues.sizes.real_fraction, holds_sum=True)
    clues.assume_size_is_read()
    return total if piece.scale is None else rescaled(total, piece.scale, tensor)


def _joined(call: Call, result: Tensor, pieces: list[Piece], clues: Clues) -> Rows:
    if call.name == "pad_sequence":
        axis = 0 if call.argument(1, "batch_first") else 1
    else:
        axis = call.argument(1, "dim", call.kwargs.get("axis", 0)) % result.dim()
    keys = [min(piece.keys) for piece in pieces if piece.keys]
    order = Order.ANY if keys == sorted(keys) else keys
    if call.name != "cat" and len(pieces) in clues.sizes.real_fractions:
        return Rows((axis,), 1, order, clues.sizes.real_fractions[len(pieces)], _common_scale(pieces))
    return Rows((axis,), 0, order, clues.sizes.unknown_fraction, _common_scale(pieces))


def _divisor(call: Call, result: Tensor) -> float | None:
    """The Python number by which a call divides a scalar. None if it is a literal, or for any other call."""
    number = call.argument(1, "other") if call.name == "div" and result.numel() == 1 else None
    return number if type(number) in (int, float) and number not in call.site.literals else None


def _common_scale(pieces: list[Piece]) -> Scale | None:
    """The scale that all pieces share. A divisor that only some have has equalled the batch size by chance."""
    divisors = {None if piece.scale is None else piece.scale.node.value for piece in pieces}
    return pieces[0].scale if len(divisors) == 1 else None
