"""A fresh rank's life, from the fork to its exit."""

import atexit
import contextlib
import logging
import os
import signal
import sys
import threading
import time
import traceback
from typing import Any, NoReturn

import torch
from lightning.pytorch.utilities import rank_zero_only

from lightning_lockstep.job import deadlines
from lightning_lockstep.launch.fresh.payload import unpack


def run(request: dict[str, Any], descriptors: list[int]) -> NoReturn:
    """Take on the caller's state, do the work and exit."""
    code = 1
    try:
        _prepare(request)
        count = request["payload_files"]
        work = unpack(descriptors[:count], request["log"])
        for descriptor in descriptors[:count]:
            os.close(descriptor)
        work(*descriptors[count:])
        code = 0
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            code = stop.code or 0
        else:
            print(stop.code, file=sys.stderr)
    except BaseException:
        print(f"[rank {_rank()}] {traceback.format_exc()}", end="", file=sys.stderr)
    finally:
        _exit(code)


def _rank() -> int:
    return int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0)))


def _prepare(request: dict[str, Any]) -> None:
    # Output is written in whole lines, so that two ranks' prints do not mix.
    sys.stdout, sys.stderr = (
        open(descriptor, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        for descriptor in (1, 2)
    )
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Lightning read the rank when it was imported, before this process had one.
    rank_zero_only.rank = _rank()  # type: ignore[attr-defined]
    if request["cores"]:
        os.sched_setaffinity(0, request["cores"])
    torch.set_num_threads(request["threads"])


def _exit(code: int) -> NoReturn:
    """Python's own exit without the teardown of modules, which takes a second with torch loaded."""
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(deadlines.FRESH_EXIT_S)
        deadline = time.monotonic() + (deadlines.THREADS_S if code == 0 else 0)
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
        atexit._run_exitfuncs()
        logging.shutdown()
        for stream in filter(None, (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
    finally:
        os._exit(code)
