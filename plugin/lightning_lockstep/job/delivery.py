"""Raising a failure in the main thread, at a moment when that does no harm.

The watchdog's thread learns the cause. The main thread raises it when it next calls `check`, or else when the watchdog
interrupts it. Three things hold that back: an uninterrupted block, a checkpoint that is being written, and the steps
that a rank still needs before it can save a rescue.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from lightning_lockstep.errors import LockstepError
from lightning_lockstep.job import backends, causes, deadlines
from lightning_lockstep.job.activity import Activity
from lightning_lockstep.job.causes import Cause
from lightning_lockstep.job.interrupts import Interrupts
from lightning_lockstep.job.watchdog import Watchdog


class Delivery:
    """`is_done` says that the main thread has raised the failure. `lasts_for_job` is as for `open_world`."""

    def __init__(self, rank: int, watchdog: Watchdog, activity: Activity, lasts_for_job: bool) -> None:
        self.is_done = False
        self.interrupts = Interrupts(self._raise_once, self.report_ctrl_c)
        self._rank = rank
        self._watchdog = watchdog
        self._activity = activity
        self._lasts_for_job = lasts_for_job
        self._ctrl_c = causes.from_exception(rank, KeyboardInterrupt())
        self._postpone_conditions: list[Callable[[], bool]] = []
        self._saves_under_way = 0
        self._held_back_at = 0.0  # `LEAVE_S` counts from here if that is later than the failure

    def check(self) -> None:
        """Raise the first cause if the world has failed, or an error if it has closed."""
        cause = self._watchdog.cause
        if cause is None:
            if self._watchdog.has_stopped:
                raise LockstepError("The other ranks are gone: collectives work only while their group exists.")
        # An uninterrupted block gets a moment to reach its end.
        elif not self.interrupts.depth or time.monotonic() - self._watchdog.failed_at >= deadlines.SETTLE_S:
            raise self.error_for(cause)

    def error_for(self, cause: Cause) -> BaseException:
        """The error that the calling thread must now raise. In the main thread, that completes the delivery."""
        if threading.get_ident() == self._activity.thread:
            self.is_done = True
        if cause == self._ctrl_c:
            return KeyboardInterrupt()
        if cause.kind == "terminated" and self._lasts_for_job:
            return SystemExit(cause.exit_code)
        error = cause.error()
        error.__suppress_context__ = True
        return error

    def report_ctrl_c(self) -> None:
        self._watchdog.fail(self._ctrl_c)

    def postpone_while(self, condition: Callable[[], bool]) -> Callable[[], None]:
        self._postpone_conditions.append(condition)
        return partial(self._postpone_conditions.remove, condition)

    @contextmanager
    def saving(self) -> Iterator[None]:
        self._saves_under_way += 1
        try:
            yield
        finally:
            self._held_back_at = time.monotonic()
            self._saves_under_way -= 1

    def interrupt_main_thread(self) -> None:
        """The watchdog calls this again and again after a failure. It does nothing while the failure is postponed."""
        if self._is_postponed():
            self._held_back_at = time.monotonic()
        elif not self.is_done:
            self.interrupts.interrupt()

    def is_overdue(self) -> bool:
        """Whether the main thread has had its time to raise the failure and leave the Trainer call, and has not."""
        if self._saves_under_way:
            return False
        waited_s = time.monotonic() - max(self._watchdog.failed_at, self._held_back_at)
        is_in_call = self._activity.calls_begun > self._activity.calls_ended
        return waited_s > deadlines.LEAVE_S and (is_in_call or not self.is_done)

    def _is_postponed(self) -> bool:
        cause = self._watchdog.cause
        is_another_ranks = cause is not None and cause.kind != "interrupted" and cause.rank not in (None, self._rank)
        has_time = time.monotonic() - self._watchdog.failed_at < deadlines.POSTPONE_S
        if not is_another_ranks or not has_time or self.is_done:
            return False
        return any(holds() for holds in self._postpone_conditions[-1:])  # Only the latest condition counts.

    def _raise_once(self) -> None:
        """In the main thread: raise the first cause, unless it has been raised already or has to wait."""
        if self._is_postponed():
            return
        if (error := sys.exception()) and backends.is_lost_peer(error):
            return  # `Waits.explain` is about to replace that error, and a second one would land in its handler.
        if (cause := self._watchdog.cause) and not (self.is_done or self._activity.finished or self._saves_under_way):
            raise self.error_for(cause)
