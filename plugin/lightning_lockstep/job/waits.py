"""Lockstep's own waits for other ranks. They are shown to the watchdog, and one that breaks raises the first cause.

When a rank dies, the others' collectives raise an error that only says that a peer hung up. A rank then waits a moment
for rank 0 to name the cause, and raises that instead. `World` offers these methods to the rest of the package.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from lightning_lockstep.errors import PartedWaysError
from lightning_lockstep.job import backends, deadlines, stacks
from lightning_lockstep.job.activity import Activity, Wait
from lightning_lockstep.job.causes import Cause
from lightning_lockstep.job.deadlock_detector import LOST, PARTED
from lightning_lockstep.job.delivery import Delivery
from lightning_lockstep.job.watchdog import Watchdog


class Waits:
    def __init__(self, rank: int, watchdog: Watchdog, activity: Activity, delivery: Delivery) -> None:
        self._rank = rank
        self._watchdog = watchdog
        self._activity = activity
        self._delivery = delivery
        self._barriers = 0

    @contextmanager
    def waiting(self, wait: Wait) -> Iterator[None]:
        with self.explaining(wait.name):
            self._activity.note_caller()
            self._activity.waits.append(wait)
            try:
                yield
            finally:
                self._activity.waits.remove(wait)  # This comes first, since explaining an error is a wait of its own.

    @contextmanager
    def explaining(self, name: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if (shown := self.explain(error, name)) is error:
                raise
            raise shown from None

    def explain(self, error: BaseException, name: str | None = None) -> BaseException:
        """The first cause if `error` only says that a peer hung up, or else `error`."""
        if not backends.is_lost_peer(error):
            return error
        if not self._watchdog.has_stopped:
            stack = stacks.stack_of_error(error)
            self._await_cause(LOST, name or stacks.call_name(stack) or "a collective", stacks.user_location(stack))
        cause = self._watchdog.cause
        return error if cause is None else self._delivery.error_for(cause)

    def part_ways(self, name: str) -> NoReturn:
        self._await_cause(PARTED, name, stacks.user_location(stacks.stack_of(sys._getframe())))
        # This counts only if rank 0 has not sent a cause, which would give every rank's place.
        summary = f"The ranks parted ways: rank {self._rank} is in {name}, and rank 0 is not answering."
        self._watchdog.fail(Cause("parted", None, summary, error_name=PartedWaysError.__name__))
        assert self._watchdog.cause is not None
        raise self._delivery.error_for(self._watchdog.cause)

    def barrier(self, name: str) -> None:
        """All ranks call it. It goes over the heartbeats, so it needs no process group and a failure ends it."""
        self._delivery.check()
        self._barriers += 1
        self._watchdog.arrive(self._barriers)
        with self.waiting(Wait("heartbeat barrier", name)):
            while self._watchdog.barriers_passed < self._barriers:
                time.sleep(0.001)
                self._delivery.check()

    def _await_cause(self, channel: str, name: str, where: str) -> None:
        with self.waiting(Wait(channel, name, where=where)):
            self._watchdog.report()
            deadline = time.monotonic() + deadlines.CAUSE_S
            while self._watchdog.cause is None and time.monotonic() < deadline:
                time.sleep(0.01)
