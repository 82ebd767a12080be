"""Clean interpreters that run functions for the caller, each time on a new copy of one object."""

import os
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from lightning_lockstep import errors
from lightning_lockstep.comm import objects
from lightning_lockstep.job import deadlines, processes
from lightning_lockstep.launch import fresh
from lightning_lockstep.launch.fresh import payload
from lightning_lockstep.launch.fresh.process import RankProcess

S = TypeVar("S")
T = TypeVar("T")

_POLL_S = 0.1
_FRAMES_SHOWN = 20


class Pool(Generic[S]):
    """The processes start when they are first needed. What they print is kept from the caller's screen."""

    def __init__(self, descriptors: list[int], folder: Path) -> None:
        self._descriptors, self._folder = descriptors, folder
        self._processes: list[RankProcess] = []
        self._connections: list[Connection] = []

    def run(self, functions: Sequence[Callable[[S], T]]) -> list[T]:
        """Call each function in a process of its own, all at once. If one fails, all end and this raises."""
        try:
            self._grow(len(functions))
            for index, function in enumerate(functions):
                connection = self._connections[index]
                with suppress(OSError):  # it has died, which `_collect` reports
                    connection.send_bytes(objects.pack((function, len(self._descriptors))))
                    for descriptor in self._descriptors:
                        send_handle(connection, descriptor, self._processes[index].pid)
            return self._collect(len(functions))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        processes.end_children(self._processes, 0)
        for connection in self._connections:
            connection.close()
        self._processes, self._connections = [], []

    def _grow(self, size: int) -> None:
        with ExitStack() as stack:
            listeners = {}
            for index in range(len(self._processes), size):
                address = self._folder / f"socket_{index}"
                listeners[index] = stack.enter_context(socket.create_server(str(address), family=socket.AF_UNIX))
                stack.callback(address.unlink)
                work = partial(_serve, address, self._log(index))
                self._processes += fresh.start_ranks(
                    work, [{}], threads=torch.get_num_threads(), roots={}, log_dir=None
                )
            for index, listener in listeners.items():
                while not wait([listener], _POLL_S):
                    if self._processes[index].poll() is not None:
                        raise self._death(index)
                accepted = listener.accept()[0]
                accepted.setblocking(True)  # whatever the caller's `socket.setdefaulttimeout` says
                self._connections.append(Connection(accepted.detach()))

    def _collect(self, count: int) -> list[Any]:
        results: dict[int, Any] = {}
        secondhand_error: Exception | None = None
        deadline = float("inf")
        while len(results) < count and time.monotonic() < deadline:
            waiting = {self._connections[index]: index for index in range(count) if index not in results}
            ready = wait(list(waiting), _POLL_S)
            for connection, index in waiting.items():
                # A loader's workers hold a dead process's connection open, so its end is no sure sign.
                if connection not in ready and self._processes[index].poll() is None:
                    continue
                try:
                    if not connection.poll():
                        raise EOFError
                    results[index], error = objects.unpack(connection.recv_bytes())
                except (EOFError, OSError):
                    raise self._death(index) from None
                if isinstance(error, errors.RankFailedError):  # wait a little for the failed rank's own error
                    secondhand_error, deadline = error, min(deadline, time.monotonic() + deadlines.CAUSE_S)
                elif error is not None:
                    raise error
        if secondhand_error is not None:
            raise secondhand_error
        return [results[index] for index in range(count)]

    def _log(self, index: int) -> Path:
        return self._folder / f"process_{index}.log"

    def _death(self, index: int) -> errors.RankFailedError:
        process, log = self._processes[index], self._log(index)
        processes.end_children([process], 1)
        output = log.read_text(errors="replace")[-2000:] if log.exists() else ""
        return errors.RankFailedError(f"Process {index} ended with code {process.poll()}. It printed:\n{output}")


@contextmanager
def pool_for(subject: S, roots: dict[str, object], folder: Path) -> Iterator[Pool[S]]:
    """Each copy of `subject` comes with the caller's present settings and random state. `folder` must be private."""
    fresh.warm_up()
    with payload.pack(partial(_itself, subject), roots, None) as descriptors:
        pool = Pool[S](descriptors, folder)
        try:
            yield pool
        finally:
            pool.close()
            fresh.replenish()


def _itself(subject: S) -> S:
    return subject


def _serve(address: Path, log: Path) -> None:
    with open(log, "w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    client = socket.socket(socket.AF_UNIX)
    client.connect(str(address))
    with Connection(client.detach()) as connection, suppress(EOFError):
        while True:
            function, count = objects.unpack(connection.recv_bytes())
            descriptors = [recv_handle(connection) for _ in range(count)]
            try:
                answer = objects.pack((function(payload.unpack(descriptors, None)()), None))
            except Exception as error:
                answer = objects.pack((None, _portable(error)))
            connection.send_bytes(answer)


def _portable(error: Exception) -> Exception:
    """Keep the class of our own errors. Any other may not survive pickling, so it travels as its traceback."""
    if type(error).__module__ == errors.__name__:
        return type(error)(str(error))
    summary = traceback.format_exception_only(error)[0].strip()
    trace = "".join(traceback.format_exception(error, limit=-_FRAMES_SHOWN))
    return errors.LockstepError(f"{summary}\n\nIt was raised in a copy:\n{trace}")
