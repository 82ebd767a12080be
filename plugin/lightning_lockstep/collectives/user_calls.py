"""The collectives that the user's own code makes, on batches that do not divide evenly among the ranks.

Most steps make none, and then each rank runs on the samples that it has. If earlier batches made calls whose shapes
follow the batch size, a ragged batch is padded. Either way its calls have their shapes checked before they are sent,
and so do those that hooks make between batches from then on.

`call_shapes` judges each call. One just after a gather or maximum of one integer never follows the batch size, and
neither does `self.all_gather` outside the step.

With `balance_by`, a stage is left unbalanced once a call may count on equal batches, as a mean of means does.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from lightning_lockstep import devices
from lightning_lockstep.collectives.batch import Batch, NeedsEqualBatches, Origin, Stage
from lightning_lockstep.collectives.call_shapes import follows_batch_size, is_a_size, may_count_on_equal_batches
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.interception import Call, Interception
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.records import Field, Fields, Parts, summed
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.data.readers import Padding
from lightning_lockstep.data.structures import tensors_in
from lightning_lockstep.errors import LockstepError
from lightning_lockstep.job.notices import Notices

_FIELD = Field("the user's collectives", 5)
TOO_LATE_TO_UNBALANCE = (
    "balance_by has given the ranks unequal batches, and here it is too late to begin the batch again. Use "
    "`lightning_lockstep.gather(x)`, which takes any lengths, or leave balance_by out."
)


class UserCollectives:
    """Watches the user's collectives, and learns from them in which stages a ragged batch must be padded.

    `watched` gives the batch to which a call belongs now, if any, and whether to learn from the call's shapes.
    `in_hand` gives the batch that has begun and not ended, also while its calls are not watched.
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
        self._agreement = agreement
        self._always_pads = always_pads
        self._balances = balances
        self._notices = notices
        self._watched = watched
        self._in_hand = in_hand
        self.origin_of = origin_of
        self.calls = 0
        # Whether the user's code has pooled a single number, which may be a count. Between the Trainer's batches that
        # cannot be told from what Lightning does.
        self.has_summed = False
        self.is_in_users_loop = False
        # All ranks agree on these.
        self._padded_stages: set[Stage] = set()
        self._unbalanced_stages: set[Stage] = set()
        self._seen: set[Stage] = set()
        self._communicating: set[Stage] = set()
        self._stages_dropping_repeats: set[Stage] = set()
        self._latest: Batch | None = None
        self._has_been_ragged = False
        self.balanced_stage: Stage | None = None  # that of the latest batches, if any of them was balanced
        # What this rank has found, and tells the others at the batch's end.
        self._wants_padding: set[Stage] = set()
        self._wants_equal_batches: set[Stage] = set()
        self._loading: Batch | None = None
        self._is_own_call = False
        self._refuse: Callable[[], Exception] | None = None
        self._thread = threading.get_ident()
        self._interception = Interception(agreement, self._on_call) if agreement.size > 1 else None

    def pad_from_now_on(self, stages: Iterable[Stage]) -> None:
        """All ranks call this with the stages that were padded in the run that they resume."""
        self._padded_stages.update(stages)

    def unbalance_from_now_on(self, stages: Iterable[Stage]) -> None:
        """All ranks call this with the same stages."""
        self._unbalanced_stages.update(stages)

    def expect_ragged_batches(self) -> None:
        """All ranks call this for a loader that a hook or a Fabric loop may read with no exchange."""
        self._has_been_ragged = True

    def note_dropped_repeats(self, stage: Stage) -> None:
        """All ranks call this for an evaluation whose DistributedSampler would have given them equally many samples."""
        self._stages_dropping_repeats.add(stage)

    def needs_equal_batches(self, stage: Stage) -> bool:
        return stage in self._unbalanced_stages or self.pads(stage)

    def has_seen(self, stage: Stage) -> bool:
        return stage in self._seen

    def check_balance(self, counts_on_equal_batches: bool, involves_everyone: bool = True) -> None:
        """Call this before a collective. If any rank's call counts on equal batches, the stage is left unbalanced.

        All ranks then leave a balanced batch here, if the loop can begin it again.
        """
        watched = self._watched() if self._balances else None
        if watched is None or (batch := watched[0]).stage in self._unbalanced_stages:
            return
        if not involves_everyone:
            if counts_on_equal_batches:
                self._wants_equal_batches.add(batch.stage)
        elif any(self._agreement.exchange("a collective of the user's", counts_on_equal_batches)):
            self._unbalanced_stages.add(batch.stage)
            if batch.can_restart:
                raise NeedsEqualBatches

    def note_mean_after_batches(self, what: str) -> None:
        """All ranks call this when `what` pools their own results of the latest batches, perhaps as a mean of means."""
        stage = self.balanced_stage
        if stage is None:
            return
        # Training is what balancing is for, and its weights do not depend on such a number.
        if stage is not Stage.TRAINING:
            self._unbalanced_stages.add(stage)
        self._notices.once(
            ("mean of means", stage),
            f"{what} pools the ranks' own results, and balance_by has given them unequal batches in {stage}. A mean of "
            "the ranks' or the batches' means is then biased. Use `self.log` in the step, a torchmetrics Metric or "
            "`lightning_lockstep.gather`." + ("" if stage is Stage.TRAINING else " Later passes are left unbalanced."),
        )

    def pads(self, stage: Stage) -> bool:
        return self._always_pads or stage in self._padded_stages

    def wants_padding(self, stage: Stage) -> bool:
        return stage in self._wants_padding or stage in self._padded_stages

    def may_communicate(self, batch: Batch) -> bool:
        """Whether the user's code has made a collective in this batch, or in an earlier one of its stage."""
        return batch.calls > 0 or batch.stage in self._communicating

    def is_known_silent(self, stage: Stage) -> bool:
        """Whether the stage has had batches, and no rank has made a collective in any of them."""
        return stage in self._seen and stage not in self._communicating

    def padding(self, stage: Stage) -> Padding:
        return Padding(self._always_pads, partial(self.pads, stage), partial(self._watch_loading, stage))

    def batch_in_hand(self) -> Batch | None:
        """The batch that is being collated or run, if any."""
        return self._loading or self._in_hand()

    def sits_out(self, batch: Batch) -> bool:
        """All ranks call this as an evaluation batch begins.

        A rank without samples waits until the others have finished the batch, or need it in a collective. So each
        sample is in a list of outputs once, unless the ranks communicate.
        """
        plan = batch.plan
        runs_everywhere = batch.needs_everyone or self.pads(batch.stage)
        batch.has_idle_ranks = 0 in plan.counts and any(plan.counts) and not runs_everywhere
        if plan.count:
            return False
        is_expected = plan.counts[self._agreement.rank] > 0  # its samples were dropped, which the others cannot know
        needs_us = runs_everywhere or (is_expected and not self.is_known_silent(batch.stage))
        is_needed = self._wake(batch, needs_us) or needs_us
        return not is_needed or plan.rows == 0

    @torch.compiler.disable
    def announce(self, shape: Sequence[int] = (), is_size: bool = False) -> None:
        """Call this before a collective that Lockstep makes for the user, with the shape of what it gathers."""
        self.calls += 1
        if watched := self._enter():
            batch, learns = watched
            rows = batch.plan.rows
            # This is stricter than `follows_batch_size`, since our `all_gather` copes with unequal lengths.
            per_sample = rows > 1 and (rows in shape[:2] or (len(shape) > 1 and shape[0] % rows == 0))
            self._note(batch, learns and per_sample, is_size)

    @contextmanager
    def announced(self) -> Iterator[None]:
        """Around the call to torch.distributed that follows `announce`, when its shapes are known to be equal."""
        self._is_own_call = True
        try:
            yield
        finally:
            self._is_own_call = False

    @contextmanager
    def refused(self, refusal: Callable[[], Exception]) -> Iterator[None]:
        """Around code that only this rank runs. A collective raises `refusal()` before it is sent.

        One that could not be stopped, since another thread made it, raises at the end.
        """
        self._refuse = refusal
        calls = self.calls
        try:
            yield
        finally:
            self._refuse = None
        if self.calls > calls:
            raise refusal()

    def note_output(self, tensor: torch.Tensor) -> None:
        """Note a tensor whose backward is a collective, so that a rank without a loss can still take part in it."""
        if tensor.requires_grad and (watched := self._watched()):
            watched[0].collective_outputs.append(tensor)

    def need_everyone(self, batch: Batch) -> None:
        """Have the ranks that wait to sit this batch out run it after all."""
        self._wake(batch, True)

    def finish(self, batch: Batch) -> Fields:
        """Let the ranks that wait sit this batch out. Returns what the others must learn from the batch's record."""
        if batch.has_idle_ranks:
            self._wake(batch, False)
        needs = self.wants_padding(batch.stage), batch.stage in self._wants_equal_batches
        return {_FIELD: (batch.calls > 0, batch.sent_values, *needs, batch.plan.is_ragged)}

    def finish_alone(self, batch: Batch) -> None:
        self._wake(batch, False)
        self._note_end(batch)

    def learn(self, batch: Batch, parts: Parts) -> None:
        """All ranks call this with the record that ended the batch."""
        stage, plan = batch.stage, batch.plan
        communicated, sent_values, needs_padding, needs_equal_batches, was_ragged = summed(parts, _FIELD.name)
        self._note_end(batch)
        self._has_been_ragged |= was_ragged > 0
        if communicated:
            self._communicating.add(stage)
        if needs_padding:
            self._padded_stages.add(stage)
        if needs_equal_batches:
            self._unbalanced_stages.add(stage)
        if not plan.is_ragged:
            return
        if plan.is_padded and not self._always_pads:
            self._notices.once(
                "padding",
                f"{stage} makes collectives whose shapes follow the batch size, so a ragged batch is padded with "
                "repeated samples, as under ddp. Such a step is not exactly one process's. drop_last=True avoids it, "
                "and so does `lightning_lockstep.gather(x)` in the place of an all_gather.",
            )
        elif sent_values and 0 in plan.counts and not self._always_pads:
            self._notices.once(
                "padding",
                f"{stage} makes collectives, so a rank that has run out of samples is padded with another rank's "
                "batch. Its loss and logged values do not count, but what it passes to a collective does.",
            )

    def close(self) -> None:
        if self._interception is not None:
            self._interception.close()

    def _note_end(self, batch: Batch) -> None:
        self._seen.add(batch.stage)
        self._latest = batch
        if batch.plan.is_balanced:
            self.balanced_stage = batch.stage
        elif batch.stage is not self.balanced_stage:
            self.balanced_stage = None

    @contextmanager
    def _watch_loading(self, stage: Stage, plan: BatchPlan) -> Iterator[None]:
        self._loading = Batch(stage, plan)
        try:
            yield
        finally:
            self._loading = None

    def _on_call(self, call: Call) -> Any:
        assert self._interception is not None
        self.calls += 1
        if call.name in ("allreduce_", "allgather_") and call.tensors[0].numel() == 1:
            self.has_summed |= self.is_in_users_loop or self._in_hand() is not None
        if not devices.works_for(self._thread):
            return call.run()
        if not (watched := self._enter()):
            if not self._in_hand() and call.pools_everyone and call.tensors:
                self._note_call_after_batches(call)
            is_exposed = self._has_been_ragged and not (self._in_hand() or self._is_own_call) and call.pools_everyone
            return self._interception.run_checked(call, _refusal_between_batches) if is_exposed else call.run()
        batch, learns = watched
        batch.sent_values |= "barrier" not in call.name
        if self._is_own_call:
            return call.run()
        is_size = bool(call.tensors) and is_a_size(call.tensors[0]) and not call.is_sum
        if learns and "barrier" not in call.name:
            is_everyones = call.group.size() == self._agreement.size and not call.name.startswith(("send", "recv_"))
            self.check_balance(not batch.last_call_sent_size and may_count_on_equal_batches(call), is_everyones)
        origin = self.origin_of(list(tensors_in(call.arguments)))
        self._note(batch, learns and follows_batch_size(call, batch.plan.rows, origin), is_size)
        if not batch.plan.is_ragged:
            return call.run()
        return self._interception.run_checked(call, partial(_refusal, batch), batch.plan.counts)

    def _note_call_after_batches(self, call: Call) -> None:
        if call.tensors[0].is_floating_point():
            self.note_mean_after_batches("A collective of yours")
        latest = self._latest
        if (
            latest is None
            or latest.stage not in self._stages_dropping_repeats
            or call.is_reduction
            or self._is_own_call
        ):
            return
        # The classic recipes interleave the ranks' outputs, and then cut the sampler's repeats off by themselves.
        self._padded_stages.add(latest.stage)
        if latest.plan.is_ragged and not latest.plan.is_padded:
            self._notices.once(
                "repeats dropped",
                "Your DistributedSampler's repeats were left out, so the ranks have unequal numbers of outputs. Code "
                "that gathers them and counts on equal lengths, as `zip` does, loses samples. For that, pass "
                'last_batch="pad". Later passes keep the repeats.',
            )

    def _enter(self) -> tuple[Batch, bool] | None:
        """Before a collective: count it for its batch, and wake the ranks that wait to sit that batch out."""
        watched = self._watched() if self._loading is None else (self._loading, True)
        if watched is not None:
            if self._refuse is not None:
                raise self._refuse()
            watched[0].calls += 1
            self._wake(watched[0], True)
        return watched

    def _note(self, batch: Batch, has_rows: bool, is_size: bool) -> None:
        # Code that first learns the ranks' lengths, or their maximum, sees to unequal lengths by itself.
        if has_rows and not batch.last_call_sent_size:
            self._wants_padding.add(batch.stage)
        batch.last_call_sent_size = is_size

    def _wake(self, batch: Batch, is_needed: bool) -> bool:
        """Each rank answers once in a batch that some may sit out. Returns whether any needs the others."""
        if not batch.has_idle_ranks:
            return False
        batch.has_idle_ranks = False
        return any(self._agreement.exchange(Phase.WAKE, is_needed))


def _refusal(batch: Batch, name: str, found: str) -> LockstepError:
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
