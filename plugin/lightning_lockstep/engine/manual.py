"""Manual optimization, where the user's step decides when backwards and updates happen."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch

from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.records import Fields
from lightning_lockstep.engine.records import StepRecord
from lightning_lockstep.engine.step import Engine
from lightning_lockstep.errors import LockstepError
from lightning_lockstep.gradients import replication
from lightning_lockstep.metrics.means import Means


class Event(Enum):
    BACKWARD = "manual_backward"
    ACCUMULATE = "an unsynced manual_backward"
    UPDATE = "optimizer.step"
    END = "the end of training_step"


class Meeting(NamedTuple):
    """Where the ranks are in their step. It begins with a count of ranks for each Event."""

    backward: float = 0
    accumulate: float = 0
    update: float = 0
    end: float = 0
    # The next four come only from the ranks that are still in their step.
    samples: float = 0
    unaveraged: float = 0
    with_loss: float = 0
    loss: float = 0  # times the samples
    left_unaveraged: float = 0
    progress: float = 0  # the events that a rank has been through
    progress_squared: float = 0  # With both sums, each rank can tell whether all have come equally far.


# A step's events in order. A backward comes with a flag for each parameter that says whether it was trainable.
Script = list[tuple[Event, bytes | None]]


class ManualStep:
    """The ranks meet before each backward and each update, and at the end of the step.

    A rank that returns early *follows*: it adds nothing to the others' backwards, and then copies their state. Once
    two steps have gone alike, the ranks expect the same again and meet only at the end. A rank that finds otherwise
    says so in the next backward's record, and from then on they always meet.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._agreement, self._rounds = engine, engine.agreement, engine.rounds
        self._arrivals = engine.replica.reducer.arrivals
        # By parameter index: whose gradient carries this rank's share already, and whose is the ranks' average.
        self._weighted: set[int] = set()
        self._averaged: set[int] = set()
        self._script: Script = []
        self._last_script: Script | None = None
        self._routine: Script | None = None  # the script that the last two steps had in common
        self._expected: Script | None = None  # what is left of the routine in this step
        self._is_plain = self._keeps_routine = True
        # The loss's cross-entropies, until a record has carried them, and their sums as a meeting found them.
        self._entropies: Fields = {}
        self._means: Means | None = None

    def begin(self, plan_is_known: bool = True) -> None:
        """Call this within `engine.forward`."""
        plan = self._engine.batch.plan
        # Without meetings, each rank must know that its share is 1.
        is_even = plan_is_known and plan.is_certain and not plan.is_ragged
        is_settled = self._rounds.trainable is not None and not self._engine.replica.sharded_updates
        # Shrunk rows ride in the meetings, and must arrive before the update.
        may_skip_meetings = is_even and is_settled and self._keeps_routine and not self._engine.shrunk_rows.tables
        routine = self._routine if may_skip_meetings and not self._engine.divisors.are_needed_first else None
        self._expected = None if routine is None else routine.copy()
        self._script, self._is_plain = [], True

    def backward(self, loss: torch.Tensor, run: Callable[[torch.Tensor], object], sync: bool = True) -> None:
        event = Event.BACKWARD if sync else Event.ACCUMULATE
        engine = self._engine
        reading = engine.divisors.read(loss, engine.batch.plan, bool(engine.batch.crossings))
        self._entropies, self._means = {} if reading is None else reading.fields, None
        meeting = self._meet(event)
        self._is_plain &= sync
        with engine.divisors.applied(reading, [] if self._means is None else self._means.rates(meeting.samples)):
            # A follower will copy the gradients, so they must be the average.
            self._run(meeting, sync or meeting.end > 0, lambda: engine.differentiate(loss, self._share(meeting), run))
        self._weighted.update(index for index, flag in enumerate(self._arrivals.unreduced) if flag)
        self._engine.batch.crossings.clear()

    def before_update(self, optimizer: torch.optim.Optimizer, loss: Any = None) -> Any:
        """Average any of the optimizer's gradients that are not yet. Returns a closure's `loss` over all ranks."""
        arrivals = self._arrivals
        # These gradients come from `loss.backward()` or `p.grad = ...`, or were accumulated without a sync.
        late = [
            index
            for index in self._indices(optimizer)
            if arrivals.parameters[index].grad is not None
            and (arrivals.unreduced[index] or index not in self._averaged)
        ]
        number = float(loss.detach()) if isinstance(loss, torch.Tensor) and loss.numel() == 1 else None
        if number is not None and (reading := self._engine.divisors.read(loss, self._engine.batch.plan, True)):
            number, self._entropies = float(reading.rest), reading.fields
        meeting = self._meet(Event.UPDATE, bool(late), number)
        self._is_plain &= not (meeting.unaveraged or meeting.with_loss)
        for index in late:
            if index not in self._weighted and (gradient := arrivals.parameters[index].grad) is not None:
                gradient.detach().mul_(self._share(meeting))
            arrivals.unreduced[index] = 1
        self._run(meeting, meeting.unaveraged > 0)
        if meeting.with_loss < meeting.update:
            return loss
        if self._means is not None:
            return torch.full_like(loss, float(self._means.merged(meeting.loss, meeting.samples)))
        return torch.full_like(loss, meeting.loss / (meeting.samples or 1))

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._averaged.difference_update(self._indices(optimizer))

    def end(self, stateful: Sequence[Any]) -> bool:
        """Returns whether any rank left early, in which case it now has the others' weights and `stateful` objects."""
        while (meeting := self._meet(Event.END)).end < self._agreement.size:
            if not meeting.update or meeting.unaveraged:
                self._follow(meeting.backward + meeting.accumulate + meeting.update)
        self._engine.replica.unused.end_step()
        is_equal = meeting.progress**2 == meeting.progress_squared * self._agreement.size
        script = self._script if self._is_plain and is_equal else None
        self._routine, self._last_script = script if script == self._last_script else None, script
        if not is_equal:
            self._copy_from_furthest(stateful)
        return not is_equal

    def _meet(self, event: Event, has_unaveraged: bool = False, loss: float | None = None) -> Meeting:
        size, count, progress = self._agreement.size, self._engine.batch.plan.count, len(self._script)
        here = [float(event is each) for each in Event]
        if self._expected and self._expected[0][0] is event and not has_unaveraged and loss is None:
            self._rounds.trainable = self._expected.pop(0)[1] or self._rounds.trainable
            meeting = Meeting(*(flag * size for flag in here))._replace(samples=count * size)
        else:
            self._leave_routine(event)
            own = Meeting(*here)._replace(progress=progress, progress_squared=progress**2)
            fields, self._entropies = {**self._engine.take_logged(), **self._entropies}, {}
            if event is Event.END:
                own = own._replace(left_unaveraged=any(self._arrivals.unreduced))
            else:
                own = own._replace(samples=count, unaveraged=has_unaveraged, with_loss=loss is not None)
                own = own._replace(loss=loss * count if loss is not None and count else 0)
                fields |= self._rounds.own_flags()
            meeting, parts = self._engine.step_records.exchange(Phase.MANUAL, own, fields)
            self._rounds.agree_on_trainable(parts)
            self._engine.merge_logged(parts)
            self._check(meeting, event)
            self._means = self._engine.divisors.learn(parts, meeting.samples, came_first=True, can_correct=False)
        if event is not Event.END:
            self._script.append((event, self._rounds.trainable if event is Event.BACKWARD else None))
        return meeting

    def _check(self, meeting: Meeting, event: Event) -> None:
        if sum(count > 0 for count in meeting[:3]) > 1:
            self._agreement.world.part_ways(event.value)
        if 0 < meeting.end < self._agreement.size:
            if meeting.left_unaveraged:
                self._refuse_leaving()
            for update in self._engine.replica.sharded_updates:
                update.pause()

    def _leave_routine(self, event: Event) -> None:
        """Other ranks may be on their way into the next expected backward, so this one goes there first."""
        expected, self._expected = self._expected or [], None
        trainable = next((flags for upcoming, flags in expected if upcoming is Event.BACKWARD), None)
        if trainable is None:
            return
        self._keeps_routine, self._rounds.trainable = False, trainable
        has_unaveraged = any(self._arrivals.unreduced)
        if self._follow(self._agreement.size, is_surprise=True):
            if event is not Event.END:
                self._agreement.world.part_ways(event.value)
            if has_unaveraged:
                self._refuse_leaving()

    def _follow(self, active: float, is_surprise: bool = False) -> bool:
        """Take part in a round without adding to it. Returns whether any rank did add to it."""
        self._engine.set_phase(Phase.BACKWARD)
        self._rounds.begin(1 / active, overlap=False)
        return self._finish_round(StepRecord(absent=is_surprise), contributes=False)

    def _run(self, meeting: Meeting, sync: bool, differentiate: Callable[[], None] | None = None) -> None:
        engine = self._engine
        engine.set_phase(Phase.BACKWARD)
        if sync:
            communicates = engine.collectives.may_communicate(engine.batch)
            # A step's backwards differ, so an earlier one says nothing about this one.
            self._rounds.begin(1 / (self._agreement.size - meeting.end), self._rounds.may_overlap(False, communicates))
        if differentiate is not None:
            differentiate()
        if sync:
            self._finish_round(StepRecord())
        engine.set_phase(Phase.FORWARD)

    def _finish_round(self, own: StepRecord, contributes: bool = True) -> bool:
        engine, size = self._engine, self._agreement.size
        fields: Fields = {}
        if contributes:  # cross-entropies are still here if the ranks did not meet
            own, fields, self._entropies = own._replace(weight=engine.batch.plan.count), self._entropies, {}
        record, parts = self._rounds.send(own, fields, contributes)
        engine.divisors.learn(parts, record.weight, came_first=False, can_correct=False)
        if record.absent:
            self._expected, self._keeps_routine = None, False
        if record.absent == size:
            self._rounds.cancel()
        else:
            self._rounds.finish(record, parts, size / (size - record.absent), engine.committed_step)
            self._weighted.clear()
            self._averaged.update(index for index, flag in enumerate(self._rounds.used) if flag)
        engine.set_phase(Phase.FORWARD)
        return record.absent < size

    def _share(self, meeting: Meeting) -> float:
        active = self._agreement.size - meeting.end
        return self._engine.batch.plan.count * active / meeting.samples if meeting.samples else 0.0

    def _indices(self, optimizer: torch.optim.Optimizer) -> list[int]:
        index_of = self._arrivals.index_of
        return [index_of[id(p)] for group in optimizer.param_groups for p in group["params"] if id(p) in index_of]

    def _refuse_leaving(self) -> None:
        raise LockstepError(
            "A rank left training_step early while it held gradients that were not yet averaged, and the others went "
            "on. Call manual_backward on all ranks, with `loss * 0` to leave a batch out."
        )

    def _copy_from_furthest(self, stateful: Sequence[Any]) -> None:
        agreement, engine, parameters = self._agreement, self._engine, self._arrivals.parameters
        progress = agreement.exchange(Phase.MANUAL, len(self._script))
        leader = progress.index(max(progress))
        replication.broadcast(agreement, parameters, leader, Phase.MANUAL)
        state: Any = None
        if agreement.rank == leader:
            states, gradients = [owner.state_dict() for owner in stateful], [p.grad for p in parameters]
            state = states, gradients, self._averaged, engine.committed_step
        states, gradients, self._averaged, engine.committed_step = agreement.broadcast_object(
            Phase.MANUAL, state, leader
        )
        if agreement.rank != leader:
            for owner, its_state in zip(stateful, states, strict=True):
                owner.load_state_dict(its_state)
            for parameter, gradient, is_own in zip(parameters, gradients, self._arrivals.unreduced, strict=True):
                if not is_own:
                    parameter.grad = None if gradient is None else gradient.to(parameter.device)
        for update in engine.replica.sharded_updates:
            update.resume()
