"""One Trainer call on one rank: it puts the parts of the adapter together, and takes them down again."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch

from lightning_lockstep.adapters.batch_norm import sync_batch_norm
from lightning_lockstep.adapters.checkpoints.amendment import Amendment
from lightning_lockstep.adapters.checkpoints.connector import CheckpointConnector
from lightning_lockstep.adapters.checkpoints.marks import Marks
from lightning_lockstep.adapters.checkpoints.points import Cursor, Point
from lightning_lockstep.adapters.checkpoints.rescue import Rescue
from lightning_lockstep.adapters.checkpoints.resume import Resuming
from lightning_lockstep.adapters.checkpoints.saving import Saving
from lightning_lockstep.adapters.embeddings import watch_embeddings
from lightning_lockstep.adapters.launching import ranks_end_with_call
from lightning_lockstep.adapters.namespaces import namespace_of
from lightning_lockstep.adapters.options import Options
from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.adapters.trainer.automatic_loop import AutomaticLoop
from lightning_lockstep.adapters.trainer.batches import Batches
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.evaluation_loop import EvaluationLoop
from lightning_lockstep.adapters.trainer.fit_loop import FitLoop
from lightning_lockstep.adapters.trainer.loaders import DataConnector, Loaders
from lightning_lockstep.adapters.trainer.logs import Logs
from lightning_lockstep.adapters.trainer.manual_loop import ManualLoop
from lightning_lockstep.adapters.trainer.metrics import Metrics
from lightning_lockstep.adapters.trainer.prediction_loop import PredictionLoop
from lightning_lockstep.adapters.trainer.results import LoggerConnector, Results
from lightning_lockstep.adapters.trainer.signals import SignalGuard
from lightning_lockstep.adapters.trainer.snapshot import Snapshot
from lightning_lockstep.adapters.trainer.splitting import Splitting
from lightning_lockstep.adapters.trainer.training_loop import TrainingLoop
from lightning_lockstep.adapters.trainer.tuning import Tuning, tuner_is_leaving
from lightning_lockstep.adapters.trainer.unbalanced_retry import UnbalancedRetry
from lightning_lockstep.collectives.all_gather import PaddedAllGather
from lightning_lockstep.collectives.batch import Stage
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.data.rows import take_rows
from lightning_lockstep.engine.replica import start_equal
from lightning_lockstep.engine.settings import Training
from lightning_lockstep.engine.step import Backward, Engine
from lightning_lockstep.errors import LockstepError
from lightning_lockstep.gradients.comm_hooks import keeps_replicas_equal
from lightning_lockstep.job.notices import Notices
from lightning_lockstep.timing.step_times import StepTimes

log = logging.getLogger("lightning.pytorch.lockstep")

_GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step")
_MODULE_GRADIENT_HOOKS = (*_GRADIENT_HOOKS, "configure_gradient_clipping", "optimizer_step", "backward")


class TrainerRun:
    """All ranks make one together, as soon as they have met. The strategy and Lightning's subclassed loops call it."""

    def __init__(self, module: pl.LightningModule, options: Options, agreement: Agreement) -> None:
        trainer: Any = module.trainer
        notices, patches = Notices(agreement.rank), Patches()
        self.engine = engine = Engine(agreement, options, notices)
        patches.defer(engine.close)
        self.context = context = Context(
            trainer, module, options, agreement, engine, patches, notices, namespace_of(trainer)
        )
        self.is_fit = trainer.state.fn == "fit"
        self.blocks_sync = False
        self.step_times = StepTimes()  # Set at the end of a fit.
        self._ranks_end_with_call = ranks_end_with_call()
        self._has_finished = False

        self.metrics = Metrics(context)
        self.logs = Logs(context, self.metrics)
        engine.contributors += [self.metrics, self.logs]
        self.signals = SignalGuard(trainer, agreement.world, patches)
        self.batches = Batches(context, self.metrics, self.signals)
        self.unbalanced_retry = UnbalancedRetry(
            context, self.batches, partial(Snapshot, context, self.metrics, self.logs)
        )
        self.marks = Marks(context, self.metrics)
        self.cursor = Cursor(context, self.logs, self.marks.settings)
        self.resuming = Resuming(context, self.cursor, self.marks, self.logs, self.batches)
        self.saving = Saving(context, self.cursor, self.marks, self.resuming, self.logs)
        self.loaders = Loaders(context, self._describe_transport, self.marks.reloads.call, self.resuming.watch_loader)
        self.tuning = Tuning(context, self.resuming)
        self.all_gather = PaddedAllGather(
            agreement, engine.collectives, notices, lambda _: module._current_fx_name in tuple(Stage)
        )
        self.rescue: Rescue | None = None
        if self.is_fit and options.rescue_dir is not None:
            self.rescue = Rescue(context, self.cursor, self.marks, self.saving, options.rescue_dir)
        self.splitting: Splitting | None = None
        if options.on_oom == "split":
            self.splitting = Splitting(context, self.metrics, self.logs)
            self.batches.contributors.append(self.splitting.notice)

        patches.subclass(trainer._data_connector, DataConnector, self)
        patches.subclass(trainer._logger_connector, LoggerConnector, self)
        patches.subclass(trainer._checkpoint_connector, CheckpointConnector, self)
        patches.wrap(trainer, "save_checkpoint", trainer._checkpoint_connector.save_together)
        patches.wrap(trainer, "_run_stage", self._run_stage)
        patches.wrap(module, "all_gather", self.all_gather.collection)
        if self.is_fit:
            self.loaders.serve(trainer.fit_loop, Stage.TRAINING)
            patches.subclass(trainer.fit_loop.epoch_loop._results, Results, self)
            self._subclass_evaluation(trainer.fit_loop.epoch_loop.val_loop, Stage.VALIDATION)
        elif trainer.state.fn == "validate":
            self._subclass_evaluation(trainer.validate_loop, Stage.VALIDATION)
        elif trainer.state.fn == "test":
            self._subclass_evaluation(trainer.test_loop, Stage.TEST)
        else:
            self.loaders.serve(trainer.predict_loop, Stage.PREDICTION)
            patches.subclass(trainer.predict_loop, PredictionLoop, self)

    def start_equal(self) -> None:
        """Call this once the model is on its device, and before optimizers copy any of it."""
        context = self.context
        start_equal(context.agreement, context.options, context.module)

    def begin(self, syncs_batch_norm: bool) -> None:
        """Call this once the optimizers exist."""
        context = self.context
        self.metrics.discover(context.module)
        if self._ranks_end_with_call:
            self.metrics.drop_copies()
        if context.trainer.state.fn != "predict":
            self.engine.losses.recorder.watch(context.module)
            self.logs.watch_values()
        if self.is_fit:
            self._begin_fit(syncs_batch_norm)
        hook = context.trainer.strategy._ddp_comm_hook
        if context.agreement.size > 1 and (hook is None or keeps_replicas_equal(hook)):
            watch_embeddings(context.module, self.engine, context.patches, context.notices)

    def stop(self, is_signal: bool) -> None:
        """Call this as an error leaves the call, before any `on_exception`. For a signal, all ranks do."""
        world = self.context.agreement.world
        if is_signal and self.engine.trains and not world.failed:
            # A handler of the user's may have set `should_stop` to end this job, and not the run.
            self.saving.stop_for_signal(keeps_should_stop=not self.signals.has_users_handler)
        if self.rescue is not None and (world.failed or is_signal):
            self.rescue.save()

    def end(self) -> Amendment | None:
        """Undo every patch. After a fit, returns what a checkpoint that is saved later stands for."""
        try:
            if self.context.agreement.world.failed:
                return self._amendment_after_failure()
            if not (self._has_finished or tuner_is_leaving(self.context)):
                return self.saving.stopped
            state = self.saving.amendment() if self.is_fit and self._has_finished else None
            if self.rescue and self._has_finished:
                self.rescue.finish()
            if self._ranks_end_with_call:
                self.metrics.hand_to_first_rank()
            self.engine.random.join()
            return state
        finally:
            self.context.patches.undo()

    # What the strategy passes on

    def step(self, stage: Stage, run_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the user's step on this rank's own random stream."""
        try:
            with self.engine.random.own():
                if self.splitting is not None:
                    output = self.splitting.step(stage, partial(self._recorded, stage, run_step), *args)
                else:
                    output = self._recorded(stage, run_step, *args, **kwargs)
        except (RuntimeError, ValueError, IndexError) as error:
            if self.engine.batch.plan.is_balanced and not isinstance(error, LockstepError):
                error.add_note(_describe_balanced(self.engine.batch.plan))
            raise
        self.engine.batch.can_retry = False
        plan = self.engine.batch.plan
        has_padding = stage is Stage.PREDICTION and plan.count < plan.rows
        return take_rows(output, plan.rows, range(plan.count)) if has_padding else output

    def begin_backward(self, loss: torch.Tensor) -> tuple[torch.Tensor, Backward]:
        """Returns the tensor to differentiate, and what must go around its backward."""
        loop = self.context.trainer.fit_loop.epoch_loop
        if (backward := loop.automatic_optimization.take_backward()) is not None:
            return loss, backward
        return loop.manual_optimization.step.begin_backward(loss, syncs=not self.blocks_sync)

    @contextmanager
    def blocking_sync(self) -> Iterator[None]:
        """A backward in here only accumulates this rank's gradients."""
        before = self.blocks_sync
        self.blocks_sync = True
        try:
            yield
        finally:
            self.blocks_sync = before

    def update(self, optimizer: Any, closure: Callable[[], Any], step: Callable[[Callable[[], Any]], Any]) -> Any:
        with self.engine.update():
            if self.context.module.automatic_optimization:
                return step(closure)
            return self.context.trainer.fit_loop.epoch_loop.manual_optimization.update(optimizer, closure, step)

    def _recorded(self, stage: Stage, run_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A step that takes `dataloader_iter` adds its batches to the record as it fetches them."""
        if stage is Stage.PREDICTION:
            return run_step(*args, **kwargs)
        recorder, batch = self.engine.losses.recorder, self.engine.batch
        fetches = isinstance(args[0], self.context.lightning.DataFetcherWrapper)
        recorder.start((stage, batch.loader), [] if fetches else [(args[0], self.engine.running_plan)])
        try:
            return run_step(*args, **kwargs)
        finally:
            recorder.stop()

    def _amendment_after_failure(self) -> Amendment | None:
        if not self.engine.trains or self.cursor.point is Point.FIT_START:
            return None
        try:
            return None if self.engine.why_not_committed() else self.saving.amendment()
        except Exception as error:  # A device that has failed cannot be read, and the first error is the one to show.
            log.warning("A checkpoint that is saved after this fit will resume as under ddp: %r", error)
            return None

    def _subclass_evaluation(self, loop: Any, stage: Stage) -> None:
        self.loaders.serve(loop, stage)
        self.context.patches.subclass(loop, EvaluationLoop, self)
        self.context.patches.subclass(loop._results, Results, self)

    def _begin_fit(self, syncs_batch_norm: bool) -> None:
        context, patches, trainer = self.context, self.context.patches, self.context.trainer
        sync = partial(sync_batch_norm, context.module, self.engine, patches, context.notices, syncs_batch_norm)
        sync()
        self.engine.train(
            context.module, self._optimizers, _describe_training(context, sync if syncs_batch_norm else None)
        )
        epoch_loop = trainer.fit_loop.epoch_loop
        patches.subclass(trainer.fit_loop, FitLoop, self)
        patches.subclass(epoch_loop, TrainingLoop, self)
        patches.subclass(epoch_loop.automatic_optimization, AutomaticLoop, self)
        patches.subclass(epoch_loop.manual_optimization, ManualLoop, self)
        self.tuning.watch_finders()
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, context.lightning.callbacks.ModelCheckpoint):
                patches.wrap(callback, "_monitor_candidates", self._merge_logs_first)

    def _merge_logs_first(self, read_monitored: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A ModelCheckpoint may monitor what another callback has logged at a batch's end, before the exchange."""
        if self.engine.in_batch and not self.context.agreement.world.failed:
            self.logs.merge()
        return read_monitored(*args, **kwargs)

    def _run_stage(self, run_loop: Callable[[], Any]) -> Any:
        self.metrics.discover(self.context.module)
        if self.is_fit:
            self.cursor.watch_calls()
            self.marks.begin_fit(may_requeue=self.signals.may_requeue)
        result = run_loop()
        self.engine.shrunk_rows.share()
        self._has_finished = True
        return result

    def _optimizers(self) -> list[Any]:
        return list(map(self.context.lightning.unwrapped, self.context.trainer.optimizers))

    def _describe_transport(self) -> str:
        if self.engine.trains:
            return self.engine.replica.reducer.transport.name
        agreement = self.context.agreement
        on_cpu = agreement.world.device.type == "cpu"
        return "shared memory" if agreement.in_shared_memory and on_cpu else agreement.world.backend


def _describe_balanced(plan: BatchPlan) -> str:
    counts = " and ".join(str(part.count) for part in plan.parts or (plan,))
    return (
        f"With balance_by, this rank has {counts} of the batch's samples. A step must take any number of them, also a "
        "single one, and other numbers from each of its loaders."
    )


def _describe_training(context: Context, sync_layers: Callable[[], None] | None) -> Training:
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
        is_manual=not module.automatic_optimization,
        sync_batch_norm=sync_layers,
        has_scaler=has_scaler,
        edits_gradients=edits_gradients,
        reads_gradients=edits_gradients or has_scaler or bool(trainer.gradient_clip_val),
        watches_loss=any(isinstance(callback, callbacks.SpikeDetection) for callback in trainer.callbacks),
        wraps_backward=is_overridden("backward", module),
    )
