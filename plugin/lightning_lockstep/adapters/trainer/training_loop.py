"""The loop over an epoch's training batches."""

from collections.abc import Callable
from typing import Any

from lightning_lockstep.adapters.trainer.automatic_loop import AutomaticLoop, BatchCancelled
from lightning_lockstep.adapters.trainer.batches import Batches, next_reader
from lightning_lockstep.adapters.trainer.checkpoint_entry import CheckpointEntry
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.logs import Logs
from lightning_lockstep.adapters.trainer.resume import Resuming
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.engine.declining import decline
from lightning_lockstep.engine.records import Stage, Votes


class TrainingLoop:
    def __init__(
        self,
        context: Context,
        batches: Batches,
        logs: Logs,
        automatic: AutomaticLoop,
        entry: CheckpointEntry,
        resuming: Resuming,
    ) -> None:
        self._context, self._engine, self._trainer = context, context.engine, context.trainer
        self._batches, self._logs, self._automatic = batches, logs, automatic
        self._entry, self._resuming = entry, resuming
        self._fit, self._loop = self._trainer.fit_loop, self._trainer.fit_loop.epoch_loop
        self._validation_vote: bool | None = None
        self._lightning = context.lightning
        self._by_clock = context.lightning.validates_by_clock(self._trainer)

    def patch(self) -> None:
        patches, loop, module = self._context.patches, self._loop, self._context.module
        patches.wrap(loop, "reset", self._resuming.reset_quietly)
        patches.wrap(loop, "on_run_start", self._start_epoch)
        patches.wrap(loop, "advance", self._run_batch)
        patches.wrap(loop.val_loop, "run", self._validate)
        if self._lightning.broadcasts_sigterm:  # The vote at each batch's end makes that broadcast needless.
            patches.set(loop, "_broadcast_sigterm_tensor", lambda: None)
        if self._lightning.is_overridden("on_train_batch_start", module):
            patches.wrap(module, "on_train_batch_start", self._decline_together)
        if self._by_clock:
            patches.wrap(loop, "_should_check_val_fx", self._validate_together)
        if any(config.reduce_on_plateau and config.interval == "step" for config in self._trainer.lr_scheduler_configs):
            patches.wrap(loop, "on_advance_end", self._vote_after_schedulers)

    def end_batch(self) -> None:
        reader, by_clock = next_reader(self._fit), self._by_clock
        # Validation may draw random numbers, so the next batch must not be read before it.
        if reader is not None and reader.can_read_ahead and self._stops_or_validates_next(by_clock):
            reader = None
        # A signal waits for the end of the accumulation window, so that the step is finished.
        votes = self._batches.end(reader, not self._fit._should_accumulate(), by_clock and self._validation_is_due())
        self._validation_vote = votes.validate > 0

    def _start_epoch(self, start: Callable[[Any], None], fetcher: Any) -> None:
        self._logs.start_epoch()
        start(fetcher)
        self._batches.vote()
        self._entry.start_epoch(self._resuming.start_epoch(fetcher))
        self._engine.committed_step = self._trainer.global_step

    def _run_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        reader = fetcher.combined_loader

        def begin() -> Any:
            step = reader.take()
            self._entry.note([step])
            self._batches.begin(Stage.TRAINING, step.plan)
            return step.batch

        try:
            if isinstance(fetcher, self._lightning.DataLoaderIterDataFetcher):
                with self._batches.fetched_by_step(Stage.TRAINING, reader) as steps:
                    self._entry.note(steps)
                    advance(fetcher)
            else:
                advance(_Fetcher(fetcher, begin))
        except BatchCancelled:
            self._end_epoch_as_if_declined()
        finally:
            self._batches.leave()

    def _decline_together(self, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Have all ranks end the epoch if `on_train_batch_start` returns -1 on any."""
        response, module = hook(*args, **kwargs), self._context.module
        is_planned = module.automatic_optimization and not isinstance(
            self._fit._data_fetcher, self._lightning.DataLoaderIterDataFetcher
        )
        if decline(self._engine, response == -1, self._automatic.accumulation() if is_planned else None):
            return -1
        return None if response == -1 else response

    def _end_epoch_as_if_declined(self) -> None:
        """Leave Lightning's counters and schedulers as its own handling of -1 does."""
        self._context.notices.once(
            "declined",
            "on_train_batch_start returned -1 on some ranks only, so the epoch ends on all. That batch's step had run "
            "by then: its gradients are dropped, but its logs, metrics and buffers count. Return -1 on all ranks.",
        )
        progress = self._loop.batch_progress
        self._context.module._current_fx_name = None
        progress.total.started -= 1
        progress.current.started -= 1
        progress.increment_processed()
        if self._lightning.declined_batch_is_last:
            progress.increment_by(0, is_last_batch=True)
            for interval in ("step", "epoch"):
                self._loop.update_lr_schedulers(interval, update_plateau_schedulers=False)
        raise StopIteration

    def _validate(self, run: Callable[[], Any]) -> Any:
        with self._entry.validating():
            self._engine.sync_buffers()
            with self._batches.validating():
                result = run()
            self._batches.vote()
        return result

    def _validate_together(self, is_due: Callable[..., bool], *args: Any) -> bool:
        vote, self._validation_vote = self._validation_vote, None
        return self._engine.vote(Phase.VOTE, Votes(validate=is_due(*args))).validate > 0 if vote is None else vote

    def _vote_after_schedulers(self, original: Callable[..., None], *args: Any) -> None:
        original(*args)
        self._batches.vote()  # `lr_scheduler_step` is the last hook before the loop decides

    def _validation_is_due(self) -> bool:
        return bool(type(self._loop)._should_check_val_fx(self._loop, self._fit._data_fetcher))

    def _stops_or_validates_next(self, by_clock: bool) -> bool:
        """It goes only by what all ranks know already, so neither by the clock nor by this rank's `should_stop`."""
        should_stop, self._trainer.should_stop = self._trainer.should_stop, False
        answer = self._loop._is_training_done or (not by_clock and self._validation_is_due())
        self._trainer.should_stop = should_stop
        return bool(answer)


class _Fetcher:
    """Lightning's fetcher, which may read ahead, with a call that gives each batch as the loop gets it."""

    def __init__(self, fetcher: Any, on_batch: Callable[[], Any]) -> None:
        self._fetcher, self._on_batch = fetcher, on_batch

    def __next__(self) -> Any:
        _, *indices = next(self._fetcher)
        return self._on_batch(), *indices

    @property
    def done(self) -> bool:
        return bool(self._fetcher.done)
