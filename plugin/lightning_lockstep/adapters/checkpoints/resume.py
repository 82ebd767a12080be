"""Putting a fit back at the point that a checkpoint stands for.

Lightning's own restart guesses the place from its counters, and skips or repeats hooks by that guess. So it is turned
off. The fit enters the saved epoch like any other, while the cursor leaves out the calls that were made already.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_lockstep.adapters.checkpoints.averaging import resume_stochastic_averaging
from lightning_lockstep.adapters.checkpoints.entry import Entry, RankEntry
from lightning_lockstep.adapters.checkpoints.loader_states import readers_of
from lightning_lockstep.adapters.checkpoints.logged_totals import restore_totals
from lightning_lockstep.adapters.checkpoints.marks import Marks
from lightning_lockstep.adapters.checkpoints.migrations import read_entry
from lightning_lockstep.adapters.checkpoints.points import Cursor, Point
from lightning_lockstep.adapters.checkpoints.resume_loaders import LoaderResume
from lightning_lockstep.adapters.checkpoints.standing import Standing
from lightning_lockstep.adapters.trainer.combined_reader import CombinedReader
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.logs import Logs
from lightning_lockstep.collectives.batch import Stage
from lightning_lockstep.data.readers import Reader
from lightning_lockstep.data.stream_reader import StreamReader


class Resuming:
    """The connector and the loops call its public methods in the order in which they stand here.

    `point` is where the fit has yet to be put, or None.
    """

    def __init__(self, context: Context, cursor: Cursor, marks: Marks, logs: Logs) -> None:
        self.point: Point | None = None
        self.is_in_trial = False
        self._context = context
        self._cursor = cursor
        self._marks = marks
        self._logs = logs
        self._fit = context.trainer.fit_loop
        self._loaded: Standing | None = None
        self._validation_generators: list[Any] | None = None

    def read(self, checkpoint: dict[str, Any]) -> None:
        saved = None if self.is_in_trial else read_entry(checkpoint, self._context.module)
        self.point = self._loaded = None
        if saved is not None:
            self._loaded = Standing(saved, loops=checkpoint["loops"]["fit_loop"], epoch=checkpoint.get("epoch"))
            self._context.engine.collectives.pad_from_now_on(map(Stage, saved["padded_steps"]))
            self._context.engine.collectives.unbalance_from_now_on(map(Stage, saved["unbalanced_steps"]))

    def set_counters(self) -> None:
        """Call this once Lightning has restored its own. Whatever had only begun will begin again."""
        if self._loaded is None:
            return
        saved, trainer, epoch_loop = self._saved, self._context.trainer, self._fit.epoch_loop
        trainer._logger_connector._callback_metrics.update(saved["callback_metrics"])
        trainer.should_stop |= saved["should_stop"]
        self.point, to_come, epoch = self._find_goal()
        for tracker in (self._fit.epoch_progress.total, self._fit.epoch_progress.current):
            tracker.ready = tracker.started = tracker.processed = tracker.completed = epoch
        for tracker in (epoch_loop.batch_progress.total, epoch_loop.batch_progress.current):
            tracker.ready = tracker.started = tracker.completed = tracker.processed
        epoch_loop.automatic_optimization.optim_progress.reset_on_restart()
        if self.point is not Point.FIT_START:
            self._cursor.skip_to(self.point, to_come)
        if self._is_before_first_batch():
            # The fit's set-up and its sanity check run again, from the random state that they had.
            self._stop_restarting()
            at_start = [rank["random_at_start"] for rank in saved["ranks"]]
            self._restore_random([each or (None, None) for each in at_start])
        else:
            epoch_loop.val_loop._restarting = True  # so that there is no sanity check
        if saved["shortfalls"]:
            self._context.notices.once(
                "shortfalls", f"The run goes on from a checkpoint that lacks {'; and '.join(saved['shortfalls'])}."
            )
        if self.point is Point.FIT_START:
            self.point = self._loaded = None

    def before_loaders(self) -> None:
        if self.point is not None:
            resume_stochastic_averaging(self._context)
            self._marks.settings.restore_for_loaders(self._own["settings"], self._is_among_batches())

    @property
    def has_calls_to_make(self) -> bool:
        """Whether the fit must be entered although its limits are reached."""
        return self.point not in (None, Point.FINISHED)

    def after_train_start(self) -> None:
        self._marks.settings.begin_training()
        if self.point is None:
            return
        self._stop_restarting()
        saved = self._saved
        self._marks.settings.restore(self._own["settings"], self._is_among_batches())
        if saved["loaded_in_epoch"] is not None and saved["loaded_in_epoch"] <= self._context.trainer.current_epoch:
            self._fit._last_train_dl_reload_epoch = saved["loaded_in_epoch"]
        if self.point.is_in_epoch:
            self._fit._last_train_dl_reload_epoch = max(
                self._fit._last_train_dl_reload_epoch, self._earliest_load_that_lasts()
            )
            return
        if not self._is_before_first_batch():
            if not self._fit._should_reload_train_dl:  # A reloaded loader is as new as the unbroken run's was.
                self._loaders().restore_streams(0)
            self._restore_loaders_generators()
        self._restore_state()
        # A fit that has nothing left to train keeps the entry, so that a later one can finish an epoch that was cut.
        if not (saved["is_cut_short"] and self._fit.has_reached_limits()):
            self.point = self._loaded = None

    def resume_epoch(self, fetcher: Any) -> None:
        """All ranks call this as the batches of an epoch would begin, if `point` is within it."""
        saved, own, marks, point = self._saved, self._own, self._marks, self.point
        assert point is not None
        loop, loader, loaders = self._fit.epoch_loop, fetcher.combined_loader, self._loaders()
        done, was_last = loop.batch_progress.current.processed, loop.batch_progress.is_last_batch
        is_over = point is Point.EPOCH_END or was_last or (loaders.is_same and loop._num_ready_batches_reached())
        last_batch = own["last_batch"] if point is Point.BATCH_END else None
        loader.on_hold = lambda: False

        def start_at(bookmarks: Any, at_end: bool = False) -> None:
            loader.start_next_at(bookmarks, at_end)
            iter(fetcher)

        batch = None
        if last_batch is not None and (before := loaders.adapted(last_batch["bookmarks"])) is not None:
            start_at(before)
            batch = loop.load_again(fetcher)
        bookmarks = own["bookmarks"] if is_over else loaders.adapted(own["bookmarks"])
        if batch is not None and loaders.is_same:
            fetcher.fetched -= 1  # The loaders have come to their places by loading it.
            loader.end_here(is_over)
        elif is_over:
            loaders.restore_streams(done)
            start_at(None, at_end=True)
        else:
            if bookmarks is None:
                loaders.load_lightnings_states(done)
            start_at(bookmarks)
        if not is_over:
            done = loaders.steps_done(done)
        fetcher.fetched += done
        current = loop.batch_progress.current
        current.ready = current.started = current.processed = current.completed = done
        loop.batch_progress.is_last_batch = was_last or (is_over and not saved["is_cut_short"])

        marks.bookmarks = bookmarks
        marks.before_last_batch = last_batch and last_batch["bookmarks"]
        marks.outputs = last_batch and last_batch["outputs"]
        self._restore_loaders_generators()
        self._restore_state()
        self._context.trainer._logger_connector._first_loop_iter = False  # At a first batch Lightning resets totals.
        self.point = self._loaded = None
        loop.finish_batch(fetcher, point, batch, saved["step_logs"], steps_schedulers=loaders.is_same)

    # At any time

    def not_yet_resumed(self, is_stopping: bool) -> Standing | None:
        """What a checkpoint stands for until the fit has been put back."""
        loaded, cursor = self._loaded, self._cursor
        if loaded is None or self.point is Point.FINISHED or cursor.point not in (Point.FIT_END, Point.FINISHED):
            return loaded
        entry = loaded.entry.copy()
        entry["point"] = cursor.point.value
        entry["to_come"] = cursor.to_come(running_is_done=not is_stopping)
        return Standing(entry, loops=loaded.loops, epoch=loaded.epoch)

    def watch(self, loader: CombinedReader, training: bool) -> None:
        """Call this with each new loader."""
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

    def _find_goal(self) -> tuple[Point, list[str] | None, int]:
        """The point, the calls that are to come after it, and its epoch."""
        saved, trainer = self._saved, self._context.trainer
        point, epoch = Point(saved["point"]), trainer.current_epoch
        if saved["is_cut_short"]:
            cut_epoch = epoch if point is Point.EPOCH_END else epoch - 1
            if self._has_steps_left() and self._is_within_max_epochs(cut_epoch) and not trainer.should_stop:
                point, epoch = Point.BATCH, cut_epoch
        if point.is_in_epoch and not self._is_within_max_epochs(epoch):
            return Point.FINISHED, None, epoch
        if point is Point.BATCH and saved["ranks"][0]["bookmarks"] is None and not saved["batches_done"]:
            return Point.EPOCH_START, [], epoch  # The epoch's order has yet to be drawn.
        return point, None if point is Point.BATCH else saved["to_come"], epoch

    def _has_steps_left(self) -> bool:
        trainer = self._context.trainer
        return trainer.max_steps == -1 or trainer.global_step < trainer.max_steps

    def _is_within_max_epochs(self, epoch: int) -> bool:
        """A hook may have raised the limit, which is then among the settings."""
        initial, raised = self._own["settings"]["changed"].get(("fit loop", "max_epochs"), (None, None))
        limit = raised if initial == self._fit.max_epochs else self._fit.max_epochs
        return limit in (None, -1) or epoch < limit

    def _earliest_load_that_lasts(self) -> float:
        """The loaders must not be reloaded for an epoch that they are in the middle of."""
        trainer = self._context.trainer
        return trainer.current_epoch - (trainer.reload_dataloaders_every_n_epochs or float("inf")) + 1

    def _is_before_first_batch(self) -> bool:
        return not self._fit.epoch_loop.batch_progress.total.processed

    def _is_among_batches(self) -> bool:
        """Whether batches may come before the next `on_train_epoch_start`."""
        if self.point is Point.EPOCH_START:
            return self._saved["point"] == Point.BATCH or self._saved["to_come"] is not None
        return self.point is not None and self.point.is_in_epoch and self.point is not Point.EPOCH_END

    def _stop_restarting(self) -> None:
        for loop in (self._fit, self._fit.epoch_loop, self._fit.epoch_loop.val_loop):
            loop.on_iteration_done()

    def _loaders(self) -> LoaderResume:
        return LoaderResume(self._context, self._saved, self._own, self._fit._combined_loader)

    def _restore_state(self) -> None:
        """All but the settings and the loaders."""
        saved, trainer, loop = self._saved, self._context.trainer, self._fit.epoch_loop
        ranks = saved["ranks"]
        self._marks.metrics.restore([rank["metrics"] for rank in ranks])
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
        reader.restore_generators(states)
        reader.ran_before_resume = has_run and not reader.has_run
