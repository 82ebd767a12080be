"""The ranks of a job as one of them sees them: their process groups, and whether all is still well."""

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

from lightning_lockstep.errors import LockstepError, PartedWaysError
from lightning_lockstep.group import backends, causes, processes, stacks
from lightning_lockstep.group.activity import Activity, Wait
from lightning_lockstep.group.causes import Cause
from lightning_lockstep.group.endings import Ending
from lightning_lockstep.group.interrupts import Interrupts
from lightning_lockstep.group.referee import LOST, PARTED
from lightning_lockstep.group.rendezvous import Gathering
from lightning_lockstep.group.watchdog import Watchdog

_PATIENCE_S = 0.5  # after a failure: to finish a weight update, or to raise the same error by itself
_GRACE_S = 6.0  # after a failure: to leave the Trainer call
_VERDICT_S = 4.0
BACKEND_MARGIN = timedelta(seconds=10)  # our timeout names the late rank, so it must come before the backend's

groups_alive: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()


class World:
    """Made by `open_world`."""

    def __init__(
        self,
        rank: int,
        gathering: Gathering,
        device: torch.device,
        backend: str,
        timeout: timedelta,
        children: Mapping[int, processes.Child],
    ) -> None:
        self.rank = rank
        self.size = len(gathering.members)
        self.device = device
        self.backend = backend
        self.timeout_s = timeout.total_seconds()
        self.members = gathering.members
        names = dict.fromkeys(member.machine for member in self.members)
        self.machines = [[member.rank for member in self.members if member.machine == name] for name in names]
        self.resources: dict[str, object] = {}
        self.closed = False
        self.preempted = False
        self.delivered = False  # whether the failure has been raised in the main thread

        self.children = children
        self.ending: Ending | None = None
        self._groups: list[dist.ProcessGroup] = []
        self._cleanup = ExitStack()
        self._meetings = 0
        self._saves = 0
        self._spared_at = 0.0
        self._waits_broken = False
        self._activity = Activity()
        self._connections = backends.Connections()
        self._interrupts = Interrupts(self._raise_once, lambda: self.report(self._ctrl_c()))
        self._watchdog = Watchdog(
            rank,
            gathering,
            timeout_s=self.timeout_s,
            activity=self._activity,
            connections=self._connections,
            children=children,
            after_failure=self._after_failure,
        )

    @property
    def cause(self) -> Cause | None:
        return self._watchdog.cause

    @property
    def failed(self) -> bool:
        return self._watchdog.cause is not None

    def new_group(self, backend: str | None = "gloo", ranks: Sequence[int] | None = None) -> dist.ProcessGroup:
        """All ranks call it, members or not. None means the world's backend. The group ends with the world."""
        self._meet("new_group")  # torch's own wait for a missing rank cannot be broken
        if self.backend == "mpi":  # it has no store for gloo to meet in, and carries CPU tensors itself
            backend = None
        timeout = timedelta(seconds=self.timeout_s) + BACKEND_MARGIN
        with self.waiting("new_group", "new_group"), self._connections.recording():
            group = dist.new_group(None if ranks is None else list(ranks), timeout=timeout, backend=backend)
        if isinstance(group, dist.ProcessGroup):
            self._groups.append(group)
            groups_alive.add(group)
        return group

    def on_close(self, callback: Callable[[], object]) -> None:
        """Callbacks run last first, before the groups are destroyed. They must not communicate."""
        self._cleanup.callback(callback)

    def check(self) -> None:
        """Raise the first cause if the world has failed, or an error if it has closed."""
        cause = self._watchdog.cause
        if cause is None:
            if self.closed:
                raise LockstepError("The other ranks are gone: collectives work only while their group exists.")
            return
        if self._interrupts.depth and time.monotonic() - self._watchdog.failed_at < _PATIENCE_S:
            return
        raise self._deliver(cause)

    def waiting(self, channel: str, name: str) -> AbstractContextManager[None]:
        """Mark this thread as blocked in the call `name`. Ranks that wait on the same `channel` can free each other."""
        return _Waiting(self, channel, name)

    def uninterrupted(self) -> AbstractContextManager[None]:
        """Defer Ctrl-C and other ranks' failures to the end of the block. For the main thread."""
        return self._interrupts

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Let a checkpoint be written to its end, however long that takes and whatever happens to other ranks."""
        self._saves += 1
        try:
            yield
        finally:
            self._spared_at = time.monotonic()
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
        self._await_verdict(PARTED, name, stacks.user_location(stacks.stack_of(sys._getframe())))
        summary = f"The ranks parted ways: rank {self.rank} is in {name}, and rank 0 is not answering."
        self.report(Cause("parted", None, summary, error_name=PartedWaysError.__name__))
        assert self.cause is not None
        raise self._deliver(self.cause)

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
            self._await_verdict(LOST, name or stacks.call_name(stack) or "a collective", stacks.user_location(stack))
        return error if self.cause is None else self._deliver(self.cause)

    def _deliver(self, cause: Cause) -> BaseException:
        if threading.get_ident() == self._activity.thread:
            self.delivered = True
        if cause == self._ctrl_c():
            return KeyboardInterrupt()
        if cause.kind == "terminated" and self.ending:
            return SystemExit(cause.exit_code)
        error = cause.error()
        error.__suppress_context__ = True
        return error

    def _ctrl_c(self) -> Cause:
        return causes.from_exception(self.rank, KeyboardInterrupt())

    def _raise_once(self) -> None:
        if (error := sys.exception()) and backends.is_lost_peer(error):
            return  # a broken collective is on its way to `explain`, and a second error would land in its handler
        if self.cause and not (self.delivered or self._activity.finished or self._saves):
            raise self._deliver(self.cause)

    def _await_verdict(self, channel: str, name: str, where: str) -> None:
        with _Waiting(self, channel, name, where):
            self._watchdog.report()
            deadline = time.monotonic() + _VERDICT_S
            while not self.failed and time.monotonic() < deadline:
                time.sleep(0.01)

    def _meet(self, name: str) -> None:
        self.check()
        self._meetings += 1
        self._watchdog.arrive(self._meetings)
        with self.waiting("meeting", name):
            while self._watchdog.meetings_held < self._meetings:
                time.sleep(0.001)
                self.check()

    def _after_failure(self) -> None:
        """In the watchdog's thread: get the main thread out of whatever it is in, by ever harder means."""
        now, failed_at = time.monotonic(), self._watchdog.failed_at
        if now - failed_at < _PATIENCE_S:
            return
        self._break_waits()
        if not self.delivered:
            self._interrupts.interrupt()
        in_call = self._activity.calls_begun > self._activity.calls_ended
        overdue = not self._saves and now - max(failed_at, self._spared_at) > _GRACE_S
        if overdue and (in_call or not self.delivered) and self.cause:
            if self.ending and self.size > 1:
                self.ending.abort(self.cause)
            processes.end_children(self.children.values(), 0)

    def _break_waits(self) -> None:
        if not self._waits_broken:
            self._waits_broken = True
            self._connections.cut()
            for group in self._groups:
                with suppress(RuntimeError, ValueError):
                    if "nccl" in dist.get_backend(group):
                        group.abort()

    def start(self, gathering: Gathering, one_machine: bool, owns_default_group: bool) -> None:
        """For `open_world`: begin to watch the ranks, and make the default group if there is none."""
        self._watchdog.start()
        self._interrupts.install()
        addresses = (line.connection.getsockname()[0] for line in reversed(gathering.lifelines.values()))
        with suppress(OSError):  # a lifeline has ended already, which the watchdog reports
            for name, value in backends.interface_settings(one_machine, next(addresses, None)).items():
                os.environ[name] = value
                self._cleanup.callback(os.environ.pop, name, None)
        if gathering.store is not None:
            with self.waiting("new_group", "init_process_group"), self._connections.recording():
                init_default_group(
                    self.backend,
                    store=gathering.store,
                    rank=self.rank,
                    world_size=self.size,
                    timeout=timedelta(seconds=self.timeout_s) + BACKEND_MARGIN,
                    device_id=self.device if "nccl" in self.backend and self.device.type == "cuda" else None,
                )
        if owns_default_group and dist.group.WORLD is not None:
            self._groups.append(dist.group.WORLD)
            groups_alive.add(dist.group.WORLD)

    def disown(self) -> None:
        """In a forked child: give the signals back."""
        self._interrupts.uninstall()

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
                self.ending.end_silent_leader(lambda: self._watchdog.confirmed, self._watchdog.failed_at + _GRACE_S)
        except KeyboardInterrupt:
            self.report(self._ctrl_c())
        finally:
            self._watchdog.stop()
            self.closed = True
            self._interrupts.uninstall()
            if self.failed:
                self._break_waits()
            try:
                self._cleanup.close()
            finally:
                self.resources.clear()
                while self._groups:
                    with suppress(ValueError, AssertionError):  # the user has destroyed it already
                        dist.destroy_process_group(self._groups.pop())


class _Waiting:
    __slots__ = ("_wait", "_world")

    def __init__(self, world: World, channel: str, name: str, where: str | None = None) -> None:
        self._world = world
        self._wait = Wait(channel, name, threading.get_ident(), time.monotonic(), where)

    def __enter__(self) -> None:
        self._world._activity.waits.append(self._wait)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._world._activity.waits.remove(self._wait)
        if error is not None and (shown := self._world.explain(error, self._wait.name)) is not error:
            raise shown from None


def init_default_group(backend: str, **options: object) -> None:
    hook = sys.excepthook  # torch wraps it anew for every group, and never unwraps it
    try:
        dist.init_process_group(backend, **options)  # type: ignore[arg-type]
    finally:
        sys.excepthook = hook
