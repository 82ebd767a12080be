"""The caller's handle on the warm interpreter that forks ranks. Its other end is `interpreter.py`."""

import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any

from lightning_lockstep.errors import LockstepError
from lightning_lockstep.launch.fresh import interpreter
from lightning_lockstep.launch.fresh.memory import anonymous_file
from lightning_lockstep.launch.fresh.process import RankProcess, Relay

# Read once, when Python or a native library loads, so setting them in a forked rank would be too late.
_READ_AT_IMPORT = (
    *("PYTHON", "LD_", "DYLD_", "MALLOC_", "OMP_", "GOMP_", "KMP_AFFINITY", "MKL_", "OPENBLAS_"),
    *("TORCH", "PYTORCH_", "ATEN_", "DNNL_", "ONEDNN_"),
)
# Set by torch, Lightning or torchrun in the course of a run, and read when needed.
_READ_LATER = ("TORCHINDUCTOR_CACHE_DIR", "TORCH_NCCL_", "TORCHELASTIC_")


def _import_settings() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_READ_AT_IMPORT) and not name.startswith(_READ_LATER)
    }


class WarmInterpreter:
    """An interpreter that has imported torch and Lightning, never computes, and forks a child for each rank."""

    def __init__(self) -> None:
        self._settings = _import_settings()
        self._control, theirs = socket.socketpair()
        self._control.settimeout(None)  # whatever the caller's `socket.setdefaulttimeout` says
        self._output = anonymous_file()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", interpreter.__file__, str(theirs.fileno()), str(os.getpid()), *sys.path],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                start_new_session=True,  # Ctrl-C is for the caller, which then ends its ranks
            )

    def is_usable(self) -> bool:
        """Whether it is alive, and was started with the variables that a new one would get."""
        return self._process.poll() is None and self._settings == _import_settings()

    def is_up_to_date(self) -> bool:
        """Wait for its imports, and tell whether their files are still as they were."""
        with self._ask(interpreter.CHECK, []) as connection:
            return bool(self._answer(connection))

    def fork(self, request: dict[str, Any], descriptors: list[int]) -> RankProcess:
        """Start one rank."""
        with ExitStack() as theirs, ExitStack() as ours:
            request_file = theirs.enter_context(anonymous_file())
            pickle.dump(request, request_file)
            request_file.flush()
            request_file.seek(0)
            log_file = None
            if log := request["log"]:
                log.parent.mkdir(parents=True, exist_ok=True)
                log_file = ours.enter_context(open(log, "ab", buffering=0))
            relays = []
            writers = []
            for stream in ("stdout", "stderr"):
                reader, writer = os.pipe()
                ours.callback(os.close, reader)
                theirs.callback(os.close, writer)
                relays.append(Relay(reader, stream, log_file))
                writers.append(writer)
            sent = [request_file.fileno(), *writers, *descriptors]
            connection = ours.enter_context(self._ask(interpreter.FORK, sent))
            return RankProcess(self._answer(connection), connection, relays, ours.pop_all())

    def retire(self) -> None:
        """Have it exit as soon as its last rank has."""
        self._control.shutdown(socket.SHUT_RDWR)
        self.disown()
        threading.Thread(target=self._process.wait, name="lockstep-reaper", daemon=True).start()

    def stop(self) -> None:
        """End it now, with its ranks."""
        self.disown()
        self._process.send_signal(interpreter.STOP)
        self._process.wait()

    def disown(self) -> None:
        """Close this process's descriptors for it, and leave it running."""
        self._control.close()
        self._output.close()

    def _ask(self, question: bytes, descriptors: list[int]) -> Connection:
        """Each question has a connection of its own, so an interrupted one leaves no answer behind for the next."""
        connection, theirs = multiprocessing.Pipe()
        with theirs:
            try:
                socket.send_fds(self._control, [question], [theirs.fileno(), *descriptors])
            except OSError as error:
                connection.close()
                raise self._exit_error() from error
        return connection

    def _answer(self, connection: Connection) -> int:
        try:
            return connection.recv()
        except (EOFError, ConnectionError):
            raise self._exit_error() from None

    def _exit_error(self) -> LockstepError:
        self._process.kill()
        output = os.pread(self._output.fileno(), 1 << 20, 0).decode(errors="replace")[-4000:]
        return LockstepError(
            f"The interpreter that starts the ranks ({sys.executable}) ended with code {self._process.wait()}. "
            f"Check that it can import torch and lightning. It printed:\n{output}"
        )
