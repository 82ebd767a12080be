"""A small process that kills the ranks which outlive the rank that started them.

A rank notices that death by itself, and prints the cause, but not while it is stopped or in native code that holds the
GIL. The kernel's parent-death signal would leave the others no time to say anything. This file is also run by path, so
it imports only the standard library.
"""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress

GRACE_S = 8.0  # A rank that is still running Python ends itself within this time.
RESCUE_GRACE_S = 30.0  # With `rescue_dir`, it first saves a checkpoint.


def start_orphan_killer(rank_pids: Iterable[int], grace_s: float = GRACE_S) -> subprocess.Popen[bytes] | None:
    """Start the process, which exits with the last rank. Returns None without the process descriptors of Linux 5.3."""
    with ExitStack() as stack:
        descriptors = []
        for pid in (os.getpid(), *rank_pids):
            try:
                descriptors.append(os.pidfd_open(pid))
            except (AttributeError, OSError):
                return None
            stack.callback(os.close, descriptors[-1])
        # A scheduler signals every process of a job. The mask is inherited, so it covers the interpreter's start too.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(grace_s), str(os.getpid()), *map(str, descriptors)],
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the ranks
        )
    threading.Thread(target=process.wait, name="lockstep-reaper", daemon=True).start()
    return process


def _watch(grace_s: float, leader_pid: int, leader: int, *ranks: int) -> None:
    poller = select.poll()
    for descriptor in (leader, *ranks):
        poller.register(descriptor, select.POLLIN)
    alive, deadline = set(ranks), None
    while alive and (ended := poller.poll(deadline and max(0, deadline - time.monotonic()) * 1000)):
        for descriptor, _ in ended:
            poller.unregister(descriptor)
            alive.discard(descriptor)
            if descriptor == leader:
                deadline = time.monotonic() + grace_s
    for descriptor in alive:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(descriptor, signal.SIGKILL)
    if alive:
        print(f"\nRank 0 of this machine (process {leader_pid}) is gone.", file=sys.stderr)


if __name__ == "__main__":
    _watch(float(sys.argv[1]), *map(int, sys.argv[2:]))
