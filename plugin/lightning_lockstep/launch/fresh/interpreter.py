"""The warm interpreter: imports torch and Lightning, then forks a rank whenever its parent asks.

It is run by path and imports nothing else ahead of time, not even this package, so no rank sees an old copy of an
edited module. It starts no thread and computes nothing, which is what makes forking it safe.

A private instance of `multiprocessing.forkserver.ForkServer` cannot take its place. Tried on Python 3.11.2, it:

- preloaded from the working folder, where another user may have put a `torch.py`, and not from the caller's `sys.path`;
- started a resource tracker that outlived it, so `LOCKSTEP_WARM=0` would leave a process behind;
- could not make its socket under a TMPDIR of over 75 characters, and left the socket there when the caller was killed;
- fixed the caller's start method, after which `multiprocessing.set_start_method` raises.

All of that happens in `ensure_running`, which takes no arguments. This server is reached through a socket pair only.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import pickle
import signal
import socket
import sys
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

CHECK = b"c"
FORK = b"f"
STOP = signal.SIGHUP  # SIGTERM is what a scheduler sends to every process of a job
MAX_DESCRIPTORS = 250  # the kernel passes at most 253 in a message

_PR_SET_PDEATHSIG = 1
_PARENT_POLL_S = 0.25
# torch imports `_dynamo` when the first optimizer is made, which takes seconds.
_PRELOADED = ("torch", "torch._dynamo", "lightning.pytorch")


def _reply(connection: Connection, answer: int) -> None:
    with contextlib.suppress(OSError):  # the caller was interrupted and has hung up
        connection.send(answer)


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _kill_group(pid: int) -> None:
    """Kill a process group except its resource trackers, which remove leftover semaphores and shared memory."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, 0 if sys.platform == "linux" else signal.SIGKILL)
        killed: set[int] = set()
        while sys.platform == "linux" and (found := set(_group_but_trackers(pid)) - killed):
            killed |= found
            for member in found:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(member, signal.SIGKILL)


def _group_but_trackers(group: int) -> Iterator[int]:
    """`job/backstop.py` spares the same processes. Both files run without the package, so they cannot share this."""
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if os.getpgid(pid) == group:
                command = Path(f"/proc/{pid}/cmdline").read_bytes()
                if b"multiprocessing.resource_tracker" not in command and b"torch_shm_manager" not in command:
                    yield pid


class _ForkServer:
    def __init__(self, control: socket.socket, parent: int) -> None:
        self.control: socket.socket | None = control
        self.parent = parent
        self.connections: dict[int, Connection] = {}  # By a rank's process id. Each takes that rank's exit code back.
        self.file_stamps: dict[str, tuple[int, int] | None] = {}  # each imported file's time and size

    def preload(self) -> None:
        # A timer watches the parent, because PR_SET_PDEATHSIG would fire as soon as the parent's *thread* ends.
        signal.signal(signal.SIGALRM, self.check_parent)
        signal.signal(STOP, self.exit)
        signal.signal(signal.SIGTERM, self.exit_if_idle)
        signal.setitimer(signal.ITIMER_REAL, _PARENT_POLL_S, _PARENT_POLL_S)
        gc.disable()
        for name in _PRELOADED:
            importlib.import_module(name)
        with contextlib.suppress(Exception):  # as in the package's `__init__`, which each rank runs
            importlib.import_module("pytorch_lightning")
        gc.freeze()  # a rank's collector would otherwise copy every page that it shares with us
        gc.enable()
        signal.setitimer(signal.ITIMER_REAL, 0)
        files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        self.file_stamps = {file: _stamp(file) for file in files if isinstance(file, str) and os.path.isabs(file)}

    def check_parent(self, *_: Any) -> None:
        if os.getppid() != self.parent:
            self.exit()

    def exit_if_idle(self, *_: Any) -> None:
        """Ignore SIGTERM while ranks run. They would die with this process, before they had saved their checkpoint."""
        if not self.connections:
            self.exit()

    def exit(self, *_: Any) -> None:
        for pid in self.connections:
            _kill_group(pid)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
        os._exit(0)

    def serve(self) -> list[int]:
        """Answer until told to end. Returns only in a forked rank, with the descriptors that were sent for it."""
        wake, waker = socket.socketpair()
        waker.setblocking(False)
        signal.set_wakeup_fd(waker.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while self.control is not None or self.connections:
            ready = wait([wake, *self.connections.values(), *filter(None, [self.control])], _PARENT_POLL_S)
            self.check_parent()
            if wake in ready:
                wake.recv(4096)
            for pid, connection in list(self.connections.items()):
                self.reap(pid, abandoned=connection in ready)  # the caller never writes, so it has hung up
            if self.control in ready and (descriptors := self.answer()) is not None:
                signal.set_wakeup_fd(-1)
                for number in (signal.SIGCHLD, signal.SIGALRM, signal.SIGTERM, STOP):
                    signal.signal(number, signal.SIG_DFL)
                for inherited in (wake, waker, self.control):
                    inherited.close()
                for connection in self.connections.values():
                    connection.close()
                return descriptors
        os._exit(0)

    def reap(self, pid: int, abandoned: bool) -> None:
        """If the rank has ended, send its exit code. One that the caller has abandoned is killed first."""
        if abandoned:
            _kill_group(pid)
        ended, status = os.waitpid(pid, 0 if abandoned else os.WNOHANG)
        if ended:
            _kill_group(pid)  # its DataLoader workers
            with self.connections.pop(pid) as connection:
                _reply(connection, os.waitstatus_to_exitcode(status))

    def answer(self) -> list[int] | None:
        """Answer one question. In a rank that this has forked, it returns the rank's descriptors, and else None."""
        assert self.control is not None
        question, descriptors, _, _ = socket.recv_fds(self.control, 1, MAX_DESCRIPTORS)
        if not question:
            self.control = None
            return None
        connection = Connection(descriptors.pop(0))
        if question == CHECK:
            with connection:
                _reply(connection, all(_stamp(file) == stamp for file, stamp in self.file_stamps.items()))
            return None
        server = os.getpid()
        # Python warns of a fork beside other threads. Those are OpenBLAS's idle ones, which it stops before a fork.
        with warnings.catch_warnings(action="ignore"):
            pid = os.fork()
        if pid == 0:
            connection.close()
            os.setpgid(0, 0)
            if sys.platform == "linux":
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
            if os.getppid() != server:
                os._exit(1)
            return descriptors
        with contextlib.suppress(OSError):  # both sides set it, so that it is there before either goes on
            os.setpgid(pid, pid)
        self.connections[pid] = connection
        for descriptor in descriptors:
            os.close(descriptor)
        _reply(connection, pid)
        return None


def _become_rank(request_file: int, stdout: int, stderr: int, *descriptors: int) -> None:
    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    with open(request_file, "rb") as file:
        request = pickle.load(file)
    os.environ.clear()
    os.environ.update(request["environment"])
    os.chdir(request["cwd"])
    sys.path[:] = request["path"]
    sys.argv[:] = request["argv"]
    sys.path_importer_cache.clear()
    importlib.invalidate_caches()

    from lightning_lockstep.launch.fresh.rank import run

    run(request, list(descriptors))


if __name__ == "__main__":
    _server = _ForkServer(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
    sys.path[:] = sys.argv[3:]
    _server.preload()
    _become_rank(*_server.serve())
