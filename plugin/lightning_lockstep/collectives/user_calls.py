"""Watching the collectives that the user's own code makes, on batches that do not divide evenly among the ranks.

Three things happen before such a call is sent:

1. Any rank that is waiting to sit the batch out is woken, since the call needs it.
2. `call_shapes` judges whether the call needs padded or equal batches, and `StageNeeds` keeps the finding.
3. On a ragged batch the ranks compare the call's shapes, so that a mismatch raises an error and does not abort gloo.
   Once any batch has been ragged, the calls that hooks make between batches are compared too.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from lightning_lockstep import devices
from lightning_lockstep.collectives.batch import Batch, NeedsEqualBatches, Origin, Stage
from lightning_lockstep.collectives.call_shapes import follows_batch_size, is_a_size, may_count_on_equal_batches
from lightning_lockstep.collectives.stage_needs import StageNeeds
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.interception import Call, Interception
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.records import Fields
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.data.readers import Padding
from lightning_lockstep.data.structures import tensors_in
from lightning_lockstep.errors import LockstepError
from lightning_lockstep.job.notices import Notices

TOO_LATE_TO_UNBALANCE = (
    "balance_by has given the ranks unequal batches, and here it is too late to begin the batch again. Use "
    "`lightning_lockstep.gather(x)`, which takes any lengths, or leave balance_by out."
)


class UserCollectives(StageNeeds):
    """Finds out the stages' needs by watching the user's collectives.

    Args:
        watched: Returns the batch to which a call made now belongs, and whether to learn from the call's shapes. It
            returns None for a call that belongs to no batch, such as an optimizer's.
        in_hand: Returns the batch that has begun and not ended, also while its calls are not watched.
        origin_of: Says what the loss's recorder knows of the tensors that go into a call.

    Attributes:
        calls: The number of collectives so far, including those that Lockstep has made for the user.
        has_summed: The user's code has all-reduced or all-gathered a single number, which may be a count.
        is_in_users_loop: Calls between batches are the user's too, as under Fabric. Under the Trainer they may be
            Lightning's, so they do not set `has_summed`.
    """

    def __init__(
        self,
        agreement: Agreement,
        always_pads: bool,
        balances: bool,
        notices: Notices,
        watched: Callable[[], tuple[Batch, bool] | None],
        in_hand: Callable[[], Batch | None],
        origin_of: Callable[[list[torch.Tensor]], Origin],
    ) -> None:
        super().__init__(always_pads, notices)
        self.calls = 0
        self.has_summed = False
        self.is_in_users_loop = False
        self.origin_of = origin_of
        self._agreement = agreement
        self._balances = balances
        self._watched = watched
        self._in_hand = in_hand
        self._batch_being_loaded: Batch | None = None
        self._is_announced = False
        self._refusal: Callable[[], Exception] | None = None
        self._thread = threading.get_ident()
        self._interception = Interception(agreement, self._on_call) if agreement.size > 1 else None

    def close(self) -> None:
        if self._interception is not None:
            self._interception.close()

    # The course of a batch

    def padding(self, stage: Stage) -> Padding:
        """For a loader's reader. It tells when to pad, and lets us watch the collectives of a collate function."""
        return Padding(self._always_pads, partial(self.pads, stage), partial(self._watch_loading, stage))

    def batch_in_hand(self) -> Batch | None:
        """The batch that is being collated or run, if any."""
        return self._batch_being_loaded or self._in_hand()

    def sits_out(self, batch: Batch) -> bool:
        """All ranks call this as an evaluation batch begins. Returns whether this rank skips the batch.

        A rank without samples waits until the others have finished the batch, or need it in a collective. So each
        sample is in a list of outputs once, unless the ranks communicate.
        """
        plan = batch.plan
        runs_everywhere = batch.needs_everyone or self.pads(batch.stage)
        batch.has_idle_ranks = 0 in plan.counts and any(plan.counts) and not runs_everywhere
        if plan.count:
            return False
        # If the collate function has dropped all of this rank's samples, the others do not know to wake it.
        is_expected = plan.counts[self._agreement.rank] > 0
        needs_us = runs_everywhere or (is_expected and not self.is_known_silent(batch.stage))
        is_needed = self._decide_on_idle_ranks(batch, needs_us) or needs_us
        return not is_needed or plan.rows == 0

    def need_everyone(self, batch: Batch) -> None:
        """Have the ranks that wait to sit this batch out run it after all."""
        self._decide_on_idle_ranks(batch, are_needed=True)

    def finish(self, batch: Batch) -> Fields:
        """Let the waiting ranks sit this batch out. Returns this rank's fields for the record that ends the batch."""
        self._decide_on_idle_ranks(batch, are_needed=False)
        return self.findings(batch)

    def finish_alone(self, batch: Batch) -> None:
        """Like `finish`, for a batch that ends without a record."""
        self._decide_on_idle_ranks(batch, are_needed=False)
        self.note_end(batch)

    # Collectives that Lockstep makes for the user, such as `self.all_gather`

    @torch.compiler.disable
    def announce(self, shape: Sequence[int] = (), is_size: bool = False) -> None:
        """Call this before such a collective. It counts the call, and wakes the ranks that the call needs.

        `shape` is that of what it gathers, if that could be a reason to pad. `is_size` says that it is one integer.
        """
        self.calls += 1
        if watched := self._begin_call():
            batch, learns = watched
            rows = batch.plan.rows
            # This says yes less often than `follows_batch_size`, since our `all_gather` copes with unequal lengths.
            per_sample = rows > 1 and (rows in shape[:2] or (len(shape) > 1 and shape[0] % rows == 0))
            self._note_shape(batch, learns and per_sample, is_size)

    @contextmanager
    def announced(self) -> Iterator[None]:
        """Wrap the call to torch.distributed that follows `announce`, so that its shapes are not judged again."""
        self._is_announced = True
        try:
            yield
        finally:
            self._is_announced = False

    def check_balance(self, counts_on_equal_batches: bool, involves_everyone: bool = True) -> None:
        """Call this before a collective. If any rank's call counts on equal batches, the stage is left unbalanced.

        All ranks then raise `NeedsEqualBatches`, if the loop can still begin the batch again as a plain one.
        """
        watched = self._watched() if self._balances else None
        if watched is None:
            return
        batch, _ = watched
        if self.is_left_unbalanced(batch.stage):
            return
        if not involves_everyone:
            if counts_on_equal_batches:
                self.request_equal_batches(batch.stage)
        elif any(self._agreement.exchange("a collective of the user's", counts_on_equal_batches)):
            self.unbalance_from_now_on([batch.stage])
            if batch.can_retry:
                raise NeedsEqualBatches

    def note_output(self, tensor: torch.Tensor) -> None:
        """Note a tensor whose backward is a collective, so that a rank without a loss can still take part in it."""
        if tensor.requires_grad and (watched := self._watched()):
            batch, _ = watched
            batch.collective_outputs.append(tensor)

    # Collectives that the user's code makes itself

    @contextmanager
    def refused(self, refusal: Callable[[], Exception]) -> Iterator[None]:
        """Wrap code that only this rank runs. A collective in it raises `refusal()` before it is sent.

        A collective that another thread makes cannot be stopped, so then the error comes at the end of the block.
        """
        self._refusal = refusal
        calls_before = self.calls
        try:
            yield
        finally:
            self._refusal = None
        if self.calls > calls_before:
            raise refusal()

    def _on_call(self, call: Call) -> Any:
        self.calls += 1
        if call.name in ("allreduce_", "allgather_") and call.tensors[0].numel() == 1:
            self.has_summed |= self.is_in_users_loop or self._in_hand() is not None
        if not devices.works_for(self._thread):
            return call.run()
        if watched := self._begin_call():
            return self._run_in_batch(call, *watched)
        if self._in_hand() is None and call.pools_everyone:
            return self._run_between_batches(call)
        return call.run()

    def _run_in_batch(self, call: Call, batch: Batch, learns: bool) -> Any:
        assert self._interception is not None
        is_barrier = "barrier" in call.name
        batch.sent_values |= not is_barrier
        if self._is_announced:
            return call.run()
        is_size = bool(call.tensors) and is_a_size(call.tensors[0]) and not call.is_sum
        if learns and not is_barrier:
            is_everyones = call.group.size() == self._agreement.size and not call.name.startswith(("send", "recv_"))
            self.check_balance(not batch.last_call_sent_size and may_count_on_equal_batches(call), is_everyones)
        origin = self.origin_of(list(tensors_in(call.arguments)))
        self._note_shape(batch, learns and follows_batch_size(call, batch.plan.rows, origin), is_size)
        if not batch.plan.is_ragged:
            return call.run()
        return self._interception.run_checked(call, partial(_refusal_in_batch, batch), batch.plan.counts)

    def _run_between_batches(self, call: Call) -> Any:
        assert self._interception is not None
        if call.tensors and call.tensors[0].is_floating_point():
            self.note_mean_after_batches("A collective of yours")
        if self._is_announced:
            return call.run()
        if call.tensors and not call.is_reduction:
            self.note_gather_after_batches()
        return self._interception.run_checked(call, _refusal_between_batches) if self.has_been_ragged else call.run()

    @contextmanager
    def _watch_loading(self, stage: Stage, plan: BatchPlan) -> Iterator[None]:
        self._batch_being_loaded = Batch(stage, plan)
        try:
            yield
        finally:
            self._batch_being_loaded = None

    def _begin_call(self) -> tuple[Batch, bool] | None:
        """Count a collective for its batch, and wake the ranks that wait to sit it out. Returns what `watched` does."""
        watched = self._watched() if self._batch_being_loaded is None else (self._batch_being_loaded, True)
        if watched is not None:
            if self._refusal is not None:
                raise self._refusal()
            batch, _ = watched
            batch.calls += 1
            self.need_everyone(batch)
        return watched

    def _note_shape(self, batch: Batch, has_rows: bool, is_size: bool) -> None:
        # Code that first gathers the ranks' lengths, or takes their maximum, handles unequal lengths by itself.
        if has_rows and not batch.last_call_sent_size:
            self.request_padding(batch.stage)
        batch.last_call_sent_size = is_size

    def _decide_on_idle_ranks(self, batch: Batch, are_needed: bool) -> bool:
        """Exchange whether the ranks without samples must run the batch. Returns whether any rank has said so.

        Each rank answers once, so later calls in the batch do nothing, as do those in a batch with no such rank.
        """
        if not batch.has_idle_ranks:
            return False
        batch.has_idle_ranks = False
        return any(self._agreement.exchange(Phase.WAKE, are_needed))


def _refusal_in_batch(batch: Batch, name: str, found: str) -> LockstepError:
    fix = (
        'Pass LockstepStrategy(last_batch="pad"), which gives all ranks batches of one size, or drop_last=True. '
        "To gather rows, `lightning_lockstep.gather(x)` needs neither."
    )
    if batch.plan.is_padded:
        fix = 'The batch is padded already, as by last_batch="pad", so pad the tensor itself before the call.'
    if batch.plan.is_balanced:
        fix = TOO_LATE_TO_UNBALANCE
    return LockstepError(
        f"On a batch with {batch.plan.counts} samples by rank, {batch.stage} or the code around it calls "
        f"torch.distributed's {name.strip('_')} with shapes that differ ({found}). {fix}"
    )


def _refusal_between_batches(name: str, found: str) -> LockstepError:
    return LockstepError(
        f"Your code calls torch.distributed's {name.strip('_')} with shapes that differ ({found}). The ranks have had "
        "different numbers of samples, since none is repeated as under ddp. Use `lightning_lockstep.gather"
        '(outputs)`, which takes any lengths, or pass LockstepStrategy(last_batch="pad").'
    )
