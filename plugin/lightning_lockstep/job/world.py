"""One rank's handle on its job, through which the rest of the package uses it.

It says who the ranks are, and starts and stops the parts that do the work: `Groups`, `Watchdog`, `Waits`, `Delivery`
and, on an accelerator, `DeviceQueue`.
"""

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
from lightning_lockstep.job import backstop, causes, deadlines, environment, interfaces, processes, stacks, workers
from lightning_lockstep.job.activity import Activity, Wait
from lightning_lockstep.job.causes import Cause
from lightning_lockstep.job.delivery import Delivery
from lightning_lockstep.job.device_queue import DeviceQueue
from lightning_lockstep.job.ending import Ending
from lightning_lockstep.job.groups import Groups
from lightning_lockstep.job.rendezvous import Membership
from lightning_lockstep.job.waits import Waits
from lightning_lockstep.job.watchdog import Watchdog


class World:
    """Made by `open_world`.

    Attributes:
        machines: The ranks of each machine.
        defers_collectives: Whether a collective is only queued on the device and returns at once, as on NCCL.
        resources: What other packages keep for as long as this world lasts, by name.
        preempted: Whether the job is stopping because of a scheduler's signal.
        ending: It is set if the process ends with its job. Only then may a failure force the process to exit.
    """

    def __init__(
        self,
        rank: int,
        membership: Membership,
        device: torch.device,
        backend: str,
        timeout: timedelta,
        children: Mapping[int, processes.Child],
        lasts_for_job: bool,
    ) -> None:
        self.rank = rank
        self.size = membership.members[rank].size
        self.device = device
        self.backend = backend
        self.defers_collectives = devices.defers_collectives(backend, device)
        self.timeout_s = timeout.total_seconds()
        self.members = membership.members
        self.machines = membership.machines
        self.signing_key = membership.signing_key
        self.resources: dict[str, object] = {}
        self.preempted = False
        self.children = children
        self.ending: Ending | None = None

        self._pid = os.getpid()
        self._cleanup = ExitStack()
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
        self._delivery = Delivery(rank, self._watchdog, self._activity, lasts_for_job)
        self._waits = Waits(rank, self._watchdog, self._activity, self._delivery)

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
    def delivered(self) -> bool:
        """Whether the failure has been raised in the main thread."""
        return self._delivery.is_done

    @property
    def closed(self) -> bool:
        return self._watchdog.has_stopped

    @property
    def device_is_stuck(self) -> bool:
        return self._device_queue is not None and self._device_queue.is_stuck

    def note_input(self) -> None:
        """Say that the model takes the results of the collectives queued so far, so that aborting them spoils it."""
        if self._device_queue is not None:
            self._device_queue.note_input()

    def device_ended_well(self) -> bool:
        """After a failure: whether what the device holds can be trusted.

        It cannot if the ranks parted ways, since calls that were paired wrongly may have finished all the same.
        """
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
        self._waits.barrier("new_group")  # Torch's own wait for a missing rank cannot be broken.
        with self._connecting("new_group"):
            return self._groups.make(backend, ranks)

    def on_close(self, callback: Callable[[], object]) -> None:
        """Callbacks run last first, before the groups are destroyed. They must not communicate."""
        self._cleanup.callback(callback)

    def watch(self, look: Callable[[], None]) -> Callable[[], None]:
        """Have the watchdog's thread call `look` several times a second, until the function returned is called."""
        self._watchdog.tick_callbacks.append(look)
        return partial(self._watchdog.tick_callbacks.remove, look)

    def check(self) -> None:
        """Raise the first cause if the world has failed, or an error if it has closed."""
        self._delivery.check()

    def waiting(self, channel: str, name: str, ranks: Sequence[int] | None = None) -> AbstractContextManager[None]:
        """Mark this thread as blocked in the call `name`. Ranks that wait on the same `channel` can free each other.

        `ranks` are those that the wait needs. By default they are the group of the torch.distributed function on the
        stack, or else all ranks. So pass them when you wait on a subgroup's `Work`.
        """
        return self._waits.waiting(Wait(channel, name, ranks))

    def uninterrupted(self) -> AbstractContextManager[None]:
        """Defer Ctrl-C and other ranks' failures to the end of the block. For the main thread."""
        return self._delivery.interrupts

    def postpone_failures_while(self, condition: Callable[[], bool]) -> Callable[[], None]:
        """While `condition` holds, another rank's failure waits some seconds before it interrupts this rank.

        It replaces any earlier condition, until the function that it returns is called.
        """
        backstop.allow(deadlines.ORPHAN_WITH_RESCUE_S)
        return self._delivery.postpone_while(condition)

    def saving(self) -> AbstractContextManager[None]:
        """Let a checkpoint be written to its end, however long that takes and whatever happens to other ranks."""
        return self._delivery.saving()

    @contextmanager
    def trainer_call(self) -> Iterator[None]:
        """Mark a Trainer call. Ranks that still wait inside it know that one which has left it will not come."""
        self._activity.thread = threading.get_ident()
        self._activity.last_call = stacks.user_location(stacks.stack_of(sys._getframe()))
        self._activity.calls_begun += 1
        try:
            yield
        finally:
            self._activity.calls_ended += 1

    def part_ways(self, name: str) -> NoReturn:
        """All ranks call it on learning that they came from different calls. It raises with each rank's place."""
        self._waits.part_ways(name)

    def explain_parting_by(self, reason: str | None) -> None:
        """Say why this rank may be about to part ways with the others. If it does, the error ends with `reason`."""
        self._activity.reason_to_part = reason

    def report(self, cause: Cause) -> None:
        """End the world on all ranks, unless it has failed or closed already."""
        if not self.closed:
            self._watchdog.fail(cause)

    def fail(self, error: BaseException) -> BaseException:
        """End the world because this rank raised `error`. Returns the error to show, which may be an earlier one."""
        self._delivery.is_done = True
        shown = self._waits.explain(error)
        self.report(causes.from_exception(self.rank, shown))
        return shown

    def explaining(self, name: str) -> AbstractContextManager[None]:
        """Raise the first cause in place of an error from the call `name` that only says that a peer hung up."""
        return self._waits.explaining(name)

    def start(self, membership: Membership, one_machine: bool, owns_default_group: bool) -> None:
        """For `open_world`: begin to watch the ranks, and make the default group if there is none."""
        backstop.allow(deadlines.ORPHAN_S)
        self._watchdog.start(after_failure=self._escalate)
        self._delivery.interrupts.install()
        settings = interfaces.backend_settings(one_machine, membership.own_address)
        self._cleanup.enter_context(environment.variables(settings))
        try:
            if membership.store is not None:
                with self._connecting("init_process_group"):
                    self._groups.make_default(membership.store, self.rank, self.size, self.device)
        finally:  # A group that an interrupt left behind would otherwise pass for the user's in the next call.
            if owns_default_group:
                self._groups.own(dist.group.WORLD)

    def disown(self) -> None:
        """In a forked child: give the signals back, and tie a DataLoader worker to this rank."""
        self._delivery.interrupts.uninstall()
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
            self._delivery.report_ctrl_c()
        finally:
            self._watchdog.stop()
            self._delivery.interrupts.uninstall()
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

    def _escalate(self, cause: Cause) -> None:
        """In the watchdog's thread: get the main thread out of whatever it is in, by ever harder means."""
        if time.monotonic() - self.failed_at < deadlines.SETTLE_S:
            return
        self._break_waits()
        self._delivery.interrupt_main_thread()
        if self._delivery.is_overdue():
            if self.ending and self.size > 1:
                self.ending.abort(cause)
            processes.end_children(self.children.values(), 0)
