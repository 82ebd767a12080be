"""The process groups that a world has made: making them, breaking their waits and destroying them."""

import os
import sys
import weakref
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_lockstep import devices
from lightning_lockstep.job import backends, environment, neighbours, sockets

_BACKEND_MARGIN = timedelta(seconds=10)  # our timeout names the late rank, so it must come before the backend's

groups_alive: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()


class Groups:
    """`store_address` is where this process serves the store, if it does."""

    def __init__(self, backend: str, timeout: timedelta, store_address: tuple[str, int] | None) -> None:
        self.traffic = sockets.Traffic()
        self._store_address = store_address
        self._in_store = False
        self._backend = backend
        self._timeout = timeout
        self._environment = ExitStack()
        self._owned: list[dist.ProcessGroup] = []
        self._to_abort: deque[tuple[dist.ProcessGroup, Collection[int]]] = deque()

    def make_default(self, store: dist.Store, rank: int, size: int, device: torch.device) -> None:
        """All ranks call it."""
        device_id = device if devices.can_bind(self._backend, device) else None
        if devices.defers_collectives(self._backend, device):
            # It lasts as long as the default group, since the user's later groups are aborted along with ours.
            self._environment.enter_context(_passive_nccl_watchdog())
        with self._making():
            init_default_group(
                self._backend, self._timeout, store=store, rank=rank, world_size=size, device_id=device_id
            )

    def make(self, backend: str | None, ranks: Sequence[int] | None) -> dist.ProcessGroup:
        """All ranks call it, members or not."""
        if self._backend == "mpi":  # it has no store for gloo to meet in, and carries CPU tensors itself
            backend = None
        members = None if ranks is None else list(ranks)
        is_gloo = (backend or self._backend) == "gloo"
        is_large = is_gloo and neighbours.is_large(dist.get_world_size() if members is None else len(members))
        with self._making():
            with (
                _batch_scheduling() if is_gloo else nullcontext(),
                neighbours.unconnected() if is_large else nullcontext(),
            ):
                group = dist.new_group(members, timeout=self._timeout + _BACKEND_MARGIN, backend=backend)
            if is_large and isinstance(group, dist.ProcessGroup):
                self._keep(group)
                neighbours.connect(group)
                # It can be aborted only now. Before, the abort would wait for a connection and so block the watchdog.
                self._to_abort.append((group, neighbours.of(group.rank(), group.size())))
            else:
                self.own(group)
        return group

    def own(self, group: object) -> None:
        """Have `group` end with the others. A rank that is no member holds only a placeholder."""
        if isinstance(group, dist.ProcessGroup):
            self._keep(group)
            self._to_abort.append((group, ()))

    def break_waits(self) -> None:
        """Make this rank's waits in our groups raise, and a wait in our store for a group that is being made."""
        if self._in_store and self._store_address:
            sockets.disconnect_clients(*self._store_address)
        while self._to_abort:
            backends.abort(*self._to_abort.popleft())

    def destroy(self) -> None:
        self._environment.close()
        self._to_abort.clear()
        while self._owned:
            with suppress(ValueError, AssertionError):  # the user has destroyed it already
                dist.destroy_process_group(self._owned.pop())

    def _keep(self, group: dist.ProcessGroup) -> None:
        self._owned.append(group)
        groups_alive.add(group)

    @contextmanager
    def _making(self) -> Iterator[None]:
        """Mark the making of a group, so that `break_waits` can end it.

        Torch waits in the store for every member's address, and no signal ends that wait.
        """
        self._in_store = True
        try:
            with self.traffic.recording():
                yield
        finally:
            self._in_store = False


@contextmanager
def _passive_nccl_watchdog() -> Iterator[None]:
    """In groups that are made in here, torch's watchdog only notes an error, and leaves the rest to `DeviceQueue`.

    By default it sleeps for a minute first, even with its error handling off, so that its flight recorder can be
    dumped. Meanwhile it holds a lock that each new collective needs, so a survivor could never reach its rescue.
    """
    settings = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",  # Torchrun sets it to 1, so it is not taken for the user's wish.
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": os.environ.get("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "0"),
        "TORCH_NCCL_DUMP_ON_TIMEOUT": os.environ.get("TORCH_NCCL_DUMP_ON_TIMEOUT", "0"),
    }
    with environment.variables(settings):
        yield


@contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Threads that start in here inherit Linux's batch policy, under which a thread that wakes displaces no other.

    Gloo's reading thread spins while another holds the connection's lock. If it has displaced that very thread, it
    spins for a whole time slice, which on busy cores makes a small collective three times as slow.
    """
    is_set = False
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # some sandboxes forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            is_set = True
    try:
        yield
    finally:
        if is_set:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def init_default_group(backend: str, timeout: timedelta, **options: object) -> None:
    hook = sys.excepthook  # torch wraps it anew for every group, and never unwraps it
    try:
        dist.init_process_group(backend, timeout=timeout + _BACKEND_MARGIN, **options)  # type: ignore[arg-type]
    except BaseException:
        # Groups are named by this count, and only destroying the default group resets it. New ranks count from 0.
        if not dist.is_initialized():
            dist.distributed_c10d._world.group_count = 0
        raise
    finally:
        sys.excepthook = hook
