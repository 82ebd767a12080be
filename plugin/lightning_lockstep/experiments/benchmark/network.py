"""What the ranks of the part `network` run: a step that logs as ordinary modules do, without shared memory."""

import ctypes
import os
import platform
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchmetrics.classification import MulticlassAccuracy

from lightning_lockstep.experiments.benchmark import relay
from lightning_lockstep.experiments.benchmark.hosts import Host
from lightning_lockstep.experiments.benchmark.training import Task, Training, tuned_ddp
from lightning_lockstep.experiments.benchmark.workloads import WORKLOADS
from lightning_lockstep.job import interfaces
from lightning_lockstep.strategies.lockstep import LockstepStrategy

SETTLING_STEPS = 20  # what a strategy exchanges only at the start of a run is neither timed nor counted


@dataclass(frozen=True)
class NetworkTraining(Training):
    """Over loopback, or with one rank on each of `hosts`."""

    hosts: tuple[Host, ...] = ()

    @property
    def nodes(self) -> int:
        return len(self.hosts) or 1

    def __call__(self, controller: Connection) -> None:
        if self.hosts:
            rank = os.environ["RANK"]
            self.hosts[int(rank)].enter()
            os.environ.update(NODE_RANK=rank, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
            os.environ.update(MASTER_ADDR=self.hosts[0].address, GLOO_SOCKET_IFNAME=relay.INTERFACE)
        else:
            os.environ["GLOO_SOCKET_IFNAME"] = interfaces.loopback()
        super().__call__(controller)

    def _task(self, network: nn.Module) -> Task:
        return _LoggingTask(self, network)

    def _held_bytes(self, device: torch.device) -> int | None:
        # The allocator keeps more freed memory than a copy of the gradients takes, which would hide that copy.
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
        return super()._held_bytes(device)

    def _strategy(self) -> Any:
        if self.peer == "lockstep":
            return LockstepStrategy(transport="distributed")
        return tuned_ddp(sync_buffers=True) if self.peer == "tuned" else self.peer


class _LoggingTask(Task):
    def __init__(self, training: Training, network: nn.Module) -> None:
        super().__init__(training, network)
        self.accuracy = MulticlassAccuracy(WORKLOADS[training.workload].classes)
        self._steps = 0
        self._collectives_at_start = 0

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        inputs, labels = batch
        logits = self.network(inputs)
        loss = nn.functional.cross_entropy(logits, labels)
        self.accuracy(logits, labels)
        self.log("loss", loss, on_step=True, on_epoch=True)
        self.log("largest_logit", logits.max())
        self.log("accuracy", self.accuracy, on_step=True)
        return loss

    def on_train_batch_end(self, *_: Any) -> None:
        self._steps += 1
        if self._steps == SETTLING_STEPS:
            self._collectives_at_start = collectives_started()
        elif self._steps > SETTLING_STEPS:
            super().on_train_batch_end()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.optimizer = torch.optim.AdamW(self.parameters(), lr=1e-5, fused=True)
        return self.optimizer

    def facts(self) -> dict[str, Any]:
        collectives = collectives_started() - self._collectives_at_start
        return {
            **super().facts(),
            "collectives_per_step": collectives / (self._steps - SETTLING_STEPS),
        }


def collectives_started() -> int:
    """By this rank on all its process groups, as the groups themselves count, so that calls from C++ are included."""
    groups: Any = dist.distributed_c10d._world.pg_map
    return sum(group._get_sequence_number_for_group() for group in groups)
