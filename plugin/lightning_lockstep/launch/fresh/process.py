"""A running rank as its caller sees it: part of `subprocess.Popen`'s interface, and its output passed on."""

import codecs
import contextlib
import contextvars
import os
import signal
import subprocess
import sys
import threading
from multiprocessing.connection import Connection, wait
from typing import BinaryIO


class Relay:
    """Copies a pipe to `sys.stdout` or `sys.stderr`. In a notebook those lead to the cell, and descriptors do not."""

    def __init__(self, pipe: int, stream: str, log: BinaryIO | None) -> None:
        os.set_blocking(pipe, False)
        self.pipe = pipe
        self._stream = stream
        self._log = log
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def pass_on(self) -> int | None:
        """Returns the bytes copied: 0 at the pipe's end, None if it is empty for now."""
        try:
            data = os.read(self.pipe, 1 << 16)
        except BlockingIOError:
            return None
        # A closed stream or a full disk must not stop us from draining the pipe, or the rank would block on it.
        if self._log is not None:
            with contextlib.suppress(OSError):
                self._log.write(data)
        stream = getattr(sys, self._stream)
        if stream is not None and (text := self._decoder.decode(data)):
            with contextlib.suppress(OSError, ValueError):
                stream.write(text)
                stream.flush()
        return len(data)


class RankProcess:
    """A rank that the warm interpreter forked. All that it printed has been passed on when `returncode` is set."""

    def __init__(self, pid: int, connection: Connection, relays: list[Relay], owned: contextlib.ExitStack) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self._ended = threading.Event()
        # A notebook's kernel tells by context variables which cell the output belongs to, so the thread gets a copy.
        threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._follow, connection, relays, owned),
            name=f"lockstep-output-{pid}",
            daemon=True,
        ).start()

    def poll(self) -> int | None:
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        if not self._ended.wait(timeout):
            raise subprocess.TimeoutExpired(f"rank process {self.pid}", timeout or 0)
        assert self.returncode is not None
        return self.returncode

    def kill(self) -> None:
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def _follow(self, connection: Connection, relays: list[Relay], owned: contextlib.ExitStack) -> None:
        """Pass output on until the exit code arrives. The pipes may stay open for longer, in a resource tracker."""
        code = -signal.SIGKILL
        try:
            with owned:
                pipes = {relay.pipe: relay for relay in relays}
                while connection not in (ready := wait([connection, *pipes])):
                    for pipe in pipes.keys() & ready:
                        if pipes[pipe].pass_on() == 0:
                            del pipes[pipe]
                try:
                    code = connection.recv()
                except (EOFError, OSError):  # the interpreter was killed, and only Linux then ends its children
                    self.kill()
                for relay in relays:
                    while relay.pass_on():
                        pass
        finally:
            self.returncode = code
            self._ended.set()
