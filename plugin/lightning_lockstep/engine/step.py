"""One batch, from its plan to its end. All ranks make these calls, in this order:

    engine.begin_batch(Stage.TRAINING, plan)
    with engine.forward():
        loss = engine.weigh(model(batch))
    optimizer.zero_grad()
    outcome = engine.backward(loss)
    with engine.update():
        optimizer.step()
    votes = engine.end_batch()

Evaluation makes the first and the last. In steady state a training batch costs one collective for each bucket, the last
of which carries the step's record, and one more in `end_batch`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from lightning_lockstep.comm.agreement import Agreement, Scalar
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.records import Field, Parts, RecordChannel
from lightning_lockstep.data import randomness
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.engine.backward_calls import BackwardCalls
from lightning_lockstep.engine.collectives import UserCollectives
from lightning_lockstep.engine.divisors import Divisors
from lightning_lockstep.engine.gather import Gatherer
from lightning_lockstep.engine.records import (
    Accumulation,
    Attempt,
    Batch,
    EndRecord,
    Outcome,
    Rider,
    Stage,
    StepRecord,
    Totals,
    Votes,
)
from lightning_lockstep.engine.replica import Replica
from lightning_lockstep.engine.rounds import Rounds
from lightning_lockstep.engine.settings import Settings, Training
from lightning_lockstep.engine.shares import Shares
from lightning_lockstep.gradients.max_norm import ShrunkRows
from lightning_lockstep.gradients.weighting import Window, read_weight
from lightning_lockstep.health.notices import Notices
from lightning_lockstep.health.stragglers import Lateness

# Runs in the place of the usual backward, which it is given along with the rank's share and the cross-entropies' rates.
SplitBackward = Callable[[Callable[[], None], Scalar, Sequence[Scalar]], None]


class Engine:
    """All ranks make one together. `committed_step` is the number of updates that this rank has finished."""

    replica: Replica
    rounds: Rounds
    attempt: Attempt
    backward_calls: BackwardCalls

    def __init__(self, agreement: Agreement, settings: Settings, notices: Notices) -> None:
        self.agreement, self._settings, self._notices = agreement, settings, notices
        self.phase = Phase.LOAD
        self.batch = Batch(Stage.TRAINING, BatchPlan.even(agreement.size))  # the latest
        self.in_batch = False
        self.committed_step = 0
        self.logs: Rider | None = None
        self.shrunk_rows = ShrunkRows(agreement)
        self.divisors = Divisors(agreement, notices, may_split=settings.on_oom == "split")
        self.shares = Shares(agreement, self.divisors)
        self.lateness = Lateness(agreement.waited_s)
        self.collectives = UserCollectives(
            agreement, settings.last_batch == "pad", notices, self._watched_batch, self._batch_in_hand
        )
        self.gatherer = Gatherer(agreement, self.collectives, notices, lambda: self.phase is Phase.BACKWARD)
        self.history = self.gatherer.outputs.history
        self.step_records = RecordChannel(agreement, "step records")
        self._end_records = {
            Phase.TRAINING_END: RecordChannel(agreement, "training records"),
            Phase.EVALUATION_END: RecordChannel(agreement, "evaluation records"),
        }
        self.trains = self.has_cancelled = self.is_updating = False
        self._buffers_are_stale, self._buffer_source = True, 0

    @property
    def is_standing_in(self) -> bool:
        return self.in_batch and self.batch.is_standing_in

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
            self.shrunk_rows,
        )
        self.rounds = Rounds(self.agreement, self.replica, self.step_records)
        self.trains = True
        self.backward_calls = BackwardCalls(self.agreement, self.replica.reducer)
        self.replica.refresh()

    def stop_training(self) -> None:
        """Between batches: take the hooks off the model and its optimizers, and let go of them. `train` may follow."""
        if self.trains:
            self.replica.close()
            del self.replica, self.rounds, self.backward_calls
            self.trains, self._buffers_are_stale = False, True

    # Plan

    def begin_batch(self, stage: Stage, plan: BatchPlan, loader: int = 0) -> bool:
        """Returns whether this rank runs the batch. It always does in training, if only to keep step."""
        self.batch, self.in_batch, self.phase = Batch(stage, plan, loader), True, Phase.FORWARD
        if stage is not Stage.TRAINING and self.collectives.sits_out(self.batch):
            return False
        self.replan(plan)
        return True

    def restage(self, stage: Stage) -> None:
        """For a loop that shows only after a batch has begun whether it trains on it."""
        self.batch.stage = stage

    def replan(self, plan: BatchPlan) -> None:
        """For a step that fetches for itself, and so learns its plan late."""
        self.batch.plan, self.batch.is_standing_in = plan, plan.count == 0

    # Forward

    @contextmanager
    def forward(self, accumulation: Accumulation = Accumulation()) -> Iterator[None]:
        """Around the user's step. An optimizer with a closure may make several such attempts at one batch."""
        self.begin_attempt(accumulation)
        if self.batch.is_standing_in:
            self.attempt.random_state = randomness.capture(self.agreement.world.device)
        with self.replica.graphs_split_at_buckets():
            yield

    def begin_attempt(self, accumulation: Accumulation) -> None:
        """Bring the replica up to date, and decide whether the ranks add up their weights before backward."""
        replica = self.replica
        if replica.refresh():
            self.rounds.trainable = None
        # A loss may take on a term after hooks have run, as at the start of an epoch.
        needs_divisors = self.divisors.are_needed_first or (self.divisors.are_in_use and self._buffers_are_stale)
        if self._buffers_are_stale:
            self.sync_buffers()
            self._buffers_are_stale = False
        if replica.drift is not None:
            replica.drift.before_step(accumulation)
        self._buffer_source = next((rank for rank, count in enumerate(self.batch.plan.counts) if count), 0)
        if accumulation.is_first:
            self.shares.window = Window()
        self.batch.crossings.clear()
        self.backward_calls, replica.reducer.is_held = BackwardCalls(self.agreement, replica.reducer), False
        # A wrong guess at the total weight is mended on the sum, which must then hold no other batch's gradient.
        is_exact = accumulation != Accumulation() or self.shares.must_be_exact
        totals_first = is_exact or needs_divisors or self.rounds.trainable is None
        self.attempt = Attempt(accumulation, is_exact, totals_first)

    def weigh(self, loss: torch.Tensor | None, weight: Any = None, has_extras: bool = False) -> torch.Tensor:
        """Take the step's loss, and return what to pass to `backward`.

        It is a mean over `weight` units. Without those, its cross-entropies are means over their labels, and the rest
        of it is one over the samples.
        """
        attempt, count = self.attempt, self.batch.plan.count
        units = 1 if weight is None or loss is None else read_weight(weight, self.agreement.world.defers_collectives)
        attempt.loss, attempt.is_by_weight, attempt.has_extras = loss, weight is not None, has_extras
        attempt.uses_own_graph = loss is not None and (isinstance(units, torch.Tensor) or units > 0)
        if loss is None or not attempt.uses_own_graph:
            # A mean over nothing is NaN. This loss is zero, and its backward still joins the others' collectives.
            zero = torch.zeros((), device=self.agreement.world.device, requires_grad=True)
            return sum((crossing.sum() * 0 for crossing in self.batch.crossings), zero)
        attempt.weight = units if count and weight is not None else count
        attempt.reading = (
            self.divisors.read(loss, self.batch.plan, bool(self.batch.crossings)) if weight is None else None
        )
        return loss

    # Backward and outcome

    def backward(
        self,
        loss: torch.Tensor,
        run: Callable[[torch.Tensor], object] = torch.Tensor.backward,
        split_backward: SplitBackward | None = None,
    ) -> Outcome:
        """`run` differentiates this rank's share of the loss. At a window's end `.grad` is then one process's."""
        self.phase = Phase.BACKWARD
        outcome = Outcome.CANCEL if self.batch.is_declined else self._backward(loss, run, split_backward)
        if outcome is Outcome.CANCEL:
            self.rounds.cancel()
            self.has_cancelled = True
        self.divisors.reader.forget()
        self.phase = Phase.FORWARD
        attempt, self.attempt.loss, self.attempt.reading = self.attempt, None, None
        self.batch.crossings.clear()
        if attempt.random_state is not None and not self.batch.calls:
            randomness.restore(attempt.random_state, self.agreement.world.device)
        self.replica.unused.end_step()
        if outcome is Outcome.COMMIT and attempt.accumulation.is_last and self.replica.drift is not None:
            self.replica.drift.before_update()
        return outcome

    def _backward(
        self, loss: torch.Tensor, run: Callable[[torch.Tensor], object], split_backward: SplitBackward | None
    ) -> Outcome:
        attempt, rounds, shares = self.attempt, self.rounds, self.shares
        ends_window = attempt.accumulation.is_last
        record, fields = shares.own_record(attempt)
        record = record._replace(cannot_rescale=(cannot_rescale := self.replica.cannot_rescale))

        if attempt.totals_first:
            record, parts = self.step_records.exchange(
                Phase.WEIGHTS, record, fields | self.take_logged() | rounds.own_flags()
            )
            if record.declined:
                return Outcome.CANCEL
            rounds.agree_on_trainable(parts)
            self._take_totals(record, parts)
            attempt.is_exact |= shares.must_be_exact
            if not record.with_loss and (shares.window.by_weight is None or not ends_window):
                return Outcome.SKIP
            record, fields = StepRecord(), {}

        # The buckets launch during backward, all but the one that will carry the record.
        if ends_window:
            rounds.begin(shares.scale(attempt), self._may_overlap())
        share = shares.share(attempt, self.batch.plan)
        if attempt.totals is None or attempt.totals.record.with_loss:
            gives_nothing = self.batch.is_standing_in and not (self.batch.calls or cannot_rescale)
            rates = shares.rates(attempt)

            def whole() -> None:
                with self.divisors.applied(attempt.reading, rates):
                    self.differentiate(loss, share, run, discard=gives_nothing)

            if split_backward is not None and attempt.uses_own_graph:
                split_backward(whole, share, rates)
            else:
                whole()

        if ends_window:
            record, parts = rounds.send(record, fields if attempt.totals_first else fields | self.take_logged())
        if record.declined:
            return Outcome.CANCEL
        totals = attempt.totals or self._take_totals(record, parts)
        if ends_window:
            rounds.finish(record, parts, shares.correction(attempt, totals), self.committed_step)
        return Outcome.COMMIT if totals.record.with_loss else Outcome.SKIP

    def differentiate(
        self, loss: torch.Tensor, share: Scalar, run: Callable[[torch.Tensor], object], discard: bool = False
    ) -> None:
        """Run backward on `share` times the loss. With `discard`, its gradients are thrown away."""
        calls = self.collectives.calls
        with self.replica.reducer.discarding() if discard else nullcontext():
            run(loss * share if isinstance(share, torch.Tensor) or share != 1 else loss)
        communicated = self.collectives.calls > calls or self.backward_calls.surprises > 0
        self.rounds.backward_communicates = bool(self.rounds.backward_communicates) or communicated

    # Update

    @contextmanager
    def update(self) -> Iterator[None]:
        """Around `optimizer.step`, whose hooks leave out a step that is not finite and run the sharded update."""
        try:
            yield
        finally:
            self.replica.show_groups()
        self.committed_step += 1
        self.phase, self.is_updating = Phase.FORWARD, False

    def why_not_committed(self, sums_were_awaited: bool = False) -> str | None:
        """After a failure: why this rank's weights and optimizer state are not those of `committed_step`."""
        if not (sums_were_awaited or self.agreement.world.device_ended_well()):
            return "collectives that the weights depend on had not finished on the device"
        has_begun = self.is_updating and not any(update.awaits_others for update in self.replica.sharded_updates)
        return self.replica.why_not_whole() or ("an update was under way" if has_begun else None)

    # End of batch

    def end_batch(self, votes: Votes = Votes(), more_riders: Sequence[Rider | None] = ()) -> Votes:
        """Call this after the batch's hooks. Returns how many ranks cast each vote."""
        batch, agreement, collectives = self.batch, self.agreement, self.collectives
        trains = batch.stage is Stage.TRAINING
        collectives.finish(batch)
        self.history.note(batch.stage, batch.loader, batch.plan, batch.is_standing_in)
        if trains and self.replica.reducer.guard.raises_late:
            self.replica.reducer.guard.settle()
        self.is_updating = False  # for an optimizer that was stepped outside `update`
        self.phase = phase = Phase.TRAINING_END if trains else Phase.EVALUATION_END
        drift = self.replica.drift if trains else None
        riders = [rider for rider in (self.logs, *more_riders, self.shrunk_rows, drift) if rider is not None]
        fields = {field: value for rider in riders for field, value in rider.outgoing().items()}
        buffers, buffers_changed = self.replica.buffers if trains else None, False
        if buffers is not None:
            buffers_changed, buffer_fields = buffers.outgoing(self._buffer_source)
            fields.update(buffer_fields)
        waited_s = self.lateness.own_wait_s(agreement.waited_s)
        updates = self.replica.sharded_updates if trains else []
        digest = sum(update.digest for update in updates)

        own = EndRecord(
            *votes,
            communicated=batch.calls > 0,
            sent_values=batch.sent_values,
            needs_padding=collectives.wants_padding(batch.stage),
            was_ragged=batch.plan.is_ragged,
            buffers_changed=buffers_changed,
            waited_s=waited_s,
            update_digest=digest,
            update_digest_squared=digest**2,
        )
        record, parts = self._end_records[phase].exchange(phase, own, fields)

        for update in updates:
            update.settle(are_equal=record.update_digest**2 == record.update_digest_squared * agreement.size)
        collectives.learn(batch, record)
        if buffers is not None:
            buffers.incoming(self._buffer_source, record.buffers_changed > 0, parts, batch.is_standing_in)
        if trains:
            self.lateness.note(waited_s, record.waited_s, agreement.size)
        for rider in riders:
            rider.incoming(parts)
        self.leave_batch()
        return Votes(*record[: len(votes)])

    def leave_batch(self) -> None:
        """End a batch without an exchange. All ranks must do so, or none."""
        self.in_batch, self.phase = False, Phase.LOAD
        self.divisors.reader.forget()

    # Between batches, and for the other files of the engine

    def vote(self, phase: Phase, votes: Votes = Votes()) -> Votes:
        """All ranks call this. It counts their votes in an exchange of its own, and merges logged values too."""
        votes, parts = self.step_records.exchange(phase, votes, self.take_logged())
        self.merge_logged(parts)
        return votes

    def sync_buffers(self) -> None:
        """Call this before hooks that run between batches. Those may add layers, so the next step syncs again."""
        if self.replica.buffers is not None:
            self.replica.buffers.sync(self._buffer_source)
        self._buffers_are_stale = True

    def set_phase(self, phase: Phase) -> None:
        self.phase = phase
        if phase is Phase.UPDATE:
            if self._settings.awaits_sums:
                self.agreement.world.wait_for_device()
            self.is_updating = True
            self.agreement.world.note_input()

    def restart_clock(self) -> None:
        self.lateness = Lateness(self.agreement.waited_s)

    def take_logged(self) -> dict[Field, Any]:
        """The fields for what has been logged, and for the embedding rows shrunk, since the last record."""
        return {**(self.logs.outgoing() if self.logs is not None else {}), **self.shrunk_rows.outgoing()}

    def merge_logged(self, parts: Parts) -> None:
        self.shrunk_rows.incoming(parts)
        if self.logs is not None:
            self.logs.incoming(parts)

    def close(self) -> None:
        self.collectives.close()
        self.gatherer.close()
        if self.trains:
            self.replica.close()

    def _take_totals(self, record: StepRecord, parts: Parts) -> Totals:
        self.merge_logged(parts)
        self.attempt.totals = self.shares.totals(record, parts, self.attempt.totals_first)
        return self.attempt.totals

    def _may_overlap(self) -> bool:
        backward_communicates = len(self.batch.crossings) > self.backward_calls.expected
        return self.rounds.may_overlap(self.collectives.may_communicate(self.batch), backward_communicates)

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
