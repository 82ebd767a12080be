"""The gradients that no update has used yet, as the `window` of a checkpoint holds them."""

from typing import Any, Protocol

import torch

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.gradients.accumulated import mean_gradients
from lightning_lockstep.losses.weighting import Window

SavedWindow = dict[str, Any]


class RemoteGradients(Protocol):
    """Half-accumulated gradients that are held outside the ranks. All ranks call these."""

    def save_gradients(self) -> dict[str, torch.Tensor]: ...

    def restore_gradients(self, gradients: dict[str, torch.Tensor]) -> None: ...


class UnappliedGradients:
    """Only the ranks' mean is saved, since it gives the same update on any number of ranks.

    `restored` is what a checkpoint has put back, until a step adds to it.
    """

    def __init__(self, context: Context) -> None:
        self.remote: RemoteGradients | None = None
        self.restored: SavedWindow | None = None
        self._context = context
        self._loop = context.trainer.fit_loop.epoch_loop

    def exist(self) -> bool:
        """Between steps."""
        if not self._context.module.automatic_optimization:
            return bool(self._loop.manual_optimization.step.unapplied())
        batches = self._loop.batch_progress.current
        if batches.ready == batches.processed and self._loop._num_ready_batches_reached():
            return False
        return self.restored is not None or batches.processed % self._context.trainer.accumulate_grad_batches > 0

    def differ_by_rank(self) -> bool:
        """Whether a rank that fails now takes a part of them along."""
        if self.restored is not None or (self._context.agreement.size == 1 and self.remote is None):
            return False
        if self._context.module.automatic_optimization:
            return self.exist()
        unreduced = self._context.engine.replica.reducer.arrivals.unreduced
        return any(unreduced[index] for index in self._loop.manual_optimization.step.unapplied())

    def save_together(self) -> SavedWindow | None:
        """All ranks call this between steps."""
        engine = self._context.engine
        if self._context.module.automatic_optimization and not self.exist():
            return None
        gradients = self.remote.save_gradients() if self.remote else {}
        means = mean_gradients(engine.agreement, engine.replica.reducer.arrivals, self._indices(), "save_checkpoint")
        for name, mean in means.items():
            gradients[name] = gradients[name] + mean if name in gradients else mean
        return self._with_totals(gradients) if gradients or self._context.module.automatic_optimization else None

    def save_alone(self) -> SavedWindow | None:
        """A copy, unless they `differ_by_rank`."""
        if self.restored is not None or not self.exist() or self.differ_by_rank():
            return self.restored
        arrivals = self._context.engine.replica.reducer.arrivals
        held = ((arrivals.names[index], arrivals.parameters[index].grad) for index in self._indices())
        return self._with_totals({name: gradient.detach().clone() for name, gradient in held if gradient is not None})

    def restore(self, saved: SavedWindow | None) -> None:
        """All ranks call this."""
        engine = self._context.engine
        engine.window = window = Window(self._context.trainer.accumulate_grad_batches)
        self.restored = saved
        if saved is None:
            return
        window.by_weight = saved["by_weight"]
        window.first = saved["first"]
        window.total = saved["total"]
        reducer = engine.replica.reducer
        for index, (name, parameter) in enumerate(
            zip(reducer.arrivals.names, reducer.arrivals.parameters, strict=True)
        ):
            if name not in saved["gradients"]:
                continue
            gradient = saved["gradients"][name].to(parameter.device, copy=True)
            if self._context.module.automatic_optimization:
                reducer.accumulate(parameter, gradient)
            else:
                self._loop.manual_optimization.step.hold(index, gradient)
        if self.remote is not None:
            self.remote.restore_gradients(saved["gradients"])

    def _indices(self) -> list[int]:
        if not self._context.module.automatic_optimization:
            return self._loop.manual_optimization.step.unapplied()
        return [index for index, flag in enumerate(self._context.engine.replica.reducer.arrivals.unreduced) if flag]

    def _with_totals(self, gradients: dict[str, torch.Tensor]) -> SavedWindow:
        window = self._context.engine.window
        totals = {"by_weight": window.by_weight, "first": float(window.first), "total": float(window.total)}
        return {**totals, "gradients": gradients}
