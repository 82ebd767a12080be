"""One thread for each device, which runs its replica under the caller's thread-local torch settings."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch

from lightning_lockstep.devices import thread_settings

_thread = threading.local()


@dataclass
class Request:
    """A call that a replica wants made on the caller's thread, once for all replicas that ask."""

    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    reply: Future = field(default_factory=Future)


@dataclass
class ThreadResult:
    value: Any = None
    error: BaseException | None = None


Serve = Callable[[dict[int, Request]], Sequence[Any]]


def call_on_root(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wait for the other replicas to get here or finish, and have `function` called once with the whole batch."""
    if getattr(_thread, "send_request", None) is None:
        return None  # activation checkpointing is repeating a replica's work during backward
    request = Request(function, args, kwargs)
    _thread.send_request(request)
    return request.reply.result()


class DeviceThreads:
    """The threads are long-lived, since a new thread would also have to start a new OpenMP team at every call.

    A `ThreadPoolExecutor` would refuse work once the main thread has ended, and a stuck replica would block exit.
    """

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self._inboxes: list[SimpleQueue] = [SimpleQueue() for _ in devices]
        cores = torch.get_num_threads()
        started = threading.Semaphore(0)
        self._threads = []
        for index, inbox in enumerate(self._inboxes):
            share = max(1, cores // len(devices) + (index < cores % len(devices)))
            thread = threading.Thread(
                target=_work, args=(inbox, share, started), name=f"lockstep-replica-{index}", daemon=True
            )
            thread.start()
            started.acquire()
            self._threads.append(thread)
        torch.set_num_threads(cores)  # setting a thread's count also set the default for threads yet to start

    def run(self, jobs: Sequence[Callable[[], Any]], serve: Serve) -> list[ThreadResult]:
        """Run `jobs[i]` on thread i and wait for all. `serve` answers the requests that name one function."""
        to_caller: SimpleQueue = SimpleQueue()
        results: dict[int, ThreadResult] = {}
        waiting: dict[int, Request] = {}

        def receive() -> None:
            index, message = to_caller.get()
            if isinstance(message, Request):
                waiting[index] = message
            else:
                results[index] = message

        for index, job in enumerate(jobs):
            self._inboxes[index].put((job, _callers_modes(self._devices[index]), index, to_caller))
        try:
            while len(results) < len(jobs):
                receive()
                if waiting and len(waiting) + len(results) == len(jobs):
                    if any(result.error is not None for result in results.values()):
                        _cancel(waiting)
                    else:
                        _answer(waiting, serve)
        except BaseException:
            # Nothing may still run once the caller unwinds, and no replica may wait for an answer for ever.
            while len(results) < len(jobs):
                _cancel(waiting)
                receive()
            raise
        return [results[index] for index in range(len(jobs))]

    def close(self) -> None:
        for inbox in self._inboxes:
            inbox.put(None)
        for thread in self._threads:
            thread.join(timeout=1)  # only a replica that outlasted a second Ctrl-C is still at work


def _answer(waiting: dict[int, Request], serve: Serve) -> None:
    """Serve the first replica that waits, and with it those that ask for the same function."""
    function = waiting[min(waiting)].function
    group = {index: waiting[index] for index in sorted(waiting) if waiting[index].function == function}
    for index, reply in zip(group, serve(group), strict=True):
        waiting.pop(index).reply.set_result(reply)


def _cancel(waiting: dict[int, Request]) -> None:
    while waiting:
        waiting.popitem()[1].reply.cancel()


def first_failure(results: Sequence[ThreadResult]) -> int | None:
    """The first replica that failed by itself, and not because another one had."""
    failed = [index for index, result in enumerate(results) if result.error is not None]
    return min(failed, key=lambda index: isinstance(results[index].error, CancelledError), default=None)


def _work(inbox: SimpleQueue, cores: int, started: threading.Semaphore) -> None:
    torch.get_num_threads()  # torch sets up a thread at its first such call, which would undo the next line
    torch.set_num_threads(cores)
    started.release()
    while _do_next(inbox):
        pass


def _do_next(inbox: SimpleQueue) -> bool:
    task = inbox.get()
    if task is None:
        return False
    job, modes, index, to_caller = task
    _thread.send_request = lambda request: to_caller.put((index, request))
    # The result is in a list so that it can be handed over without leaving a reference on this thread.
    result = [ThreadResult()]
    try:
        with ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode())
            result[0].value = job()
    except BaseException as error:
        result[0].error = error
    _thread.send_request = None
    del task, job  # when tensors are freed must not depend on when this thread next runs
    to_caller.put((index, result.pop()))
    return True


def _callers_modes(device: torch.device) -> list[Callable[[], AbstractContextManager]]:
    """The calling thread's thread-local torch settings, as contexts for the device's thread to enter in order."""
    modes: list[Callable[[], AbstractContextManager]] = [
        partial(torch.inference_mode, torch.is_inference_mode_enabled()),
        partial(torch.set_grad_enabled, torch.is_grad_enabled()),
    ]
    cache = torch.is_autocast_cache_enabled()
    for kind in filter(torch.is_autocast_enabled, {"cpu", device.type}):
        modes.append(partial(torch.autocast, kind, torch.get_autocast_dtype(kind), cache_enabled=cache))
    return modes + thread_settings(device)
