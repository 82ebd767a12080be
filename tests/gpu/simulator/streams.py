"""Queues of work that run behind the host, and events in them."""

import _thread
import os
import queue
import signal
import threading
import traceback
from contextlib import contextmanager

import torch


class Stream:
    def __init__(self):
        self.is_capturing = False
        self._kernels = queue.SimpleQueue()
        start_unlisted(self._run)

    def put(self, kernel):
        self._kernels.put(kernel)

    def mark(self):
        """A flag that is set once all that is in the stream now has run."""
        reached = threading.Event()
        self.put(reached.set)
        return reached

    def wait_stream(self, other):
        self.put(other.mark().wait)

    def _run(self):
        with torch.inference_mode():
            while True:
                try:
                    self._kernels.get()()
                except Exception:
                    fault()


def fault():
    """An error in a kernel ends the process."""
    traceback.print_exc()
    os._exit(70)


def start_unlisted(function, *arguments):
    """The threads of CUDA and NCCL are not among those that `threading` knows."""
    _thread.start_new_thread(function, arguments)


def block_until(reached):
    with in_native_code():
        reached.wait()


@contextmanager
def in_native_code():
    """CUDA and NCCL wait where Python's signal handlers do not run."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
