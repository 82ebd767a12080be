"""Validation and test, whose batches a rank without samples sits out along with their hooks where it can."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from typing_extensions import override

from lightning_lockstep.adapters.checkpoints.points import Point
from lightning_lockstep.adapters.patches import Subclass
from lightning_lockstep.adapters.trainer.batches import count_as_run, reader_to_read_ahead
from lightning_lockstep.adapters.trainer.duplicate_evaluation import DuplicateEvaluation
from lightning_lockstep.collectives.batch import Stage

if TYPE_CHECKING:
    from lightning.pytorch.loops import _EvaluationLoop

    from lightning_lockstep.adapters.trainer.run import TrainerRun
else:
    _EvaluationLoop = object


class EvaluationLoop(Subclass, _EvaluationLoop):
    _results: Any
    _combined_loader: Any

    @override
    def attach(self, run: "TrainerRun") -> None:
        self._run = run
        self._is_in_fit_loop = False
        self.duplicates = DuplicateEvaluation(run.context, run.logs, run.metrics)

    @override
    def run(self) -> Any:
        run = self._run
        if not run.engine.trains:
            return super().run()
        if run.cursor.is_at(Point.VALIDATION_END):
            return self._end_resumed()
        # A hook may run a validation of its own, which is then a part of that hook.
        was_in_fit_loop = self._is_in_fit_loop
        self._is_in_fit_loop = run.cursor.is_at(Point.BATCH_END, Point.VALIDATION) and not self.trainer.sanity_checking
        run.engine.history.begin_pass(Stage.VALIDATION)
        if self._is_in_fit_loop:
            run.marks.begin_validation()
            run.cursor.enter(Point.VALIDATION)
        run.engine.replica.sync_buffers()
        with run.batches.validating():
            result = super().run()
        self._is_in_fit_loop = was_in_fit_loop
        run.batches.vote()
        run.engine.history.return_to(Stage.TRAINING)
        return result

    @torch.no_grad()
    def _end_resumed(self) -> list[Any]:
        """A resumed run has made this validation already, except for its last hooks."""
        self._on_evaluation_model_eval()
        self._on_evaluation_end()
        self._on_evaluation_model_train()
        self._run.batches.vote()
        return []

    @override
    def _on_evaluation_end(self, *args: Any, **kwargs: Any) -> None:
        if self._is_in_fit_loop:
            self._run.cursor.enter(Point.VALIDATION_END)
        super()._on_evaluation_end(*args, **kwargs)

    @override
    def reset(self) -> None:
        self._run.loaders.measure(self)
        super().reset()

    @override
    def on_run_start(self) -> None:
        self.duplicates = DuplicateEvaluation(self._run.context, self._run.logs, self._run.metrics)
        self._results.start_epoch()
        self._combined_loader.draw_seeds()
        super().on_run_start()
        self._run.logs.merge()  # which also shows whether those hooks drew alike on all ranks

    @override
    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        run, reader = self._run, self._combined_loader
        stage = Stage.TEST if self.trainer.testing else Stage.VALIDATION
        if self.trainer.received_sigterm:
            raise run.context.lightning.SIGTERMException
        try:
            if dataloader_iter is not None:
                with run.batches.fetched_by_step(stage, reader, dataloader_idx):
                    super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)
                run.batches.mention_borrowed_batch()
            else:
                run.unbalanced_retry.run(reader, partial(self._run_batch, stage, batch_idx, dataloader_idx))
        finally:
            run.batches.leave()

    def _run_batch(self, stage: Stage, batch_idx: int, dataloader_idx: int) -> None:
        run, step = self._run, self._combined_loader.take()
        self.duplicates.compare(dataloader_idx, step)
        # Under ddp every rank has a batch of each loader, so a hook may count on a list of outputs that is not empty.
        if run.batches.begin(stage, step.plan, dataloader_idx, needs_everyone=batch_idx == 0):
            run.unbalanced_retry.prepare(step, self.batch_progress)
            run.engine.random.use(own=True)  # for the batch-transfer hooks
            super()._evaluation_step(step.batch, batch_idx, dataloader_idx, None)
        else:
            self._sit_out(dataloader_idx)

    def end_batch(self) -> None:
        """All ranks call this after the batch's hooks."""
        self._results.count_samples(self._run.engine.batch.plan)
        self.duplicates.after_batch(self._run.engine.batch.loader)
        self._run.batches.end(reader_to_read_ahead(self))

    @override
    def _store_dataloader_outputs(self) -> None:
        """A loader has ended, and its logged Metrics are computed next."""
        self.duplicates.count_metrics_once()
        super()._store_dataloader_outputs()

    @override
    def _on_evaluation_epoch_end(self) -> None:
        run = self._run
        if self._results.has_only_stood_in:  # The hooks may give a Metric what they have kept of those batches.
            run.metrics.count_own_samples(run.engine.batch.plan)
        try:
            super()._on_evaluation_epoch_end()
        finally:
            run.metrics.end_batch()
        if self._is_in_fit_loop:
            run.marks.share_loaders(run.marks.bookmarks)

    def _sit_out(self, loader: int) -> None:
        """Go through the batch's exchange and Lightning's bookkeeping, without its hooks and its step."""
        connector = self.trainer._logger_connector
        connector.on_batch_start(None, loader if self._is_sequential and self.num_dataloaders > 1 else None)
        connector.on_batch_end()
        count_as_run(self.batch_progress)
        if not self.trainer.sanity_checking:
            self._has_run = True
            connector.update_eval_step_metrics(self._seen_batches_per_dataloader[loader])
            self._seen_batches_per_dataloader[loader] += 1
