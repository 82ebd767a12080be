"""DataLoader workers that end with their rank, and only with it.

Torch's worker looks for its parent only between batches. It also dies of the SIGTERM that a scheduler sends to every
process of a job, and so breaks the step that the rank has to finish. A guarded worker has that signal blocked, and a
thread that waits for the rank's death or for a SIGTERM from the rank itself. SLURM's requeue signal is blocked with it.

A `forkserver` worker gets only the thread. It cannot outlive its server, and blocking SIGTERM in the server would block
it in every other process that the user starts from there.
"""

import multiprocessing
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import context, resource_tracker
from multiprocessing.process import BaseProcess

import psutil

from lightning_lockstep import callers

CAN_IGNORE_SIGTERM = hasattr(signal, "sigtimedwait")  # macOS lacks it

# Multiprocessing names a process after its class, so these are the names that a DataLoader's workers get.
_WORKER_NAME = re.compile(r"(Fork|Spawn|_GuardedSpawn|ForkServer)?Process-")
_POLL_S = 0.25

# What a scheduler sends to every process of a job, and only the ranks may act on.
_job_signals: list[int] = [signal.SIGTERM]


def add_job_signal(number: int) -> Callable[[], None]:
    """Block this signal in the workers that start from now on. Returns a function that undoes it."""
    _job_signals.append(number)
    return partial(_job_signals.remove, number)


@contextmanager
def job_signals_blocked() -> Iterator[None]:
    """Block the job's signals in this thread, so that a process which it starts has them blocked from birth."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _job_signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def start_resource_tracker() -> None:
    """Start multiprocessing's resource tracker with the job's signals blocked.

    Left to itself, it ignores only SIGINT and SIGTERM, and so would die of SLURM's requeue signal.
    """
    with job_signals_blocked():
        resource_tracker.ensure_running()


def loader_workers() -> set[BaseProcess]:
    return {child for child in multiprocessing.active_children() if child.daemon and _WORKER_NAME.match(child.name)}


def guard_forked_worker(rank_pid: int) -> None:
    """Call it in every new fork of a rank. Those that are no DataLoader workers are left alone."""
    functions = (frame.f_code.co_qualname for frame in callers.frames())
    if CAN_IGNORE_SIGTERM and any(name.endswith("MultiProcessingDataLoaderIter.__init__") for name in functions):
        signal.pthread_sigmask(signal.SIG_BLOCK, _job_signals)
        _exit_with_rank(rank_pid)


def follow_rank(rank_pid: int, worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """A `worker_init_fn` for workers that cannot ignore SIGTERM, so that they at least end with the rank."""
    _exit_with_rank(rank_pid)
    if worker_init_fn is not None:
        worker_init_fn(worker_id)


class _GuardedSpawnProcess(context.SpawnProcess):
    def start(self) -> None:
        """The signals are blocked from birth, which covers the worker's imports and every thread that they start."""
        self._rank_pid = os.getpid()
        start_resource_tracker()  # first, since starting it unblocks SIGTERM
        with job_signals_blocked():
            super().start()

    def run(self) -> None:
        _exit_with_rank(self._rank_pid)
        super().run()


class _GuardedSpawnContext(context.SpawnContext):
    Process = _GuardedSpawnProcess


GUARDED_SPAWN_CONTEXT = _GuardedSpawnContext()  # it needs `CAN_IGNORE_SIGTERM`


def _exit_with_rank(rank_pid: int) -> None:
    """Start a thread that ends this process when the rank dies or sends it SIGTERM."""

    def watch() -> None:
        while _lives(rank_pid) and _wait_for_sigterm() != rank_pid:
            pass
        os._exit(0)

    threading.Thread(target=watch, name="lockstep-worker", daemon=True).start()


def _lives(rank_pid: int) -> bool:
    if os.getppid() == rank_pid:
        return True
    try:  # a fork server's child is the rank's grandchild
        return psutil.Process(rank_pid).status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, OSError) as error:  # a worker that has run out of descriptors cannot tell
        return not isinstance(error, psutil.NoSuchProcess)


def _wait_for_sigterm() -> int | None:
    """Wait a moment for SIGTERM, and return the id of the process that sent it, if any did."""
    if not CAN_IGNORE_SIGTERM or signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, []):
        time.sleep(_POLL_S)
    elif received := signal.sigtimedwait([signal.SIGTERM], _POLL_S):
        return received.si_pid
    return None
