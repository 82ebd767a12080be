"""Keeping the replicas equal when something other than the optimizer edits weights."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.records import Field, Fields, Parts
from lightning_lockstep.engine.records import Accumulation
from lightning_lockstep.engine.redraws import Redraw, Redraws
from lightning_lockstep.errors import ReplicaMismatchError
from lightning_lockstep.gradients import drift, replication
from lightning_lockstep.gradients.arrivals import Arrivals
from lightning_lockstep.gradients.lost_updates import FIRST_BATCHES
from lightning_lockstep.gradients.max_norm import ShrunkRows
from lightning_lockstep.health.notices import Notices
from lightning_lockstep.optim.resync import copy_state

log = logging.getLogger("lightning.pytorch.lockstep")

_REDRAWN = Field("redrawn", 1)
_CAUSES = (
    "Look for a learning rate that depends on the rank, or for an edit of weights or gradients that only some ranks "
    "make, that depends on the rank's batch or that is random."
)
_IGNORING = "List a parameter that is meant to differ in `_ddp_params_and_buffers_to_ignore`."


class DriftGuard:
    """Compares the ranks' weights. All ranks call every method but `watching` together.

    Weights that a hook has drawn at random are taken from rank 0, whose random stream is one process's. Any other
    difference is drift, and `mode` says what becomes of it. A steady-state step compares nothing and has no exchange.
    """

    def __init__(
        self,
        agreement: Agreement,
        notices: Notices,
        mode: str,
        module: nn.Module,
        arrivals: Arrivals,
        optimizers: Callable[[], Sequence[torch.optim.Optimizer]],
        shrunk_rows: ShrunkRows,
    ) -> None:
        self._agreement, self._notices, self._mode, self._module = agreement, notices, mode, module
        self._arrivals, self._optimizers, self._shrunk_rows = arrivals, optimizers, shrunk_rows
        self._redraws = Redraws(agreement.world.device, self._parameters)
        self._updates_begun = self._batches_ended = self._extra_checks = 0
        self._has_begun = self._has_warned = False
        self._asks_before_next_step = self._asks_before_every_step = False
        self._reported_hooks: set[str] = set()

    def watching(self, hook: str, *, in_batch: bool, precedes_step: bool = False) -> AbstractContextManager[None]:
        """Around one of the user's hooks. Between batches, `after_hooks` must follow."""
        thorough = not in_batch or self._batches_ended < FIRST_BATCHES
        return self._redraws.watching(hook, thorough=thorough, precedes_step=precedes_step)

    def after_hooks(self, when: str) -> None:
        self._has_begun, self._asks_before_next_step = False, True
        self._ask(when)

    def before_step(self, accumulation: Accumulation) -> None:
        """Compare the weights if that is due. It does nothing on a batch's second or later attempt."""
        if self._has_begun:
            return
        self._has_begun = True
        self._updates_begun += accumulation.is_first
        if accumulation.is_first and self._is_due(self._updates_begun <= 2):
            self.check(f"the start of update {self._updates_begun} of this fit")
        elif self._asks_before_next_step or self._asks_before_every_step:
            self._ask("the start of a step")
        self._asks_before_next_step = False

    def before_update(self) -> None:
        """An edit in forward is best found now, since a sharded update would overwrite parts of it."""
        if self._is_due(self._updates_begun <= 1):
            self.check(f"update {self._updates_begun} of this fit", step_has_run=True)

    def after_mismatch(self) -> bool:
        """A sharded update calls this on finding the ranks unequal. Returns whether any weights were copied."""
        may_copy = not self._has_warned or self._asks_before_every_step
        return may_copy and self.check("the optimizer step", step_has_run=True)

    def outgoing(self) -> Fields:
        return {_REDRAWN: 1} if self._redraws.has_found_any() else {}

    def incoming(self, parts: Parts) -> None:
        """Take in the record that ends a training batch."""
        self._has_begun = False
        self._batches_ended += 1
        if _REDRAWN.name in parts:
            self.check("the end of a training batch", step_has_run=True)

    def check(self, when: str, step_has_run: bool = False) -> bool:
        """Compare all weights now. Returns whether any were copied from rank 0."""
        agreement, parameters = self._agreement, self._parameters(with_new_layers=True)
        self._shrunk_rows.share()
        everyone = agreement.exchange(when, (drift.describe(parameters), self._redraws.take()))
        redrawn = {name: redraw for _, found in reversed(everyone) for name, redraw in found.items()}
        differing = drift.differences([description for description, _ in everyone])
        # A new layer that no hook has drawn gets rank 0's values when an optimizer takes it.
        tracked = self._parameters(with_new_layers=False)
        drifted = {
            name: rank
            for name, rank in differing.items()
            if name not in redrawn and tracked.get(name) is parameters[name]
        }
        if drifted:
            self._report_drift(when, drifted)
        for name in differing:
            if name in redrawn:
                self._report_redraw(name, redrawn[name], step_has_run)
        copied = [name for name in differing if name in redrawn or (name in drifted and self._mode == "resync")]
        if copied:
            replication.broadcast(agreement, [parameters[name] for name in copied], 0, when)
            kept = {id(parameters[name]) for name in differing.keys() - copied}
            for optimizer in self._optimizers():
                copy_state(agreement, optimizer, self._arrivals.index_of.keys() - kept, when)
        return bool(copied)

    def _ask(self, when: str) -> None:
        if any(self._agreement.exchange(when, self._redraws.has_found_any())):
            self.check(when)

    def _is_due(self, is_around_first_update: bool) -> bool:
        """Weights are compared in the first batches and around the first update, which accumulation may delay."""
        is_due = self._batches_ended < FIRST_BATCHES or is_around_first_update or self._extra_checks > 0
        self._extra_checks = max(0, self._extra_checks - 1)
        return is_due

    def _parameters(self, with_new_layers: bool) -> dict[str, Any]:
        found = dict(zip(self._arrivals.names, self._arrivals.parameters, strict=True))
        if not with_new_layers:
            return found
        for name, parameter in replication.replicated_parameters(self._module).items():
            if id(parameter) not in self._arrivals.index_of and parameter.is_floating_point():
                found[name] = parameter
        return {name: p for name, p in found.items() if not (nn.parameter.is_lazy(p) or p.is_meta) and p.numel()}

    def _report_drift(self, when: str, drifted: dict[str, int]) -> None:
        name, rank = next(iter(drifted.items()))
        more = f" and {len(drifted) - 1} more" if len(drifted) > 1 else ""
        finding = (
            f"The replicas have drifted apart, as found at {when}: parameter '{name}'{more} "
            f"differ{'' if more else 's'} between rank 0 and rank {rank}."
        )
        if self._mode == "raise":
            raise ReplicaMismatchError(
                f"{finding} {_CAUSES} To go on from rank 0's weights, as after an initialisation from the first batch, "
                f"pass on_drift='resync' to the strategy; on_drift='warn' goes on with unequal ones. {_IGNORING}"
            )
        if self._mode == "resync":
            # Three checks reach past the next update, so an edit that comes in every step is undone in each.
            self._extra_checks = 3
            outcome = "With on_drift='resync', all ranks take rank 0's weights and optimizer state, now and later."
        else:
            self._has_warned = True
            outcome = "With on_drift='warn', they stay apart, and checkpoints hold rank 0's weights."
        self._notices.once("drift", f"{finding} {outcome} {_CAUSES}")

    def _report_redraw(self, name: str, redraw: Redraw, step_has_run: bool) -> None:
        hook = redraw.hook
        self._redraws.confirm(hook)
        self._asks_before_every_step |= redraw.precedes_step
        finding = f"{hook} drew random numbers and '{name}' then differed by rank, so all ranks took rank 0's values."
        if redraw.precedes_step and step_has_run:
            self._notices.once(
                ("late redraw", hook),
                f"{finding} That one step had already run on each rank's own, so it is not one process's. Later ones "
                "will be. To make all exact, draw the weights at the end of the batch before.",
            )
        elif not redraw.is_certain and hook not in self._reported_hooks:
            self._notices.once(
                ("redraw", hook),
                f"{finding} That is right if the hook set it through `.data`. If not, the replicas had drifted apart. "
                f"{_CAUSES}",
            )
        elif hook not in self._reported_hooks and self._agreement.rank == 0:
            log.info("Lockstep: %s", finding)
        self._reported_hooks.add(hook)
