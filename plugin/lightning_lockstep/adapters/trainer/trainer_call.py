"""One Trainer call on one rank: telling the others of its errors, and ending the ranks with it when it should."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import lightning.pytorch as pl

from lightning_lockstep.adapters.namespaces import namespace_of
from lightning_lockstep.adapters.trainer.checkpoint_loading import hpc_error_put_off
from lightning_lockstep.adapters.trainer.signals import FaultGuard, current_guard
from lightning_lockstep.comm.world import World, close_world
from lightning_lockstep.errors import LockstepError
from lightning_lockstep.health import causes, workers
from lightning_lockstep.launch import hook_states
from lightning_lockstep.launch.worker_processes import Origin, WorkerProcesses

_call: "TrainerCall | None" = None


class TrainerCall:
    def __init__(self, trainer: pl.Trainer, ranks: WorkerProcesses) -> None:
        self.trainer = trainer
        self.ranks = ranks
        self.thread = threading.get_ident()
        self.world: World | None = None
        self.ctrl_c = False
        self._guard: FaultGuard | None = None
        self._handled = False
        self._lightning = namespace_of(trainer)
        self._inside = ExitStack()
        self._older_workers = workers.loader_workers()

    def run(self, work: Callable[[], Any]) -> Any:
        """Lightning handles an error after `launch` has raised, when the group must be gone. So it is asked here."""
        global _call
        _call, completed = self, False
        try:
            self.ranks.set_variables()
            with hpc_error_put_off(self.trainer), self._inside:
                result = self._lightning.call._call_and_handle_interrupt(self.trainer, partial(self._watch, work))
            completed = True
        except BaseException as error:
            self._after_error(error)
            raise
        finally:
            _call = None
            self._end(completed)
        if self.world and self.world.cause:
            self.world.check()  # another rank failed in its last hooks
        return result

    def enter(self, world: World) -> None:
        if self.world is None:
            self.world = world
            self._inside.enter_context(world.trainer_call())

    def after_callbacks(self) -> None:
        self._handled = True
        if self._guard and self.world and self.world.preempted and not self.world.failed:
            self._guard.requeue_if_asked()

    def _watch(self, work: Callable[[], Any]) -> Any:
        """Tell the other ranks of an error before any callback runs, since a callback may try to communicate."""
        try:
            result = work()
            if self.world and (guard := current_guard(self.world)):
                guard.honour_late_signal()
            return result
        except self._lightning.TunerExitException:
            raise
        except BaseException as error:
            try:
                shown = self._announce(error)
            except BaseException:  # from a signal's handler: torch reports a dead worker both there and in the loader
                shown = self._announce(error)
            # Lightning's teardown would wait 5 s for each busy worker. They exit quietly when their parent asks.
            for worker in workers.loader_workers() - self._older_workers:
                worker.terminate()
            if shown is error:
                raise
            raise shown from None

    def _announce(self, error: BaseException) -> BaseException:
        world, is_sigterm = self.world, isinstance(error, self._lightning.SIGTERMException)
        if is_sigterm and isinstance(error, SystemExit):
            error.code = causes.TERMINATED_EXIT_CODE  # Lightning's exits with 0, as if the run were complete
        if world is not None:
            self._guard = current_guard(world)
            # After a deliberate sys.exit(0) this rank has merely finished. If the others have not, that shows.
            agreed = is_sigterm and world.preempted
            if not agreed and not (isinstance(error, SystemExit) and not error.code):
                error = world.fail(error)
        self.ctrl_c = isinstance(error, KeyboardInterrupt)
        return error

    def _after_error(self, error: BaseException) -> None:
        if (world := self.world) and not isinstance(error, SystemExit):
            world.fail(error)  # it may come from a callback, or from teardown
            # A process that ends with its job prints the first cause as it exits. Here the error must carry it.
            if world.cause and world.size > 1 and not (self.ranks.lasts_for_job or isinstance(error, LockstepError)):
                error.add_note(world.cause.summary)
        if not self._handled:  # an `on_exception` callback raised, so Lightning skipped its teardown
            with suppress(Exception):
                self.trainer._teardown()

    def _end(self, completed: bool) -> None:
        world, ranks = self.world, self.ranks
        healthy = completed if world is None else not (world.failed or world.preempted)
        if ranks.lasts_for_job and healthy:
            return
        if not ranks.lasts_for_job:
            strategy: Any = self.trainer.strategy
            hook_states.forget_ranks(strategy._ddp_comm_state)
            strategy._model_averager = None  # it holds the process group, and each fit makes its own
        try:
            if world is not None:
                close_world(world.timeout_s)
        finally:
            ranks.shut_down(joined=world is not None, failed=world is None or world.failed)


def current_call() -> TrainerCall | None:
    return _call


def ranks_end_with_call() -> bool:
    """Whether the other ranks began as copies of the caller, and end when this Trainer call does."""
    return _call is not None and not _call.ranks.lasts_for_job


def serve(trainer: pl.Trainer, work: Callable[[], Any], origin: Origin) -> None:
    """The life of a rank that was started for one call."""
    call = TrainerCall(trainer, WorkerProcesses(origin, leader_pid=os.getppid()))
    try:
        call.run(work)
    except Exception:
        if call.world is None:
            raise
        # The caller shows the cause, traceback included, unless its own death is the cause.
        cause = call.world.cause
        orphaned = cause and cause.kind == "died" and cause.rank == call.world.rank - trainer.local_rank
        raise SystemExit(str(cause) if orphaned else 1) from None
