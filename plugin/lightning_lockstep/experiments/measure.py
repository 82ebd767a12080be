"""Measuring a fit from inside: loss curve, throughput, each device's memory, and its busy share under DataParallel."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, TypeVar

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from typing_extensions import override

from lightning_lockstep.experiments.result import Result
from lightning_lockstep.strategies.data_parallel import DataParallelStrategy

T = TypeVar("T")

_STRETCHES = 10
_LOSSES_ON_DEVICE = 1000  # Losses are fetched this many at a time, since each fetch makes the host wait for a GPU.


@dataclass
class MeasuredBatch:
    """One rank's part of a training batch. `seconds` is None during the warm-up."""

    epoch: int
    index: int
    samples: int
    weight: Any
    loss: Any
    seconds: float | None

    def fetch(self) -> None:
        """Turn tensors into numbers, which makes the host wait for a GPU."""
        self.weight = float(self.weight)
        self.loss = None if self.loss is None else float(self.loss)


@dataclass
class RankFigures:
    """What one rank measured. Only DataParallel has `busy_s`, and more than one entry in `peak_bytes`."""

    steps: list[MeasuredBatch] = field(default_factory=list)
    timed_s: float = 0.0
    busy_s: list[float] = field(default_factory=list)
    peak_bytes: list[int] = field(default_factory=list)


class Meter(Callback):
    """Records every rank's steps, and gathers them when training ends.

    The clock stops for the warm-up, for validation and between epochs, where checkpoints are written.
    """

    def __init__(self, warmup_steps: int):
        self.warmup_steps = warmup_steps
        self.own = RankFigures()
        self.ranks: list[RankFigures] = []
        self.first_batch: str | None = None
        self.logged_loss: float | None = None
        self._started: tuple[float, list[float]] | None = None  # what `_read_clocks` gave, while the clock runs
        self._last_s = 0.0

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        planned = trainer.estimated_stepping_batches
        if 0 < planned < 2 * self.warmup_steps:
            self.warmup_steps = max(1, int(planned) // 2)
        for device in _gpus(trainer):
            torch.cuda.reset_peak_memory_stats(device)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self.first_batch is None:
            self.first_batch = _describe(batch)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        now_s = time.perf_counter()
        seconds = now_s - self._last_s if self._started else None
        self._last_s = now_s
        samples = count_samples(batch)
        outputs = outputs if isinstance(outputs, Mapping) else {"loss": outputs}
        loss = outputs.get("loss")
        if loss is not None:  # Lightning has divided it for accumulation
            loss = loss.detach().mean() * trainer.accumulate_grad_batches
        steps = self.own.steps
        steps.append(
            MeasuredBatch(trainer.current_epoch, batch_idx, samples, outputs.get("weight", samples), loss, seconds)
        )
        if len(steps) % _LOSSES_ON_DEVICE == 0:
            self._fetch_losses()
        self._start_clock(trainer)

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_clock(trainer)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_clock(trainer)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_clock(trainer)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fetch_losses()
        if (logged := trainer.callback_metrics.get("train_loss")) is not None:
            self.logged_loss = float(logged)
        self.own.peak_bytes = [torch.cuda.max_memory_allocated(device) for device in _gpus(trainer)]
        self.ranks = from_all_ranks(trainer, self.own)

    def _fetch_losses(self) -> None:
        for step in self.own.steps[-_LOSSES_ON_DEVICE:]:
            step.fetch()

    def _start_clock(self, trainer: Trainer) -> None:
        if self._started is None and len(self.own.steps) >= self.warmup_steps:
            self._started = _read_clocks(trainer)
            self._last_s = self._started[0]

    def _stop_clock(self, trainer: Trainer) -> None:
        if self._started is None:
            return
        (start_s, busy_before), (end_s, busy_after) = self._started, _read_clocks(trainer)
        so_far = self.own.busy_s or [0.0] * len(busy_after)
        self.own.busy_s = [s + after - before for s, before, after in zip(so_far, busy_before, busy_after, strict=True)]
        self.own.timed_s += end_s - start_s
        self._started = None


def from_all_ranks(trainer: Trainer, own: T) -> list[T]:
    """All ranks call this. Broadcasting is the one way to send an object that every strategy has."""
    return [trainer.strategy.broadcast(own, src=rank) for rank in range(trainer.world_size)]


def fill_in(result: Result, ranks: list[RankFigures], timed: bool) -> None:
    """Combine what all ranks measured into the figures of `result`."""
    batches: dict[tuple[int, int], list[MeasuredBatch]] = defaultdict(list)
    for rank in ranks:
        for step in rank.steps:
            batches[step.epoch, step.index].append(step)
    if not batches:
        return
    ordered = [batches[key] for key in sorted(batches)]
    result.batch_size = max(sum(step.samples for step in parts) for parts in ordered) or None
    result.loss_curve = [_mean_loss(parts) for parts in ordered]
    last_epoch = ordered[-1][0].epoch
    result.train_loss = _mean_loss([step for parts in ordered for step in parts if step.epoch == last_epoch])
    if peaks := [peak for rank in ranks for peak in rank.peak_bytes]:
        result.peak_bytes = peaks
        result.memory_source = "cuda"
    if not timed:
        return
    rates = _rates([(sum(step.samples for step in parts), parts[0].seconds) for parts in ordered if parts[0].seconds])
    if not any(rates):
        return
    result.samples_per_second = statistics.median(rates)
    if len(rates) > 1:
        result.samples_per_second_quartiles = statistics.quantiles(rates, method="inclusive")[::2]
    if all(rank.timed_s and rank.busy_s for rank in ranks):
        result.busy_share = [min(1.0, max(0.0, s / rank.timed_s)) for rank in ranks for s in rank.busy_s]


def count_samples(batch: Any) -> int:
    """The batch's size as Lightning's logging reads it, or 0 for a batch that holds no tensor."""
    try:
        return extract_batch_size(batch)
    except MisconfigurationException:
        return 0


def _mean_loss(steps: list[MeasuredBatch]) -> float | None:
    weighted = [(step.loss, step.weight) for step in steps if step.loss is not None and step.weight]
    total = sum(weight for _, weight in weighted)
    return sum(loss * weight for loss, weight in weighted) / total if total else None


def _rates(steps: list[tuple[int, float]]) -> list[float]:
    """The samples per second in each of a few equal stretches of the run, since single steps are too noisy.

    `steps` has each step's samples and seconds.
    """
    count = min(_STRETCHES, len(steps))
    edges = [math.ceil(len(steps) * i / count) for i in range(count + 1)] if count else []
    stretches = [steps[start:stop] for start, stop in pairwise(edges)]
    return [sum(samples for samples, _ in each) / sum(seconds for _, seconds in each) for each in stretches]


def _read_clocks(trainer: Trainer) -> tuple[float, list[float]]:
    """The time, and under DataParallel each device's busy seconds since some fixed moment."""
    for device in _gpus(trainer):
        torch.cuda.synchronize(device)
    strategy = trainer.strategy
    if isinstance(strategy, DataParallelStrategy) and strategy.measure_busy:
        return time.perf_counter(), strategy.busy_seconds
    return time.perf_counter(), []


def _gpus(trainer: Trainer) -> list[torch.device]:
    strategy = trainer.strategy
    devices = getattr(strategy, "parallel_devices", None) if trainer.world_size == 1 else None
    return [device for device in devices or [strategy.root_device] if device.type == "cuda"]


def _describe(batch: Any) -> str:
    if isinstance(batch, torch.Tensor):
        return f"{str(batch.dtype).removeprefix('torch.')}{list(batch.shape)}"
    if isinstance(batch, Mapping):
        return "{" + ", ".join(f"{key}: {_describe(value)}" for key, value in batch.items()) + "}"
    if isinstance(batch, list | tuple) and len(batch) <= 8:
        return "(" + ", ".join(map(_describe, batch)) + ")"
    return type(batch).__name__
