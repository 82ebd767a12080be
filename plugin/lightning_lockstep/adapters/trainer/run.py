"""One Trainer call on one rank: it puts the parts of the adapter together, and takes them down again."""

from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl

from lightning_lockstep.adapters.batch_norm import sync_batch_norm
from lightning_lockstep.adapters.launching import ranks_end_with_call
from lightning_lockstep.adapters.namespaces import namespace_of
from lightning_lockstep.adapters.options import Options
from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.adapters.trainer import weight_edits
from lightning_lockstep.adapters.trainer.batches import Batches, next_reader
from lightning_lockstep.adapters.trainer.checkpoint_loading import patch_checkpoint_loading
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.evaluation_loop import patch_evaluation_loops
from lightning_lockstep.adapters.trainer.fit_loop import FitLoop
from lightning_lockstep.adapters.trainer.loaders import Loaders
from lightning_lockstep.adapters.trainer.logs import Logs
from lightning_lockstep.adapters.trainer.metrics import Metrics
from lightning_lockstep.adapters.trainer.passes import mark_passes
from lightning_lockstep.adapters.trainer.prediction_loop import PredictionLoop
from lightning_lockstep.adapters.trainer.rescue import Rescue
from lightning_lockstep.adapters.trainer.resume import Resuming
from lightning_lockstep.adapters.trainer.script_copies import compare_settings
from lightning_lockstep.adapters.trainer.signals import SignalGuard
from lightning_lockstep.adapters.trainer.tuning import Tuning, tuner_is_leaving
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.engine.all_gather import PaddedAllGather
from lightning_lockstep.engine.records import Stage
from lightning_lockstep.engine.replica import start_equal
from lightning_lockstep.engine.step import Engine
from lightning_lockstep.health.notices import Notices


class Run:
    """All ranks make one together, as soon as they have met."""

    def __init__(self, module: pl.LightningModule, options: Options, agreement: Agreement) -> None:
        trainer, notices, patches = module.trainer, Notices(agreement.rank), Patches()
        self.engine = engine = Engine(agreement, options, notices)
        patches.defer(engine.close)
        self.context = context = Context(
            trainer, module, options, agreement, engine, patches, notices, namespace_of(trainer)
        )
        self.fit: FitLoop | None = None
        self.rescue: Rescue | None = None
        self._short_lived = ranks_end_with_call()
        self._finished = False
        self.all_gather = PaddedAllGather(engine, notices, lambda _: module._current_fx_name in tuple(Stage))
        patches.wrap(module, "all_gather", self.all_gather.collection)
        self._metrics = Metrics(context)
        self.logs = engine.logs = Logs(context, self._metrics)
        self.signals = SignalGuard(trainer, agreement.world, patches)
        self._batches = Batches(context, self.logs, self._metrics, self.signals)
        self._resuming = Resuming(context, self.logs)
        self._loaders = Loaders(context, self._describe_transport, self._resuming.watch)

        for part in (self.logs, self._loaders, self._batches.splitting, PredictionLoop(context, self._batches)):
            part.patch()
        patch_evaluation_loops(context, self._batches, self.logs)
        patch_checkpoint_loading(context)
        if trainer.state.fn == "fit":
            mark_passes(context)
            self._resuming.patch()
            Tuning(context, self._resuming).patch()
            if options.rescue_dir is not None:
                self.rescue = Rescue(context, options.rescue_dir)
                self.rescue.patch_loading()
        patches.wrap(trainer._logger_connector, "on_batch_end", self._end_batch)
        patches.wrap(trainer, "_run_stage", self._run_stage)

    def start_equal(self) -> None:
        """Call this once the model is on its device, and before optimizers copy any of it."""
        context = self.context
        start_equal(context.agreement, context.notices, context.options, context.module)

    def begin(self, syncs_batch_norm: bool) -> None:
        """Call this once the optimizers exist."""
        self._metrics.discover()
        if self._short_lived:
            self._metrics.drop_copies()
        if self.context.trainer.state.fn == "fit":
            context = self.context
            sync_batch_norm(context.module, self.engine, context.patches, context.notices, syncs_batch_norm)
            self.fit = FitLoop(self.context, self._batches, self.logs, self._metrics, self._resuming, self.rescue)
            self.fit.patch()
            weight_edits.watch_hooks(self.context)
            weight_edits.mention_batch_norm(self.context, syncs_batch_norm)
            compare_settings(self.context)
        weight_edits.watch_embeddings(self.context)
        self._loaders.diverge()

    def end(self) -> dict[str, Any] | None:
        """Undo every patch. After a fit, returns what a checkpoint that is saved later needs."""
        try:
            if not (self._finished or tuner_is_leaving(self.context)) or self.context.agreement.world.failed:
                return None
            state = self.fit.entry.state(together=True) if self.fit and self._finished else None
            if self.rescue and self._finished:
                self.rescue.finish()
            if self._short_lived:
                self._metrics.hand_to_first_rank()
            self._loaders.rejoin()
            return state
        finally:
            self._metrics.put_back()
            self.context.patches.undo()

    def _end_batch(self, on_batch_end: Callable[[], None]) -> None:
        """Training and evaluation both call this after a batch's hooks, and then read its logged values."""
        trainer = self.context.trainer
        if self.fit is not None and trainer.training:
            self.fit.training.end_batch()
        else:
            self._batches.end(next_reader(trainer._evaluation_loop))
        on_batch_end()

    def _run_stage(self, run: Callable[[], Any]) -> Any:
        self._metrics.discover()
        result = run()
        self.engine.shrunk_rows.share()
        self._finished = True
        return result

    def _describe_transport(self) -> str:
        if self.fit is not None:
            return self.engine.replica.reducer.transport.name
        agreement = self.context.agreement
        on_cpu = agreement.world.device.type == "cpu"
        return "shared memory" if agreement.in_shared_memory and on_cpu else agreement.world.backend
