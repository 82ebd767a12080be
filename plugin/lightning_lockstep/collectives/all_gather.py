"""Lightning's `self.all_gather`, for ranks that hold unequal numbers of samples.

Under ddp the sampler pads, so scripts gather their epoch's outputs and count on equal lengths. Here the ranks compare
their lengths first, and the shorter ones pad what they send with repeats.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from lightning_lockstep.collectives.batch import Origin
from lightning_lockstep.collectives.call_shapes import is_a_size
from lightning_lockstep.collectives.user_calls import TOO_LATE_TO_UNBALANCE, UserCollectives
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.data.rows import padded
from lightning_lockstep.errors import LockstepError
from lightning_lockstep.job.notices import Notices

_NAME = "all_gather"


class PaddedAllGather:
    """`feeds_loss` says whether a loss may depend on a gathered value.

    Only such a value makes the stage pad its later batches. Any other is padded just for the call.
    """

    def __init__(
        self, agreement: Agreement, collectives: UserCollectives, notices: Notices, feeds_loss: Callable[[Any], bool]
    ) -> None:
        self._agreement = agreement
        self._collectives = collectives
        self._notices = notices
        self._feeds_loss = feeds_loss

    @torch.compiler.disable
    def tensor(self, gather: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor, group: Any) -> torch.Tensor:
        """All ranks of `group` call this. `gather` is the plain collective."""
        if self._is_everyone(group):
            batch = self._collectives.batch_in_hand()
            sizes_were_exchanged = batch is not None and batch.last_call_sent_size
            may_have_rows = self._feeds_loss(tensor) and self._collectives.origin_of([tensor]) is not Origin.REDUCED
            self._collectives.announce(tensor.shape if may_have_rows else (), is_a_size(tensor))
            self._collectives.check_balance(not (sizes_were_exchanged or is_a_size(tensor)))
            shapes = self._agreement.exchange(_NAME, tuple(tensor.shape))
            with self._collectives.announced():
                result = gather(tensor if shapes.count(shapes[0]) == len(shapes) else self._pad(tensor, shapes))
        else:
            result = gather(tensor)
        self._collectives.note_output(result)
        return result

    def _pad(self, tensor: torch.Tensor, shapes: list[tuple[int, ...]]) -> torch.Tensor:
        filled = [shape for shape in shapes if shape[:1] != (0,)]
        if () in shapes or len({shape[1:] for shape in filled}) != 1:
            found = ", ".join(f"{shape} on rank {rank}" for rank, shape in enumerate(shapes))
            raise LockstepError(
                f"all_gather needs shapes that differ at most in their first dimension, but got {found}."
            )
        lengths = [shape[0] for shape in shapes]
        borrowed = self._entries_to_repeat(tensor, lengths)
        return padded(borrowed.to(tensor.device), len(borrowed), max(lengths))

    @torch.compiler.disable
    def collection(self, original: Callable[..., Any], data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """All ranks of `group` call this. `original` gathers each tensor in `data`, by way of `tensor`."""
        return original(self._pad_lists(data) if self._is_everyone(group) else data, group, sync_grads)

    def _pad_lists(self, data: Any) -> Any:
        """Lightning gathers a list item by item, so all ranks need as many items."""
        if type(data) is dict:
            return {key: self._pad_lists(value) for key, value in data.items()}
        if type(data) is not list:
            return data
        self._collectives.announce((len(data),) if self._feeds_loss(data) else ())
        lengths = self._agreement.exchange(_NAME, len(data))
        if min(lengths) == max(lengths):
            return data
        self._collectives.check_balance(counts_on_equal_batches=True)
        data = self._entries_to_repeat(data, lengths)
        return [data[index % len(data)] for index in range(max(lengths))]

    def _entries_to_repeat(self, data: Any, lengths: list[int]) -> Any:
        """Tell the user of the padding, and return `data`. A rank whose own is empty gets the longest rank's."""
        fix = "For an exact result use `lightning_lockstep.gather(outputs)`, `self.log` or a torchmetrics Metric."
        batch = self._collectives.batch_in_hand()
        if batch is not None and batch.plan.is_balanced:
            raise LockstepError(f"all_gather got {lengths} entries on the ranks. {TOO_LATE_TO_UNBALANCE}")
        if in_batch := batch is not None:
            fix = (
                "`lightning_lockstep.gather(x)` repeats nothing. If the step counts on equal batches, as to find its "
                'own rows, pass last_batch="pad" to the strategy.'
            )
        self._notices.once(
            "padding" if in_batch else _NAME,
            f"all_gather got {lengths} entries on the ranks, so the shorter ones are padded with repeats, as ddp's "
            f"sampler would have padded them. {fix}",
        )
        if 0 not in lengths:
            return data
        lent = self._agreement.broadcast_object(_NAME, data, lengths.index(max(lengths)))
        return data if len(data) else lent

    def _is_everyone(self, group: Any) -> bool:
        return self._agreement.size > 1 and (group is None or group is dist.group.WORLD)
