"""`gather` between batches: the outputs that the ranks have kept, with each sample once, in the data's order.

Nothing in an output says which batch it came from. So the ranks' numbers of outputs are matched against their
`History`, which knows how many samples each rank had in each batch. Each match is a `_Fit`, and the likeliest one gives
the order.
"""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum, auto
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.bulk import gather_lists
from lightning_lockstep.data import structures
from lightning_lockstep.data.columns import ARRAYS, concatenate, in_turns, is_column, leaves_by_path, map_leaves
from lightning_lockstep.data.data_order import BatchOutputs, outputs_in_data_order
from lightning_lockstep.data.history import History, Span, multiple, positions, spans
from lightning_lockstep.data.row_readings import OrderError
from lightning_lockstep.errors import LockstepError
from lightning_lockstep.job.notices import Notices

NAME = "gather"


class Outputs:
    """Gathers the outputs of past batches. The engine notes each batch in `history`."""

    def __init__(self, agreement: Agreement, notices: Notices) -> None:
        self._agreement = agreement
        self._notices = notices
        self.history = History(agreement.rank, agreement.size)

    def gather(self, value: Any, loader: int | None) -> Any:
        """All ranks call this."""
        agreement = self._agreement
        value = structures.map_tensors(torch.Tensor.detach, value)
        on_device = [not tensor.is_cpu for tensor in structures.tensors_in(value)]
        own: list[Any] = [value, on_device, self.history.passes()]
        everyone = gather_lists(agreement, "gathering outputs", own)
        values = [_to_device(theirs, iter(flags), agreement.world.device) for theirs, flags, _ in everyone]
        found = list(spans([passes for _, _, passes in everyone], loader))
        if loader is not None and not found:
            raise LockstepError(f"gather got dataloader_idx={loader!r}, but no batch of such a loader has run.")
        return _Merger(found, self._notices).merge(values, "x")


class _Unit(IntEnum):
    """What each entry of a rank's list, or each row of its tensor, stands for. The likeliest comes first."""

    BATCH_WITH_ITS_ROWS = auto()  # an entry for each batch, which has a row for each of that batch's samples
    SAMPLE = auto()
    BATCH = auto()  # an entry for each batch, of any other shape
    ROW_FOR_A_BATCH = auto()  # such as a stack of the batches' losses
    PART_OF_A_SAMPLE = auto()  # the same number of rows for each sample


class _Fit(NamedTuple):
    """One way to match the ranks' entries with the batches of a `span`.

    `order` indexes the ranks' entries joined end to end. It puts them in order, and leaves out repeats and stand-ins.
    """

    unit: _Unit
    span: Span
    order: np.ndarray
    # Only if the entries are batches. For each one in `order` it has its rows, its own samples and its batch's number.
    batches: np.ndarray | None = None

    @property
    def is_confirmed(self) -> bool:
        return self.unit is _Unit.BATCH_WITH_ITS_ROWS

    def sort_key(self) -> tuple[int, ...]:
        """The likeliest fit sorts first: a confirmed one, and then one of the latest stage and of the fewest passes."""
        return not self.is_confirmed, self.span.stage, self.unit, self.span.passes


class _Merger:
    """Joins the ranks' values. All ranks give it the same ones, so all get the same result or the same error."""

    def __init__(self, found: list[Span], notices: Notices) -> None:
        self._spans = found
        self._notices = notices

    def merge(self, values: list[Any], path: str) -> Any:
        """`values` are by rank. A rank that has nothing may give None or anything empty."""
        filled = [value for value in values if not _is_empty(value)]
        if not filled:
            return next((value for value in values if value is not None), None)
        first = filled[0]
        if any(type(value) is not type(first) for value in filled):
            found = ", ".join(f"{type(value).__name__} on rank {rank}" for rank, value in enumerate(values))
            raise LockstepError(f"gather needs the same parts on all ranks, but {path} is {found}.")
        if isinstance(first, list):
            return self._merge_lists([[] if _is_empty(value) else value for value in values], path)
        if isinstance(first, ARRAYS) and all(value.ndim for value in filled):
            return self._merge_arrays(values, path)
        if structures.parts(first) is None:
            raise no_rows(path, next((value for value in filled if not getattr(value, "ndim", 0)), first))
        return structures.rebuild(first, self._merge_parts(values, path))

    def _merge_parts(self, values: list[Any], path: str) -> dict[Any, Any]:
        by_rank = [structures.parts(value) or {} for value in values]
        keys = dict.fromkeys(chain.from_iterable(by_rank))
        return {key: self.merge([parts.get(key) for parts in by_rank], f"{path}[{key!r}]") for key in keys}

    def _merge_arrays(self, values: list[Any], path: str) -> Any:
        lengths = [0 if _is_empty(value) else len(value) for value in values]
        filled = [value for value, length in zip(values, lengths, strict=True) if length]
        if len({value.shape[1:] for value in filled}) > 1:
            raise LockstepError(
                f"gather needs tensors that differ only in their first dimension, but {path} has the shapes "
                f"{[tuple(value.shape) for value in filled]}. Gather the list that it was made from."
            )
        whole = concatenate(filled)
        if fit := _best(self._fits_of_rows(lengths), path):
            return whole[self._order_of(fit, lengths, path)]
        if max(lengths) > 1:  # A single row is the rank's own statistic.
            self._mention_no_fit(path, lengths, "rank after rank")
        return whole

    def _merge_lists(self, lists: list[list[Any]], path: str) -> list[Any]:
        lengths = list(map(len, lists))
        entries = list(chain.from_iterable(lists))
        fits = [*self._fits_of_batches(lengths, entries), *self._fits_of_rows(lengths)]
        if not any(fit.is_confirmed for fit in fits) and self._is_nest(lists, bool(fits)):
            return list(self._merge_parts(lists, path).values())
        if (fit := _best(fits, path)) is None:
            if max(lengths) > 1:
                self._mention_no_fit(path, lengths, "in turns, one from each rank")
            return in_turns(lists)
        kept = [entries[position] for position in self._order_of(fit, lengths, path)]
        return kept if fit.batches is None else self._as_batches(kept, fit.batches, fit.span, fit.is_confirmed)

    def _order_of(self, fit: _Fit, lengths: list[int], path: str) -> np.ndarray:
        """The fit's order, corrected for any batches whose samples `balance_by` has dealt out by their lengths."""
        span = fit.span
        if fit.unit not in (_Unit.SAMPLE, _Unit.PART_OF_A_SAMPLE) or not span.is_balanced:
            return fit.order
        rows_a_sample = len(fit.order) // max(1, int(span.counts.sum()))
        if rows_a_sample > 1 and (rows_a_batch := multiple(span.counts > 0, lengths)):
            self._notices.once(
                "balanced outputs",
                f"gather cannot tell whether {path} has {rows_a_sample} rows for each sample of the balanced batches "
                f"or {rows_a_batch} for each batch, so the rows come rank after rank. Give it a list with an entry for "
                "each batch, or one row for each sample.",
            )
            return np.sort(fit.order)
        try:
            return span.in_data_order(fit.order, rows_a_sample)
        except OrderError as error:
            self._mention_lost_order(error)
            return fit.order

    def _as_batches(self, entries: list[Any], batches: np.ndarray, span: Span, can_join: bool) -> list[Any]:
        """Join the ranks' parts of each batch into one entry, as in one process, or keep them apart if that fails."""
        parts: dict[int, list[Any]] = {}
        for entry, (rows, count, number) in zip(entries, batches.tolist(), strict=True):
            parts.setdefault(number, []).append(self._without_padding(entry, rows, count) if count < rows else entry)
        can_join &= all(_form(entry) == _form(batch[0]) for batch in parts.values() for entry in batch[1:])
        by_batch = [self._batch_outputs(outputs, span, number) for number, outputs in parts.items()]
        ordered = outputs_in_data_order(by_batch, self._mention_lost_order)
        return list(map(_join, ordered)) if can_join else list(chain.from_iterable(ordered))

    def _batch_outputs(self, outputs: list[Any], span: Span, number: int) -> BatchOutputs:
        counts = [count for count in span.counts[number].tolist() if count]
        try:
            return BatchOutputs(outputs, counts, span.division(number))
        except OrderError as error:
            self._mention_lost_order(error)
            return BatchOutputs(outputs, counts, None)

    def _mention_lost_order(self, error: OrderError) -> None:
        self._notices.once(
            "balanced outputs",
            "gather gives the outputs of some balanced batches rank after rank. It cannot put them in the data's "
            f"order, since {error}.",
        )

    def _without_padding(self, entry: Any, rows: int, count: int) -> Any:
        if not _has_a_row_each(entry, rows):
            self._notices.once(
                "padded outputs",
                "A batch was padded with repeated samples. gather takes them out of outputs that have one row a "
                "sample, and leaves them in the others. drop_last=True avoids padding.",
            )
        return map_leaves(lambda _, leaf: leaf[:count] if is_column(leaf) and len(leaf) == rows else leaf, entry)

    def _is_nest(self, lists: list[list[Any]], fits_itself: bool) -> bool:
        """Whether the lists are containers to merge item by item, as a list with each loader's outputs is."""
        kinds = list if fits_itself else (list, *ARRAYS)
        if not all(isinstance(item, kinds) and getattr(item, "ndim", 1) for items in lists for item in items):
            return False
        columns = ([len(item) for item in column] for column in zip_longest(*lists, fillvalue=()))
        return all(not any(lengths) or any(self._fits_of_rows(lengths)) for lengths in columns)

    def _fits_of_rows(self, lengths: list[int]) -> Iterator[_Fit]:
        """The readings in which the ranks hold a row for each sample, one for each batch, or several a sample."""
        for span in self._spans:
            if span.passes > 1:
                continue
            for held in span.holdings():
                factor = multiple(held, lengths)
                # With several rows a sample, a padded batch does not fit, since the padding's rows could be anywhere.
                if factor == 1 or (factor and not ((span.counts > 0) & (span.counts < held)).any()):
                    unit = _Unit.SAMPLE if factor == 1 else _Unit.PART_OF_A_SAMPLE
                    yield _Fit(unit, span, positions(held * factor, span.counts * factor))
                    break
                if multiple(held > 0, lengths) == 1:
                    yield _Fit(_Unit.ROW_FOR_A_BATCH, span, positions(held > 0, span.counts > 0))
                    break

    def _fits_of_batches(self, lengths: list[int], entries: list[Any]) -> Iterator[_Fit]:
        """The readings in which the ranks hold an entry for each batch."""
        for span in self._spans:
            fits = []
            is_kept = span.counts > 0
            for held in span.holdings():
                if multiple(held > 0, lengths) == 1:
                    order = positions(held > 0, is_kept)
                    batches = np.stack([held[is_kept], span.counts[is_kept], is_kept.nonzero()[0]], axis=1)
                    has_rows = all(map(_has_a_row_each, entries, held.T[held.T > 0]))
                    fits.append(_Fit(_Unit.BATCH_WITH_ITS_ROWS if has_rows else _Unit.BATCH, span, order, batches))
            yield from sorted(fits, key=_Fit.sort_key)[:1]

    def _mention_no_fit(self, path: str, lengths: list[int], order: str) -> None:
        if self._spans:
            self._notices.once(
                NAME,
                f"gather got {lengths} entries of {path} on the ranks, which fits neither their batches nor their "
                f"samples. So the entries come {order}, with any of a stand-in or of padding. For each sample once, in "
                "the data's order, keep one output for every batch and filter after gathering.",
            )


def no_rows(path: str, value: Any) -> LockstepError:
    kind = "a tensor without dimensions" if isinstance(value, torch.Tensor) else f"of type {type(value).__name__}"
    return LockstepError(
        f"gather joins the ranks' rows, and {path} has none: it is {kind}. Gather the values that it was computed "
        "from, or use `self.log` or `strategy.gather_objects(value)`."
    )


def _best(fits: Iterable[_Fit], path: str) -> _Fit | None:
    ranked = sorted(fits, key=_Fit.sort_key)
    if any(fit.sort_key() == ranked[0].sort_key() and not _are_alike(fit, ranked[0]) for fit in ranked[1:]):
        raise LockstepError(
            f"The length of {path} fits several loaders whose batches differ, so gather cannot tell which samples it "
            "holds. Say which, as in `gather(outputs, dataloader_idx=0)`, or give it a list with an entry a batch."
        )
    return ranked[0] if ranked else None


def _are_alike(first: _Fit, second: _Fit) -> bool:
    is_same_order = np.array_equal(first.order, second.order)
    is_same_order &= [*filter(None, first.span.divisions)] == [*filter(None, second.span.divisions)]
    if first.batches is None or second.batches is None:
        return is_same_order
    paddings = (fit[:, 0] - fit[:, 1] for fit in (first.batches, second.batches))
    return is_same_order and np.array_equal(*paddings)


def _join(entries: Sequence[Any]) -> Any:
    columns = list(map(leaves_by_path, entries))
    return map_leaves(lambda path, _: concatenate([theirs[path] for theirs in columns]), entries[0])


def _form(entry: Any) -> list[tuple[Any, ...]]:
    """What entries must have in common to be concatenated: their paths, their types and the shapes of their rows."""
    return [(path, type(leaf), getattr(leaf, "shape", ())[1:]) for path, leaf in leaves_by_path(entry).items()]


def _has_a_row_each(entry: Any, rows: int) -> bool:
    return all(is_column(leaf) and len(leaf) == rows for leaf in leaves_by_path(entry).values())


def _is_empty(value: Any) -> bool:
    if isinstance(value, ARRAYS):
        return value.shape[:1] == (0,)
    return value is None or (isinstance(value, list | tuple | dict) and not value)


def _to_device(value: Any, was_there: Iterator[bool], device: torch.device) -> Any:
    """`was_there` says for each tensor in turn whether its sender had it on an accelerator."""
    return structures.map_tensors(lambda tensor: tensor.to(device) if next(was_there) else tensor, value)
