"""Resuming a fit at the very batch where a checkpoint left it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_lockstep.adapters.checkpoints.entry import (
    RemoteGradients,
    describe_batches,
    read_entry,
    readers_of,
)
from lightning_lockstep.adapters.checkpoints.logged_totals import restore_totals
from lightning_lockstep.adapters.trainer.combined_reader import CombinedReader
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.logs import Logs
from lightning_lockstep.adapters.trainer.metrics import Metrics
from lightning_lockstep.collectives.batch import Stage
from lightning_lockstep.data import randomness
from lightning_lockstep.data.stateful_source import is_stateful
from lightning_lockstep.data.stream_reader import StreamReader
from lightning_lockstep.losses.weighting import Window


class Resuming:
    """Puts a fit back where a checkpoint left it.

    Lightning restores only its counters. It starts the sampler afresh, drops a validation that was due, and skips
    that epoch's ReduceLROnPlateau step.
    """

    def __init__(self, context: Context, logs: Logs, metrics: Metrics) -> None:
        self._context = context
        self._logs = logs
        self._metrics = metrics
        self._fit = context.trainer.fit_loop
        self.remote: RemoteGradients | None = None
        self._saved: dict[str, Any] | None = None
        self._is_first_epoch = False
        self._left_to_lightning = False
        self._resumed_at_epochs_end = False
        self._validation_states: list[Any] | None = None

    @property
    def pending(self) -> dict[str, Any] | None:
        """The checkpoint's entry, until the fit has been put back there."""
        return self._saved

    def watch(self, loader: CombinedReader, training: bool) -> None:
        if training:
            loader.on_hold = lambda: self._saved is not None
            for reader in readers_of(self._fit):  # the loaders that the new one replaces
                if isinstance(reader, StreamReader):
                    reader.leave_restored_pass()
        else:
            loader.on_readers = lambda: self._restore_validation(loader)

    @contextmanager
    def left_to_lightning(self) -> Iterator[None]:
        """A checkpoint that is restored in here undoes a trial. It does not resume a run."""
        self._left_to_lightning = True
        try:
            yield
        finally:
            self._left_to_lightning = False

    def read(self, checkpoint: dict[str, Any]) -> None:
        self._saved = None if self._left_to_lightning else read_entry(checkpoint)
        if self._saved is not None:
            self._context.engine.collectives.pad_from_now_on(map(Stage, self._saved["padded_steps"]))
            self._context.engine.collectives.unbalance_from_now_on(map(Stage, self._saved["unbalanced_steps"]))

    def mend_progress(self) -> None:
        """Call this once Lightning has restored its counters."""
        if self._saved is None:
            return
        trainer, epoch_loop = self._context.trainer, self._fit.epoch_loop
        trainer._logger_connector._callback_metrics.update(self._saved["callback_metrics"])
        batches, epochs = epoch_loop.batch_progress, self._fit.epoch_progress
        if not batches.total.processed:
            self._start_afresh(self._saved)
            return
        # What had only begun, such as a batch that raised, begins again.
        for tracker in (epochs.total, epochs.current):
            tracker.ready = tracker.started
        if batches.current.ready > batches.current.processed:
            batches.is_last_batch = False
            for tracker in (batches.total, batches.current):
                tracker.ready = tracker.started = tracker.processed
        if epochs.total.started > epochs.total.processed:
            # Left to itself, Lightning would skip what follows this batch, and the start of the next epoch.
            if batches.total.processed > batches.total.completed and (
                self._saved["validation_due"] or batches.is_last_batch
            ):
                batches.increment_completed()
        elif batches.is_last_batch:
            # Checkpoints are written just before the epoch's ReduceLROnPlateau step.
            if epochs.total.processed > epochs.total.completed and self._plateau_can_step():
                epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            self._context.lightning.Loop.restarting.fset(self._fit, False)
        elif batches.current.completed:  # `max_steps` or `should_stop` cut the epoch short, and it was counted as done
            for tracker in (epochs.total, epochs.current):
                tracker.processed = tracker.completed = tracker.started - 1
            self._fit.restarting = True

    def _start_afresh(self, saved: dict[str, Any]) -> None:
        """A checkpoint from before the first batch holds the random state that its fit began with."""
        self._saved = None
        epoch_loop = self._fit.epoch_loop
        for progress in (self._fit.epoch_progress, epoch_loop.batch_progress, epoch_loop.val_loop.batch_progress):
            progress.reset()
        for loop in (self._fit, epoch_loop, epoch_loop.val_loop):
            loop.on_iteration_done()
        self._restore_global_generators(saved)

    def start_fit(self) -> None:
        if self._saved is not None:
            self._restore_random_states(self._saved)

    def start_epoch(self, fetcher: Any) -> list[Any] | None:
        """Returns the states from which the loaders go on, if the fit resumes within this epoch."""
        saved = self._saved
        self._saved = None
        if saved is None:
            return None
        epoch_loop, loader = self._fit.epoch_loop, fetcher.combined_loader
        done, mine = epoch_loop.batch_progress.current.ready, self._mine(saved)
        self._is_first_epoch = True
        over = self._resumed_at_epochs_end = done > 0 and epoch_loop._num_ready_batches_reached()
        states = self._usable_states(saved, mine, loader) if done == saved["batches_done"] and not over else None
        if states is None:
            self._restore_streams(saved, mine, loader, done)
        loader.start_next_at(states, over)
        iter(fetcher)
        fetcher.fetched += done
        if done > 0:
            self._restore_random_states(saved)
            self._restore_window(saved["window"])
            self._restore_logged(saved)
        if done > 0 and saved["validation_due"]:
            epoch_loop.val_loop._restart_stage = self._context.lightning.RestartStage.RESTARTED_MID_EVALUATION
            epoch_loop.val_loop.batch_progress.reset_on_run()
        return states

    @contextmanager
    def ending_epoch(self) -> Iterator[None]:
        """After a resume its hooks may run with no batch before them, and miss a list that those would have filled."""
        if self._is_first_epoch and self._plateau_can_step():  # Lightning would skip its ReduceLROnPlateau step
            self._fit._restarting = False
        resumed = self._resumed_at_epochs_end
        self._is_first_epoch = False
        self._resumed_at_epochs_end = False
        try:
            yield
        except Exception as error:
            if resumed:
                error.add_note(
                    "The run resumed after this epoch's last batch, so any list that the epoch's batches fill is empty "
                    "in on_train_epoch_end. If that is the cause, allow for it there, or save the list in "
                    "on_save_checkpoint."
                )
            raise

    def _usable_states(self, saved: dict[str, Any], mine: dict[str, Any], loader: CombinedReader) -> list[Any] | None:
        if mine["bookmarks"] is None:
            return None
        now = [describe_batches(reader) for reader in loader.readers]
        if now == saved["loaders"]:
            return list(mine["bookmarks"])
        self._context.notices.once(
            "resume",
            f"The checkpoint is from the middle of an epoch with other batches ({_show(saved['loaders'])}; now "
            f"{_show(now)}), so the rest of this epoch may repeat or miss samples. To change the device count in "
            "mid-epoch, keep the global batch size, as split_batches=True does.",
        )
        return None

    def _restore_streams(self, saved: dict[str, Any], mine: dict[str, Any], loader: CombinedReader, done: int) -> None:
        """Where no loader resumes in mid-epoch, still restore stateful streams, whose passes follow earlier ones."""
        is_same = saved["loaders"] == [describe_batches(reader) for reader in loader.readers]
        # At an epoch's start, a reloaded loader is as new as the unbroken run's was.
        is_kept = not done and not self._context.trainer.reload_dataloaders_every_n_epochs
        if mine["streams"] and (self._resumed_at_epochs_end or is_kept) and (is_same or loader.held_states):
            for reader, place in zip(loader.readers, mine["streams"], strict=False):
                if isinstance(reader, StreamReader) and place is not None:
                    reader.go_to(place)
            return
        stateful = [reader for reader in loader.readers if is_stateful(reader.loader)]
        for reader, state in zip(stateful, loader.held_states, strict=False):
            if isinstance(reader, StreamReader):  # a sampler's order is planned here, whatever its loader saved
                reader.load(state, done)

    def _mine(self, saved: dict[str, Any]) -> dict[str, Any]:
        rank, ranks = self._context.agreement.rank, saved["ranks"]
        if rank < len(ranks):
            return dict(ranks[rank])
        states = ranks[0]["bookmarks"]
        return {
            **ranks[0],
            "bookmarks": states
            and [loader_state and {**loader_state, "loader": None, "checksum": None} for loader_state in states],
        }

    def _restore_random_states(self, saved: dict[str, Any]) -> None:
        mine = self._mine(saved)
        for reader, (state, has_run) in zip(readers_of(self._fit), mine["train"], strict=False):
            reader.restore(state)
            reader.ran_before_resume = has_run and not reader.has_run
        self._validation_states = mine["validation"]
        if readers_of(val_loop := self._fit.epoch_loop.val_loop):
            self._restore_validation(val_loop._combined_loader)
        self._restore_global_generators(saved)
        if len(saved["ranks"]) < saved["world_size"]:
            self._context.notices.once(
                "resume alone",
                "The checkpoint was written by one rank alone after a failure, so it lacks the other ranks' random "
                "states and any half-accumulated gradients. The samples are the right ones, but dropout will differ.",
            )

    def _restore_global_generators(self, saved: dict[str, Any]) -> None:
        rank, ranks = self._context.agreement.rank, saved["ranks"]
        own = ranks[rank]["own_random"] if rank < len(ranks) else None
        tags = ranks[0]["own_random"] and ranks[0]["own_random"]["tags"]
        self._context.engine.random.restore(ranks[0]["random"], own, tags)

    def _restore_logged(self, saved: dict[str, Any]) -> None:
        agreement, trainer = self._context.agreement, self._context.trainer
        trainer._logger_connector._first_loop_iter = False  # At an epoch's first batch Lightning resets all totals.
        everyone = [rank["logged"] for rank in saved["ranks"]]
        own = range(agreement.rank, len(everyone), agreement.size)
        restore_totals(self._fit.epoch_loop._results, self._logs, self._metrics, everyone, own)

    def _restore_validation(self, loader: CombinedReader) -> None:
        states = self._validation_states
        self._validation_states = None
        device = self._context.agreement.world.device
        now = randomness.capture(device)
        for reader, (state, has_run) in zip(loader.readers, states or (), strict=False):
            reader.restore(state)
            reader.ran_before_resume = has_run and not reader.has_run
        randomness.restore(now, device)

    def _restore_window(self, saved: dict[str, Any] | None) -> None:
        if saved is None:
            return
        engine = self._context.engine
        engine.window = window = Window(self._context.trainer.accumulate_grad_batches)
        window.by_weight = saved["by_weight"]
        window.first = saved["first"]
        window.total = saved["total"]
        reducer = engine.replica.reducer
        for name, parameter in zip(reducer.arrivals.names, reducer.arrivals.parameters, strict=True):
            if name in saved["gradients"]:
                reducer.accumulate(parameter, saved["gradients"][name].to(parameter.device, copy=True))
        if self.remote is not None:
            self.remote.restore_gradients(saved["gradients"])

    def _plateau_can_step(self) -> bool:
        trainer = self._context.trainer
        known = trainer._logger_connector._callback_metrics
        return all(config.monitor in known for config in trainer.lr_scheduler_configs if config.reduce_on_plateau)


def _show(loaders: list[dict[str, Any]]) -> str:
    return " and ".join(
        ", ".join(f"{k.replace('_', ' ')} {v}" for k, v in each.items() if v is not None) for each in loaders
    )
