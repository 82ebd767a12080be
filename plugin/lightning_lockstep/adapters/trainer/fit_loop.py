"""The loop over epochs."""

from typing import TYPE_CHECKING, Any

from typing_extensions import override

from lightning_lockstep.adapters.checkpoints.points import Point
from lightning_lockstep.adapters.patches import Subclass
from lightning_lockstep.collectives.batch import Stage
from lightning_lockstep.timing.advice import report

if TYPE_CHECKING:
    from lightning.pytorch.loops import _FitLoop

    from lightning_lockstep.adapters.trainer.run import TrainerRun
else:
    _FitLoop = object


class FitLoop(Subclass, _FitLoop):
    replaces_a_method = True

    @override
    def attach(self, run: "TrainerRun") -> None:
        self._run = run

    @override
    def run(self) -> None:
        run = self._run
        run.batches.vote()
        run.resuming.before_loaders()
        super().run()
        run.cursor.enter(Point.FINISHED)
        run.step_times = run.engine.step_times()
        if run.context.agreement.rank == 0:
            report(run.step_times, run.context.options.print_step_times, run.engine.balancer.of_training())

    @property
    @override
    def skip(self) -> bool:
        has_batches = self.max_batches != 0 and self.trainer.limit_train_batches != 0
        return not (self._run.resuming.has_calls_to_make and has_batches) and super().skip

    @property
    @override
    def done(self) -> bool:
        """A resumed epoch is finished first, even if its last step has reached a limit."""
        return not self._run.resuming.resumes_epoch and super().done

    def has_reached_limits(self) -> bool:
        return (self.trainer.should_stop and self._can_stop_early) or 0 <= self.max_steps <= self.trainer.global_step

    @override
    def setup_data(self) -> None:
        before = self._combined_loader
        super().setup_data()
        if self._combined_loader is not before:
            self._run.tuning.on_new_loader()

    @override
    def on_run_start(self) -> None:
        loader: Any = self._combined_loader
        if self.trainer.current_epoch == 0:
            loader.draw_seeds()
        super().on_run_start()
        self._run.batches.vote()
        if not self._run.resuming.is_in_trial:
            self._run.resuming.after_train_start()

    @override
    def on_advance_start(self) -> None:
        run = self._run
        run.engine.history.begin_pass(Stage.TRAINING)
        run.marks.begin_epoch()
        run.cursor.enter(Point.EPOCH_START)
        super().on_advance_start()

    @override
    def on_advance_end(self) -> None:
        run = self._run
        if run.cursor.point is not Point.EPOCH_END:  # A resumed fit may be there already.
            run.cursor.enter(Point.EPOCH_END)
        run.engine.replica.sync_buffers()
        run.engine.replica.check_equal(f"the end of epoch {self.trainer.current_epoch}")
        run.marks.end_epoch()
        if self.epoch_loop.is_cut_short():  # type: ignore[attr-defined]
            run.marks.cut_epoch()
        self._end_epoch()
        run.cursor.enter(Point.EPOCH_START)
        if self.trainer.received_sigterm:
            raise run.context.lightning.SIGTERMException
        run.batches.vote()

    @override
    def on_run_end(self) -> None:
        self._run.marks.begin_fit_end()
        self._run.cursor.enter(Point.FIT_END)
        super().on_run_end()
        self._run.logs.merge()  # which also shows whether those hooks drew alike on all ranks

    def _end_epoch(self) -> None:
        """What Lightning's `on_advance_end` does, which has no place for the merge that comes between its hooks."""
        trainer, epoch_loop, lightning = self.trainer, self.epoch_loop, self._run.context.lightning
        connector, hook = trainer._logger_connector, "on_train_epoch_end"
        connector.epoch_end_reached()
        self.epoch_progress.increment_processed()

        lightning.call._call_callback_hooks(trainer, hook, monitoring_callbacks=False)
        lightning.call._call_lightning_module_hook(trainer, hook)
        self._run.logs.merge()  # ModelCheckpoint and EarlyStopping must monitor what those hooks have logged.
        lightning.call._call_callback_hooks(trainer, hook, monitoring_callbacks=True)
        connector.on_epoch_end()

        if epoch_loop._num_ready_batches_reached() and not self.restarting:
            epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        # The epoch's values go to the loggers under the number of its last step.
        epoch_loop._batches_that_stepped -= 1
        connector.update_train_epoch_metrics()
        epoch_loop._batches_that_stepped += 1
        self.epoch_progress.increment_completed()
