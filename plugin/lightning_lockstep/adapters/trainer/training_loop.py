"""The loop over an epoch's training batches."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from typing_extensions import override

from lightning_lockstep.adapters.checkpoints.points import Point
from lightning_lockstep.adapters.patches import Subclass
from lightning_lockstep.adapters.trainer.batches import reader_to_read_ahead
from lightning_lockstep.collectives.batch import Stage
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.engine.records import Votes
from lightning_lockstep.timing.clock import Part

if TYPE_CHECKING:
    from lightning.pytorch.loops import _TrainingEpochLoop

    from lightning_lockstep.adapters.trainer.run import TrainerRun
else:
    _TrainingEpochLoop = object


class _EndedByAnotherRank(Exception):
    """`on_train_batch_start` has returned -1, but not on this rank."""


class TrainingLoop(Subclass, _TrainingEpochLoop):
    @override
    def attach(self, run: "TrainerRun") -> None:
        context = run.context
        self._run = run
        self._validates_by_clock = context.lightning.validates_by_clock(self.trainer)
        self._validation_vote: bool | None = None
        self._may_end_epoch = context.lightning.is_overridden("on_train_batch_start", context.module)
        self._wants_to_end_epoch = False
        if self._may_end_epoch:
            context.patches.wrap(context.module, "on_train_batch_start", self._note_response)

    @override
    def reset(self) -> None:
        if not self._run.resuming.resumes_epoch:
            super().reset()

    @override
    def on_run_start(self, data_fetcher: Any) -> None:
        run = self._run
        resumes = run.resuming.resumes_epoch
        if not resumes:
            run.cursor.enter(Point.BATCH)
        self._results.start_epoch()  # type: ignore[attr-defined]
        run.engine.committed_step = self.trainer.global_step
        run.loaders.measure(self.trainer.fit_loop)
        run.batches.vote()
        if not resumes:
            run.marks.share_loaders(None)
            run.marks.begin_batch()
        super().on_run_start(data_fetcher)
        if resumes:
            run.resuming.resume_epoch(data_fetcher)

    def step_schedulers(self) -> None:
        """Step the schedulers that follow an update, for a resumed run that is past that update already."""
        super().update_lr_schedulers("step", update_plateau_schedulers=False)
        if self._num_ready_batches_reached():
            super().update_lr_schedulers("epoch", update_plateau_schedulers=False)

    @override
    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        """Lightning calls this first after a step."""
        if interval == "step" and not update_plateau_schedulers:
            self._run.marks.end_step()
            self._run.cursor.enter(Point.BATCH_END)
        super().update_lr_schedulers(interval, update_plateau_schedulers)

    @override
    def advance(self, data_fetcher: Any) -> None:
        run = self._run
        if run.rescue is not None:
            run.rescue.check_fetcher(data_fetcher)
        run.marks.begin_batch()
        begun = self.batch_progress.total.ready
        run.engine.clock.start(Part.DATA)
        try:
            if isinstance(data_fetcher, run.context.lightning.DataLoaderIterDataFetcher):
                with run.batches.fetched_by_step(Stage.TRAINING, data_fetcher.combined_loader) as steps:
                    run.marks.set_fetched(steps)
                    super().advance(data_fetcher)
            else:
                fetcher: Any = _Fetcher(data_fetcher, run, self)
                run.unbalanced_retry.run(data_fetcher.combined_loader, partial(super().advance, fetcher))
            # After a checkpoint without our entry, Lightning's restart may come here only to validate.
            if self.batch_progress.total.ready > begun:
                run.engine.clock.finish()
        except _EndedByAnotherRank:
            self._count_as_ended_early()
            raise StopIteration from None
        finally:
            run.engine.clock.stop()
            run.batches.leave()

    def agree_on_ending_epoch(self) -> None:
        """All ranks call this after `on_train_batch_start`, and all end the epoch if that returned -1 on any."""
        if self._may_end_epoch:
            votes = self._run.engine.vote(Phase.FORWARD, Votes(end_epoch=self._wants_to_end_epoch))
            if votes.end_epoch and not self._wants_to_end_epoch:
                raise _EndedByAnotherRank

    def end_batch(self) -> None:
        """All ranks call this after the batch's hooks."""
        reader = reader_to_read_ahead(self.trainer.fit_loop)
        # Validation may draw random numbers, so the next batch must not be read before it.
        if reader is not None and self._stops_or_validates_next():
            reader = None
        self._results.count_samples(self._run.engine.batch.plan)  # type: ignore[attr-defined]
        # A signal waits for the end of the accumulation window, so that the step is finished.
        can_stop = not self._should_accumulate()
        votes = self._run.batches.end(reader, can_stop, validate=self._validates_by_clock and self.validation_is_due())
        self._validation_vote = votes.validate > 0

    @override
    def on_advance_end(self, data_fetcher: Any) -> None:
        run = self._run
        run.marks.outputs = None
        if self.trainer.should_stop and self.is_cut_short() and not self._validates_anyway():
            run.marks.cut_epoch()  # Lightning now validates, which a longer run would not.
        try:
            super().on_advance_end(data_fetcher)
        except run.context.lightning.SIGTERMException:
            if not self.trainer.validating:  # Lightning raises it last of all.
                self._await_next_batch()
            raise
        self._await_next_batch()
        for config in self.trainer.lr_scheduler_configs:
            if config.reduce_on_plateau and config.interval == "step":
                return self._run.batches.vote()  # `lr_scheduler_step` was the last hook before the loop decides.

    def is_cut_short(self) -> bool:
        """Whether a limit ends this epoch before its last batch."""
        return self.trainer.fit_loop.has_reached_limits() and not self._num_ready_batches_reached()  # type: ignore[attr-defined]

    def _await_next_batch(self) -> None:
        self._run.marks.validation = None
        self._run.cursor.enter(Point.BATCH)

    def validation_is_due(self) -> bool:
        """This rank's own answer, which needs no exchange."""
        return super()._should_check_val_fx(self.trainer.fit_loop._data_fetcher)  # type: ignore[arg-type]

    @override
    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        """The ranks' clocks differ, so all validate when the time has come on any."""
        if self._run.cursor.point in (Point.VALIDATION, Point.VALIDATION_END):  # A resumed run was validating.
            return self.trainer.enable_validation
        if not self._validates_by_clock:
            return super()._should_check_val_fx(data_fetcher)
        vote = self._validation_vote
        self._validation_vote = None
        if vote is None:
            vote = self._run.engine.vote(Phase.VOTE, Votes(validate=self.validation_is_due())).validate > 0
        return vote

    @override
    def _broadcast_sigterm_tensor(self) -> None:
        """The vote at each batch's end makes this broadcast needless."""

    def _note_response(self, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        response = hook(*args, **kwargs)
        self._wants_to_end_epoch = bool(response == -1)
        return response

    def _count_as_ended_early(self) -> None:
        """Leave the counters and schedulers as Lightning does on the rank that returned -1."""
        self._run.context.module._current_fx_name = None
        self.batch_progress.increment_processed()
        if self._run.context.lightning.declined_batch_is_last:
            self.batch_progress.increment_by(0, is_last_batch=True)
            for interval in ("step", "epoch"):
                self.update_lr_schedulers(interval, update_plateau_schedulers=False)

    def _stops_or_validates_next(self) -> bool:
        """It goes only by what all ranks know already, so neither by the clock nor by this rank's `should_stop`."""
        return self._is_training_done or self._validates_anyway()

    def _validates_anyway(self) -> bool:
        """Whether the count of batches calls for a validation now."""
        should_stop = self.trainer.should_stop
        self.trainer.should_stop = False
        is_due = not self._validates_by_clock and self.validation_is_due()
        self.trainer.should_stop = should_stop
        return is_due


class _Fetcher:
    """Takes the place of Lightning's fetcher for one batch, which it begins as the loop gets it."""

    def __init__(self, fetcher: Any, run: "TrainerRun", loop: TrainingLoop) -> None:
        self._fetcher = fetcher
        self._run = run
        self._loop = loop
        self._batch_and_loader_idx: list[int] | None = None

    def __next__(self) -> Any:
        run, loop = self._run, self._loop
        run.engine.random.use(own=True)  # until the batch-transfer hooks have run too
        if self._batch_and_loader_idx is None:  # Otherwise the batch is beginning again.
            _, *self._batch_and_loader_idx = next(self._fetcher)
        step = self._fetcher.combined_loader.take()
        run.marks.set_fetched([step])
        run.batches.begin(Stage.TRAINING, step.plan)
        updates = loop.automatic_optimization.optim_progress.optimizer.step
        run.unbalanced_retry.prepare(step, loop.batch_progress, updates, loop.manual_optimization.optim_step_progress)
        return step.batch, *self._batch_and_loader_idx

    @property
    def done(self) -> bool:
        return bool(self._fetcher.done)
