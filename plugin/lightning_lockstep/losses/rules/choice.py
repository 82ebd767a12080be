"""Choosing the rule for a call by the tags that go into it."""

from torch import Tensor

from lightning_lockstep.losses.calls import CASTS, RESHAPES, Call, leaves_in
from lightning_lockstep.losses.guesses import counts
from lightning_lockstep.losses.guesses.clues import Clues
from lightning_lockstep.losses.remarks import Reason
from lightning_lockstep.losses.rules import entropies, indexing, pieces
from lightning_lockstep.losses.rules.reductions import tally_of
from lightning_lockstep.losses.rules.rows import follow_rows
from lightning_lockstep.losses.rules.tail import follow_tail
from lightning_lockstep.losses.tags import (
    Constant,
    Join,
    Node,
    Number,
    Opaque,
    Order,
    Piece,
    Reduction,
    Rows,
    Scale,
    Shared,
    Tag,
)

_RANDOM = {"rand", "randn", "randint", "normal", "uniform"}
_KEEPING_ORDER = {*CASTS, *RESHAPES, "expand", "expand_as", "__getitem__", "repeat_interleave"}


def tag_for(call: Call, result: Tensor, position: int | None, clues: Clues) -> Tag:
    """The tag for one result of a call. `position` is its index, if the call has returned several."""
    kinds = set()
    for tag in call.tags:
        kinds.add(Node if isinstance(tag, Node) else type(tag))
    if call.name.endswith("_like"):
        first = call.tags[0]
        return Rows(first.axes, first.per_sample, Order.ANY, first.real_fraction) if isinstance(first, Rows) else None
    if call.name == "grad":
        return _gradient(call, position or 0)
    if clues.has_left_torch and Node not in kinds and Piece not in kinds:
        clues.add_to_checksum(call, result, has_rows=Rows in kinds)

    if Opaque in kinds and (Node not in kinds or Rows in kinds or Piece in kinds):
        opaque = next(tag for tag in call.tags if isinstance(tag, Opaque))
        return entropies.by_labels(call, result, opaque, clues) or opaque
    if Piece in kinds:
        return _with_pieces(call, result, position, clues, kinds)
    if Rows in kinds:
        return _with_rows(call, result, position, clues)
    if Node in kinds:
        gives_sizes = call.name in ("arange", "nonzero")
        return None if gives_sizes else follow_tail(call, result, position, clues)
    return entropies.by_labels(call, result, None, clues) or _without_batch(call, result, clues)


def _with_rows(call: Call, result: Tensor, position: int | None, clues: Clues) -> Tag:
    if call.writes and call.name in ("__setitem__", "index_put", "masked_scatter"):
        has_statistic = isinstance(call.tags[0], Node) or isinstance(call.tag_of(call.args[-1]), Node)
        return call.opaque(Reason.RELATES) if has_statistic else indexing.written_rows(call, result, clues.sizes)
    if call.name in indexing.TALLIES and indexing.is_tally(call, result, clues.sizes):
        return tally_of(call, result, clues.sizes.real_fraction)
    may_index = call.name in indexing.NAMES and not isinstance(call.tags[0], Node)
    if may_index and (tag := indexing.follow_indexing(call, result, position, clues)) is not None:
        return tag
    tag = follow_rows(call, result, position, clues)
    if isinstance(tag, Opaque):
        return entropies.by_labels(call, result, tag, clues) or tag
    if isinstance(tag, Reduction):
        tag.checksum += clues.checksum
        tag.remark = clues.detour
    return tag


def _with_pieces(call: Call, result: Tensor, position: int | None, clues: Clues, kinds: set[type]) -> Tag:
    """For a call that has a `Piece` among its tensors."""
    if call.name == "__setitem__" and not isinstance(call.tags[0], Node | Piece):
        return indexing.written_rows(call, result, clues.sizes)
    operands = list(zip(call.tensors, call.tags, strict=True))
    if Rows in kinds:
        # An integer from one sample is a length or an index. A float of one sample's would affect all the others.
        has_values = any(tensor.is_floating_point() and isinstance(tag, Piece) for tensor, tag in operands)
        if has_values and not clues.sizes.has_one_sample:
            return call.opaque(Reason.RELATES)
        call.tags = [None if isinstance(tag, Piece) else tag for tag in call.tags]
        return _with_rows(call, result, position, clues)
    if Node in kinds and result.numel() > 1 and call.name != "stack":
        return call.opaque(Reason.RELATES)
    if Node not in kinds and not pieces.ends_loop(call, result, clues):
        return pieces.follow_pieces(call, result, clues)

    # The loop is over. Its sums become reductions, and the rule is chosen again.
    for place, (tensor, tag) in enumerate(operands):
        if isinstance(tag, Piece):
            whole = pieces.as_whole(tensor, tag._replace(is_sum=tag.is_sum or call.name == "div"), clues)
            call.tags[place] = call.opaque(Reason.HIDDEN) if isinstance(whole, Piece) else whole
    return tag_for(call, result, position, clues)


def _without_batch(call: Call, result: Tensor, clues: Clues) -> Tag:
    """For a call none of whose tensors is known to come from the batch."""
    if call.name in ("arange", "linspace"):
        counts_from_zero = len(call.args) == 1 or (len(call.args) == 2 and call.args[0] == 0)
        return Shared.POSITIONS if counts_from_zero else Shared.RAMP
    if (
        call.name in ("full", "new_full", "div")
        and not any(call.tags)
        and (rows := _equal_weights(call, result, clues))
    ):
        return rows
    if call.name in _RANDOM and not any(call.tags):
        return clues.sizes.rows_by_size(result)  # It may be noise for each sample, such as a GAN's generator takes.
    if call.name in ("tensor", "as_tensor") and not call.tensors:
        return clues.rows_from_python(result)
    shared = max((tag for tag in call.tags if isinstance(tag, Shared)), default=None)
    if shared is Shared.POSITIONS:
        return shared if call.name in _KEEPING_ORDER and not result.is_floating_point() else Shared.RAMP
    if (
        call.name == "div"
        and clues.divides_by_world_size(call.argument(1, "other"), call.site)
        and not result.requires_grad
    ):
        return Shared.AVERAGED
    if shared is Shared.SENT:
        is_product = call.name in ("mul", "div", "__rdiv__")
        has_ranks = is_product and clues.is_world_size(call.argument(1, "other"), call.site)
        return Shared.AVERAGED if has_ranks or call.name == "mean" else shared
    return shared or (Shared.CONSTANT if result.requires_grad else None)


def _equal_weights(call: Call, result: Tensor, clues: Clues) -> Rows | None:
    """Tag `full((n,), 1 / n)` or `ones(n) / n` as scaled rows, since they will divide a sum over rows by a count."""
    rows = clues.sizes.rows_by_size(result)
    number = call.args[-1]
    if rows is None or type(number) not in (int, float) or not counts.mentions_size(call.site):
        return None
    scale = counts.scale(number, call.site, clues, divides=call.name == "div")
    is_count = scale is not None and isinstance(scale.node, Number) and scale.node.evidence.looks_like_count
    return rows._replace(scale=scale) if is_count else None


def _gradient(call: Call, position: int) -> Tag:
    """For `torch.autograd.grad`, as in a gradient penalty. The gradient of a sum over samples has a row for each."""
    outputs = [call.tag_of(each) for each in leaves_in(call.args[0])]
    wanted = call.tag_of(leaves_in(call.args[1])[position])
    if all(tag is None or isinstance(tag, Shared) for tag in outputs):
        return Shared.CONSTANT
    if isinstance(outputs[0], Piece | Opaque):
        return outputs[0]
    joins = {Join.SUM if isinstance(tag, Rows) else getattr(tag, "join", None) for tag in outputs}
    if not isinstance(wanted, Rows) or not joins <= {Join.SUM, Join.MEAN}:
        return call.opaque(Reason.HIDDEN)
    # The gradient of a mean is divided by this rank's count, so only its sign is the same as in one process.
    unknown = Scale(Constant(value=None, opaque=call.opaque(Reason.HIDDEN)), divides=True)
    return wanted._replace(scale=unknown if Join.MEAN in joins else None)
