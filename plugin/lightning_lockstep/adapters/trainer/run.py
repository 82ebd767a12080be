"""One Trainer call on one rank: it puts the parts of the bridge together, and takes them down again."""

from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl

from lightning_lockstep.adapters.options import Options
from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.adapters.trainer import batch_norm
from lightning_lockstep.adapters.trainer.batches import Batches
from lightning_lockstep.adapters.trainer.collectives import Collectives
from lightning_lockstep.adapters.trainer.combined import CombinedReader, Step
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.control import Control
from lightning_lockstep.adapters.trainer.data import Data
from lightning_lockstep.adapters.trainer.evaluation import Evaluation, Predicting
from lightning_lockstep.adapters.trainer.fit import Fit
from lightning_lockstep.adapters.trainer.gathering import Gathering
from lightning_lockstep.adapters.trainer.logs import Logs
from lightning_lockstep.adapters.trainer.metrics import Metrics
from lightning_lockstep.adapters.trainer.ragged import RaggedSteps
from lightning_lockstep.adapters.trainer.resume import Resuming
from lightning_lockstep.adapters.trainer.signals import FaultGuard
from lightning_lockstep.adapters.trainer.trainer_call import ranks_end_with_call
from lightning_lockstep.adapters.trainer.tuning import Tuning, tuner_is_leaving
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.gradients import replication
from lightning_lockstep.health.notices import Notices

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


class Run:
    """All ranks make one together, as soon as they have met."""

    def __init__(self, module: pl.LightningModule, options: Options, agreement: Agreement) -> None:
        trainer = module.trainer
        self.context = context = Context(trainer, module, options, agreement, Patches(), Notices(agreement.rank))
        self.fit: Fit | None = None
        self._short_lived = ranks_end_with_call()
        self._finished = False
        self.collectives = Collectives(context)
        self.gathering = Gathering(context, self.collectives)
        self.metrics = Metrics(context, self.collectives)
        self.logs = Logs(context, self.metrics)
        self.control = Control(
            context, self.logs, self.collectives, FaultGuard(trainer, agreement.world, context.patches)
        )
        self.ragged = RaggedSteps(context, self.collectives, self.logs, self.metrics)
        self.data = Data(context, self._describe_transport, self._watch_loader)
        self.resuming = Resuming(context, self.logs) if trainer.state.fn == "fit" else None
        if self.resuming is not None:
            Tuning(context, self.resuming)
        Evaluation(context, self.logs, self.control, self.ragged)
        Predicting(context, self.control, self.ragged)
        context.patches.wrap(trainer._data_connector, "prepare_data", self._prepare_data)
        context.patches.wrap(trainer, "_run_stage", self._run_stage)

    def start_equal(self) -> None:
        """Once the model is on its device, and before optimizers copy any of it."""
        context = self.context
        options, module = context.options, context.module
        parameters = replication.replicated_parameters(module)
        replication.start_equal(context.agreement, parameters, "Parameter", options.sync_at_start)
        if options.sync_buffers_at_start:
            buffers = replication.BufferSync(context.agreement, module).buffers()
            replication.start_equal(context.agreement, buffers, "Buffer", options.sync_at_start)

    def begin(self, syncs_batch_norm: bool) -> None:
        """Once the optimizers exist."""
        self.metrics.discover()
        if self._short_lived:
            self.metrics.drop_copies()
        if self.resuming is not None:
            batch_norm.sync_batch_norm(self.context, self.collectives, syncs_batch_norm)
            batches = Batches(self.context, self.logs, self.control, self.ragged)
            self.fit = Fit(self.context, batches, self.collectives)
            self.resuming.steps, self.resuming.reducer = self.fit.automatic, self.fit.averaging.reducer
        self.data.diverge()

    def end(self) -> dict[str, Any] | None:
        """Undo every patch. After a fit, returns what a checkpoint that is saved later needs."""
        try:
            if not (self._finished or tuner_is_leaving()) or self.context.agreement.world.failed:
                return None
            state = self.fit.bookmarks.state(together=True) if self.fit and self._finished else None
            if self._short_lived:
                self.metrics.hand_to_first_rank()
            self.data.rejoin()
            return state
        finally:
            self.context.patches.undo()

    def _prepare_data(self, prepare: Callable[[], None]) -> None:
        prepare()  # on one rank only, so it may have advanced that rank's random state
        self.data.share_random_state()

    def _run_stage(self, run: Callable[[], Any]) -> Any:
        self.metrics.discover()
        result = run()
        self._finished = True
        return result

    def _watch_loader(self, loader: CombinedReader, training: bool) -> None:
        loader.on_fetch = self._on_fetch
        if self.resuming is not None:
            self.resuming.watch(loader, training)

    def _on_fetch(self, step: Step) -> None:
        """A step that takes `dataloader_iter` has begun before anyone knows that its rank has nothing."""
        if 0 in step.counts and self.context.module._current_fx_name in _STEPS:
            self.logs.enter_batch(step.counts)
            self.context.notices.once(
                "dataloader_iter",
                "A step that takes `dataloader_iter` cannot be sat out, so a rank that has run out of samples is "
                "padded with another rank's batch. Its loss and logs do not count, but its metrics and predictions do.",
            )

    def _describe_transport(self) -> str:
        if self.fit is not None:
            return self.fit.averaging.reducer.transport.name
        agreement = self.context.agreement
        on_cpu = agreement.world.device.type == "cpu"
        return "shared memory" if agreement.in_shared_memory and on_cpu else agreement.world.backend
