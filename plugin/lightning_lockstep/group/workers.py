"""DataLoader workers that end with their rank, and only with it."""

import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import context, resource_tracker
from multiprocessing.process import BaseProcess

import psutil

_WORKER_NAME = re.compile(r"(Fork|Spawn|ForkServer)?Process-")
_WORKER_POLL_S = 0.25


def loader_workers() -> set[BaseProcess]:
    return {child for child in multiprocessing.active_children() if child.daemon and _WORKER_NAME.match(child.name)}


def guard_forked_worker() -> None:
    """In a newly forked DataLoader worker: end with the rank, and only with it. Other forks are left alone.

    Torch's worker looks for its parent only between batches. It also dies of the SIGTERM that a scheduler sends to
    every process of a job, and so breaks the step that the rank has to finish.
    """
    frame = sys._getframe()
    while frame.f_back and not frame.f_code.co_qualname.endswith("MultiProcessingDataLoaderIter.__init__"):
        frame = frame.f_back
    if frame.f_back and hasattr(signal, "sigtimedwait"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_follow_rank, args=(_forking_pid,), name="lockstep-worker", daemon=True).start()


class SpawnProcess(context.SpawnProcess):
    """A spawned DataLoader worker with a forked one's guard. `loader_workers` knows it by its class's name."""

    def start(self) -> None:
        """The signal is blocked from birth, which covers the worker's imports and every thread that they start."""
        self._rank_pid = os.getpid()
        resource_tracker.ensure_running()  # starting it unblocks the signal
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def run(self) -> None:
        threading.Thread(target=_follow_rank, args=(self._rank_pid,), name="lockstep-worker", daemon=True).start()
        super().run()


class GuardedSpawnContext(context.SpawnContext):
    """Needs `signal.sigtimedwait`, which macOS lacks."""

    Process = SpawnProcess


def guard_spawned_worker(rank_pid: int, worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """A `worker_init_fn` for workers that have neither guard: end with the rank, even in the middle of long work."""

    def follow() -> None:
        with suppress(psutil.Error):
            rank = psutil.Process(rank_pid)
            while rank.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_WORKER_POLL_S)
        os._exit(0)

    threading.Thread(target=follow, name="lockstep-worker", daemon=True).start()
    if worker_init_fn is not None:
        worker_init_fn(worker_id)


def _follow_rank(rank_pid: int) -> None:
    while os.getppid() == rank_pid:
        received = signal.sigtimedwait([signal.SIGTERM], _WORKER_POLL_S)
        if received and received.si_pid == rank_pid:
            break
    os._exit(0)


_forking_pid = 0


def _note_forking_pid() -> None:
    """The parent may be dead by the time that the child could ask for it."""
    global _forking_pid
    _forking_pid = os.getpid()


os.register_at_fork(before=_note_forking_pid)
