"""A running rank as its caller sees it: part of `subprocess.Popen`'s interface, and its output passed on."""

import codecs
import contextlib
import contextvars
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import BinaryIO

from lightning_lockstep.launch.fresh.interpreter import receive_number


class RankProcess:
    """A rank that the clean interpreter forked. All that it printed has been passed on when `returncode` is set."""

    def __init__(
        self,
        pid: int,
        connection: socket.socket,
        pipes: Sequence[int],
        log: BinaryIO | None,
        owned: contextlib.ExitStack,
    ) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self._ended = threading.Event()
        # A kernel tells by the context which cell the output belongs to.
        threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._follow, connection, pipes, log, owned),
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

    def _follow(
        self, connection: socket.socket, pipes: Sequence[int], log: BinaryIO | None, owned: contextlib.ExitStack
    ) -> None:
        code = None
        try:
            with owned, selectors.DefaultSelector() as selector:
                relays = [_Relay(pipe, name, log) for pipe, name in zip(pipes, ("stdout", "stderr"), strict=True)]
                for relay in relays:
                    selector.register(relay.pipe, selectors.EVENT_READ, relay)
                selector.register(connection, selectors.EVENT_READ)
                while all(ready := [key.data for key, _ in selector.select()]):
                    for relay in ready:
                        if relay.pass_on() == 0:
                            selector.unregister(relay.pipe)
                code = receive_number(connection)
                if code is None:  # the interpreter was killed, and only Linux then ends its children
                    self.kill()
                for relay in relays:
                    while relay.pass_on():
                        pass
        finally:
            self.returncode = -signal.SIGKILL if code is None else code
            self._ended.set()


class _Relay:
    """Copies a pipe to the caller's stream of that name, which in a kernel is the cell and not a descriptor."""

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
