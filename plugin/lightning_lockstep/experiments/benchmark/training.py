"""What a contender's ranks run: one workload, trained in one way."""

import gc
import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain, repeat
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from lightning_lockstep.adapters.trainer.short_fit import QUIET
from lightning_lockstep.experiments.benchmark import workloads
from lightning_lockstep.experiments.benchmark.turns import Turns
from lightning_lockstep.gradients import drift
from lightning_lockstep.job.watchdog import Watchdog
from lightning_lockstep.losses.recording.recorder import Recorder
from lightning_lockstep.optim import sharded_update
from lightning_lockstep.optim.sharded_state import ShardedState
from lightning_lockstep.strategies.lockstep import LockstepStrategy

PEERS = {
    "lockstep": "Lockstep",
    "ddp": "Lightning `ddp`",
    "tuned": "tuned `ddp`",
    "find_unused": "`ddp` with `find_unused_parameters`",
    "bare": "bare DDP loop",
    "accelerate": "Accelerate",
    "single": "one process, all threads",
    "lockstep_dp": "`lockstep_dp`",
}
ONE_PROCESS = ("single", "lockstep_dp")


@dataclass(frozen=True)
class Training:
    peer: str
    workload: str
    ranks: int
    device_type: str
    fused: bool = False
    compiled: bool = False
    guarded: bool = True
    records_losses: bool = True

    @property
    def processes(self) -> int:
        return 1 if self.peer in ONE_PROCESS else self.ranks

    @property
    def nodes(self) -> int:
        return 1

    def __call__(self, controller: Connection) -> None:
        device = torch.device("cpu")
        if self.device_type == "cuda":
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(device)
        before = self._held_bytes(device)
        torch.manual_seed(0)
        network = workloads.WORKLOADS[self.workload].network()
        task = self._task(network)

        def facts() -> dict[str, Any]:
            now = self._held_bytes(device)
            held = None if now is None or before is None else now - before
            return {"memory_bytes": held, **task.facts()}

        task.turns = Turns(controller, device, facts)
        loader = workloads.loader(workloads.WORKLOADS[self.workload], self.ranks, self.processes)
        if self.peer == "bare":
            self._bare_loop(task, loader, device)
        elif self.peer == "accelerate":
            self._accelerate_loop(task, loader)
        else:
            with (
                nullcontext() if self.guarded else _without_guards(),
                nullcontext() if self.records_losses else mock.patch.object(Recorder, "start", lambda *_: None),
            ):
                self._trainer().fit(torch.compile(task) if self.compiled else task, loader)  # type: ignore[arg-type]

    def _task(self, network: nn.Module) -> "Task":
        return Task(self, network)

    def _held_bytes(self, device: torch.device) -> int | None:
        return _memory_bytes(device)

    def _trainer(self) -> pl.Trainer:
        return pl.Trainer(
            accelerator=self.device_type,
            devices=1 if self.peer == "single" else self.ranks // self.nodes,
            num_nodes=self.nodes,
            strategy=self._strategy(),
            plugins=[LightningEnvironment()],  # looking for a cluster would start MPI wherever mpi4py is installed
            max_epochs=-1,
            logger=False,
            **QUIET,
        )

    def _strategy(self) -> Any:
        if not self.guarded:
            return LockstepStrategy(on_nonfinite="ignore")
        if self.peer == "tuned":
            return tuned_ddp(sync_buffers=False)
        return {"find_unused": "ddp_find_unused_parameters_true", "single": "auto"}.get(self.peer, self.peer)

    def _bare_loop(self, task: "Task", loader: DataLoader, device: torch.device) -> None:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        wrapped = DistributedDataParallel(task.network.to(device))
        network = torch.compile(wrapped) if self.compiled else wrapped
        optimizer = task.configure_optimizers()
        loader = DataLoader(loader.dataset, loader.batch_size, sampler=DistributedSampler(loader.dataset))
        for inputs, labels in chain.from_iterable(repeat(loader)):
            optimizer.zero_grad()
            workloads.loss_of(network, inputs.to(device), labels.to(device)).backward()
            optimizer.step()
            if not task.turns.step_done():
                return

    def _accelerate_loop(self, task: "Task", loader: DataLoader) -> None:
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=self.device_type == "cpu", dynamo_backend="inductor" if self.compiled else None)
        if accelerator.num_processes != self.ranks:
            raise RuntimeError(f"Accelerate sees {accelerator.num_processes} processes of {self.ranks}.")
        task.network.to(accelerator.device)
        network, optimizer, loader = accelerator.prepare(task.network, task.configure_optimizers(), loader)
        for inputs, labels in chain.from_iterable(repeat(loader)):
            optimizer.zero_grad()
            accelerator.backward(workloads.loss_of(network, inputs, labels))
            optimizer.step()
            if not task.turns.step_done():
                return


def tuned_ddp(*, sync_buffers: bool) -> DDPStrategy:
    known = inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"batched_grad_copy": True} if "batched_grad_copy" in known else {}
    if not sync_buffers:
        options["broadcast_buffers"] = False
    return DDPStrategy(gradient_as_bucket_view=True, static_graph=True, **options)


class Task(pl.LightningModule):
    turns: Turns
    optimizer: torch.optim.Optimizer

    def __init__(self, training: Training, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self._fused = training.fused
        self._loss = workloads.WORKLOADS[training.workload].loss

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        inputs, labels = batch
        return self._loss(self.network(inputs), labels)

    def on_train_batch_end(self, *_: Any) -> None:
        if not self.turns.step_done():
            self.trainer.should_stop = True

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.optimizer = torch.optim.AdamW(self.parameters(), lr=1e-4, fused=self._fused or None)
        return self.optimizer

    def facts(self) -> dict[str, Any]:
        """What this rank reports after its last turn."""
        return {"optimizer_state_bytes": _state_bytes(self.optimizer)}


@contextmanager
def _without_guards() -> Iterator[None]:
    """Patch out the watchdog's sampling and the checksums. They have no option, since only this race wants them off."""
    with (
        mock.patch.object(Watchdog, "_tick", lambda _: False),
        mock.patch.object(drift, "checksums", lambda tensors: [0] * len(tensors)),
        mock.patch.object(sharded_update, "joint_checksum", lambda _: 0),
    ):
        yield


def _state_bytes(optimizer: torch.optim.Optimizer) -> int:
    # Reading `optimizer.state` would put a sharded state together, and so report the whole.
    if shards := [found for found in gc.get_objects() if type(found) is ShardedState]:
        return sum(shard.size_bytes() for shard in shards)
    return sum(value.nbytes for state in optimizer.state.values() for value in state.values())


def _memory_bytes(device: torch.device) -> int | None:
    """On CUDA the allocator's peak. On Linux the heap and this rank's share of shared memory, without mapped files."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    summary = Path("/proc/self/smaps_rollup")
    lines = summary.read_text().splitlines() if summary.exists() else []
    kibibytes = [int(line.split()[1]) for line in lines if line.startswith(("Anonymous:", "Pss_Shmem:"))]
    return 1024 * sum(kibibytes) if len(kibibytes) == 2 else None
