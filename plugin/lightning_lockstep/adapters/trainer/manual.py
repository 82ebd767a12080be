"""Manual optimization, where the user's step decides when backwards and updates happen."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning.pytorch.core.optimizer import do_nothing_closure

from lightning_lockstep.adapters.trainer.backward import Backward
from lightning_lockstep.adapters.trainer.batches import Batches
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.ragged import emptied
from lightning_lockstep.errors import LockstepError
from lightning_lockstep.gradients import replication
from lightning_lockstep.gradients.weighting import weighted_mean

_NAME = "manual optimization"
_BACKWARD, _ACCUMULATE, _UPDATE, _END = "manual_backward", "an unsynced manual_backward", "optimizer.step", "the end"


class _Event(NamedTuple):
    """Where a rank is in its step."""

    kind: str
    trainable: bytes = b""
    has_unaveraged: bool = False
    loss: float | None = None


class ManualSteps:
    """The ranks meet at each backward, at each update, and at the end of the step.

    A rank without samples runs the step on a borrowed batch with weight zero, so that whatever else the step does
    (clipping, schedulers, counters) happens there too. A rank that returns early cannot do that. It *follows*: it adds
    zeros to the others' backwards, and then copies their weights and optimizer state.
    """

    def __init__(self, context: Context, batches: Batches, backward: Backward) -> None:
        self._context, self._batches, self._backward = context, batches, backward
        self._averaging, self._collectives, self._logs = backward.averaging, backward.collectives, batches.logs
        self._agreement, self._reducer = context.agreement, backward.reducer
        # By parameter index: whose gradient carries this rank's share already, and whose is the ranks' average.
        self._weighted: set[int] = set()
        self._averaged: set[int] = set()
        self._leader: int | None = None
        self._loop = context.trainer.fit_loop.epoch_loop.manual_optimization
        context.patches.wrap(self._loop, "advance", self._advance)

    def backward(self, loss: torch.Tensor, differentiate: Callable[[torch.Tensor], None]) -> None:
        self._batches.take()
        with self._collectives.committing():
            kind = _ACCUMULATE if self._backward.blocked else _BACKWARD
            events, active = self._meet(_Event(kind, self._reducer.arrivals.trainable()))
            share = self._share(active)
            self._run(lambda: differentiate(loss if share == 1 else loss * share), events, active)
            self._weighted.update(index for index, flag in enumerate(self._reducer.arrivals.unreduced) if flag)

    def update(self, optimizer: Any, closure: Callable[[], Any], step: Callable[[Callable[[], Any]], Any]) -> Any:
        """Call `step` with a closure that ends with all of `optimizer`'s gradients averaged, and returns one loss."""

        def closure_then_average() -> Any:
            loss = closure()
            arrivals = self._reducer.arrivals
            held = [
                arrivals.index_of.get(id(p)) for g in optimizer.param_groups for p in g["params"] if p.grad is not None
            ]
            # From `loss.backward()` or `p.grad = ...`, or accumulated without a sync.
            late = [i for i in held if i is not None and (arrivals.unreduced[i] or i not in self._averaged)]
            is_number = closure is not do_nothing_closure and isinstance(loss, torch.Tensor) and loss.numel() == 1
            event = _Event(_UPDATE, arrivals.trainable(), bool(late), float(loss.detach()) if is_number else None)
            events, active = self._meet(event)
            for index in late:
                gradient = arrivals.parameters[index].grad
                if index not in self._weighted and gradient is not None:
                    gradient.detach().mul_(self._share(active))
                arrivals.unreduced[index] = 1
            self._run(lambda: None, events, active)
            losses = [value for rank in active if (value := events[rank].loss) is not None]
            if len(losses) < len(active):
                return loss
            return torch.full_like(loss, float(weighted_mean(losses, [self._batches.step.counts[r] for r in active])))

        if closure is do_nothing_closure:
            with self._collectives.committing():
                result = step(closure_then_average)
        else:
            result = step(closure_then_average)
            with self._collectives.committing():
                pass
        index_of = self._reducer.arrivals.index_of
        self._averaged.difference_update(index_of.get(id(p)) for g in optimizer.param_groups for p in g["params"])
        return result

    def _advance(self, advance: Callable[[dict[str, Any]], None], kwargs: dict[str, Any]) -> None:
        self._averaging.refresh()
        self._leader = None

        def run_and_follow(kwargs: dict[str, Any]) -> None:
            with self._averaging.graphs_split_at_buckets():
                advance(kwargs)
            with self._collectives.committing():
                self._follow()

        self._batches.run_step(kwargs, run_and_follow, must_run=True)
        if not self._batches.step.count:
            self._loop._output = emptied(self._loop._output, self._batches.step)
        if self._leader is not None:
            self._batches.forget_computed_metrics()
            self._copy_from(self._leader)
        self._reducer.unused.end_step()
        self._logs.merge()
        if "weight" in self._loop._output:
            self._context.notices.once(
                "manual weight",
                "The 'weight' in training_step's result has no effect under manual optimization, since backward is "
                "over by then. Gradients are weighted by each rank's number of samples.",
            )

    def _follow(self) -> None:
        while True:
            events, active = self._meet(_Event(_END, has_unaveraged=any(self._reducer.arrivals.unreduced)))
            if not active:
                return
            for parameter in self._reducer.arrivals.parameters:
                parameter.grad = None
            self._run(lambda: None, events, active)

    def _meet(self, event: _Event) -> tuple[list[_Event], list[int]]:
        """Everyone's events, and the ranks that are still in their step."""
        events = self._agreement.exchange(_NAME, event)
        active = [rank for rank, event in enumerate(events) if event.kind != _END]
        if len({events[rank].kind for rank in active}) > 1:
            self._agreement.world.part_ways(event.kind)
        if active and len(active) < len(events):
            if early := [rank for rank, event in enumerate(events) if event.kind == _END and event.has_unaveraged]:
                raise LockstepError(
                    f"Rank {early[0]} left training_step early while it held gradients that were not yet averaged, and "
                    "the others went on. Call manual_backward on all ranks, with `loss * 0` to leave a batch out."
                )
            self._leader = active[0]
            for update in self._averaging.sharded_updates:
                update.pause()
        return events, active

    def _share(self, active: list[int]) -> float:
        counts = self._batches.step.counts
        total = sum(counts[rank] for rank in active)
        return counts[self._agreement.rank] * len(active) / total if total else 0.0

    def _run(self, differentiate: Callable[[], None], events: list[_Event], active: list[int]) -> None:
        kind = events[active[0]].kind
        if kind == _UPDATE:
            sync = any(events[rank].has_unaveraged for rank in active)
        else:  # a follower will copy the gradients, so they must be the average
            sync = kind == _BACKWARD or len(active) < len(events)
        used = self._backward.run(differentiate, [events[rank].trainable for rank in active], 1 / len(active), sync)
        if sync:
            self._weighted.clear()
            self._averaged.update(index for index, flag in enumerate(used) if flag)

    def _copy_from(self, leader: int) -> None:
        trainer, parameters = self._context.trainer, self._reducer.arrivals.parameters
        replication.broadcast(self._agreement, parameters, leader, _NAME)
        owners: list[Any] = [*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs)]
        owners += [trainer.precision_plugin, self._loop.optim_step_progress]
        leads = self._agreement.rank == leader
        state = ([o.state_dict() for o in owners], [p.grad for p in parameters], self._averaged) if leads else None
        states, gradients, averaged = self._agreement.broadcast_object(_NAME, state, leader)  # type: ignore[misc]
        if not leads:
            self._averaged = averaged
            for owner, its_state in zip(owners, states, strict=True):
                owner.load_state_dict(its_state)
            for index, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
                if not self._reducer.arrivals.unreduced[index]:
                    parameter.grad = None if gradient is None else gradient.to(parameter.device)
        for update in self._averaging.sharded_updates:
            update.paused = False
