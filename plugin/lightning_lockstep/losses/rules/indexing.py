"""Following the batch's rows through indexing, which may select them, take them one by one, or reorder them."""

from typing import Any

import torch
from torch import Tensor

from lightning_lockstep.losses.calls import Call
from lightning_lockstep.losses.guesses.batch_axis import BatchSizes
from lightning_lockstep.losses.guesses.clues import Clues
from lightning_lockstep.losses.remarks import Reason
from lightning_lockstep.losses.rules.tail import fits_in_tail
from lightning_lockstep.losses.tags import Order, Piece, Rows, Shared, Tag

_SPLITS = ("unbind", "split", "split_with_sizes", "chunk", "tensor_split")
_SCATTERS = ("scatter", "scatter_add", "scatter_reduce", "index_add", "index_reduce", "index_copy", "index_fill")
_SELECTIONS = ("nonzero", "argwhere", "masked_select")
_ALONG_ONE = ("index_select", "select", "gather", "narrow")
_PACKINGS = ("_pack_padded_sequence", "_pad_packed_sequence")
NAMES = {"__getitem__", "where", *_SPLITS, *_SCATTERS, *_SELECTIONS, *_ALONG_ONE, *_PACKINGS}
TALLIES = ("scatter_add", "index_add")  # These may add rows up by class. See `is_tally`.
_ALL = slice(None)


def follow_indexing(call: Call, result: Tensor, position: int | None, clues: Clues) -> Tag:
    """The tag for the result of a call with rows in it. None if it is an ordinary call that leaves them alone."""
    name = call.name
    source = call.tensors[0]
    if name == "__getitem__":
        index = call.args[1]
        return _indexed(clues, call, result, index if type(index) is tuple else (index,))
    if name in _SELECTIONS or (name == "where" and len(call.args) == 1):
        scale = getattr(call.tags[0], "scale", None) if name == "masked_select" else None
        return _selected(clues, 0, call.tensors[-1], call.tags[-1])._replace(scale=scale)
    if name == "_pack_padded_sequence" and position:
        return Shared.CONSTANT  # the number of samples at each step
    if name in _PACKINGS:
        by_size = clues.sizes.rows_by_size(result, comes_from_model=True) if "_pad_p" in name else None
        return by_size or Rows(order=Order.ANY, real_fraction=clues.sizes.unknown_fraction)
    if name in _ALONG_ONE:
        dim = call.argument(1, "dim") % max(source.dim(), 1)
        index = call.argument(2, "start" if name == "narrow" else "index")
        if name == "gather":
            return _gathered(clues, call, dim, index)
        index = slice(index, index + result.shape[dim]) if name == "narrow" else index
        return _indexed(clues, call, result, (*[_ALL] * dim, index))
    if name in _SCATTERS:
        return _scattered(clues, call, result)
    if name in _SPLITS and isinstance(rows := call.tags[0], Rows):
        dim = call.argument(1 if name == "unbind" else 2, "dim", 0) % source.dim()
        if rows.axes == (dim,) and position is not None:
            clues.has_taken_last = True
            return _part(clues, rows, source, result, dim, position)
        if len(rows.axes) == 1:
            return rows._replace(axes=(rows.axes[0] - (name == "unbind" and dim < rows.axes[0]),))
    return None


def _indexed(clues: Clues, call: Call, result: Tensor, index: tuple[Any, ...]) -> Tag:
    """The tag for `source[index]`, where the source or the index has rows."""
    source = call.tensors[0]
    rows = call.tags[0]
    entries, places, picked_place = _layout(index, source.dim())
    by_rows = [each for each in index if isinstance(call.tag_of(each), Rows)]
    if not isinstance(rows, Rows) or not rows.axes:
        return _like_index(clues, call, by_rows[0], picked_place, result) if by_rows else rows
    if len(rows.axes) > 1:
        is_whole = not by_rows and all(entries[axis] == _ALL for axis in rows.axes)
        return rows._replace(axes=tuple(places[axis] for axis in rows.axes)) if is_whole else None

    (axis,) = rows.axes
    entry = entries[axis]
    length = source.shape[axis]
    if isinstance(entry, slice):
        if by_rows:
            return call.opaque(Reason.RELATES)
        if result.shape[places[axis]] == length:
            return rows._replace(axes=(places[axis],))
        start, stop, step = entry.indices(length)
        if step > 1 and rows.per_sample:
            return call.opaque(Reason.RELATES)
        clues.has_taken_last |= stop == length
        return _part(clues, rows, source, result, places[axis], start if rows.per_sample else None)
    if isinstance(entry, Tensor) and entry.dtype in (torch.bool, torch.uint8):
        if (key := _sample_picked_by(clues, call.tag_of(entry))) is not None:
            return Piece(frozenset([key]))
        return _selected(clues, picked_place, entry, call.tag_of(entry) or rows)._replace(scale=rows.scale)
    if isinstance(entry, int) or (getattr(entry, "ndim", 1) == 0 and not by_rows):
        clues.has_taken_last |= not isinstance(entry, int) or entry == length - 1
        return Piece(frozenset([entry] if isinstance(entry, int) else []))

    tag = call.tag_of(entry)
    if isinstance(tag, Rows):
        picked = _like_index(clues, call, entry, picked_place, result)
        return picked._replace(order=_order(rows, entry, tag), scale=rows.scale)
    if by_rows:  # as in `scores[range(len(scores)), labels]`
        return _like_index(clues, call, by_rows[0], picked_place, result)._replace(scale=rows.scale)
    if (tag is Shared.POSITIONS or isinstance(entry, range)) and result.shape[picked_place] == length:
        return rows._replace(axes=(picked_place,))
    if rows.per_sample:
        clues.note_index_from_python()
    return Rows((picked_place,), 0, _order(rows, entry, None), clues.sizes.unknown_fraction, rows.scale)


def _like_index(clues: Clues, call: Call, index: Tensor, place: int, result: Tensor) -> Rows:
    """The tag for a result that has an entry for each row of `index`, whose axes begin at `place` in the result."""
    tag = call.tag_of(index)
    assert isinstance(tag, Rows)
    if index.dtype in (torch.bool, torch.uint8):
        return _selected(clues, place, index, tag)
    dims = max(each.dim() for each in call.tensors[1:] if each.dtype != torch.bool)
    return tag._replace(axes=tuple(place + axis + dims - index.dim() for axis in tag.axes if result.dim()))


def _selected(clues: Clues, axis: int, mask: Tensor, rows: Tag) -> Rows:
    """The tag for the rows that a mask selects. They keep their order, so any padding stays at the end."""
    own = clues.sizes.unknown_fraction
    if isinstance(rows, Rows) and rows.axes == (0,) and rows.real_fraction is not None and rows.real_fraction < 1:
        selected = int(mask.count_nonzero())
        own = int(mask[: round(len(mask) * rows.real_fraction)].count_nonzero()) / selected if selected else 1.0
    return Rows((axis,), 0, Order.ANY, own)


def _sample_picked_by(clues: Clues, mask: Tag) -> int | None:
    """The `i` of a mask `batch == i`, by which a loop over graphs picks one's nodes. None for any other mask."""
    if not isinstance(mask, Rows) or mask.compared is None:
        return None
    numbers, key = mask.compared
    if not len(numbers) or int(numbers[-1]) + 1 not in clues.sizes.real_fractions or bool((numbers.diff() < 0).any()):
        return None
    clues.has_taken_last = True
    return key


def _part(clues: Clues, rows: Rows, source: Tensor, result: Tensor, axis: int, key: int | None) -> Rows | Piece:
    """The tag for a slice of the rows.

    It is rows again if it takes one batch back out of several that were concatenated. Otherwise it is a loop's piece.
    """
    is_run = result.dim() == source.dim() and result.shape[axis] > 1
    length = result.shape[axis] if result.dim() == source.dim() else None
    is_a_batch = length in clues.sizes.real_fractions or length in clues.sizes.lengths
    if is_a_batch and not rows.per_sample and isinstance(rows.order, Order):
        return Rows((axis,), 0, Order.ANY, clues.sizes.unknown_fraction, rows.scale)
    return Piece(frozenset([] if key is None else [key]), is_run and rows.per_sample > 0)


def _gathered(clues: Clues, call: Call, dim: int, index: Tensor) -> Tag:
    rows = call.tags[0]
    tag = call.tag_of(index)
    if not isinstance(rows, Rows):
        return tag
    if rows.axes != (dim,):
        return rows if len(rows.axes) == 1 else None
    return Rows((dim,), 0, _order(rows, index, tag), clues.sizes.unknown_fraction)


def _scattered(clues: Clues, call: Call, result: Tensor) -> Tag:
    """The tag after a scatter. Along the rows, one adds up a graph's nodes, or puts selected rows back in place."""
    dim = call.argument(1, "dim") % max(result.dim(), 1)
    index = call.tensors[1]
    base, by = call.tags[:2]
    rows = next(tag for tag in reversed(call.tags) if isinstance(tag, Rows))
    is_along = (isinstance(by, Rows) and index.dim() == 1) or dim in rows.axes
    if not is_along:
        return base if isinstance(base, Rows) else rows._replace(scale=None)
    if isinstance(by, Rows) and by.per_sample and by.order is Order.OWN:
        return call.opaque(Reason.RELATES)  # It adds up whole samples, as by their class.
    if isinstance(base, Rows):
        return base._replace(order=Order.ANY, scale=None)
    length = result.shape[dim]
    if length in clues.sizes.real_fractions:
        return Rows((dim,), 1, Order.ANY, clues.sizes.real_fractions[length])
    if length in clues.sizes.lengths or length >= index.shape[dim if index.dim() > 1 else 0]:
        return Rows((dim,), 0, Order.ANY, clues.sizes.unknown_fraction)
    return call.opaque(Reason.RELATES)


def is_tally(call: Call, result: Tensor, sizes: BatchSizes) -> bool:
    """Whether a call adds rows up by their class or their expert, and not by the sample that they belong to."""
    base, by = call.tags[:2]
    dim = call.argument(1, "dim") % max(result.dim(), 1)
    if isinstance(base, Rows) or not isinstance(by, Rows) or not fits_in_tail(result):
        return False
    if call.tensors[1].dim() > 1 and dim not in by.axes:
        return False
    length = result.shape[dim]
    is_by_sample = length in sizes.real_fractions or length in sizes.lengths or length >= call.tensors[1].numel()
    return by.per_sample > 0 or not is_by_sample


def written_rows(call: Call, result: Tensor, sizes: BatchSizes) -> Tag:
    """The tag of a tensor after rows, or a piece of them, have been written into it."""
    base = call.tags[0]
    value = call.args[-1]
    if isinstance(base, Rows):
        return base._replace(scale=None, compared=None)
    index = call.args[1] if type(call.args[1]) is tuple else (call.args[1],)
    entries, _, _ = _layout(index, result.dim())
    if isinstance(call.tag_of(value), Piece):
        axis = next((axis for axis, entry in enumerate(entries) if entry != _ALL), 0)
    elif picked := [axis for axis, entry in enumerate(entries) if isinstance(call.tag_of(entry), Rows)]:
        is_mask = entries[picked[0]].dtype == torch.bool
        axis = picked[0] if is_mask else next(axis for axis, each in enumerate(entries) if not isinstance(each, slice))
    else:
        return sizes.rows_by_size(result, comes_from_model=True) or call.opaque(Reason.HIDDEN)
    length = result.shape[axis]
    if length in sizes.real_fractions:
        return Rows((axis,), 1, Order.ANY, sizes.real_fractions[length])
    return (
        call.tag_of(value)
        if isinstance(call.tag_of(value), Piece)
        else Rows((axis,), 0, Order.ANY, sizes.unknown_fraction)
    )


def _order(rows: Rows, index: Any, tag: Tag) -> Any:
    """The `Rows.order` of the rows that `index` has picked, whose tag is `tag`.

    Rows that were reordered before get `Order.ANY`, since this index may undo that. So do those picked by a graph's
    edges, which stay within a sample.
    """
    if not isinstance(rows.order, Order):
        return Order.ANY
    if not isinstance(tag, Rows):
        return index
    if not isinstance(tag.order, Order):
        return tag.order
    return index if rows.per_sample == tag.per_sample == 1 else Order.ANY


def _layout(index: tuple[Any, ...], dims: int) -> tuple[list[Any], dict[int, int], int]:
    """Work out torch's rules of indexing for a tensor of `dims` dimensions.

    Returns the index's entry for each dimension, a map from each sliced dimension to its place in the result, and the
    place in the result of the dimensions that tensors or lists have picked.
    """

    def width(entry: Any) -> int:
        """How many dimensions an entry of the index uses up."""
        if entry is None or entry is Ellipsis or isinstance(entry, bool):
            return 0
        return entry.dim() if isinstance(entry, Tensor) and entry.dtype in (torch.bool, torch.uint8) else 1

    rest = [_ALL] * (dims - sum(map(width, index)))
    spelled = [each for entry in index for each in (rest if entry is Ellipsis else [entry])]
    spelled += [] if any(entry is Ellipsis for entry in index) else rest
    kept = [entry for entry in spelled if not (type(entry) is int or getattr(entry, "ndim", 1) == 0)]
    picked = [at for at, entry in enumerate(kept) if width(entry) and not isinstance(entry, slice)]
    picked_dims = max((1 if width(kept[at]) > 1 else getattr(kept[at], "ndim", 1) for at in picked), default=0)
    are_adjacent = not picked or picked[-1] - picked[0] == len(picked) - 1
    picked_place = picked[0] if picked and are_adjacent else 0

    entries: list[Any] = []
    places: dict[int, int] = {}
    place = 0
    for entry in spelled:
        if isinstance(entry, slice) or not width(entry):
            places[len(entries)] = place + picked_dims * (place >= picked_place)
            place += 1
        entries += [entry] * width(entry)
    return entries, places, picked_place
