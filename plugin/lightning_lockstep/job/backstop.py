"""A small process that kills the ranks which outlive their leader, the rank that started them.

A rank learns of that death from its heartbeat, and prints the cause. But it has no heartbeat before the ranks have met,
and cannot listen while it is stopped or in native code that holds the GIL. The kernel's parent-death signal would leave
the others no time to say anything.

The leader holds the backstop's standard input, so its death ends that input. This file is also the backstop's program,
and so imports nothing from the package.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

_POLL_S = 0.02
# Isolated and without `site`, it starts in a few hundredths of a second. It must then be told where psutil is.
_PROGRAM = "import runpy, sys; sys.path.append(sys.argv[1]); runpy.run_path(sys.argv[2], run_name='__main__')"

_process: subprocess.Popen[bytes] | None = None


def start() -> None:
    """Call it before starting any rank, so that none is ever without it."""
    global _process
    packages = os.path.dirname(os.path.dirname(psutil.__file__))
    # A scheduler signals every process of a job. The mask is inherited, so it covers the interpreter's start too.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        _process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _PROGRAM, packages, __file__, str(os.getpid())],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for the ranks.
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def watch(pid: int) -> None:
    _tell(f"watch {pid}")


def allow(grace_s: float) -> None:
    """If this process dies, give the ranks `grace_s` to end by themselves. Until this is called, they get no time."""
    _tell(f"allow {grace_s}")


def dismiss() -> None:
    """Call it once the ranks have ended."""
    if (process := _process) is not None:
        process.kill()
        process.wait()
        _close_pipe()


def kill_descendants(parent: psutil.Process, and_itself: bool) -> None:
    """Kill all that `parent` has started, except resource trackers, which remove shared memory and then exit."""
    with suppress(psutil.Error):
        descendants = [process for process in parent.children(recursive=True) if not _is_resource_tracker(process)]
        for process in [parent, *descendants] if and_itself else descendants:
            with suppress(psutil.Error):
                process.kill()


def _is_resource_tracker(process: psutil.Process) -> bool:
    """`launch/fresh/interpreter.py` spares the same processes, and has its own copy of these names."""
    with suppress(psutil.Error):
        return any(
            "multiprocessing.resource_tracker" in word or "torch_shm_manager" in word for word in process.cmdline()
        )
    return False


def _tell(line: str) -> None:
    """Send a command to the backstop. A process that has started no ranks has none, and then this does nothing."""
    if _process is not None and _process.stdin is not None:
        with suppress(BrokenPipeError):
            _process.stdin.write(f"{line}\n".encode())


def _close_pipe() -> None:
    """A fork must do this too, since its copy of the pipe would hide the leader's death."""
    global _process
    process, _process = _process, None
    if process is not None and process.stdin is not None:
        process.stdin.close()
        process.poll()  # In a fork, this tells Popen that the process is no child to be waited for.


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _main(leader_pid: str) -> None:
    ranks = []
    grace_s = 0.0
    for line in sys.stdin:
        command, value = line.split()
        if command == "allow":
            grace_s = float(value)
        else:
            with suppress(psutil.NoSuchProcess):
                ranks.append(psutil.Process(int(value)))
    deadline = time.monotonic() + grace_s
    while (ranks := list(filter(_is_alive, ranks))) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    for rank in ranks:
        kill_descendants(rank, and_itself=True)
    if ranks:
        print(f"\nRank 0 of this machine (process {leader_pid}) is gone.", file=sys.stderr)


os.register_at_fork(after_in_child=_close_pipe)

if __name__ == "__main__":
    _main(sys.argv[-1])
