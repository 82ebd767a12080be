"""An all-gather of small Python values, by which the ranks settle whatever is rare or has no fixed size."""

import pickle
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import torch
import torch.distributed as dist

from lightning_lockstep.comm import objects
from lightning_lockstep.comm.links import GlooLink, Link, LoneLink, SharedLink
from lightning_lockstep.comm.segments import SharedMemoryError
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.job.notices import warn
from lightning_lockstep.job.world import World
from lightning_lockstep.timing.clock import StepClock

T = TypeVar("T")

# A number that is still on an accelerator stays a tensor, so that the host never waits for it.
Scalar = float | torch.Tensor


class _Thread(threading.local):
    makes_own_calls = False  # whether the collectives that this thread makes now are Lockstep's, and not the user's


class Agreement:
    """Every rank hands in a value and gets everyone's, from which all derive the same decision.

    It runs on the host, by shared memory or by a gloo group of its own, so it never pairs up with a user's collective.
    Each exchange has a name, which completes "waiting in ..." in messages. Ranks that arrive with different names have
    *parted ways*: they have taken different paths through the code, and all of them raise.
    """

    def __init__(self, world: World, transport: str) -> None:
        self.world = world
        self.rank, self.size = world.rank, world.size
        self.machine = next(ranks for ranks in world.machines if world.rank in ranks)  # the ranks on this machine
        self.waited_s = 0.0
        self.meetings = 0  # the number of exchanges so far, which is the same on all ranks
        self.clock = StepClock(world.device)  # An engine puts its own here.
        self._thread = _Thread()
        # Only Linux has our shared memory. Elsewhere "auto" does not try it, since a warning would be of no use.
        self.shared_memory_works = transport == "shared_memory" or (transport == "auto" and sys.platform == "linux")
        self._transport = transport
        self._groups: dict[str, dist.ProcessGroup] = {}
        self._link: Link = LoneLink()
        if self.size > 1:
            self._link = GlooLink(world, self.group("agreement", backend="gloo"))
        if self.shared_memory_works and self.size > 1 and len(world.machines) == 1:
            try:
                self._link = SharedLink(world, self.exchange)
            except SharedMemoryError as error:
                self.give_up_shared_memory(error)

    @classmethod
    def of(cls, world: World, transport: str = "auto") -> "Agreement":
        """The world's agreement for this transport. All ranks call this, as the first call sets it up."""
        key = f"agreement by {transport}"
        if key not in world.resources:
            world.resources[key] = cls(world, transport)
        agreement = world.resources[key]
        assert isinstance(agreement, cls)
        return agreement

    @property
    def in_shared_memory(self) -> bool:
        return isinstance(self._link, SharedLink)

    def give_up_shared_memory(self, error: SharedMemoryError) -> None:
        """Say that torch.distributed takes over, or raise if the user asked for shared memory by name."""
        advice = "Pass transport='distributed' to do without it."
        if self._transport == "shared_memory":
            raise ConfigurationError(f"transport='shared_memory' cannot be used: {error}. {advice}") from None
        self.shared_memory_works = False
        warn(self.rank, f"Falling back from shared memory to torch.distributed, which is slower: {error}. {advice}")

    def check(self) -> None:
        """Raise if the other ranks cannot answer any more."""
        if self.world.failed or self.world.closed:
            self.world.check()

    def exchange(self, name: str, record: T = None) -> list[T]:  # type: ignore[assignment]
        """All ranks call this with plain data, and all get the records in rank order."""
        self.check()
        self.meetings += 1
        started = time.perf_counter()
        before = self.clock.meet(name)
        messages = self._link.all_gather(name, pickle.dumps((str(name), record), pickle.HIGHEST_PROTOCOL))
        self.clock.switch(before)
        self.waited_s += time.perf_counter() - started
        records = []
        for message in messages:
            their_name, theirs = pickle.loads(message)
            if their_name != name:
                self.world.part_ways(name)
            records.append(theirs)
        return records

    def gather_objects(self, name: str, value: T) -> list[T]:
        """Like `exchange`, but it takes anything that cloudpickle does. Tensors arrive as copies on the CPU."""
        return [objects.unpack(message) for message in self.exchange(name, objects.pack(value))]

    def broadcast_object(self, name: str, value: T, source: int = 0) -> T:
        """All ranks call this. `source` keeps its own value, and the others get a copy as from `gather_objects`."""
        message = self.exchange(name, objects.pack(value) if self.rank == source else b"")[source]
        return value if self.rank == source else objects.unpack(message)

    def group(self, purpose: str, ranks: list[int] | None = None, backend: str | None = None) -> dist.ProcessGroup:
        """A process group that is kept for this `purpose` alone. All ranks ask for it at the same point.

        By default it has the world's backend. On NCCL it is then the default group, since each further communicator
        would take device memory.
        """
        if backend is None and ranks is None and self.world.defers_collectives:
            assert dist.group.WORLD is not None
            return dist.group.WORLD
        if purpose not in self._groups:
            self._groups[purpose] = self.world.new_group(backend, ranks)
        return self._groups[purpose]

    @contextmanager
    def calling(self, purpose: str, name: str, is_input: bool = True) -> Iterator[dist.ProcessGroup]:
        """Wrap a blocking collective of Lockstep's own, which must use the group that this yields.

        `is_input` says that the result may flow into weights or buffers. If the call is aborted on the device, those
        cannot be trusted.
        """
        group = self.group(purpose)
        before = self.clock.meet(name)
        with self.own_calls(), self.waiting(purpose, name):
            yield group
        self.clock.switch(before)
        if is_input:
            self.world.note_input()

    @contextmanager
    def own_calls(self) -> Iterator[None]:
        """Mark this thread's collectives as Lockstep's, whatever their group."""
        before = self._thread.makes_own_calls
        self._thread.makes_own_calls = True
        try:
            yield
        finally:
            self._thread.makes_own_calls = before

    def mark_own_calls(self, are_own: bool) -> None:
        """Does what `own_calls` does, for code that begins in one hook and ends in another."""
        self._thread.makes_own_calls = are_own

    def waiting(self, purpose: str, name: str) -> AbstractContextManager[None]:
        """Tell the watchdog of a wait in a `group`. On NCCL this does nothing, since the host does not wait there."""
        return nullcontext() if self.world.defers_collectives else self.world.waiting(purpose, name)

    def owns(self, group: dist.ProcessGroup) -> bool:
        """Whether a call that this thread makes on `group` is Lockstep's, and not the user's."""
        return self._thread.makes_own_calls or any(group is ours for ours in self._groups.values())
