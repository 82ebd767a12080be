"""Pre-emption: a signal only sets a flag, and all ranks act on it together at the end of a batch.

Lightning's handlers communicate, and save, at whatever point the signal finds each rank.
"""

import logging
import multiprocessing
import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import lightning.pytorch as pl
from torch.utils.data import DataLoader

from lightning_lockstep.adapters.namespaces import namespace_of
from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.job import workers
from lightning_lockstep.job.causes import Cause
from lightning_lockstep.job.world import World

log = logging.getLogger("lightning.pytorch.lockstep")

TERMINATE = 1
REQUEUE = 2

_RESOURCE = "signal guard"


class SignalGuard:
    """Lasts for one Trainer call. `pending` holds the flags of the signals that this rank has received."""

    def __init__(self, trainer: pl.Trainer, world: World, patches: Patches) -> None:
        self.pending = 0
        self.may_requeue = False
        self.has_users_handler = False
        self._agreed = 0
        self._is_postponed = False
        self._trainer, self._lightning = trainer, namespace_of(trainer)
        self._world, self._patches = world, patches
        world.resources[_RESOURCE] = self

        trainer._signal_connector.received_sigterm = False
        patches.set(trainer._signal_connector, "register_signal_handlers", lambda: None)
        if threading.current_thread() is not threading.main_thread():
            return
        flags: dict[int, int] = {signal.SIGTERM: TERMINATE}
        slurm: Any = trainer._accelerator_connector.cluster_environment
        if isinstance(slurm, self._lightning.environments.SLURMEnvironment) and (number := slurm.requeue_signal):
            patches.defer(workers.add_job_signal(number))
            # As in Lightning, a handler that is there already (submitit's, say) keeps the job of requeueing.
            if slurm.auto_requeue and signal.getsignal(number) in (None, signal.SIG_DFL):
                flags[number] = flags.get(number, 0) | REQUEUE
                self.may_requeue = True
        for number, flag in flags.items():
            self._catch(number, flag, patches)

    def act(self, flags: int) -> None:
        """All ranks call it at the same point, with the OR of their `pending`."""
        if self._is_postponed:
            return
        if not self._agreed and self._world.rank == 0:
            name = "SLURM's requeue signal" if flags & REQUEUE else "SIGTERM"
            log.warning("Received %s. All ranks stop after step %d.", name, self._trainer.global_step)
        self._agreed |= flags
        self._world.preempted = True
        self._trainer._signal_connector.received_sigterm = True
        # The fit loop raises by itself, at points from which it can resume.
        if self._trainer.state.fn != "fit":
            raise self._lightning.SIGTERMException

    @contextmanager
    def postponed(self) -> Iterator[None]:
        """All ranks enter it together, and no loop in it stops for a signal."""
        connector = self._trainer._signal_connector
        connector.received_sigterm, self._is_postponed = False, True
        try:
            yield
        finally:
            connector.received_sigterm, self._is_postponed = bool(self._agreed), False

    def requeue_if_asked(self) -> None:
        """All ranks call it after the callbacks have saved, since SLURM ends the job as soon as it is asked."""
        if not self._agreed & REQUEUE:
            return
        trainer = self._trainer
        for logger in trainer.loggers:
            logger.finalize("finished")
        if trainer.state.fn == "fit":
            trainer.save_checkpoint(trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir))
        if trainer.is_global_zero:
            _requeue()
        trainer.strategy.barrier()  # under `srun --kill-on-bad-exit`, the first rank to exit would end rank 0

    def honour_late_signal(self) -> None:
        """At the end of a call: a SIGTERM that came after the last batch must still end the job."""
        self._world.resources.pop(_RESOURCE, None)
        if (self.pending | self._agreed) & TERMINATE:
            rank = self._world.rank
            self._world.report(Cause("terminated", rank, f"Rank {rank} received SIGTERM as its Trainer call ended."))
            raise self._lightning.SIGTERMException

    def guard_workers(self, loader: object) -> None:
        """Forked workers are guarded as they fork, spawned ones by their context, and others by `worker_init_fn`."""
        if not (isinstance(loader, DataLoader) and loader.num_workers):
            return
        patches = self._patches
        method = (loader.multiprocessing_context or multiprocessing).get_start_method()
        if method == "spawn" and workers.CAN_IGNORE_SIGTERM:
            workers.start_resource_tracker()
            patches.defer(setattr, loader, "multiprocessing_context", loader.multiprocessing_context)
            loader.multiprocessing_context = workers.GUARDED_SPAWN_CONTEXT
        elif method != "fork" and getattr(loader.worker_init_fn, "func", None) is not workers.follow_rank:
            # Lightning seeds only workers that have none.
            self._lightning.auto_add_worker_init_fn(loader, self._world.rank)
            patches.set(loader, "worker_init_fn", partial(workers.follow_rank, os.getpid(), loader.worker_init_fn))

    def _catch(self, number: int, flag: int, patches: Patches) -> None:
        previous: Any = signal.getsignal(number) or signal.SIG_DFL
        self.has_users_handler |= callable(previous)
        rank_pid = os.getpid()

        def note(number: int, frame: FrameType | None) -> None:
            self.pending |= flag
            if callable(previous):
                previous(number, frame)
            elif number == signal.SIGTERM and os.getpid() != rank_pid:
                # A fork, such as a Pool's process, must still die of `terminate()`.
                signal.signal(number, previous)
                signal.raise_signal(number)

        signal.signal(number, note)
        patches.defer(signal.signal, number, previous)


def current_guard(world: World) -> SignalGuard | None:
    guard = world.resources.get(_RESOURCE)
    return guard if isinstance(guard, SignalGuard) else None


def _requeue() -> None:
    job = os.environ.get("SLURM_JOB_ID", "")
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        with workers.job_signals_blocked():  # SLURM answers with a SIGTERM to the job, and `scontrol` is part of it
            subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        log.error("Could not requeue SLURM job %s: %s. Submit it again, and it resumes by itself.", job, error)
    else:
        log.warning("Requeued SLURM job %s.", job)
