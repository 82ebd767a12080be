"""What a Trainer call adds to any call on the ranks: Lightning's handling of errors, and pre-emption."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import lightning.pytorch as pl
from typing_extensions import override

from lightning_lockstep.adapters.checkpoints.loading import hpc_error_put_off
from lightning_lockstep.adapters.launching import LaunchedCall
from lightning_lockstep.adapters.namespaces import namespace_of
from lightning_lockstep.adapters.trainer.signals import SignalGuard, current_guard
from lightning_lockstep.adapters.trainer.splitting import is_out_of_memory
from lightning_lockstep.job import causes
from lightning_lockstep.launch import hook_states
from lightning_lockstep.launch.worker_processes import Origin, WorkerProcesses


class TrainerCall(LaunchedCall):
    def __init__(self, trainer: pl.Trainer, ranks: WorkerProcesses) -> None:
        super().__init__(ranks)
        self.trainer = trainer
        self.ctrl_c = False
        self._guard: SignalGuard | None = None
        self._handled = False
        self._lightning = namespace_of(trainer)
        self._strategy: Any = trainer.strategy

    def after_callbacks(self) -> None:
        self._handled = True
        if self._guard and self.world and self.world.preempted and not self.world.failed:
            self._guard.requeue_if_asked()

    @override
    def run(self, work: Callable[[], Any]) -> Any:
        return super().run(partial(self._then_honour_signal, work))

    def _then_honour_signal(self, work: Callable[[], Any]) -> Any:
        result = work()
        if self.world and (guard := current_guard(self.world)):
            guard.honour_late_signal()
        return result

    @override
    def _invoke(self, work: Callable[[], Any]) -> Any:
        """Lightning handles an error after `launch` has raised, when the group must be gone. So it is asked here."""
        with hpc_error_put_off(self.trainer):
            return self._lightning.call._call_and_handle_interrupt(self.trainer, work)

    @override
    def _is_failure(self, error: BaseException) -> bool:
        return not isinstance(error, self._lightning.TunerExitException)

    @override
    def _announce(self, error: BaseException) -> BaseException:
        world, is_sigterm = self.world, isinstance(error, self._lightning.SIGTERMException)
        if is_sigterm and isinstance(error, SystemExit):
            error.code = causes.TERMINATED_EXIT_CODE  # Lightning's exits with 0, as if the run were complete
        if is_out_of_memory(error) and self._strategy.options.on_oom == "raise":
            error.add_note(
                'With LockstepStrategy(on_oom="split"), a rank that runs out of memory in a step runs its batch again '
                "in parts."
            )
        if world is not None:
            self._guard = current_guard(world)
            if not (is_sigterm and world.preempted):
                error = super()._announce(error)
            if (run := self._strategy._run) is not None:
                run.stop(is_signal=is_sigterm)
        self.ctrl_c = isinstance(error, KeyboardInterrupt)
        return error

    @override
    def _after_error(self, error: BaseException) -> None:
        super()._after_error(error)
        if not self._handled:  # an `on_exception` callback raised, so Lightning skipped its teardown
            with suppress(Exception):
                self.trainer._teardown()
        self._close_progress_bars()

    def _close_progress_bars(self) -> None:
        """Lightning leaves tqdm's bars open, and they would draw themselves again below the error's last line."""
        callback = self.trainer.progress_bar_callback
        if not isinstance(callback, self._lightning.callbacks.TQDMProgressBar):
            return
        for stage in ("val", "train", "test", "predict"):
            if (bar := getattr(callback, f"_{stage}_progress_bar", None)) is not None:
                bar.close()

    @override
    def _end(self, completed: bool) -> None:
        if not self.ranks.lasts_for_job:
            hook_states.forget_ranks(self._strategy._ddp_comm_state)
            self._strategy._model_averager = None  # it holds the process group, and each fit makes its own
        super()._end(completed)


def serve(trainer: pl.Trainer, work: Callable[[], Any], origin: Origin) -> None:
    TrainerCall(trainer, WorkerProcesses(origin)).serve(work)
