"""Keeping the replicas equal when something other than the optimizer edits weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.errors import ReplicaMismatchError
from lightning_lockstep.gradients import drift, replication
from lightning_lockstep.gradients.reducer import Reducer
from lightning_lockstep.job.notices import Notices
from lightning_lockstep.optim.resync import copy_settings, copy_state

_FIRST_BATCHES = 3
_CAUSES = (
    "Look for a learning rate that depends on the rank, or for an edit of weights or gradients that only some ranks "
    "make, that depends on the rank's batch, or that draws random numbers within the step."
)
_IGNORING = "List a parameter that is meant to differ in `_ddp_params_and_buffers_to_ignore`."


class DriftGuard:
    """Compares the ranks' weights, and does as `mode` says if they differ. All ranks call every method together.

    It compares them in the first batches and when it is asked to. A step in steady state has no exchange for it.

    `catch_up` is called before each comparison. It shares what is still pending, and returns whether some ranks have
    drawn more from the common random stream than others. A difference is then not reported as drift, and all ranks take
    the weights of rank 0, whose stream is one process's. That holds until the next update is over, since what was drawn
    may not have reached the weights yet.

    A parameter that no rank trains may differ, such as an average that only rank 0 updates. `kept_apart` names those.
    """

    def __init__(
        self,
        agreement: Agreement,
        notices: Notices,
        mode: str,
        module: nn.Module,
        reducer: Reducer,
        optimizers: Callable[[], Sequence[torch.optim.Optimizer]],
        catch_up: Callable[[], bool],
    ) -> None:
        self.kept_apart: set[str] = set()
        self._agreement = agreement
        self._notices = notices
        self._mode = mode
        self._module = module
        self._reducer = reducer
        self._arrivals = reducer.arrivals
        self._optimizers = optimizers
        self._catch_up = catch_up
        self._updates_begun = 0
        self._batches_ended = 0
        self._extra_checks = 0
        self._last_uneven_update = -1  # Up to this update, a difference is blamed on uneven random draws.
        self._has_begun_batch = False
        self._are_left_apart = False  # They have drifted, and on_drift="warn" lets them.

    def before_step(self, begins_window: bool) -> None:
        """Compare the weights if that is due. It does nothing when a closure runs a batch's step again."""
        if self._has_begun_batch:
            return
        self._has_begun_batch = True
        self._updates_begun += begins_window
        if begins_window and self._is_due(self._updates_begun <= max(2, self._last_uneven_update)):
            self.check(f"the start of update {self._updates_begun} of this fit")

    def before_update(self) -> None:
        """An edit in forward is best found now, since a sharded update would overwrite parts of it."""
        if self._is_due(self._updates_begun <= 1):
            self.check(f"update {self._updates_begun} of this fit")

    def after_mismatch(self) -> bool:
        """A sharded update calls this on finding the ranks unequal. Returns whether any weights were copied."""
        return not self._are_left_apart and self.check("the optimizer step")

    def end_batch(self) -> None:
        self._has_begun_batch = False
        self._batches_ended += 1

    def check(self, when: str) -> bool:
        """Compare all weights now. Returns whether any were copied from rank 0."""
        if self._catch_up() and not self._are_left_apart:
            self._last_uneven_update = self._updates_begun + 2
            for optimizer in self._optimizers():
                copy_settings(self._agreement, optimizer, self._arrivals.index_of, when)
        drew_unevenly = self._updates_begun <= self._last_uneven_update
        parameters = self._parameters(with_new_layers=drew_unevenly)
        trained = {name for index, name in enumerate(self._arrivals.names) if self._reducer.is_trained(index)}
        everyone = self._agreement.exchange(when, (drift.describe(parameters), trained))
        descriptions, trained_by_rank = zip(*everyone, strict=True)
        differing = drift.differences(descriptions)
        trained = trained.union(*trained_by_rank)
        self.kept_apart -= trained
        if not drew_unevenly and self._mode != "resync":
            self._keep_apart({name: rank for name, rank in differing.items() if name not in trained})
        differing = {name: rank for name, rank in differing.items() if name not in self.kept_apart}
        if not differing:
            return False
        if drew_unevenly:
            self._notices.once(
                "uneven draws",
                f"A hook drew more random numbers on some ranks than on others, and at {when} "
                f"'{next(iter(differing))}' differed by rank. All ranks took rank 0's weights and optimizer state. A "
                "step that ran in between is not one process's. To avoid this, draw the same on all ranks, or from a "
                "generator of your own.",
            )
        else:
            self._report_drift(when, differing)
            if self._are_left_apart:
                return False
        replication.broadcast(self._agreement, [parameters[name] for name in differing], 0, when)
        for optimizer in self._optimizers():
            copy_state(self._agreement, optimizer, self._arrivals.index_of, when)
        return True

    def _is_due(self, is_around_first_update: bool) -> bool:
        """Weights are compared in the first batches and around the first update, which accumulation may delay."""
        is_due = self._batches_ended < _FIRST_BATCHES or is_around_first_update or self._extra_checks > 0
        self._extra_checks = max(0, self._extra_checks - 1)
        return is_due

    def _parameters(self, with_new_layers: bool) -> dict[str, Any]:
        """The parameters to compare, by name.

        A new layer is usually left out, since it gets rank 0's values when an optimizer takes it.
        """
        found = dict(zip(self._arrivals.names, self._arrivals.parameters, strict=True))
        if with_new_layers:
            for name, parameter in replication.replicated_parameters(self._module).items():
                if id(parameter) not in self._arrivals.index_of and parameter.is_floating_point():
                    found[name] = parameter
        return {name: p for name, p in found.items() if not (nn.parameter.is_lazy(p) or p.is_meta)}

    def _keep_apart(self, frozen: dict[str, int]) -> None:
        self.kept_apart.update(frozen)
        for name, rank in list(frozen.items())[:1]:
            self._notices.once(
                "frozen drift",
                f"The parameter '{name}', which is not being trained, differs between rank 0 and rank {rank}. Each "
                "rank keeps its own, and checkpoints hold rank 0's. A step that reads it is not one process's, so "
                f"for that make the same edit on all ranks. {_IGNORING}",
            )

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
            self._are_left_apart = True
            outcome = "With on_drift='warn', they stay apart, and checkpoints hold rank 0's weights."
        self._notices.once("drift", f"{finding} {outcome} {_CAUSES}")
