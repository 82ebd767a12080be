"""Getting a failure to the main thread, whatever that is doing, and ending a rank that will not take it."""

import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from lightning_lockstep.comm import backends
from lightning_lockstep.comm.world.groups import Groups
from lightning_lockstep.health import causes, processes
from lightning_lockstep.health.activity import Activity
from lightning_lockstep.health.causes import Cause
from lightning_lockstep.health.endings import Ending
from lightning_lockstep.health.interrupts import Interrupts
from lightning_lockstep.health.watchdog import Watchdog

_SETTLE_S = 0.5  # after a failure: to finish a weight update, or to raise the same error by itself
GRACE_S = 6.0  # after a failure: to leave the Trainer call


class Delivery:
    """`ending` is set if the process ends with its job. Only then may a failure force it to exit."""

    def __init__(
        self,
        rank: int,
        size: int,
        watchdog: Watchdog,
        activity: Activity,
        groups: Groups,
        children: Mapping[int, processes.Child],
    ) -> None:
        self.done = False
        self.ending: Ending | None = None
        self.ctrl_c = causes.from_exception(rank, KeyboardInterrupt())
        self.interrupts = Interrupts(self._raise_once, lambda: watchdog.fail(self.ctrl_c))
        self._size = size
        self._watchdog = watchdog
        self._activity = activity
        self._groups = groups
        self._children = children
        self._saves = 0
        self._saved_at = 0.0

    @property
    def held_back(self) -> bool:
        """After a failure: whether an uninterrupted block still has time to reach its end."""
        return self.interrupts.depth > 0 and time.monotonic() - self._watchdog.failed_at < _SETTLE_S

    def deliver(self, cause: Cause) -> BaseException:
        """The error for the calling thread to raise."""
        if threading.get_ident() == self._activity.thread:
            self.done = True
        if cause == self.ctrl_c:
            return KeyboardInterrupt()
        if cause.kind == "terminated" and self.ending:
            return SystemExit(cause.exit_code)
        error = cause.error()
        error.__suppress_context__ = True
        return error

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Neither raise in this block nor end the process. The grace starts anew after it."""
        self._saves += 1
        try:
            yield
        finally:
            self._saved_at = time.monotonic()
            self._saves -= 1

    def escalate(self, cause: Cause) -> None:
        """In the watchdog's thread: get the main thread out of whatever it is in, by ever harder means."""
        now, failed_at = time.monotonic(), self._watchdog.failed_at
        if now - failed_at < _SETTLE_S:
            return
        self._groups.break_waits()
        if not self.done:
            self.interrupts.interrupt()
        in_call = self._activity.calls_begun > self._activity.calls_ended
        overdue = not self._saves and now - max(failed_at, self._saved_at) > GRACE_S
        if overdue and (in_call or not self.done):
            if self.ending and self._size > 1:
                self.ending.abort(cause)
            processes.end_children(self._children.values(), 0)

    def _raise_once(self) -> None:
        if (error := sys.exception()) and backends.is_lost_peer(error):
            return  # a broken collective is on its way to `World.explain`, and a second error would land in its handler
        if (cause := self._watchdog.cause) and not (self.done or self._activity.finished or self._saves):
            raise self.deliver(cause)
