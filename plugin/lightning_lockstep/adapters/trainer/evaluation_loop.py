"""Validation and test batches, which a rank without samples sits out along with their hooks where it can."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_lockstep.adapters.trainer.batches import Batches
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.logs import Logs
from lightning_lockstep.engine.records import Stage
from lightning_lockstep.errors import LockstepError


def patch_evaluation_loops(context: Context, batches: Batches, logs: Logs) -> None:
    trainer = context.trainer
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        context.patches.wrap(loop, "_evaluation_step", partial(_run_batch, context, batches, loop))
        context.patches.wrap(loop, "_on_evaluation_epoch_end", partial(_end_epoch, context, logs, loop))


def count_as_run(progress: Any) -> None:
    """Lightning's counters of batches must be the same on a rank that sat one out."""
    progress.total.increment_by(1)
    progress.current.increment_by(1)


def mention_borrowed_batch(context: Context) -> None:
    if 0 in context.engine.batch.plan.counts:
        context.notices.once(
            "dataloader_iter",
            "A step that takes `dataloader_iter` cannot be sat out, so a rank that has run out of samples is padded "
            "with another rank's batch. Its logs and metrics do not count. See `strategy.is_standing_in`.",
        )


def _end_epoch(context: Context, logs: Logs, loop: Any, run_hooks: Callable[[], None]) -> None:
    """Under ddp every rank has a batch, so a hook may count on a list of outputs that is not empty."""
    try:
        run_hooks()
    except Exception as error:
        had_no_samples = logs.epoch_of(loop._results).samples == 0
        if had_no_samples and context.options.last_batch != "pad" and not isinstance(error, LockstepError):
            error.add_note(
                f"Rank {context.agreement.rank} had no samples in this evaluation, so any list of its outputs is "
                "empty. If the hook cannot allow for that, pass last_batch='pad' to the strategy: the rank then runs "
                "another rank's batch, as under ddp."
            )
        raise


def _run_batch(
    context: Context,
    batches: Batches,
    loop: Any,
    run: Callable[..., None],
    batch: Any,
    index: int,
    loader: int,
    iterator: Any,
) -> None:
    """The batch ends in the logger connector's `on_batch_end`, before Lightning writes its values."""
    trainer, reader = context.trainer, loop._combined_loader
    connector, stage = trainer._logger_connector, Stage.TEST if trainer.testing else Stage.VALIDATION
    if trainer.received_sigterm:
        raise context.lightning.SIGTERMException
    try:
        if iterator is not None:
            with batches.fetched_by_step(stage, reader, loader):
                run(batch, index, loader, iterator)
            mention_borrowed_batch(context)
        elif batches.begin(stage, (step := reader.take()).plan, loader):
            run(step.batch, index, loader, iterator)
        else:
            connector.on_batch_start(None, loader if loop._is_sequential and loop.num_dataloaders > 1 else None)
            connector.on_batch_end()
            count_as_run(loop.batch_progress)
            if not trainer.sanity_checking:
                loop._has_run = True
                connector.update_eval_step_metrics(loop._seen_batches_per_dataloader[loader])
                loop._seen_batches_per_dataloader[loader] += 1
    finally:
        batches.leave()
