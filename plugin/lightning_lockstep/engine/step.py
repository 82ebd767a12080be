"""One batch, from its plan to its end.

All ranks call `begin_batch`, then `closure`, which `update` may wrap, and `end_batch`. Evaluation makes only the first
and the last call. In steady state a training batch costs one small exchange before backward, one collective for each
bucket, and one small exchange at its end.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_lockstep.collectives.batch import Batch, Stage
from lightning_lockstep.collectives.gather import Gatherer
from lightning_lockstep.collectives.user_calls import UserCollectives
from lightning_lockstep.comm.agreement import Agreement, Scalar
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.records import (
    Field,
    Fields,
    Header,
    Parts,
    RecordChannel,
    RecordContributor,
    checksum_field,
    checksums_differ,
)
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.data.random_streams import RandomStreams
from lightning_lockstep.engine.balancer import Balancer
from lightning_lockstep.engine.records import Accumulation, StepResults, Totals, Votes
from lightning_lockstep.engine.replica import Replica
from lightning_lockstep.engine.settings import Settings, Training
from lightning_lockstep.engine.update_scope import UpdateScope
from lightning_lockstep.gradients.max_norm import ShrunkRows
from lightning_lockstep.gradients.rounds import any_ranks_flags, flags_field
from lightning_lockstep.gradients.running_statistics import RunningStatistics, Samples
from lightning_lockstep.job.notices import Notices
from lightning_lockstep.losses.step_loss import LocalLoss, StepLosses
from lightning_lockstep.losses.weighting import Window
from lightning_lockstep.timing.clock import Part, StepClock
from lightning_lockstep.timing.step_times import StepTimes, pool

_RANDOM = "the common random stream"
_TRAINABLE = "trainable"

# Takes a rank's share and a function that differentiates it. It calls that function and averages the gradients.
Backward = Callable[[torch.Tensor, Callable[[torch.Tensor], object]], None]


class Engine:
    """Runs this rank's batches, and makes their exchanges with the other ranks. All ranks make one together.

    Attributes:
        batch: The latest batch, which is still running if `in_batch` is set.
        part: The plan of the part that is running, while `on_oom="split"` runs a batch in parts.
        trains: Whether there is a `replica`, which is from `train` to `stop_training`.
        committed_step: The number of updates that this rank has finished.
        contributors: Each adds its fields to every exchange that the engine makes, and reads the ranks' sums.
    """

    replica: Replica

    def __init__(self, agreement: Agreement, settings: Settings, notices: Notices) -> None:
        self.agreement = agreement
        self.phase = Phase.LOAD
        self.batch = Batch(Stage.TRAINING, BatchPlan.even(agreement.size))
        self.part: BatchPlan | None = None
        self.in_batch = False
        self.trains = False
        self.is_updating = False
        self.committed_step = 0
        self.window = Window()
        self.random = RandomStreams(agreement)
        self.losses = StepLosses(agreement, notices, settings.on_oom == "split", lambda: self.collectives.has_summed)
        self.shrunk_rows = ShrunkRows(agreement)
        self.statistics = RunningStatistics(agreement, self._running_samples)
        self.contributors: list[RecordContributor] = [self.statistics]
        self._outer_clock = agreement.clock  # It is put back in `close`, since a hook may call another Trainer.
        self.clock = StepClock(agreement.world.device)
        agreement.clock = self.clock
        self.collectives = UserCollectives(
            agreement,
            always_pads=settings.last_batch == "pad",
            balances=settings.balance_by is not None,
            notices=notices,
            watched=self._watched_batch,
            in_hand=self._batch_in_hand,
            origin_of=self.losses.origin_of,
        )
        self.gatherer = Gatherer(
            agreement, self.collectives, notices, lambda: self.phase is Phase.BACKWARD, self.losses.recorder.gathered
        )
        self.balancer = Balancer(settings, self.collectives, notices)
        self.history = self.gatherer.outputs.history
        self._settings = settings
        self._notices = notices
        self._step_records = RecordChannel(agreement, "step records")
        self._end_records = {
            Phase.TRAINING_END: RecordChannel(agreement, "training records"),
            Phase.EVALUATION_END: RecordChannel(agreement, "evaluation records"),
        }
        self._update_scope = UpdateScope(self.clock, self.random, self.losses)

    def begin_batch(self, stage: Stage, plan: BatchPlan, loader: int = 0, needs_everyone: bool = False) -> bool:
        """Returns whether this rank runs the batch. It always does in training, if only to keep step."""
        self.batch = Batch(stage, plan, loader, needs_everyone)
        self.in_batch = True
        self.phase = Phase.FORWARD
        if stage is not Stage.TRAINING and self.collectives.sits_out(self.batch):
            return False
        self.batch.is_standing_in = plan.count == 0
        return True

    def closure(
        self,
        accumulation: Accumulation,
        run_step: Callable[[], LocalLoss],
        zero_grad: Callable[[], None],
        backward: Callable[[torch.Tensor, Totals, Backward], None],
    ) -> Totals:
        """All ranks call this to run a step and its backward. At the end of a window, `.grad` is one process's.

        `backward` is the loop's own. It gets this rank's share of the loss, the totals and a `Backward`, and runs the
        user's hooks around its call of that.
        """
        before = self.clock.switch(Part.OTHER)
        self.begin_step(accumulation.is_first)
        if accumulation.is_first:
            self.window = Window(accumulation.length)
        with self.forward():
            loss = run_step()

        totals = self.exchange_totals(loss, self.window, checksum_field(_RANDOM, self.random.checksum_before_step()))

        zero_grad()
        if self.window.is_one_mean:
            self.replica.set_aside_unoptimized_gradients()

        share = None if totals.loss is None else self.share_of(loss, totals)
        loss.release_graph()
        self.losses.recorder.release()
        if share is not None:
            backward(share, totals, partial(self.backward, totals, accumulation.is_last, self.window))
        elif accumulation.is_last and self.window.by_weight is not None:  # Earlier batches of the window had a loss.
            self.backward(totals, True, self.window)

        self.replica.end_step(updates_next=accumulation.is_last and totals.loss is not None)
        self.clock.switch(before)
        return totals

    @contextmanager
    def update(self) -> Iterator[None]:
        """Wrap `optimizer.step`. The optimizer's hooks skip a step that is not finite, and run the sharded update."""
        self.replica.hook_new_optimizers()
        before = self.clock.switch(Part.UPDATE)
        try:
            with self.random.common(), self.losses.recorder.paused():
                yield
        finally:
            self.replica.show_groups()
        self.clock.switch(before)
        self.committed_step += 1
        self.phase = Phase.FORWARD
        self.is_updating = False

    def end_batch(self, votes: Votes = Votes(), contributors: Sequence[RecordContributor] = ()) -> Votes:
        """All ranks call this after the batch's hooks. Returns how many ranks cast each vote."""
        batch = self.batch
        trains = batch.stage is Stage.TRAINING
        fields = {**self.collectives.finish(batch)}
        self.history.note(batch.stage, batch.loader, batch.plan, batch.is_standing_in)
        self.is_updating = False  # in case an optimizer was stepped outside `update`
        self.phase = phase = Phase.TRAINING_END if trains else Phase.EVALUATION_END
        if trains:
            fields.update(self.replica.outgoing(batch))

        votes, parts = self._exchange(
            self._end_records[phase], phase, votes, fields, contributors, compares_random=True
        )

        self.collectives.learn(batch, parts)
        if trains:
            self.replica.incoming(batch, parts)
        if self.random.have_parted:
            self._check_after_uneven_draws(phase)
        self.leave_batch()
        return votes

    def end_batch_alone(self) -> None:
        """End a batch that had no backward and no collective, and which the other ranks may never have fetched."""
        self.collectives.finish_alone(self.batch)
        self.history.note(self.batch.stage, self.batch.loader, self.batch.plan, self.batch.is_standing_in)
        self.leave_batch()

    # The parts of `closure`, which manual optimization calls as the user's step comes to them

    def begin_step(self, begins_window: bool = True) -> None:
        self.batch.collective_outputs.clear()
        self.replica.begin_step(begins_window)

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Wrap the user's step, which runs on this rank's own random stream."""
        before = self.clock.switch(Part.FORWARD)
        self.statistics.begin_step()
        with self.random.own(), self.replica.graphs_split_at_buckets():
            yield
        self.statistics.end_step()
        self.clock.switch(before)

    def exchange_totals(self, loss: LocalLoss, window: Window, fields: Fields, phase: Phase = Phase.TOTALS) -> Totals:
        """All ranks call this before a backward. It adds up their weights and losses, and merges logged values."""
        self.batch.can_retry = False
        self.replica.reducer.guard.note_samples([part.indices for part in self.batch.plan.parts or (self.batch.plan,)])
        has_loss = bool(loss.parts)
        is_on_device = isinstance(loss.weight, torch.Tensor)
        own = StepResults(
            with_loss=has_loss,
            with_weight=has_loss and loss.is_by_weight,
            with_extras=has_loss and loss.has_extras,
            without_result=not loss.was_returned,
            with_weight_on_device=is_on_device,
            weight=0 if is_on_device else float(loss.weight),
        )
        fields = {**fields, **loss.fields(), **flags_field(_TRAINABLE, self.replica.reducer.arrivals.trainable())}
        results, parts = self._exchange(self._step_records, phase, own, fields)
        divisor: Scalar = 1.0
        joined = self.losses.join(parts, None if results.with_weight_on_device else results.weight)
        if joined is not None:
            divisor = window.add(joined.weight, joined.divisor, results.with_loss, results.with_weight)
        return Totals(results, joined, divisor, self.agreement.size, any_ranks_flags(parts, _TRAINABLE), parts)

    def share_of(self, loss: LocalLoss, totals: Totals, parts: int = 1) -> torch.Tensor:
        """The tensor that this rank differentiates. Its value is one process's loss.

        For a batch that was split, `loss` is that of one of its `parts`.
        """
        assert totals.loss is not None
        if loss.tensor is None:
            loss = replace(loss, tensor=self.zero_loss())
        return self.losses.share_of(loss, totals.loss, totals.divisor, totals.ranks * parts)

    def backward(
        self,
        totals: Totals,
        syncs: bool,
        window: Window,
        share: torch.Tensor | None = None,
        differentiate: Callable[[torch.Tensor], object] = torch.Tensor.backward,
    ) -> None:
        """Run the backward of this rank's share of the loss. If it `syncs`, the ranks then average their gradients."""
        self.phase = Phase.BACKWARD
        before = self.clock.switch(Part.BACKWARD)
        try:
            with self.reducing(totals, window.factor()) if syncs else nullcontext():
                if share is not None:
                    self._differentiate(share, differentiate)
        finally:
            self.batch.collective_outputs.clear()
            self.clock.switch(before)
            self.phase = Phase.FORWARD
        if syncs:
            self.replica.add_back_unoptimized_gradients()

    def _differentiate(self, share: torch.Tensor, differentiate: Callable[[torch.Tensor], object]) -> None:
        replica = self.replica
        calls_before = self.collectives.calls
        # A stand-in that has made a collective may get real gradients from the other ranks through it.
        is_idle = self.is_standing_in and not self.batch.calls
        with replica.failures.watching(), replica.keeping_only_injected_gradients() if is_idle else nullcontext():
            differentiate(share)
        has_communicated = self.collectives.calls > calls_before or replica.backward_calls.surprises > 0
        replica.rounds.note_backward(has_communicated)

    def zero_loss(self) -> torch.Tensor:
        """A loss of 0 for a rank that has none. Its backward still joins the collectives in the others' backward."""
        zero = torch.zeros((), device=self.agreement.world.device, requires_grad=True)
        return sum((output.sum() * 0 for output in self.batch.collective_outputs), zero)

    def reducing(self, totals: Totals, factor: Scalar = 1.0, contributes: bool = True) -> AbstractContextManager[None]:
        """All ranks wrap their backward in this. Afterwards `.grad` is `factor` times the contributing ranks' mean."""
        replica, batch = self.replica, self.batch
        # Buckets must not be launched in between other collectives. Those of sync BatchNorm are expected, and allowed
        # for.
        backward_communicates = len(batch.collective_outputs) > replica.backward_calls.expected
        step_communicates = self.collectives.may_communicate(batch)
        if replica.training.is_manual:  # Its backwards differ, so an earlier one says nothing about this one.
            backward_communicates |= step_communicates
        overlap = contributes and replica.rounds.may_overlap(step_communicates, backward_communicates)
        scale = factor / totals.ranks
        return replica.rounds.reducing(totals.trainable, scale, self.committed_step, overlap, contributes)

    # Between batches

    def train(self, module: nn.Module, optimizers: Callable[[], Sequence[Any]], training: Training) -> None:
        """All ranks call this before their first training batch, with replicas that are equal."""
        self.replica = Replica(
            self.agreement,
            self._notices,
            self._settings,
            training,
            module,
            optimizers,
            self.set_phase,
            self._catch_up,
            self.statistics,
        )
        self.trains = True
        self.replica.refresh()

    def stop_training(self) -> None:
        """Take the hooks off the model and its optimizers, and let go of them. `train` may follow."""
        if self.trains:
            self.trains = False
            self.replica.close()
            del self.replica

    def vote(self, phase: Phase, votes: Votes = Votes()) -> Votes:
        """All ranks call this. It counts their votes in an exchange of its own, and merges logged values too."""
        votes, _ = self._exchange(self._step_records, phase, votes, {}, compares_random=True)
        if self.random.have_parted:
            self._check_after_uneven_draws("the end of a hook")
        return votes

    def why_not_committed(self, sums_were_awaited: bool = False) -> str | None:
        """After a failure: why this rank's weights and optimizer state are not those of `committed_step`."""
        if not (sums_were_awaited or self.agreement.world.device_ended_well()):
            return "collectives that the weights depend on had not finished on the device"
        has_begun = self.is_updating and not any(update.awaits_others for update in self.replica.sharded_updates)
        return self.replica.why_not_whole() or ("an update was under way" if has_begun else None)

    def step_times(self) -> StepTimes:
        """All ranks call this, and all get every rank's times."""
        return pool(self.agreement.exchange("pooling step times", self.clock.tally()))

    def close(self) -> None:
        self.agreement.clock = self._outer_clock
        self.random.use(own=False)
        self.losses.recorder.close()
        self.collectives.close()
        self.gatherer.close()
        self.statistics.watch([])
        if self.trains:
            self.replica.close()

    # Where the batch is

    @property
    def is_standing_in(self) -> bool:
        return self.in_batch and self.batch.is_standing_in

    @property
    def weights_version(self) -> int:
        """A number that changes as soon as an optimizer has changed the weights."""
        return self.committed_step + self._update_scope.count

    @property
    def running_plan(self) -> BatchPlan:
        """The plan of the batch, or of the part of it that is being run."""
        return self.part or self.batch.plan

    def replan(self, plan: BatchPlan, stage: Stage | None = None) -> None:
        """For a loop that learns only after a batch has begun what it holds, or whether it trains on it."""
        self.batch.plan = plan
        self.batch.is_standing_in = plan.count == 0
        self.batch.stage = stage or self.batch.stage

    def leave_batch(self) -> None:
        """End a batch without an exchange. All ranks must do so, or none."""
        self.in_batch = False
        self.phase = Phase.LOAD
        self.statistics.forget()

    def set_phase(self, phase: Phase) -> None:
        """The optimizers' hooks call this when the weights are about to change, and when they have.

        In between, the common random stream is in use and the recorder is paused. `update` does that too, but a manual
        step may call a bare optimizer without it, and that optimizer may draw random numbers.
        """
        self.phase = phase
        if phase is not Phase.UPDATE:
            self._update_scope.leave()
            return
        self._update_scope.enter()
        if self._settings.awaits_sums:
            self.agreement.world.wait_for_device()
        self.is_updating = True
        self.agreement.world.note_input()

    def _exchange(
        self,
        records: RecordChannel,
        phase: Phase,
        header: Header,
        fields: dict[Field, Any],
        more: Sequence[RecordContributor] = (),
        compares_random: bool = False,
    ) -> tuple[Header, Parts]:
        """Add up the ranks' records, with the contributors' fields in them.

        Ranks that find their copies of the common random stream to differ all take rank 0's.
        """
        if self.trains:
            self.replica.failures.settle()
        contributors = [*self.contributors, *more]
        for contributor in contributors:
            fields.update(contributor.outgoing())
        if compares_random:
            fields.update(checksum_field(_RANDOM, self.random.checksum()))
        header, parts = records.exchange(phase, header, fields)
        if checksums_differ(parts, _RANDOM):
            self.random.follow_rank_zero()
        for contributor in contributors:
            contributor.incoming(parts)
        return header, parts

    def _check_after_uneven_draws(self, when: str) -> None:
        if self.trains:
            self.replica.check_equal(when)
        self.random.have_parted = False

    def _catch_up(self) -> bool:
        """Share what is still pending before the ranks' weights are compared.

        Returns whether some ranks have drawn more from the common random stream than others since the last comparison.
        """
        self.shrunk_rows.share()
        self.random.agree()
        have_parted = self.random.have_parted
        self.random.have_parted = False
        return have_parted

    def _running_samples(self) -> Samples | None:
        return Samples(self.running_plan.rows, not self.batch.is_standing_in) if self.in_batch else None

    def _batch_in_hand(self) -> Batch | None:
        return self.batch if self.in_batch else None

    def _watched_batch(self) -> tuple[Batch, bool] | None:
        """The batch to which a collective belongs now, and whether to learn from its shapes.

        The collectives of an optimizer or a communication hook belong to no batch.
        """
        if self.in_batch and self.phase is Phase.FORWARD:
            return self.batch, True
        if self.in_batch and self.phase is Phase.BACKWARD and self.replica.training.comm_hook is None:
            return self.batch, False
        return None
