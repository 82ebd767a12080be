"""`gather` during a batch: all ranks' rows, with the gradients that flow back to them.

Every rank computes the same loss from the gathered rows, and its backward is weighted by its share of the samples. The
shares add up to one, so the sum of the ranks' gradients is one process's. Each rank takes its own rows of that sum.

The value may be a nest. Each tensor, array or list of plain values in it is a *column*, and is named by its *path*.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from lightning_lockstep.collectives.batch import Batch
from lightning_lockstep.collectives.outputs import NAME, Outputs, no_rows
from lightning_lockstep.collectives.user_calls import UserCollectives
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.data.columns import concatenate, is_column, leaves_by_path, map_leaves, pick_rows
from lightning_lockstep.data.division import Division
from lightning_lockstep.data.row_readings import OrderError, Per, Reading, choose, fitting_readings, rows_in_data_order
from lightning_lockstep.errors import LockstepError
from lightning_lockstep.job.notices import Notices

_BACKWARD = "gather's backward"


class _TensorInfo(NamedTuple):
    """What a rank tells the others about one of its tensors."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


class _AgreedShape(NamedTuple):
    """What the ranks have agreed about one tensor. `lengths` are by rank, and `row` is the shape of each row."""

    lengths: list[int]
    row: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


class Gatherer:
    """Serves `lightning_lockstep.gather` until `close`.

    Args:
        is_weighted: Says whether a backward that runs now is the engine's, whose loss is weighted by the rank's share.
        run_unrecorded: Runs a gather out of the sight of the loss's recorder, and tells the recorder that the result is
            the same on all ranks.
    """

    def __init__(
        self,
        agreement: Agreement,
        collectives: UserCollectives,
        notices: Notices,
        is_weighted: Callable[[], bool],
        run_unrecorded: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self._run_unrecorded = run_unrecorded
        self.agreement = agreement
        self.is_weighted = is_weighted
        self.outputs = Outputs(agreement, notices)
        self._collectives = collectives
        self._notices = notices
        self._calls = 0
        # For each column that the steps gather, the readings of its rows that have fitted the balanced batches so far.
        self._readings: dict[tuple[Any, ...], set[Reading]] = {}
        self._is_chained = False
        _open.append(self)

    def gather(self, value: Any, loader: int | None = None) -> Any:
        """All ranks call this."""
        if self.agreement.size == 1:
            return value
        self._collectives.announce()  # It is given no shape, since this call never needs a padded batch.
        batch = self._collectives.batch_in_hand()
        if batch is None:
            return self.outputs.gather(value, loader)
        return self._run_unrecorded(lambda: self._gather_rows(value, batch))

    def keep_backward_in_order(self) -> None:
        """Make the backward of each gather wait for that of the next, so that all ranks run them in one order.

        Distributed Autograd needs this, since it runs nodes as their gradients arrive. A batch can then have only one
        backward.
        """
        self._is_chained = True

    def close(self) -> None:
        _open.remove(self)

    def _gather_rows(self, value: Any, batch: Batch) -> Any:
        own = {path: _own_rows(path, leaf, batch) for path, leaf in leaves_by_path(value).items()}
        # This also keeps ranks that have parted ways out of the collectives below, in which they could not be told so.
        everyone = self.agreement.gather_objects(NAME, {path: _describe(column) for path, column in own.items()})
        _check_same_parts(everyone)
        self._calls += 1
        batch.gathers += 1

        results: dict[str, Any] = {}
        differentiable: dict[str, _AgreedShape] = {}
        for path, first in everyone[0].items():
            by_rank = [theirs[path] for theirs in everyone]
            if not isinstance(first, _TensorInfo):
                results[path] = concatenate(by_rank)
            elif (agreed := _agree(path, by_rank)).requires_grad:
                differentiable[path] = agreed
            else:
                results[path] = _all_rows(self.agreement, agreed, own[path])
        if differentiable:
            samples = 0 if batch.is_standing_in else batch.plan.count
            anchor = self._anchor(batch)
            handle, *tensors = _Gather.apply(
                self, self._calls, samples, [*differentiable.values()], anchor, *map(own.get, differentiable)
            )
            self._collectives.note_output(handle)
            results.update(zip(differentiable, tensors, strict=True))
        if batch.plan.is_balanced:
            for path, result in results.items():
                results[path] = self._in_data_order(path, result, [_length(theirs[path]) for theirs in everyone], batch)
        return map_leaves(lambda path, _: results[path], value)

    def _in_data_order(self, path: str, column: Any, lengths: list[int], batch: Batch) -> Any:
        """Put a balanced batch's rows, which have arrived rank after rank, into the data's order.

        The ranks' `lengths` show what a row stands for and, in a step with several loaders, which loader it is from.
        """
        # A column is known from batch to batch by the call's place in the step.
        key = (batch.stage, batch.loader, batch.gathers, path, getattr(column, "dtype", None))
        orders = []
        is_in_doubt = False
        for number, plan in enumerate(batch.plan.parts or (batch.plan,)):
            division = plan.division or Division.plain(plan.counts)
            try:
                reading = choose(self._readings_so_far((*key, number), division, lengths), path)
            except OrderError:
                is_in_doubt = True
                continue
            if reading is not None and reading.per is not Per.BATCH:
                orders.append(rows_in_data_order(division, reading))
        if orders and not is_in_doubt and all(np.array_equal(order, orders[0]) for order in orders):
            return pick_rows(column, orders[0])
        if max(lengths) > 1:  # A single row is the rank's own statistic.
            self._notices.once(
                "balanced rows",
                f"gather got {lengths} rows of {path} from a balanced batch, and cannot tell which samples they belong "
                "to, so they come rank after rank. For the data's order, give it one row for each of a loader's "
                "samples, and select after gathering.",
            )
        return column

    def _readings_so_far(self, key: tuple[Any, ...], division: Division, lengths: list[int]) -> set[Reading]:
        """What a column's rows can stand for, given their number in this batch and in the earlier ones.

        If no reading fits them all, the step now gathers something else there, so the earlier batches are forgotten.
        """
        counts = division.counts(len(lengths))
        rows = [length for length, count in zip(lengths, counts, strict=True) if count]
        fitting = fitting_readings(rows, [count for count in counts if count], division)
        if sum(rows) < sum(lengths):  # The rows are of another loader, which gave samples to more ranks.
            fitting = set()
        self._readings[key] = (self._readings.get(key, fitting) & fitting) or fitting
        return self._readings[key]

    def _anchor(self, batch: Batch) -> torch.Tensor:
        """An input with which a rank takes part in backward even if its own tensors need no gradient."""
        if self._is_chained and batch.collective_outputs:  # The previous call's backward then waits for this one's.
            return batch.collective_outputs[-1].flatten()[:0]
        return torch.empty(0, device=self.agreement.world.device, requires_grad=True)


# There can be several, since a hook may call another Trainer.
_open: list[Gatherer] = []


def innermost_gatherer() -> Gatherer | None:
    """The gatherer of the latest engine that is still open."""
    return next((gatherer for gatherer in reversed(_open) if not gatherer.agreement.world.closed), None)


class _Gather(torch.autograd.Function):
    """A differentiable all-gather. Its first output is an empty handle, by which a rank without a loss reaches it."""

    @staticmethod
    def forward(
        context: Any,
        gatherer: Gatherer,
        call: int,
        samples: int,
        all_agreed: list[_AgreedShape],
        anchor: torch.Tensor,
        *tensors: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        context.set_materialize_grads(False)
        context.gatherer = gatherer
        context.call = call
        context.samples = samples
        context.all_agreed = all_agreed
        context.inputs = [(tensor.shape, tensor.device) for tensor in tensors]
        gathered = [_all_rows(gatherer.agreement, *pair) for pair in zip(all_agreed, tensors, strict=True)]
        return torch.empty_like(anchor), *gathered

    @staticmethod
    def backward(context: Any, _: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        agreement = context.gatherer.agreement
        if torch.is_grad_enabled():
            raise LockstepError("gather has no second derivative. Use create_graph=True only before or after it.")
        everyone = agreement.exchange(_BACKWARD, (context.call, [gradient is not None for gradient in gradients]))
        if any(call != context.call for call, _ in everyone):
            raise LockstepError(
                "The ranks' losses depend on different calls of gather. Each call must reach the loss on all ranks "
                "or on none."
            )
        # In a backward that the user's code runs by itself, the loss is not weighted by the rank's share, and the
        # gradients get that weight later. So the sum is weighted by samples here, and this rank's weight is divided out
        # again afterwards.
        weight = 1 if context.gatherer.is_weighted() else context.samples
        results: list[torch.Tensor | None] = []
        for index, (agreed, (shape, device)) in enumerate(zip(context.all_agreed, context.inputs, strict=True)):
            if any(used[index] for _, used in everyone):
                own = _own_part_of_sum(agreement, agreed, gradients[index], weight)
                results.append(own.reshape(shape).to(device))
            else:  # A tensor that no rank has used gets None, not a gradient of zero.
                results.append(None)
        return None, None, None, None, None, *results


def _all_rows(agreement: Agreement, agreed: _AgreedShape, tensor: torch.Tensor) -> torch.Tensor:
    """All ranks' rows of the tensor. They travel as bytes, since the backends lack some dtypes."""
    sent = torch.zeros((max(agreed.lengths), *agreed.row), dtype=agreed.dtype, device=agreement.world.device)
    if len(tensor):
        sent[: len(tensor)] = tensor.detach()
    received = [torch.empty_like(sent) for _ in agreed.lengths]
    if sent.numel():
        with agreement.calling(NAME, NAME) as group:
            dist.all_gather([_as_bytes(each) for each in received], _as_bytes(sent), group=group)
    return torch.cat([each[:length] for each, length in zip(received, agreed.lengths, strict=True)]).to(tensor.device)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


def _own_part_of_sum(
    agreement: Agreement, agreed: _AgreedShape, gradient: torch.Tensor | None, weight: int
) -> torch.Tensor:
    """All-reduce the ranks' gradients times their weights, and return this rank's rows divided by its own weight."""
    dtype = torch.promote_types(agreed.dtype, torch.float32)
    device = agreement.world.device
    total = torch.zeros((sum(agreed.lengths), *agreed.row), dtype=dtype, device=device)
    if gradient is not None and weight:
        total.add_(gradient.to(device), alpha=weight)
    if total.numel():
        with agreement.calling(NAME, _BACKWARD) as group:
            dist.all_reduce(total, group=group)
    return total.split(agreed.lengths)[agreement.rank] / (weight or 1)


def _own_rows(path: str, column: Any, batch: Batch) -> Any:
    """The column's rows for this rank's own samples, without borrowed ones and padding."""
    if not is_column(column):
        raise no_rows(path, column)
    plans = batch.plan.parts or (batch.plan,)
    if batch.is_standing_in or not batch.plan.count:
        return column[:0]
    counts = {plan.count for plan in plans if plan.rows == len(column)}
    if len(counts) == 1:
        return column[: counts.pop()]
    if any(plan.count < plan.rows for plan in plans):
        raise LockstepError(
            f"gather got {len(column)} rows of {path} from a batch padded to {[plan.rows for plan in plans]} samples "
            f"by loader, of which {[plan.count for plan in plans]} are this rank's own, and cannot tell which rows "
            "are repeats. Give it one row a sample and reshape the result, or pass drop_last=True."
        )
    return column


def _describe(column: Any) -> Any:
    """What the other ranks are told of a column: the form of a tensor, and the whole of anything else."""
    if not isinstance(column, torch.Tensor):
        return column
    return _TensorInfo(tuple(column.shape), column.dtype, column.requires_grad and torch.is_grad_enabled())


def _length(described: Any) -> int:
    return described.shape[0] if isinstance(described, _TensorInfo) else len(described)


def _check_same_parts(everyone: Sequence[dict[str, Any]]) -> None:
    kinds = [
        {path: "Tensor" if type(c) is _TensorInfo else type(c).__name__ for path, c in own.items()} for own in everyone
    ]
    for rank, theirs in enumerate(kinds):
        if theirs != kinds[0]:
            raise LockstepError(
                f"gather needs the same parts on all ranks, but got {kinds[0]} on rank 0 and {theirs} on rank {rank}. "
                "During a batch, a list of tensors counts as a nest: concatenate one whose length differs by rank."
            )


def _agree(path: str, forms: Sequence[_TensorInfo]) -> _AgreedShape:
    """Raise unless the ranks' tensors can be joined. One without rows may have any shape and dtype."""
    filled = [form for form in forms if form.shape[0]] or forms[:1]
    if len({(form.shape[1:], form.dtype) for form in filled}) > 1:
        found = ", ".join(f"{form.shape} of {form.dtype} on rank {rank}" for rank, form in enumerate(forms))
        raise LockstepError(
            f"gather needs tensors that differ only in their first dimension, but {path} is {found}. "
            "Pad or pool the rows to one shape, and give them one dtype."
        )
    first = filled[0]
    lengths = [form.shape[0] for form in forms]
    return _AgreedShape(lengths, first.shape[1:], first.dtype, any(form.requires_grad for form in filled))
