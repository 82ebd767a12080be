"""Manual optimization and Fabric, where the user's code decides when backwards and updates happen."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch

from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.records import Field, checksum_field, checksums_differ, summed
from lightning_lockstep.engine.records import Totals
from lightning_lockstep.engine.step import Backward, Engine
from lightning_lockstep.errors import LockstepError
from lightning_lockstep.gradients import replication
from lightning_lockstep.losses.replay.values import LocalValue
from lightning_lockstep.losses.step_loss import LocalLoss
from lightning_lockstep.losses.weighting import Window


class Event(Enum):
    """The points of a manual step at which the ranks meet. Each value is what an error message calls it."""

    BACKWARD = "manual_backward"
    ACCUMULATE = "an unsynced manual_backward"
    UPDATE = "optimizer.step"
    END = "the end of training_step"


class SyncPoint(NamedTuple):
    """How many ranks have come to an exchange from each `Event`, and in which state. One rank's has 0s and 1s."""

    at_backward: float
    at_accumulate: float
    at_update: float
    at_end: float
    updating_unaveraged: float  # They are about to update with gradients that are not the ranks' mean yet.
    ending_unaveraged: float  # They are at the end of the step, and still hold such gradients.
    with_closure_loss: float  # They are about to update, and their optimizer's closure has returned a loss.


_SYNC_POINT = Field("sync point", len(SyncPoint._fields))
_PROGRESS = "events so far"


class ManualStep:
    """The ranks exchange totals before each backward and each update, and at the end of the step.

    A rank that returns from its step early *follows* the others. It takes part in their all-reduces without adding to
    them, and at the end of the step copies their weights and optimizer state.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._agreement = engine.agreement
        self._arrivals = engine.replica.reducer.arrivals
        self._events = 0  # how many backwards and updates this rank has made in this step
        # Both hold indices of parameters. A weighted gradient has been scaled by this rank's share but not yet
        # all-reduced. An averaged one is the ranks' mean, and no update has used it yet.
        self._weighted: set[int] = set()
        self._averaged: set[int] = set()

    def begin(self) -> None:
        """All ranks call this before the user's step."""
        self._events = 0
        earlier = self._arrivals.parameters
        self._engine.begin_step()
        if self._arrivals.parameters is not earlier:  # Parameters have been added or removed.
            new_index = self._arrivals.renumbering(earlier)
            self._weighted = {new_index[index] for index in self._weighted if index in new_index}
            self._averaged = {new_index[index] for index in self._averaged if index in new_index}

    def begin_backward(self, loss: torch.Tensor, syncs: bool) -> tuple[torch.Tensor, Backward]:
        """Returns the tensor to differentiate in the place of `loss`, and the function that runs its backward."""
        engine = self._engine
        local = engine.losses.read(loss, None, engine.batch.plan)
        totals, point = self._synchronize(Event.BACKWARD if syncs else Event.ACCUMULATE, local)
        syncs = syncs or point.at_end > 0  # A follower will copy the gradients, so they must be the mean.

        def backward(share: torch.Tensor, differentiate: Callable[[torch.Tensor], object]) -> None:
            engine.backward(totals, syncs, Window(), share, differentiate)
            if syncs:
                self._note_averaged()
            self._weighted.update(index for index, is_unreduced in enumerate(self._arrivals.unreduced) if is_unreduced)

        return loss * 0 if totals.loss is None else engine.share_of(local, totals), backward

    def before_update(self, optimizer: torch.optim.Optimizer, loss: Any = None) -> Any:
        """Average those of the optimizer's gradients that are still this rank's own.

        Returns a closure's `loss` as one process would have computed it.
        """
        engine = self._engine
        arrivals = self._arrivals
        plan = self._engine.batch.plan
        # These gradients come from `loss.backward()` or `p.grad = ...`, or were accumulated without a sync.
        unaveraged = [
            index
            for index in self._indices(optimizer)
            if arrivals.parameters[index].grad is not None
            and (arrivals.unreduced[index] or index not in self._averaged)
        ]
        has_loss = isinstance(loss, torch.Tensor) and loss.numel() == 1
        local = engine.losses.read(loss, None, plan) if has_loss else LocalLoss([LocalValue.plain(0.0, plan.count)])
        totals, point = self._synchronize(Event.UPDATE, local, has_unaveraged=bool(unaveraged), has_loss=has_loss)

        for index in unaveraged:
            if index not in self._weighted and (gradient := arrivals.parameters[index].grad) is not None:
                gradient.detach().mul_(local.weight * totals.ranks / totals.divisor)
            arrivals.unreduced[index] = 1
        if point.updating_unaveraged:
            engine.backward(totals, True, Window())
            self._note_averaged()

        if point.with_closure_loss < point.at_update or totals.loss is None:
            return loss
        return torch.full_like(loss, float(totals.loss.value))

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._averaged.difference_update(self._indices(optimizer))

    def unapplied(self) -> list[int]:
        """By index, the parameters that have a gradient which no update has used."""
        arrivals = self._arrivals
        # Usually there is none, which `any` finds much sooner than a loop in Python.
        unreduced = (index for index, flag in enumerate(arrivals.unreduced) if flag) if any(arrivals.unreduced) else ()
        return [index for index in sorted({*self._averaged, *unreduced}) if arrivals.parameters[index].grad is not None]

    def hold(self, index: int, mean: torch.Tensor) -> None:
        """Give a parameter a gradient that is the ranks' mean already, such as one from a checkpoint."""
        self._arrivals.parameters[index].grad = mean
        self._averaged.add(index)

    def end(self, stateful: Sequence[Any]) -> bool:
        """Follow the other ranks until all have ended the step. Returns whether any rank left it early.

        Such a rank has by then copied the others' weights, and the state of their `stateful` objects.
        """
        while True:
            totals, point = self._synchronize(Event.END, LocalLoss(), has_unaveraged=any(self._arrivals.unreduced))
            if point.at_end == self._agreement.size:
                break
            if point.updating_unaveraged or not point.at_update:
                self._follow(totals)
        self._engine.replica.end_step(updates_next=False)
        if some_left_early := checksums_differ(totals.parts, _PROGRESS):
            self._copy_from_furthest(stateful)
        return some_left_early

    def _synchronize(
        self, event: Event, loss: LocalLoss, has_unaveraged: bool = False, has_loss: bool = False
    ) -> tuple[Totals, SyncPoint]:
        """Exchange totals, and learn where the other ranks are. Raises if they are at events that do not match."""
        own = SyncPoint(
            at_backward=event is Event.BACKWARD,
            at_accumulate=event is Event.ACCUMULATE,
            at_update=event is Event.UPDATE,
            at_end=event is Event.END,
            updating_unaveraged=has_unaveraged and event is Event.UPDATE,
            ending_unaveraged=has_unaveraged and event is Event.END,
            with_closure_loss=has_loss,
        )
        fields = {_SYNC_POINT: own, **checksum_field(_PROGRESS, self._events)}
        totals = self._engine.exchange_totals(loss, Window(), fields, Phase.MANUAL)
        point = SyncPoint._make(summed(totals.parts, _SYNC_POINT.name))
        self._events += event is not Event.END

        if (point.at_backward > 0) + (point.at_accumulate > 0) + (point.at_update > 0) > 1:
            self._agreement.world.part_ways(event.value)
        if 0 < point.at_end < self._agreement.size:
            if point.ending_unaveraged:
                raise LockstepError(
                    "A rank left training_step early while it held gradients that were not yet averaged, and the "
                    "others went on. Call manual_backward on all ranks, with `loss * 0` to leave a batch out."
                )
            for update in self._engine.replica.sharded_updates:
                update.pause()
        return totals._replace(ranks=self._agreement.size - point.at_end), point

    def _follow(self, totals: Totals) -> None:
        """Take part in the others' all-reduce of gradients without adding to it."""
        self._engine.set_phase(Phase.BACKWARD)
        with self._engine.reducing(totals, contributes=False):
            pass
        self._engine.set_phase(Phase.FORWARD)
        self._note_averaged()

    def _note_averaged(self) -> None:
        """Call this after an all-reduce of gradients."""
        self._weighted.clear()
        self._averaged.update(index for index, is_used in enumerate(self._engine.replica.rounds.used) if is_used)

    def _indices(self, optimizer: torch.optim.Optimizer) -> list[int]:
        index_of = self._arrivals.index_of
        return [index_of[id(p)] for group in optimizer.param_groups for p in group["params"] if id(p) in index_of]

    def _copy_from_furthest(self, stateful: Sequence[Any]) -> None:
        """Give all ranks the state of the rank that has made the most backwards and updates in this step."""
        agreement = self._agreement
        engine = self._engine
        parameters = self._arrivals.parameters
        progress = agreement.exchange(Phase.MANUAL, self._events)
        leader = progress.index(max(progress))
        replication.broadcast(agreement, engine.replica.shared_parameters(), leader, Phase.MANUAL)
        own: Any = None
        if agreement.rank == leader:
            states = [owner.state_dict() for owner in stateful]
            gradients = [parameter.grad for parameter in parameters]
            own = states, gradients, self._averaged, engine.committed_step, engine.random.common_state()
        states, gradients, averaged, step, random_state = agreement.broadcast_object(Phase.MANUAL, own, leader)
        if agreement.rank != leader:
            self._averaged = averaged
            engine.committed_step = step
            engine.random.take_common(random_state)  # The leader's optimizers may have drawn from it.
            for owner, its_state in zip(stateful, states, strict=True):
                self._load(owner, its_state)
            for parameter, gradient, is_own in zip(parameters, gradients, self._arrivals.unreduced, strict=True):
                if not is_own:
                    parameter.grad = None if gradient is None else gradient.to(parameter.device)
        for update in engine.replica.sharded_updates:
            update.resume()

    def _load(self, owner: Any, state: dict[str, Any]) -> None:
        """Load the leader's state. An optimizer keeps its own for any parameter that is not replicated."""
        if not isinstance(owner, torch.optim.Optimizer):
            return owner.load_state_dict(state)
        held = (parameter for group in owner.param_groups for parameter in group["params"])
        own = {p: owner.state.get(p, {}) for p in held if id(p) not in self._arrivals.index_of}
        owner.load_state_dict(state)
        owner.state.update(own)
