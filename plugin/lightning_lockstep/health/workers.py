"""DataLoader workers that end with their rank, and only with it.

Torch's worker looks for its parent only between batches. It also dies of the SIGTERM that a scheduler sends to every
process of a job, and so breaks the step that the rank has to finish. A guarded worker has that signal blocked, and a
thread that waits for the rank's death or for a SIGTERM from the rank itself.
"""

import functools
import io
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing import context, forkserver, popen_forkserver, reduction, resource_tracker, spawn, util
from multiprocessing.process import BaseProcess

import psutil

CAN_IGNORE_SIGTERM = hasattr(signal, "sigtimedwait")  # macOS lacks it

_WORKER_NAME = re.compile(r"(Fork|Spawn|ForkServer)?Process-")  # multiprocessing names a process after its class
_POLL_S = 0.25

_forking_pid = 0


def loader_workers() -> set[BaseProcess]:
    return {child for child in multiprocessing.active_children() if child.daemon and _WORKER_NAME.match(child.name)}


def guard_forked_worker() -> None:
    """Call it in every new fork of a rank. Those that are no DataLoader workers are left alone."""
    frame = sys._getframe()
    while frame.f_back and not frame.f_code.co_qualname.endswith("MultiProcessingDataLoaderIter.__init__"):
        frame = frame.f_back
    if frame.f_back and CAN_IGNORE_SIGTERM:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        _follow(_forking_pid)


def follow_rank(rank_pid: int, worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """A `worker_init_fn` for workers that cannot ignore SIGTERM, so that they at least end with the rank."""
    _follow(rank_pid)
    if worker_init_fn is not None:
        worker_init_fn(worker_id)


class _Guarded(BaseProcess):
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
        _follow(self._rank_pid)
        super().run()


class SpawnProcess(_Guarded, context.SpawnProcess):
    pass


class _OwnServerPopen(popen_forkserver.Popen):
    """The base class, with a fork server for workers alone.

    A worker counts as dead once its server is, so the server must have SIGTERM blocked too. All its children inherit
    that, and the user's other processes could then not be terminated.
    """

    _fds: list[int]

    def _launch(self, process_obj: BaseProcess) -> None:
        message = io.BytesIO()
        context.set_spawning_popen(self)
        try:
            reduction.dump(spawn.get_preparation_data(process_obj.name), message)
            reduction.dump(process_obj, message)
        finally:
            context.set_spawning_popen(None)
        self.sentinel, writer = _own_server(os.getpid()).connect_to_new_process(self._fds)
        # The worker's `parent_process()` counts as alive for as long as the copy is open.
        self.finalizer = util.Finalize(self, util.close_fds, (os.dup(writer), self.sentinel))  # type: ignore[attr-defined]
        with open(writer, "wb") as pipe:
            pipe.write(message.getbuffer())
        self.pid = forkserver.read_signed(self.sentinel)


@functools.cache
def _own_server(owner_pid: int) -> forkserver.ForkServer:
    """One for each process, since a fork cannot use its parent's. It ends with its owner, as Python's own does."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload(forkserver._forkserver._preload_modules)  # type: ignore[attr-defined]
    return server


class ForkServerProcess(_Guarded, context.ForkServerProcess):
    _Popen = _OwnServerPopen


class _SpawnContext(context.SpawnContext):
    Process = SpawnProcess


class _ForkServerContext(context.ForkServerContext):
    Process = ForkServerProcess


# By start method. They need `CAN_IGNORE_SIGTERM`.
GUARDED_CONTEXTS = {"spawn": _SpawnContext(), "forkserver": _ForkServerContext()}


def _follow(rank_pid: int) -> None:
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
    """Its sender, if one comes soon."""
    if not CAN_IGNORE_SIGTERM or signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, []):
        time.sleep(_POLL_S)
    elif received := signal.sigtimedwait([signal.SIGTERM], _POLL_S):
        return received.si_pid
    return None


def _note_forking_pid() -> None:
    """The parent may be dead by the time that the child could ask for it."""
    global _forking_pid
    _forking_pid = os.getpid()


os.register_at_fork(before=_note_forking_pid)
