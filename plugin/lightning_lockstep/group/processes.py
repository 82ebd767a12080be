"""Ending processes: the ranks that this one started, its DataLoader workers, and itself."""

import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing import context, resource_tracker
from multiprocessing.process import BaseProcess
from typing import NoReturn, Protocol

import psutil

_WORKER_NAME = re.compile(r"(Fork|Spawn|ForkServer)?Process-")
_WORKER_POLL_S = 0.25


class Child(Protocol):
    """The part of `subprocess.Popen` that we use."""

    @property
    def pid(self) -> int: ...

    def poll(self) -> int | None: ...


def wait_for(children: Iterable[Child], timeout_s: float) -> bool:
    children, deadline = list(children), time.monotonic() + timeout_s
    while any(child.poll() is None for child in children):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def end_children(children: Iterable[Child], grace_s: float) -> None:
    """Let the children exit by themselves for `grace_s`, then kill them and whatever they started."""
    children = list(children)
    try:
        wait_for(children, grace_s)
    finally:
        for child in children:
            if child.poll() is None:
                with suppress(psutil.Error):
                    process = psutil.Process(child.pid)
                    _kill([process, *process.children(recursive=True)])
        wait_for(children, 5)


def exit_now(code: int, last_words: str = "") -> NoReturn:
    """End this process and its descendants, from any thread and whatever the main thread is doing."""
    # The resource tracker removes named semaphores and segments once we are gone, and then exits.
    _kill(process for process in psutil.Process().children(recursive=True) if not _is_resource_tracker(process))
    # A blocked main thread may hold the streams' locks.
    flusher = threading.Thread(target=_flush, daemon=True)
    with suppress(RuntimeError):
        flusher.start()
        flusher.join(0.5)
    if last_words:
        with suppress(OSError):
            os.write(2, f"\n{last_words}\n".encode(errors="replace"))
    os._exit(code)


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


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in list(processes):
        with suppress(psutil.Error):
            process.kill()


def _is_resource_tracker(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any("resource_tracker" in word or "torch_shm_manager" in word for word in process.cmdline())
    return False


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


_forking_pid = 0


def _note_forking_pid() -> None:
    """The parent may be dead by the time that the child could ask for it."""
    global _forking_pid
    _forking_pid = os.getpid()


os.register_at_fork(before=_note_forking_pid)
