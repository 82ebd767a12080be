"""Run a function on several ranks, each forked from a server that has already paid for the imports.

The ranks look to Lockstep as if a cluster launcher had started them. Every test gets new processes, so a fault in one
cannot spoil the next.
"""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["lightning_lockstep", "tests.preload"])
_reservations = deque()


@dataclass
class Outcome:
    """How one rank ended. `error` is a formatted traceback, and `output` is all that the rank printed."""

    exit_code: int
    value: object
    error: str | None
    output: str


def free_port():
    """A port on which nobody listens, and which the kernel gives to no other test in the meantime.

    On Linux a server can listen on a port that another socket has only bound, if both have set SO_REUSEADDR.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    port = reservation.getsockname()[1]
    _reservations.append(reservation)
    if len(_reservations) > (16 if sys.platform == "linux" else 0):
        _reservations.popleft().close()
    return port


def _reset_signals():
    """`nohup` ignores SIGHUP, and a shell's background job ignores SIGINT and SIGQUIT. A rank would inherit that."""
    for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _rank_main(work, environment, stem):
    import torch
    from lightning.pytorch.utilities import rank_zero_only

    _reset_signals()
    os.environ.update(environment)
    os.chdir(stem.parent)
    with open(stem.with_suffix(".log"), "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    multiprocessing.set_start_method("fork", force=True)  # for DataLoader workers, as in a plain script
    rank_zero_only.rank = int(environment["RANK"])
    torch.set_num_threads(1)
    torch.seed()
    try:
        result = (pickle.loads(work)(), None)
    except BaseException:
        result = (None, traceback.format_exc(limit=-12))
    stem.with_suffix(".pickle").write_bytes(cloudpickle.dumps(result))

    from lightning_lockstep.job.lifetime import close_world

    close_world()  # multiprocessing skips atexit
    sys.exit(result[1] is not None)


def try_ranks(function, size=2, *, timeout_s=120, env=None):
    """Call `function()` on `size` ranks and return each one's Outcome. A hang fails the test."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size), **(env or {})}
    work = cloudpickle.dumps(function)
    with tempfile.TemporaryDirectory() as folder:
        stems = [Path(folder, f"rank{rank}") for rank in range(size)]
        processes = [
            _context.Process(target=_rank_main, args=(work, {**shared, "RANK": str(r), "LOCAL_RANK": str(r)}, stem))
            for r, stem in enumerate(stems)
        ]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + timeout_s
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            hung = [rank for rank, process in enumerate(processes) if process.is_alive()]
        finally:
            for process in processes:
                if process.pid:
                    process.kill()
                    process.join()
        outcomes = []
        for process, stem in zip(processes, stems, strict=True):
            result = stem.with_suffix(".pickle")
            value, error = pickle.loads(result.read_bytes()) if result.exists() else (None, None)
            outcomes.append(Outcome(process.exitcode, value, error, stem.with_suffix(".log").read_text()))
    assert not hung, f"ranks {hung} hung\n{_describe(outcomes)}"
    return outcomes


def run_ranks(function, size=2, **options):
    """Call `function()` on `size` ranks, which must all succeed, and return their values."""
    outcomes = try_ranks(function, size, **options)
    assert all(outcome.exit_code == 0 for outcome in outcomes), _describe(outcomes)
    return [outcome.value for outcome in outcomes]


def _describe(outcomes):
    return "\n".join(
        f"--- rank {rank}, exit {outcome.exit_code}\n{outcome.output[-1500:]}\n{outcome.error or ''}"
        for rank, outcome in enumerate(outcomes)
    )
