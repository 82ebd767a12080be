"""The ranks of a job as one of them sees them: who they are, and whether all is still well."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import NoReturn

import torch
import torch.distributed as dist

from lightning_lockstep import devices
from lightning_lockstep.errors import LockstepError, PartedWaysError
from lightning_lockstep.job import backends, backstop, causes, deadlines, interfaces, processes, stacks, workers
from lightning_lockstep.job.activity import Activity, Wait
from lightning_lockstep.job.causes import Cause
from lightning_lockstep.job.deadlock_detector import LOST, PARTED
from lightning_lockstep.job.device_queue import DeviceQueue
from lightning_lockstep.job.ending import Ending
from lightning_lockstep.job.groups import Groups
from lightning_lockstep.job.interrupts import Interrupts
from lightning_lockstep.job.rendezvous import Membership
from lightning_lockstep.job.watchdog import Watchdog


class World:
    """Made by `open_world`. `ending` is set if the process ends with its job. Only then may a failure force an exit."""

    def __init__(
        self,
        rank: int,
        membership: Membership,
        device: torch.device,
        backend: str,
        timeout: timedelta,
        children: Mapping[int, processes.Child],
    ) -> None:
        self.rank = rank
        self.size = membership.members[rank].size
        self.device = device
        self.backend = backend
        self.defers_collectives = devices.defers_collectives(backend, device)
        self.timeout_s = timeout.total_seconds()
        self.members, self.machines = membership.members, membership.machines
        self.signing_key = membership.signing_key
        self.resources: dict[str, object] = {}
        self.closed = False
        self.preempted = False
        self.children = children
        self.delivered = False  # whether the failure has been raised in the main thread
        self.ending: Ending | None = None

        self._postpone_conditions: list[Callable[[], bool]] = []
        self._pid = os.getpid()
        self._cleanup = ExitStack()
        self._barriers = 0
        self._saves = 0
        self._grace_from = 0.0
        self._activity = Activity()
        self.device_calls = self._activity.device_calls
        self.note_caller = self._activity.note_caller
        self._device_queue = DeviceQueue(device) if self.defers_collectives else None
        self._groups = Groups(backend, timeout, membership.store_address)
        self._watchdog = Watchdog(
            rank,
            self.size,
            {member.rank: member.process for member in self.members.values()},
            membership.heartbeats,
            membership.early_messages,
            timeout_s=self.timeout_s,
            activity=self._activity,
            traffic=self._groups.traffic.progress,
            device_failure=lambda: None if self._device_queue is None else self._device_queue.failure(rank),
            children=children,
        )
        self._ctrl_c = causes.from_exception(rank, KeyboardInterrupt())
        self._interrupts = Interrupts(self._raise_once, lambda: self._watchdog.fail(self._ctrl_c))

    @property
    def cause(self) -> Cause | None:
        return self._watchdog.cause

    @property
    def failed(self) -> bool:
        return self._watchdog.cause is not None

    @property
    def failed_at(self) -> float:
        """When this rank learnt of the failure, by `time.monotonic`."""
        return self._watchdog.failed_at

    @property
    def device_is_stuck(self) -> bool:
        return self._device_queue is not None and self._device_queue.is_stuck

    def note_input(self) -> None:
        """Say that the collectives that are queued on the device may flow into weights or buffers."""
        if self._device_queue is not None:
            self._device_queue.note_input()

    def device_ended_well(self) -> bool:
        """After a failure: whether what the device holds can be trusted. Calls that were paired wrongly may finish."""
        has_parted = self.cause is not None and self.cause.kind == "parted"
        return self._device_queue is None or (not has_parted and self._device_queue.has_ended_well())

    def device_is_at_rest(self) -> bool:
        """After a failure: whether the device can be read."""
        return self._device_queue is None or self._device_queue.comes_to_rest()

    def wait_for_device(self) -> None:
        """If this returns, the collectives that were queued have finished, and were not aborted."""
        if self._device_queue is not None:
            devices.Marker(self.device).wait()
            self.check()

    def new_group(self, backend: str | None = "gloo", ranks: Sequence[int] | None = None) -> dist.ProcessGroup:
        """All ranks call it, members or not. None means the world's backend. The group ends with the world."""
        self._barrier("new_group")  # torch's own wait for a missing rank cannot be broken
        with self._connecting("new_group"):
            return self._groups.make(backend, ranks)

    def on_close(self, callback: Callable[[], object]) -> None:
        """Callbacks run last first, before the groups are destroyed. They must not communicate."""
        self._cleanup.callback(callback)

    def watch(self, look: Callable[[], None]) -> Callable[[], None]:
        """Have the watchdog's thread call `look` several times a second, until the function returned is called."""
        self._watchdog.lookouts.append(look)
        return partial(self._watchdog.lookouts.remove, look)

    def check(self) -> None:
        """Raise the first cause if the world has failed, or an error if it has closed."""
        cause = self._watchdog.cause
        if cause is None:
            if self.closed:
                raise LockstepError("The other ranks are gone: collectives work only while their group exists.")
        # An uninterrupted block gets a moment to reach its end.
        elif not self._interrupts.depth or time.monotonic() - self._watchdog.failed_at >= deadlines.SETTLE_S:
            raise self._deliver(cause)

    def waiting(self, channel: str, name: str, ranks: Sequence[int] | None = None) -> AbstractContextManager[None]:
        """Mark this thread as blocked in the call `name`. Ranks that wait on the same `channel` can free each other.

        `ranks` are those that the wait needs. By default they are the group of the torch.distributed function on the
        stack, or else all ranks. So pass them when you wait on a subgroup's `Work`.
        """
        return self._waiting(Wait(channel, name, ranks))

    def uninterrupted(self) -> AbstractContextManager[None]:
        """Defer Ctrl-C and other ranks' failures to the end of the block. For the main thread."""
        return self._interrupts

    def postpone_failures_while(self, condition: Callable[[], bool]) -> Callable[[], None]:
        """While `condition` holds, another rank's failure waits some seconds before it interrupts this rank.

        It replaces any earlier condition, until the function that it returns is called.
        """
        backstop.allow(deadlines.ORPHAN_WITH_RESCUE_S)
        self._postpone_conditions.append(condition)
        return partial(self._postpone_conditions.remove, condition)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Let a checkpoint be written to its end, however long that takes and whatever happens to other ranks."""
        self._saves += 1
        try:
            yield
        finally:
            self._grace_from = time.monotonic()  # The time to leave the Trainer call starts anew.
            self._saves -= 1

    @contextmanager
    def trainer_call(self) -> Iterator[None]:
        """A rank that has left the block counts as finished for ranks that still wait inside it."""
        self._activity.thread = threading.get_ident()
        self._activity.last_call = stacks.user_location(stacks.stack_of(sys._getframe()))
        self._activity.calls_begun += 1
        try:
            yield
        finally:
            self._activity.calls_ended += 1

    def part_ways(self, name: str) -> NoReturn:
        """All ranks call it on learning that they came from different calls. It raises with each rank's place."""
        self._await_cause(PARTED, name, stacks.user_location(stacks.stack_of(sys._getframe())))
        summary = f"The ranks parted ways: rank {self.rank} is in {name}, and rank 0 is not answering."
        self.report(Cause("parted", None, summary, error_name=PartedWaysError.__name__))
        assert self.cause is not None
        raise self._deliver(self.cause)

    def explain_parting_by(self, reason: str | None) -> None:
        """Say why this rank may be about to part ways with the others. If it does, the error ends with `reason`."""
        self._activity.reason_to_part = reason

    def report(self, cause: Cause) -> None:
        """End the world on all ranks, unless it has failed or closed already."""
        if not self.closed:
            self._watchdog.fail(cause)

    def fail(self, error: BaseException) -> BaseException:
        """End the world because this rank raised `error`. Returns the error to show, which may be an earlier one."""
        self.delivered = True
        shown = self.explain(error)
        self.report(causes.from_exception(self.rank, shown))
        return shown

    def explain(self, error: BaseException, name: str | None = None) -> BaseException:
        """The first cause if `error` only says that a peer hung up, or else `error`."""
        if not backends.is_lost_peer(error):
            return error
        if not self.closed:
            stack = stacks.stack_of_error(error)
            self._await_cause(LOST, name or stacks.call_name(stack) or "a collective", stacks.user_location(stack))
        return error if self.cause is None else self._deliver(self.cause)

    @contextmanager
    def explaining(self, name: str) -> Iterator[None]:
        """Raise the first cause in place of an error from the call `name` that only says that a peer hung up."""
        try:
            yield
        except RuntimeError as error:
            if (shown := self.explain(error, name)) is error:
                raise
            raise shown from None

    def start(self, membership: Membership, one_machine: bool, owns_default_group: bool) -> None:
        """For `open_world`: begin to watch the ranks, and make the default group if there is none."""
        backstop.allow(deadlines.ORPHAN_S)
        self._watchdog.start(after_failure=self._escalate)
        self._interrupts.install()
        for name, value in interfaces.backend_settings(one_machine, membership.own_address).items():
            os.environ[name] = value
            self._cleanup.callback(os.environ.pop, name, None)
        try:
            if membership.store is not None:
                with self._connecting("init_process_group"):
                    self._groups.make_default(membership.store, self.rank, self.size, self.device)
        finally:  # a group that an interrupt left behind would pass for the user's in the next call
            if owns_default_group:
                self._groups.own(dist.group.WORLD)

    def disown(self) -> None:
        """In a forked child: give the signals back, and tie a DataLoader worker to this rank."""
        self._interrupts.uninstall()
        workers.guard_forked_worker(self._pid)

    def leave(self, timeout_s: float) -> None:
        """For `close_world`: stop watching, and destroy the groups."""
        self._activity.finished = True
        deadline = time.monotonic() + timeout_s
        try:
            # Rank 0 holds the store and passes on failures, so it leaves last.
            while self.rank == 0 and not self.failed and not self._watchdog.alone:
                if time.monotonic() > deadline:
                    summary = (
                        f"Timed out after {timeout_s:g} s: rank 0 has finished, and other ranks are still at work."
                    )
                    self.report(Cause("timeout", None, summary))
                time.sleep(0.002)
            if self.failed and self.ending and self.rank in self.machines[0]:
                self.ending.end_silent_leader(lambda: self._watchdog.confirmed)
        except KeyboardInterrupt:
            self.report(self._ctrl_c)
        finally:
            self._watchdog.stop()
            self.closed = True
            self._interrupts.uninstall()
            if self.failed:
                self._break_waits()
            else:
                backstop.allow(0)  # Without a heartbeat, the ranks would not end by themselves.
            try:
                self._cleanup.close()
            finally:
                self.resources.clear()
                if self.failed and self._device_queue is not None:
                    self._device_queue.close(self._groups.destroy)
                else:
                    self._groups.destroy()

    def _connecting(self, name: str) -> AbstractContextManager[None]:
        """Mark a wait for a group to connect. All ranks have come by now, so it must never count as a deadlock."""
        return self.waiting(f"new_group on rank {self.rank}", name, [self.rank])

    def _break_waits(self) -> None:
        if self._device_queue is not None:
            self._device_queue.abort()
        self._groups.break_waits()

    def _deliver(self, cause: Cause) -> BaseException:
        """The error for the calling thread to raise."""
        if threading.get_ident() == self._activity.thread:
            self.delivered = True
        if cause == self._ctrl_c:
            return KeyboardInterrupt()
        if cause.kind == "terminated" and self.ending:
            return SystemExit(cause.exit_code)
        error = cause.error()
        error.__suppress_context__ = True
        return error

    def _escalate(self, cause: Cause) -> None:
        """In the watchdog's thread: get the main thread out of whatever it is in, by ever harder means."""
        now, failed_at = time.monotonic(), self._watchdog.failed_at
        if now - failed_at < deadlines.SETTLE_S:
            return
        self._break_waits()
        if self._postpones_failure():
            self._grace_from = now  # The time to leave the Trainer call has yet to start.
        elif not self.delivered:
            self._interrupts.interrupt()
        in_call = self._activity.calls_begun > self._activity.calls_ended
        overdue = not self._saves and now - max(failed_at, self._grace_from) > deadlines.LEAVE_S
        if overdue and (in_call or not self.delivered):
            if self.ending and self.size > 1:
                self.ending.abort(cause)
            processes.end_children(self.children.values(), 0)

    def _postpones_failure(self) -> bool:
        cause, waited_s = self._watchdog.cause, time.monotonic() - self._watchdog.failed_at
        is_anothers = cause is not None and cause.kind != "interrupted" and cause.rank not in (None, self.rank)
        may_wait = is_anothers and not self.delivered and waited_s < deadlines.POSTPONE_S
        return may_wait and any(holds() for holds in self._postpone_conditions[-1:])

    def _raise_once(self) -> None:
        """In the main thread: raise the first cause, unless it has been raised already or has to wait."""
        if self._postpones_failure():
            return
        if (error := sys.exception()) and backends.is_lost_peer(error):
            return  # a broken collective is on its way to `explain`, and a second error would land in its handler
        if (cause := self._watchdog.cause) and not (self.delivered or self._activity.finished or self._saves):
            raise self._deliver(cause)

    @contextmanager
    def _waiting(self, wait: Wait) -> Iterator[None]:
        with self.explaining(wait.name):
            self._activity.note_caller()
            self._activity.waits.append(wait)
            try:
                yield
            finally:
                self._activity.waits.remove(wait)  # first, since explaining is a wait of its own

    def _await_cause(self, channel: str, name: str, where: str) -> None:
        with self._waiting(Wait(channel, name, where=where)):
            self._watchdog.report()
            deadline = time.monotonic() + deadlines.CAUSE_S
            while not self.failed and time.monotonic() < deadline:
                time.sleep(0.01)

    def _barrier(self, name: str) -> None:
        self.check()
        self._barriers += 1
        self._watchdog.arrive(self._barriers)
        with self.waiting("heartbeat barrier", name):
            while self._watchdog.barriers_passed < self._barriers:
                time.sleep(0.001)
                self.check()
