"""Putting a fit back at the point that a checkpoint stands for.

Lightning's own restart guesses the place from its counters, and skips or repeats hooks by that guess. So it is turned
off. The fit enters the saved epoch like any other, while the cursor leaves out the calls that were made already.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_lockstep.adapters.checkpoints import resumed_batch
from lightning_lockstep.adapters.checkpoints.amendment import Amendment
from lightning_lockstep.adapters.checkpoints.averaging import resume_stochastic_averaging
from lightning_lockstep.adapters.checkpoints.cut import restore_before_cut
from lightning_lockstep.adapters.checkpoints.entry import Entry, RankEntry
from lightning_lockstep.adapters.checkpoints.goal import Goal, find_goal
from lightning_lockstep.adapters.checkpoints.loader_states import readers_of
from lightning_lockstep.adapters.checkpoints.logged_totals import restore_totals
from lightning_lockstep.adapters.checkpoints.marks import Marks
from lightning_lockstep.adapters.checkpoints.migrations import read_entry
from lightning_lockstep.adapters.checkpoints.points import Cursor, Point, named_receivers
from lightning_lockstep.adapters.checkpoints.resume_loaders import LoaderResume
from lightning_lockstep.adapters.trainer.batches import Batches
from lightning_lockstep.adapters.trainer.combined_reader import CombinedReader
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.logs import Logs
from lightning_lockstep.collectives.batch import Stage
from lightning_lockstep.data import randomness
from lightning_lockstep.data.readers import Reader
from lightning_lockstep.data.stream_reader import StreamReader


class Resuming:
    """The connector and the loops call its public methods in the order in which they stand here.

    `goal` is where the fit has yet to be put, or None.
    """

    def __init__(self, context: Context, cursor: Cursor, marks: Marks, logs: Logs, batches: Batches) -> None:
        self.goal: Goal | None = None
        self.is_in_trial = False
        self._context = context
        self._cursor = cursor
        self._marks = marks
        self._logs = logs
        self._batches = batches
        self._fit = context.trainer.fit_loop
        self._loaded: Amendment | None = None
        self._validation_generators: list[Any] | None = None

    def read(self, checkpoint: dict[str, Any]) -> None:
        saved = None if self.is_in_trial else read_entry(checkpoint, self._context.module)
        self._forget()
        if saved is not None:
            self._loaded = Amendment(saved, loops=checkpoint["loops"]["fit_loop"], epoch=checkpoint.get("epoch"))
            self._context.engine.collectives.pad_from_now_on(map(Stage, saved["padded_steps"]))
            self._context.engine.collectives.unbalance_from_now_on(map(Stage, saved["unbalanced_steps"]))

    def set_counters(self) -> None:
        """Call this once Lightning has restored its own. Whatever had only begun will begin again."""
        if self._loaded is None:
            return
        saved, trainer, epoch_loop = self._saved, self._context.trainer, self._fit.epoch_loop
        trainer._logger_connector._callback_metrics.update(saved["callback_metrics"])
        stoppers = {callback.state_key for callback in trainer.callbacks}.intersection(saved["stopped_by"])
        trainer.should_stop |= saved["should_stop"] or bool(stoppers)
        self.goal = goal = find_goal(saved, trainer)
        for tracker in (self._fit.epoch_progress.total, self._fit.epoch_progress.current):
            tracker.ready = tracker.started = tracker.processed = tracker.completed = goal.epoch
        batches = epoch_loop.batch_progress
        batches.is_last_batch &= batches.current.ready == batches.current.processed
        for tracker in (batches.total, batches.current):
            tracker.ready = tracker.started = tracker.completed = tracker.processed
        epoch_loop.automatic_optimization.optim_progress.reset_on_restart()
        if self._is_before_first_batch():
            # The fit's set-up and its sanity check run again, from the random state that they had.
            self._stop_restarting()
            self._restore_random([rank["random_at_start"] for rank in saved["ranks"]])
        else:
            # Lightning's restart flags stay on until `after_train_start`, so that there is no sanity check.
            epoch_loop.val_loop._restarting = True
            self._marks.reloads.repeat(saved["loads"])
        if saved["shortfalls"]:
            self._context.notices.once(
                "shortfalls", f"The run goes on from a checkpoint that lacks {'; and '.join(saved['shortfalls'])}."
            )
        if goal.point is Point.FIT_START:
            self._forget()
        else:
            self._cursor.skip_to(goal.point, goal.to_come)

    def before_loaders(self) -> None:
        if self.goal is None:
            return
        resume_stochastic_averaging(self._context)
        if self.goal.continues_cut_epoch and (before_cut := self._saved["before_cut"]):
            restore_before_cut(self._context, before_cut)
        self._marks.settings.restore_limits(self._own["settings"], named_receivers(self._context))

    @property
    def has_calls_to_make(self) -> bool:
        """Whether the fit must be entered although its limits are reached."""
        return self.goal is not None and self.goal.point is not Point.FINISHED

    @property
    def resumes_epoch(self) -> bool:
        return self.goal is not None and self.goal.point.is_in_epoch

    def after_train_start(self) -> None:
        self._marks.settings.begin_training()
        if self.goal is None:
            return
        self._stop_restarting()
        self._restore_load_epochs()
        settings = self._own["settings"].copy()
        if not (self.goal.needs_epochs_attributes or self._saved["loads"]):  # A loader hook may read them too.
            settings["attributes"] = {}
        self._marks.settings.restore(settings, named_receivers(self._context))
        if self.resumes_epoch:
            return
        if not self._is_before_first_batch():
            if not self._fit._should_reload_train_dl:  # A reloaded loader is as new as the unbroken run's was.
                self._loaders().restore_streams(0)
            self._restore_loaders_generators()
        self._restore_state()
        # A fit that has nothing left to train keeps the entry, so that a later one can finish an epoch that was cut.
        if not (self._saved["is_cut_short"] and self._fit.has_reached_limits()):
            self._forget()

    def resume_epoch(self, fetcher: Any) -> None:
        """All ranks call this where the batches of the epoch would begin, if it `resumes_epoch`."""
        assert self.goal is not None
        saved, marks, point, loop = self._saved, self._marks, self.goal.point, self._fit.epoch_loop
        loaders, last_batch = self._loaders(), self._own["last_batch"] if point is Point.BATCH_END else None
        resumed = loaders.resume(fetcher, last_batch, has_ended=point is Point.EPOCH_END)
        current = loop.batch_progress.current
        current.ready = current.started = current.processed = current.completed = resumed.batches_done
        loop.batch_progress.is_last_batch |= resumed.is_over and not saved["is_cut_short"]

        marks.bookmarks = resumed.bookmarks
        marks.before_last_batch = last_batch and last_batch["bookmarks"]
        marks.outputs = last_batch and last_batch["outputs"]
        if last_batch is not None and saved["world_size"] != self._context.agreement.size:
            self._context.notices.once(
                "outputs",
                "The checkpoint was saved within on_train_batch_end on another number of ranks. The calls of that hook "
                "which were still to come get the outputs of the old ranks, so some are left out or come twice.",
            )
        batch = resumed.last_step and resumed_batch.move_to_device(self._context, resumed.last_step)
        self._restore_loaders_generators()
        self._restore_state()
        self._context.trainer._logger_connector._first_loop_iter = False  # At a first batch Lightning resets totals.
        self._forget()
        self._cursor.enter(point)
        marks.share_loaders(marks.bookmarks)
        if point is Point.BATCH_END:
            if loaders.is_same:
                loop.step_schedulers()
            resumed_batch.call_end_hooks(self._context, self._batches, batch, marks.outputs)
            resumed_batch.log_step(self._context, saved["step_logs"])
        if point in (Point.BATCH_END, Point.VALIDATION, Point.VALIDATION_END):
            loop.on_advance_end(fetcher)  # This validates, if a validation is due or was under way.

    # At any time

    def not_yet_resumed(self, is_stopping: bool) -> Amendment | None:
        """What a checkpoint stands for until the fit has been put back."""
        loaded, cursor = self._loaded, self._cursor
        if loaded is None or not self.has_calls_to_make or cursor.point not in (Point.FIT_END, Point.FINISHED):
            return loaded
        entry = loaded.entry.copy()
        entry["point"] = cursor.point.value
        entry["to_come"] = cursor.to_come(running_is_done=not is_stopping)
        return Amendment(entry, loops=loaded.loops, epoch=loaded.epoch)

    def watch_loader(self, loader: CombinedReader, training: bool) -> None:
        """Call this with each new loader. A training loader is kept from starting until its place is restored."""
        if not training:
            loader.on_readers = lambda: self._restore_validation(loader.readers)
            return
        loader.on_hold = lambda: self._loaded is not None and not self._is_before_first_batch()
        for reader in readers_of(self._fit):  # the loaders that the new one replaces
            if isinstance(reader, StreamReader):
                reader.leave_restored_pass()

    @contextmanager
    def trial(self) -> Iterator[None]:
        """A fit in here is undone from a checkpoint, which does not resume a run."""
        self.is_in_trial = True
        self._forget()  # Lightning's own restore of a checkpoint that it has loaded does not outlast a trial either.
        try:
            with self._cursor.set_aside():
                yield
        finally:
            self.is_in_trial = False
            self._marks.begin_epoch()

    @property
    def _saved(self) -> Entry:
        assert self._loaded is not None
        return self._loaded.entry

    @property
    def _own(self) -> RankEntry:
        """A rank that the saved run did not have borrows rank 0's."""
        rank, ranks = self._context.agreement.rank, self._saved["ranks"]
        return ranks[rank if rank < len(ranks) else 0]

    def _forget(self) -> None:
        self.goal = None
        self._loaded = None

    def _restore_load_epochs(self) -> None:
        """Lightning goes by these in reloading the loaders."""
        trainer, loads, val_loop = self._context.trainer, self._marks.reloads.latest, self._fit.epoch_loop.val_loop
        if self._is_before_first_batch() or not self._saved["loads"]:
            return
        if (load := loads.get(Stage.TRAINING)) is not None:
            self._fit._last_train_dl_reload_epoch = load["epoch"]
            if self.resumes_epoch and self._fit._should_reload_train_dl:  # The user has shortened the interval.
                self._fit._last_train_dl_reload_epoch = trainer.current_epoch
        if (load := loads.get(Stage.VALIDATION)) is not None:
            trainer.validating = True
            val_loop.setup_data()
            trainer.training = True
            val_loop._last_val_dl_reload_epoch = load["epoch"]

    def _is_before_first_batch(self) -> bool:
        return not self._fit.epoch_loop.batch_progress.total.processed

    def _stop_restarting(self) -> None:
        for loop in (self._fit, self._fit.epoch_loop, self._fit.epoch_loop.val_loop):
            loop.on_iteration_done()

    def _loaders(self) -> LoaderResume:
        return LoaderResume(self._context, self._saved, self._own, self._fit._combined_loader)

    def _restore_state(self) -> None:
        """All but the settings and the loaders."""
        saved, trainer, loop = self._saved, self._context.trainer, self._fit.epoch_loop
        ranks = saved["ranks"]
        self._marks.metrics.restore([rank["metrics"] for rank in ranks], saved["extremes"])
        restore_totals(loop._results, self._logs, [rank["logged"] for rank in ranks], self._context.agreement.rank)
        trainer._logger_connector._callback_metrics.update(saved["callback_metrics"])
        trainer._logger_connector._current_fx = saved["logging_hook"]
        loop.val_loop._seen_batches_per_dataloader.update(saved["validation_batches"])
        self._marks.gradients.restore(saved["window"])
        self._restore_random([(rank["random"], rank["own_random"]) for rank in ranks])

    def _restore_random(self, by_rank: list[Any]) -> None:
        rank = self._context.agreement.rank
        own = by_rank[rank][1] if rank < len(by_rank) else None
        tags = next((theirs["tags"] for _, theirs in by_rank if theirs is not None), None)
        self._context.engine.random.restore(by_rank[0][0], own, tags)

    def _restore_loaders_generators(self) -> None:
        _restore_generators(readers_of(self._fit), self._own["train"])
        self._validation_generators = self._own["validation"]
        if readers := readers_of(self._fit.epoch_loop.val_loop):
            self._restore_validation(readers)

    def _restore_validation(self, readers: list[Reader]) -> None:
        _restore_generators(readers, self._validation_generators or [])
        self._validation_generators = None


def _restore_generators(readers: list[Reader], saved: list[tuple[list[Any], bool]]) -> None:
    for reader, (states, has_run) in zip(readers, saved, strict=False):
        randomness.restore_generators(reader.generators, states)
        reader.ran_before_resume = has_run and not reader.has_run
