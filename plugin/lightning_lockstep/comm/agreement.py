"""The one mechanism by which ranks decide anything together."""

import pickle
import time
from typing import TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from lightning_lockstep.comm import objects
from lightning_lockstep.comm.links import GlooLink, Link, LoneLink, SharedLink
from lightning_lockstep.comm.segments import SharedMemoryError
from lightning_lockstep.comm.world import World
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.health.notices import warn

T = TypeVar("T")

# A number that is still on an accelerator stays a tensor, so that the host never waits for it.
Scalar = float | torch.Tensor


class Agreement:
    """Every rank hands in a small record and gets everyone's, from which all derive the same decision.

    It runs on the host, by shared memory or by a gloo group of its own, so it never pairs up with a user's collective.
    Each exchange carries its name. Ranks that arrive under different names have parted ways, and all of them raise.
    """

    def __init__(self, world: World, transport: str) -> None:
        self.world = world
        self.rank, self.size = world.rank, world.size
        self.machine = next(ranks for ranks in world.machines if world.rank in ranks)
        self.waited_s = 0.0
        self.scalars_stay_on_device = world.backend == "nccl"
        self.shared_memory_works = transport != "distributed"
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
        advice = "Enlarge it (docker run --shm-size), or pass transport='distributed'."
        if self._transport == "shared_memory":
            raise ConfigurationError(f"transport='shared_memory' cannot be used: {error}. {advice}") from None
        self.shared_memory_works = False
        warn(self.rank, f"Falling back from shared memory to {self.world.backend}, which is slower: {error}. {advice}")

    def exchange(self, name: str, record: T = None) -> list[T]:  # type: ignore[assignment]
        """All ranks call this with plain data, and all get the records in rank order."""
        if self.world.failed or self.world.closed:
            self.world.check()
        started = time.perf_counter()
        messages = self._link.all_gather(name, pickle.dumps((name, record), pickle.HIGHEST_PROTOCOL))
        self.waited_s += time.perf_counter() - started
        records = []
        for message in messages:
            their_name, theirs = pickle.loads(message)
            if their_name != name:
                self.world.part_ways(name)
            records.append(theirs)
        return records

    def gather_objects(self, name: str, value: T) -> list[T]:
        """As `exchange`, for anything that cloudpickle takes. Tensors arrive as copies on the CPU."""
        return [objects.unpack(message) for message in self.exchange(name, objects.pack(value))]

    def broadcast_object(self, name: str, value: T, source: int = 0) -> T:
        """All ranks call this. `source` keeps its own value, and the others get a copy as from `gather_objects`."""
        message = self.exchange(name, objects.pack(value) if self.rank == source else b"")[source]
        return value if self.rank == source else objects.unpack(message)

    def broadcast_as_is(self, name: str, value: T, source: int) -> T:
        """As `torch.distributed.broadcast_object_list`: tensors keep their devices."""
        message = self.exchange(name, cloudpickle.dumps(value) if self.rank == source else b"")[source]
        return value if self.rank == source else pickle.loads(message)

    def exchange_with_scalars(
        self, name: str, record: T, scalars: dict[str, Scalar]
    ) -> tuple[list[T], list[dict[str, Scalar]]]:
        """As `exchange`, with named numbers that may differ by rank. Those on a GPU travel in one NCCL call."""
        host: dict[str, Scalar] = {}
        resident: dict[str, torch.Tensor] = {}
        for key, value in scalars.items():
            if not isinstance(value, torch.Tensor):
                host[key] = value
            elif self.scalars_stay_on_device and value.device == self.world.device:
                resident[key] = value
            else:
                host[key] = value.item()
        replies = self.exchange(name, (record, host, list(resident)))
        width = max(len(keys) for _, _, keys in replies)
        if width:
            mine = torch.zeros(width, dtype=torch.float64, device=self.world.device)
            if resident:
                mine[: len(resident)] = torch.stack([v.detach().reshape(()).double() for v in resident.values()])
            rows = [torch.empty_like(mine) for _ in replies]
            with self.world.waiting("scalars", name):
                dist.all_gather(rows, mine, group=self.group("scalars"))
            for (_, values, keys), row in zip(replies, rows, strict=True):
                values.update(zip(keys, row, strict=False))
        return [reply[0] for reply in replies], [reply[1] for reply in replies]

    def group(self, purpose: str, ranks: list[int] | None = None, backend: str | None = None) -> dist.ProcessGroup:
        """A group, by default on the world's backend, for this purpose alone. All ranks ask at the same point."""
        if purpose not in self._groups:
            self._groups[purpose] = self.world.new_group(backend, ranks)
        return self._groups[purpose]

    def is_users(self, group: dist.ProcessGroup) -> bool:
        """Whether this is a group of all ranks that the user's code may communicate on."""
        ours = (g.group_name for g in self._groups.values() if isinstance(g, dist.ProcessGroup))
        return group.size() == self.size and group.group_name not in ours
