"""What the ranks of the part `data` run: whole Trainer calls over many samples, with next to no model."""

import ctypes
import gc
import os
import platform
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, ClassVar

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler

from lightning_lockstep.adapters.trainer.short_fit import QUIET

_BATCH_SIZE = 256
_ROW_BYTES = 4096


@dataclass(frozen=True)
class Calls:
    """The work of a contender for which one step is a whole Trainer call. A subclass defines `measure`.

    It always runs on the CPU, where the samplers and the predictions are.
    """

    peer: str
    ranks: int
    size: int
    warm_up_size: ClassVar[int] = 4096

    def __call__(self, controller: Connection) -> None:
        self.measure(self.warm_up_size)  # the first call also connects the ranks
        calls = 1
        facts = dict[str, Any]()
        while calls:
            results = [self.measure(self.size) for _ in range(calls)]
            facts = facts or results[0][1]
            controller.send(sum(seconds for seconds, _ in results) / calls)
            calls = controller.recv()
        controller.send(facts)

    def measure(self, size: int) -> tuple[float, dict[str, Any]]:
        """The seconds that count in one call, and what else it has to report."""
        raise NotImplementedError

    def _trainer(self, **options: Any) -> pl.Trainer:
        gc.collect()  # an earlier Trainer holds its loaders in reference cycles
        trainer = pl.Trainer(
            accelerator="cpu",
            plugins=[LightningEnvironment()],
            max_epochs=1,
            logger=False,
            **QUIET,
            **{"devices": self.ranks, "strategy": self.peer, **options},
        )
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        return trainer


class FirstStep(Calls):
    """From `fit` to the first batch of `size` shuffled samples, at batch size 1."""

    def measure(self, size: int) -> tuple[float, dict[str, Any]]:
        trainer = self._trainer()
        task = _Task()
        started = time.perf_counter()
        trainer.fit(task, DataLoader(range(size), batch_size=1, shuffle=True))  # type: ignore[arg-type]
        return task.first_batch_at - started, {}


class Predict(Calls):
    """`predict` over `size` samples with the user's own DistributedSampler."""

    def measure(self, size: int) -> tuple[float, dict[str, Any]]:
        samples: Any = torch.arange(size)
        sampler: Any = DistributedSampler(samples, self.ranks, int(os.environ["RANK"]), shuffle=False)
        trainer = self._trainer()
        started = time.perf_counter()
        trainer.predict(_Task(), DataLoader(samples, _BATCH_SIZE, sampler=sampler))
        return time.perf_counter() - started, {}


class HoldPredictions(Calls):
    """`predict` with `size` bytes of predictions over all ranks. It reports what they add to a rank's peak."""

    def measure(self, size: int) -> tuple[float, dict[str, Any]]:
        samples: Any = torch.arange(max(self.ranks, size // _ROW_BYTES))
        trainer = self._trainer()
        before = _restart_peak()
        started = time.perf_counter()
        trainer.predict(_Task(width=_ROW_BYTES // 4), DataLoader(samples, _BATCH_SIZE))
        return time.perf_counter() - started, {"memory_bytes": None if before is None else _peak_bytes() - before}


class _Task(pl.LightningModule):
    first_batch_at: float

    def __init__(self, width: int = 1) -> None:
        super().__init__()
        self.layer = nn.Linear(1, width)

    def forward(self, ids: Tensor) -> Tensor:
        return self.layer(ids.float().unsqueeze(1))

    def on_train_batch_start(self, *_: Any) -> None:
        self.first_batch_at = time.perf_counter()
        self.trainer.should_stop = True

    def training_step(self, ids: Tensor, batch_idx: int) -> Tensor:
        return self(ids).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0)


def _restart_peak() -> int | None:
    """Have Linux forget this process's peak of resident memory, and return what it holds now."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return _peak_bytes()


def _peak_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM:"))
