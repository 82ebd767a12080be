"""Finishing the batch in whose last hooks a checkpoint was saved, as Lightning's `advance` does after an update."""

from typing import Any

from lightning_lockstep.adapters.trainer.batches import Batches
from lightning_lockstep.adapters.trainer.combined_reader import Fetched
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.collectives.batch import Stage


def move_to_device(context: Context, step: Fetched) -> Fetched:
    """Pass a batch that has been loaded again through the batch-transfer hooks."""
    trainer, call = context.trainer, context.lightning.call
    with context.engine.random.own():
        batch = trainer.precision_plugin.convert_input(step.batch)
        batch = context.module._on_before_batch_transfer(batch, dataloader_idx=0)
        return step._replace(batch=call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=0))


def call_end_hooks(context: Context, batches: Batches, step: Fetched | None, outputs: Any) -> None:
    """All ranks call this. `step` is None if no hook that is still to come needs the batch."""
    trainer, call = context.trainer, context.lightning.call
    batch = None
    if step is not None:
        batch = step.batch
        batches.begin(Stage.TRAINING, step.plan)
        trainer._logger_connector.on_batch_start(batch)
    batch_idx = trainer.fit_loop.epoch_loop.batch_idx
    try:
        call._call_callback_hooks(trainer, "on_train_batch_end", outputs, batch, batch_idx)
        call._call_lightning_module_hook(trainer, "on_train_batch_end", outputs, batch, batch_idx)
        batches.vote()
    finally:
        batches.leave()
    context.engine.replica.sync_buffers()


def log_step(context: Context, saved_logs: dict[str, Any]) -> None:
    """Give the loggers the step's row, of which `saved_logs` is what had been logged before the checkpoint."""
    connector, loop = context.trainer._logger_connector, context.trainer.fit_loop.epoch_loop
    is_accumulating = loop._should_accumulate() and context.module.automatic_optimization
    latest = loop._results.metrics(on_step=True)
    connector._callback_metrics.update(latest["callback"])
    if connector.should_update_logs and not is_accumulating:
        connector.log_metrics({**latest["log"], **saved_logs})
