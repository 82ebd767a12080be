"""Ending processes: the ranks that this one started, and itself."""

import os
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NoReturn, Protocol

import psutil

from lightning_lockstep.job import deadlines
from lightning_lockstep.job.backstop import kill_descendants


class Child(Protocol):
    """The part of `subprocess.Popen` that we use."""

    @property
    def pid(self) -> int: ...

    def poll(self) -> int | None: ...


def wait_for(children: Iterable[Child], timeout_s: float) -> bool:
    """Returns whether all the children have ended in time."""
    children = list(children)
    deadline = time.monotonic() + timeout_s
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
                    kill_descendants(psutil.Process(child.pid), and_itself=True)
        wait_for(children, deadlines.KILL_S)


def exit_now(code: int, message: str = "") -> NoReturn:
    """End this process and its descendants, from any thread and whatever the main thread is doing."""
    kill_descendants(psutil.Process(), and_itself=False)
    # A blocked main thread may hold the streams' locks.
    flusher = threading.Thread(target=_flush, daemon=True)
    with suppress(RuntimeError):
        flusher.start()
        flusher.join(deadlines.FLUSH_S)
    if message:
        with suppress(OSError):
            os.write(2, f"\n{message}\n".encode(errors="replace"))
    os._exit(code)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
