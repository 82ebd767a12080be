"""How a rank's process ends: with the first cause printed last, and an exit code that tells of a failure.

This applies only where the process ends with its job, as under a script or a launcher. A notebook's must live on.
"""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, NoReturn

from lightning_lockstep.job import causes, deadlines, processes
from lightning_lockstep.job.causes import Cause

if TYPE_CHECKING:
    from lightning_lockstep.job.world import World


class Ending:
    """Takes over `sys.excepthook` until `uninstall`.

    `leader_pid` is the rank that started this one. They share a terminal, so while the leader lives, only it prints.
    """

    def __init__(self, world: "World", leader_pid: int | None) -> None:
        self._world = world
        self._leader_pid = leader_pid
        self._late_cause: Cause | None = None  # an error after the world closed
        self._previous_hook = sys.excepthook
        sys.excepthook = self._on_uncaught

    def uninstall(self) -> None:
        if sys.excepthook == self._on_uncaught:
            sys.excepthook = self._previous_hook

    def at_exit(self) -> None:
        """Call it after the world has closed."""
        cause = self._world.cause or self._late_cause
        was_raised = cause is not None and self._world.delivered
        if cause is None:
            cause = self._wait_for_children()
        processes.end_children(self._world.children.values(), deadlines.EXIT_S)
        if cause is None:
            return
        # Python's own exit would give the wrong code in the first two cases, and would hang in the third.
        if not was_raised or cause.kind == "terminated" or self._world.device_is_stuck:
            self.abort(cause)
        _tell_torchrun(cause)
        if self._world.size > 1 and self._prints_cause():
            with suppress(OSError, ValueError):
                sys.stdout.flush()
                print(f"\n{cause.summary}", file=sys.stderr, flush=True)

    def end_silent_leader(self, has_answered: Callable[[], bool]) -> None:
        """After a failure, kill this rank's leader unless its heartbeat answers in time.

        A leader that is stuck while holding the GIL cannot end itself, and whoever started the job is waiting for it.
        The backstop could not tell such a leader from one that has caught the error and goes on with its script.
        """
        if self._leader_pid is None:
            return
        while not has_answered() and os.getppid() == self._leader_pid:
            if time.monotonic() > self._world.failed_at + deadlines.LEAVE_S:
                os.kill(self._leader_pid, signal.SIGKILL)
            time.sleep(0.01)

    def abort(self, cause: Cause) -> NoReturn:
        _tell_torchrun(cause)
        processes.exit_now(cause.exit_code, str(cause) if self._prints_cause() else "")

    def _prints_cause(self) -> bool:
        return self._leader_pid is None or os.getppid() != self._leader_pid

    def _wait_for_children(self) -> Cause | None:
        """Wait until all children have exited, or return the cause as soon as one has failed."""
        accepted = (None, 0, causes.TERMINATED_EXIT_CODE) if self._world.preempted else (None, 0)
        try:
            while True:
                ended = processes.wait_for(self._world.children.values(), 0.1)
                for rank, child in self._world.children.items():
                    if (code := child.poll()) not in accepted:
                        return causes.from_exit(rank, code or 0)
                if ended:
                    return None
        except KeyboardInterrupt as interrupt:
            return causes.from_exception(self._world.rank, interrupt)

    def _on_uncaught(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        shown = self._world.fail(error)
        cause = self._world.cause
        if cause is None:
            self._late_cause = causes.from_exception(self._world.rank, shown)
        if cause is None or self._prints_cause():
            self._previous_hook(type(shown), shown, trace)
        if cause and self._world.size > 1 and not sys.flags.inspect:
            # Python's exit joins threads and workers, which may never end.
            left_s = self._world.failed_at + deadlines.EXIT_BY_S - time.monotonic()
            timer = threading.Timer(max(left_s, deadlines.EXIT_S), self.abort, [cause])
            timer.daemon = True
            timer.start()


def _tell_torchrun(cause: Cause) -> None:
    """Write the cause to the file that torchrun quotes in the summary that it prints last."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": str(cause), "timestamp": str(int(time.time()))}
        with suppress(OSError):
            Path(path).write_text(json.dumps({"message": {"message": cause.summary, "extraInfo": details}}))
