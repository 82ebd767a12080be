"""The all-reduce alone: a rank's own float32 tensor goes in, and the sum comes back in the same tensor."""

import os
import socket
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.flat import FlatLayout
from lightning_lockstep.comm.shared_transport import SharedMemoryTransport
from lightning_lockstep.comm.transport import DistributedTransport, Transport
from lightning_lockstep.experiments.benchmark.turns import Turns
from lightning_lockstep.job.lifetime import open_world

Prepare = Callable[[torch.Tensor], Callable[[], object]]


@dataclass(frozen=True)
class AllReduce:
    peer: str
    sizes_bytes: Sequence[int]
    device_type: str

    def __call__(self, controller: Connection) -> None:
        rank = int(os.environ["RANK"])
        ranks = int(os.environ["WORLD_SIZE"])
        device = torch.device("cuda", rank) if self.device_type == "cuda" else torch.device("cpu")
        if self.peer == "lockstep":
            _time_sizes(controller, _lockstep(rank, ranks, device), self.sizes_bytes, rank, ranks, device)
            return
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group(self.peer)
        _time_sizes(controller, lambda tensor: partial(dist.all_reduce, tensor), self.sizes_bytes, rank, ranks, device)


def _lockstep(rank: int, ranks: int, device: torch.device) -> Prepare:
    world = open_world(
        rank=rank,
        size=ranks,
        device=device,
        backend=None,
        init_method=None,
        timeout=timedelta(minutes=30),
        address=os.environ["MASTER_ADDR"],
        port=int(os.environ["MASTER_PORT"]),
        one_machine=True,
    )
    agreement = Agreement.of(world)
    transport: Transport = (
        DistributedTransport(agreement) if device.type == "cuda" else SharedMemoryTransport(agreement, background=False)
    )

    def prepare(tensor: torch.Tensor) -> Callable[[], None]:
        total = transport.new_sum(FlatLayout([tensor]))

        def all_reduce() -> None:
            total.fill([tensor], 1.0)
            total.launch()
            agreement.exchange("all-reduce")
            total.complete([0], False)
            agreement.exchange("all-reduce")
            total.deliver([0], [tensor])
            if transport.fill_overwrites_sums:
                agreement.exchange("all-reduce")

        return all_reduce

    return prepare


def _time_sizes(
    controller: Connection, prepare: Prepare, sizes_bytes: Sequence[int], rank: int, ranks: int, device: torch.device
) -> None:
    for size_bytes in sizes_bytes:
        tensor = torch.full((size_bytes // 4,), rank + 1.0, device=device)
        all_reduce = prepare(tensor)
        all_reduce()
        if not tensor.eq(ranks * (ranks + 1) / 2).all():
            raise RuntimeError(f"The all-reduce of {size_bytes} bytes gave a wrong sum.")
        tensor.zero_()  # anything else would overflow
        turns = Turns(controller, device)
        all_reduce()
        while turns.step_done():
            all_reduce()


def _mpi_rank(address: str, *sizes_bytes: str) -> None:
    from mpi4py import MPI

    torch.set_num_threads(1)
    world = MPI.COMM_WORLD
    if world.size < 2:
        raise RuntimeError("mpi4py sees a single rank, so it was built for another MPI than this mpiexec's.")
    line = socket.socket(socket.AF_UNIX)
    line.connect(address)
    _time_sizes(
        Connection(line.detach()),
        lambda tensor: partial(world.Allreduce, MPI.IN_PLACE, tensor.numpy()),
        [int(size) for size in sizes_bytes],
        world.rank,
        world.size,
        torch.device("cpu"),
    )


if __name__ == "__main__":
    _mpi_rank(*sys.argv[1:])
