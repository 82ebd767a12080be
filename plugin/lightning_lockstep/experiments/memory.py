"""Peak memory per device from a job's first steps, and the largest batch that fits a budget.

Simulated devices change a process for good, so this runs in a worker.
"""

import gc
import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from typing_extensions import override

from lightning_lockstep import DataParallelStrategy, LockstepStrategy, ParameterServerStrategy
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.experiments import simulated
from lightning_lockstep.experiments.build import (
    MEASURED_FIT,
    build_data,
    build_model,
    build_strategy,
    build_trainer,
    takes_batch_size,
)
from lightning_lockstep.experiments.job import Job
from lightning_lockstep.experiments.lone_rank import LoneRank
from lightning_lockstep.experiments.measure import Meter
from lightning_lockstep.experiments.quiet import quiet_lightning
from lightning_lockstep.experiments.result import Result
from lightning_lockstep.experiments.sizes import format_bytes

_TWO_STEPS = {
    **MEASURED_FIT,
    # The optimizer's state exists from the second step on. Taking each from a new epoch keeps both batches full.
    "max_epochs": 2,
    "max_steps": -1,
    "fast_dev_run": False,
    "limit_val_batches": 0,
    "num_nodes": 1,
    "sync_batchnorm": False,
    "profiler": None,
}


class _WithoutValidation(Callback):
    """Lets ReduceLROnPlateau and EarlyStopping do without the metric that they watch."""

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for config in trainer.lr_scheduler_configs:
            config.strict = False
        for stopper in trainer.early_stopping_callbacks:
            stopper.strict = False


class Probe:
    """Runs two steps of a job at any batch size. Where each device has a process, one of them stands for all."""

    def __init__(self, job: Job):
        self.job = job
        self.simulated = job.hardware != "cuda"
        target = job.target("strategy")
        self.stands_for_all_ranks = target in (DDPStrategy, LockstepStrategy, ParameterServerStrategy)
        self.devices = 1 if self.stands_for_all_ranks else job.devices
        if not self.stands_for_all_ranks and target not in (SingleDeviceStrategy, DataParallelStrategy):
            raise ConfigurationError(f"strategy={job.names['strategy']} cannot be simulated. Use hardware=cuda.")
        if job.config["strategy"].get("shard_optimizer") is True:
            raise ConfigurationError("A sharded optimizer cannot be simulated with one rank. Use hardware=cuda.")
        precision = str(job.config["trainer"].get("precision"))
        if self.simulated and (precision.endswith("mixed") or precision in ("16", "bf16")):
            raise ConfigurationError(f"Simulated devices cannot autocast, as {precision} needs. Use hardware=cuda.")
        if not takes_batch_size(job) and (self.stands_for_all_ranks or job.memory_budget_bytes):
            raise ConfigurationError(f"The batch size must be varied. Give {job.names['data']} a batch_size argument.")

    def __call__(self, batch_size: int) -> tuple[list[int], bool]:
        """Each device's peak in bytes, and whether the data was enough to fill the batch."""
        loader_batch = math.ceil(batch_size / self.job.replicas) if self.stands_for_all_ranks else batch_size
        if self.simulated:
            simulated.enable(self.devices)
            simulated.reset_peaks()
            left_over = simulated.live_bytes()
            meter = self._fit(loader_batch, simulated.SimulatedAccelerator())
            peaks = [peak - before for peak, before in zip(simulated.peak_bytes(), left_over, strict=True)]
        else:
            gc.collect()  # Trainers hold their models in reference cycles
            meter = self._fit(loader_batch, "cuda")
            peaks = meter.own.peak_bytes
        filled = any(step.samples >= loader_batch for step in meter.own.steps)
        return peaks * self.job.replicas if self.stands_for_all_ranks else peaks, filled

    def _fit(self, loader_batch: int, accelerator: Any) -> Meter:
        job = self.job
        data = build_data(job, loader_batch)
        model = build_model(job, data)
        first = torch.device("sim:0" if self.simulated else "cuda:0")
        strategy = build_strategy(job, first)
        if self.stands_for_all_ranks:
            strategy = LoneRank(first, strategy)
        meter = Meter(warmup_steps=1)
        batches = job.config["trainer"].get("accumulate_grad_batches", 1)
        options = {"strategy": strategy, "accelerator": accelerator, "devices": self.devices, **_TWO_STEPS}
        with quiet_lightning():
            build_trainer(job, meter, _WithoutValidation(), limit_train_batches=batches, **options).fit(
                model, datamodule=data
            )
        return meter


def measure_memory(job: Job, result: Result) -> None:
    """Fill in the result's simulated peaks and its largest batch, whichever apply."""
    probe = Probe(job)
    if probe.simulated:
        result.peak_bytes = probe(job.config["batch_size"])[0]
        result.memory_source = "simulated"
    if (budget := job.memory_budget_bytes) is None:
        return
    too_few_samples = set()

    def fits(batch_size: int) -> bool:
        try:
            peaks, filled = probe(batch_size)
        except torch.OutOfMemoryError:
            return False
        if not filled and max(peaks) <= budget:
            too_few_samples.add(batch_size)
        return filled and max(peaks) <= budget

    result.largest_batch = largest(fits, start=job.config["batch_size"])
    if result.largest_batch + 1 in too_few_samples:
        result.notes.append(f"The whole training set fits in {format_bytes(budget)}, so it sets the largest batch.")
    elif result.largest_batch == 0:
        result.notes.append(f"Not even one sample fits in {format_bytes(budget)}.")


def largest(fits: Callable[[int], bool], start: int) -> int:
    """Find the largest number that `fits`, or 0 if none does. All numbers below one that fits must fit too."""
    low, high = 0, start
    while fits(high):
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low
