"""Clean interpreters that run functions for the caller. Each call gets a new copy of one object, the *subject*."""

import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import IO, Any, Generic, TypeVar

import torch

from lightning_lockstep import errors
from lightning_lockstep.comm import objects
from lightning_lockstep.job import deadlines, processes
from lightning_lockstep.launch import fresh
from lightning_lockstep.launch.fresh import payload
from lightning_lockstep.launch.fresh.memory import anonymous_file
from lightning_lockstep.launch.fresh.process import RankProcess

S = TypeVar("S")
T = TypeVar("T")

_POLL_S = 0.1
_FRAMES_SHOWN = 20


class Pool(Generic[S]):
    """The processes start when they are first needed. What they print is kept from the caller's screen."""

    def __init__(self, subject_files: list[int]) -> None:
        self._subject_files = subject_files
        self._processes: list[RankProcess] = []
        self._connections: list[Connection] = []
        self._logs: list[IO[bytes]] = []

    def run(self, functions: Sequence[Callable[[S], T]]) -> list[T]:
        """Call each function in a process of its own, all at once. If one fails, all end and this raises."""
        try:
            while len(self._processes) < len(functions):
                self._add_process()
            for connection, function in zip(self._connections, functions, strict=False):
                with suppress(OSError):  # it has died, which `_collect` reports
                    connection.send_bytes(objects.pack(function))
            return self._collect(len(functions))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        processes.end_children(self._processes, 0)
        for connection in self._connections:
            connection.close()
        for log in self._logs:
            log.close()
        self._processes = []
        self._connections = []
        self._logs = []

    def _add_process(self) -> None:
        ours, theirs = multiprocessing.Pipe()
        self._connections.append(ours)
        self._logs.append(anonymous_file())
        with theirs:
            self._processes += fresh.start_ranks(
                _serve,
                [{}],
                threads=torch.get_num_threads(),
                roots={},
                log_dir=None,
                descriptors=[theirs.fileno(), self._logs[-1].fileno(), *self._subject_files],
            )

    def _collect(self, count: int) -> list[Any]:
        results: dict[int, Any] = {}
        peer_error: Exception | None = None
        deadline = float("inf")
        while len(results) < count and time.monotonic() < deadline:
            waiting = {self._connections[index]: index for index in range(count) if index not in results}
            ready = wait(list(waiting), _POLL_S)
            for connection, index in waiting.items():
                # A loader's workers can hold a dead process's connection open, so the process is polled as well.
                if connection not in ready and self._processes[index].poll() is None:
                    continue
                try:
                    if not connection.poll():
                        raise EOFError
                    results[index], error = objects.unpack(connection.recv_bytes())
                except (EOFError, OSError):
                    raise self._death(index) from None
                # This error only says that another rank has failed, so wait a little for that rank's own.
                if isinstance(error, errors.RankFailedError):
                    peer_error = error
                    deadline = min(deadline, time.monotonic() + deadlines.CAUSE_S)
                elif error is not None:
                    raise error
        if peer_error is not None:
            raise peer_error
        return [results[index] for index in range(count)]

    def _death(self, index: int) -> errors.RankFailedError:
        process = self._processes[index]
        log = self._logs[index]
        processes.end_children([process], 2 * deadlines.EXIT_CODE_S)
        log.seek(0)
        output = log.read().decode(errors="replace")[-2000:]
        return errors.RankFailedError(f"Process {index} ended with code {process.poll()}. It printed:\n{output}")


@contextmanager
def pool_for(subject: S, roots: dict[str, object]) -> Iterator[Pool[S]]:
    """A pool whose copies of `subject` come with the caller's present settings and random state.

    `roots` names parts of the subject, so that an error can say where something unpicklable is.
    """
    fresh.warm_up()
    with payload.pack(partial(_itself, subject), roots, None) as descriptors:
        pool = Pool[S](descriptors)
        try:
            yield pool
        finally:
            pool.close()
            fresh.replenish()


def _itself(subject: S) -> S:
    """A payload holds a function, so the subject travels as one that returns it."""
    return subject


def _serve(socket: int, log: int, *subject_files: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    with Connection(socket) as connection, suppress(EOFError):
        while True:
            function = objects.unpack(connection.recv_bytes())
            try:
                answer = objects.pack((function(_new_copy(subject_files)), None))
            except Exception as error:
                answer = objects.pack((None, _picklable_error(error)))
            connection.send_bytes(answer)


def _new_copy(subject_files: Sequence[int]) -> Any:
    get_subject = payload.unpack(list(subject_files), None)
    return get_subject()


def _picklable_error(error: Exception) -> Exception:
    """Keep the class of our own errors. Any other may not survive pickling, so it travels as its traceback."""
    if type(error).__module__ == errors.__name__:
        return type(error)(str(error))
    summary = traceback.format_exception_only(error)[0].strip()
    trace = "".join(traceback.format_exception(error, limit=-_FRAMES_SHOWN))
    return errors.LockstepError(f"{summary}\n\nIt was raised in a copy:\n{trace}")
