"""What this rank is doing, as its watchdog tells it to rank 0."""

import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch.distributed as dist

from lightning_lockstep import devices
from lightning_lockstep.job import stacks
from lightning_lockstep.job.deadlock_detector import Status
from lightning_lockstep.job.device_calls import DeviceCalls


@dataclass(slots=True, eq=False)
class Wait:
    """One of our own waits. `ranks` and `where` replace the group and the place read from the stack."""

    channel: str
    name: str
    ranks: Sequence[int] | None = None
    where: str | None = None
    thread: int = field(default_factory=threading.get_ident)
    since: float = field(default_factory=time.monotonic)


class Activity:
    """The rank's own threads write the attributes, and the watchdog calls `status`."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.waits: list[Wait] = []
        self.calls_begun = 0
        self.calls_ended = 0
        self.last_call = ""
        self.finished = False
        self.reason_to_part: str | None = None
        self.device_calls = DeviceCalls()
        self._backward_thread: int | None = None
        self._position: tuple[object, float] = (None, 0.0)  # of the main thread, and since when
        self._collective = (-1, 0.0)  # the handle of the collective last seen, and when it was first seen

    def note_caller(self) -> None:
        """Call this before a wait or a collective. It shows on which thread an accelerator runs backward."""
        if threading.get_ident() != self.thread and devices.works_for(self.thread):
            self._backward_thread = threading.get_ident()

    @stacks.collector_paused()
    def status(self) -> Status:
        status = Status(calls_begun=self.calls_begun, calls_ended=self.calls_ended, finished=self.finished)
        status.device, status.groups_made = self.device_calls.report(), dist.distributed_c10d._world.group_count
        status.reason_to_part = self.reason_to_part
        if self.finished:
            status.where = self.last_call
            return status
        now = time.monotonic()
        waits = list(self.waits)
        frames = sys._current_frames()
        if threading.get_ident() != self.thread:
            del frames[threading.get_ident()]  # It would make a cycle that keeps the step's tensors alive.
        # While the main thread awaits its backward, that thread's stack continues its own, as it would on a CPU.
        own_threads = [self.thread]
        if self._backward_thread is not None and devices.awaits_backward(frames.get(self.thread)):
            own_threads.insert(0, self._backward_thread)
        stack = [entry for thread in own_threads for entry in stacks.stack_of(frames.get(thread))]
        status.where = stacks.user_location(stack)
        status.is_in_hook = status.where != self.last_call
        status.threads = stacks.busy_threads({t: f for t, f in frames.items() if t not in own_threads}, self.thread)
        position = (self.device_calls.count, [(id(frame), frame.f_lasti) for frame, _ in stack[:1]])
        if position != self._position[0]:
            self._position = (position, now)
        status.channels = {
            wait.channel: list(wait.ranks)
            if wait.ranks
            else stacks.group_members(stacks.stack_of(frames.get(wait.thread)))
            for wait in waits
        }
        status.progress = " ".join(str(wait.since) for wait in waits)
        if own := [wait for wait in waits if wait.thread in own_threads or stacks.awaits_our_thread(stack)]:
            status.wait, status.waited_s = own[-1].name, now - own[-1].since
            status.where = own[-1].where or status.where
        elif (collective := stacks.sample_collective(stack)) and not self._is_on_device(collective):
            if collective.is_new or self._collective[0] != collective.handle:
                self._collective = (collective.handle, now)
            status.wait, status.waited_s = collective.name, now - self._collective[1]
            status.suits_threads = collective.suits_threads
            status.channels[collective.operation] = collective.members
            status.progress += f" {self._collective}"
        else:
            self._collective = (-1, 0.0)
            if status.device:
                status.still_s = now - self._position[1]
                status.progress += f" {self._position[1]}"
                status.device = self.device_calls.report(asks_device=status.is_still)
        return status

    def _is_on_device(self, collective: stacks.Collective) -> bool:
        """A call on the device may only be waiting for a slow device, so the lists of calls judge it instead."""
        return self.device_calls.is_on_device(collective.operation.partition(":")[0])
