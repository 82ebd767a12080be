"""The loop over epochs, and the parts of a Trainer call that only training needs."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from lightning_lockstep.adapters.trainer import checkpoint_entry
from lightning_lockstep.adapters.trainer.automatic_loop import AutomaticLoop
from lightning_lockstep.adapters.trainer.batches import Batches
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.logs import Logs
from lightning_lockstep.adapters.trainer.manual_loop import ManualLoop
from lightning_lockstep.adapters.trainer.metrics import Metrics
from lightning_lockstep.adapters.trainer.rescue import Rescue
from lightning_lockstep.adapters.trainer.resume import Resuming
from lightning_lockstep.adapters.trainer.training_loop import TrainingLoop
from lightning_lockstep.engine.settings import Training
from lightning_lockstep.health.notices import warn
from lightning_lockstep.health.stragglers import describe_straggler

log = logging.getLogger("lightning.pytorch.lockstep")

_GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step")
_MODULE_GRADIENT_HOOKS = (*_GRADIENT_HOOKS, "configure_gradient_clipping", "optimizer_step", "backward")


class FitLoop:
    """All ranks make one together, once the optimizers exist."""

    def __init__(
        self,
        context: Context,
        batches: Batches,
        logs: Logs,
        metrics: Metrics,
        resuming: Resuming,
        rescue: Rescue | None,
    ) -> None:
        self._context, self._engine, self._trainer = context, context.engine, context.trainer
        self._batches, self._logs, self.resuming, self._rescue = batches, logs, resuming, rescue
        self._engine.train(context.module, self._optimizers, _describe_training(context))
        self.reducer = self._engine.replica.reducer
        self.entry = checkpoint_entry.CheckpointEntry(context, logs, lambda: resuming.pending)
        self._automatic = AutomaticLoop(context, metrics, logs, batches.splitting)
        self._manual = ManualLoop(context, metrics)
        self.training = TrainingLoop(context, batches, logs, self._automatic, self.entry, resuming)

    def patch(self) -> None:
        patches, trainer = self._context.patches, self._trainer
        if self._rescue is not None:
            self._rescue.patch_loops(self.entry)
        for part in (self._automatic, self._manual, self.training, self.entry):
            part.patch()
        patches.wrap(trainer.fit_loop, "run", self._run)
        patches.wrap(trainer.fit_loop, "on_advance_end", self._end_epoch)
        patches.wrap(trainer, "save_checkpoint", self._save)
        patches.wrap(trainer._checkpoint_connector, "dump_checkpoint", self._dump)
        # ModelCheckpoint and EarlyStopping come right after this hook.
        patches.wrap(self._context.module, "on_train_epoch_end", self._merge_logs_after)
        for callback in trainer.checkpoint_callbacks:
            # It may monitor what another callback logs in the same hook.
            if isinstance(callback, self._context.lightning.callbacks.ModelCheckpoint):
                patches.wrap(callback, "_monitor_candidates", self._merge_logs_before)

    def on_train_start(self) -> None:
        self._batches.vote()
        self.resuming.start_fit()

    def backward(self, loss: torch.Tensor, run: Callable[[torch.Tensor], None]) -> bool:
        """Returns whether any rank had a loss."""
        if self._automatic.result is not None:
            return self._automatic.backward(loss, run)
        self._manual.step.backward(loss, run, sync=not self._automatic.is_blocked)
        return True

    def blocking_sync(self) -> AbstractContextManager[None]:
        return self._automatic.blocking_sync()

    def update(self, optimizer: Any, closure: Callable[[], Any], step: Callable[[Callable[[], Any]], Any]) -> Any:
        with self._engine.update():
            if self._context.module.automatic_optimization:
                return step(closure)
            return self._manual.update(optimizer, closure, step)

    def _optimizers(self) -> list[Any]:
        return [self._context.lightning.unwrapped(optimizer) for optimizer in self._trainer.optimizers]

    def _run(self, run: Callable[[], None]) -> None:
        self._batches.vote()
        self._engine.restart_clock()
        agreement = self._context.agreement
        run()
        if report := describe_straggler(agreement.exchange("the end of the fit", self._engine.lateness.ended())):
            warn(agreement.rank, report)

    def _end_epoch(self, original: Callable[[], None]) -> None:
        self._engine.sync_buffers()
        self._engine.replica.check_equal(f"the end of epoch {self._trainer.current_epoch}")
        with self.resuming.ending_epoch():
            original()
        self._batches.vote()

    def _merge_logs_after(self, hook: Callable[[], None]) -> None:
        hook()
        self._logs.merge()

    def _merge_logs_before(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._context.agreement.world.failed:
            self._logs.merge()
        return original(*args, **kwargs)

    def _save(self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        world, engine = self._context.agreement.world, self._engine
        if not world.failed:
            engine.collectives.announce()  # a rank may be sitting this evaluation batch out
            self._context.agreement.exchange("save_checkpoint")
            engine.sync_buffers()
            engine.replica.check_equal("save_checkpoint")
        elif world.rank:
            return
        elif reason := engine.why_not_committed():
            # Raising here would hide the failure that Lightning is handling.
            log.error("The checkpoint %s was not written, since %s. Earlier ones are intact.", filepath, reason)
            return
        save(filepath, *args, **kwargs)

    def _dump(self, dump: Callable[..., dict[str, Any]], weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint = dump(weights_only)
        if not weights_only:
            checkpoint[checkpoint_entry.KEY] = self.entry.state(together=not self._context.agreement.world.failed)
        return checkpoint


def _describe_training(context: Context) -> Training:
    trainer, module, strategy = context.trainer, context.module, context.trainer.strategy
    is_overridden, callbacks = context.lightning.is_overridden, context.lightning.callbacks
    has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
    edits_gradients = (
        not module.automatic_optimization
        or any(is_overridden(hook, module) for hook in _MODULE_GRADIENT_HOOKS)
        or any(is_overridden(hook, callback) for hook in _GRADIENT_HOOKS for callback in trainer.callbacks)
    )
    return Training(
        comm_hook=strategy._ddp_comm_hook,
        comm_wrapper=strategy._ddp_comm_wrapper,
        comm_state=strategy._ddp_comm_state,
        has_scaler=has_scaler,
        edits_gradients=edits_gradients,
        reads_gradients=edits_gradients or has_scaler or bool(trainer.gradient_clip_val),
        adds_gradients=any(
            is_overridden(hook, module) for hook in ("backward", "on_before_backward", "optimizer_zero_grad")
        )
        or any(is_overridden("on_before_backward", callback) for callback in trainer.callbacks),
        watches_loss=any(isinstance(callback, callbacks.SpikeDetection) for callback in trainer.callbacks),
        wraps_backward=is_overridden("backward", module),
    )
