"""A short fit of a copy, on a rank or in one process. All of this runs in the pool's processes."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_only
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_lockstep.adapters.namespaces import combine, namespace_of
from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.adapters.trainer import verifying
from lightning_lockstep.data import randomness
from lightning_lockstep.data.shard import length_of
from lightning_lockstep.errors import LockstepWarning
from lightning_lockstep.verification import batches
from lightning_lockstep.verification.batches import Part
from lightning_lockstep.verification.comparison import Observations
from lightning_lockstep.verification.conditions import Conditions, freeze_layers, switch_off_dropout, watch_batch_norm
from lightning_lockstep.verification.terms import StepMode

# The caller may be a rank of some job, which these processes are no part of.
_JOB_VARIABLES = ("SLURM_", "TORCHELASTIC_", "OMPI_", "PMI_", "LSB_", "JSM_", "MASTER_", "LOCAL_", "GROUP_")
_RANK_VARIABLES = ("RANK", "NODE_RANK", "WORLD_SIZE")


@dataclass
class Job:
    """What the user gave to `verify`."""

    module: Any
    loaders: Any
    datamodule: Any
    steps: int
    strategy: Any
    arguments: dict[str, Any]
    folder: Path

    def weight_of(self, batch: Any, output: Any) -> float | None:
        """The weight that the user gives to this step's loss, if any."""
        if not self.module.automatic_optimization:
            return None
        if isinstance(output, dict) and output.get("weight") is not None:
            return float(output["weight"])
        loss_weight = self.strategy.options.loss_weight
        return None if loss_weight is None or output is None else float(loss_weight(batch))


@dataclass
class Step:
    epoch: int
    parts: list[Part | None]  # one for each loader
    lengths: list[int | None]


@dataclass
class RankReport:
    steps: list[Step] = field(default_factory=list)
    random_states: list[randomness.RandomState] = field(default_factory=list)  # at each batch's start
    batch_norm_inputs: list[float] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Watcher:
    """The first callback of every fit. It applies the conditions, observes, and stops the fit."""

    def __init__(self, job: Job, conditions: Conditions) -> None:
        self.job, self.conditions = job, conditions
        self.observations = Observations(job.module)
        self.batches = self._steps = 0

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        trainer.callbacks = _needed(module, trainer.callbacks)  # the module may have configured more
        trainer.save_checkpoint = _nothing
        _skip_hooks(trainer, "on_train_end", "on_fit_end")  # they may save a copy as the trained model
        Patches().wrap(trainer.strategy, "process_dataloader", lambda process, loader: self.loader(process(loader)))
        Patches().wrap(trainer.strategy, "training_step", self.step)

    def loader(self, loader: Any) -> Any:
        return loader

    def step(self, step: Callable[..., Any], *args: Any) -> Any:
        if self.conditions.freezes_batch_norm:
            freeze_layers(self.job.module)
        if not (self.conditions.holds_draws or self.conditions.muted_terms):
            return step(*args)
        with torch.compiler.set_stance("force_eager"), StepMode(self.conditions):
            return step(*args)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        for config in trainer.lr_scheduler_configs:
            config.strict = False  # nothing is validated
        self.observations.start()

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        self.observations.note_update(optimizer, self._steps + 1)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        self.batches += 1
        self._steps += (index + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch
        if self._steps >= self.job.steps:
            trainer.should_stop = True
            _skip_hooks(trainer, "on_train_epoch_end")  # the real epoch goes on


class _RankWatcher(Watcher):
    def __init__(self, job: Job, conditions: Conditions) -> None:
        super().__init__(job, conditions)
        self.report = RankReport()

    def loader(self, loader: Any) -> Any:
        return batches.keep_samples(loader, self.job.folder)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        def note(loaders: list[Any], step: Any) -> None:
            parts = [batches.part_of(item, self.job.folder) for item in step.items]
            self.report.steps.append(Step(trainer.current_epoch, parts, list(map(length_of, loaders))))

        verifying.watch_steps(trainer, note)

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        self.report.random_states.append(randomness.capture(module.device))


class ReplayWatcher(Watcher):
    """For one process, which gets the ranks' samples of each step as one batch."""

    def __init__(self, job: Job, conditions: Conditions, reports: list[RankReport]) -> None:
        super().__init__(job, conditions)
        self.reports = reports
        self.loaders: list[Any] = []

    def parts(self, step: int, loader: int) -> list[Part | None]:
        return [report.steps[step].parts[loader] for report in self.reports]

    def loader(self, loader: Any) -> Any:
        trainer, steps = self.job.module.trainer, self.reports[0].steps
        if len(self.loaders) == len(steps[0].parts):  # they are being reloaded
            self.loaders = []
        index = len(self.loaders)
        self.loaders.append(loader)

        def this_epoch() -> list[list[Part | None]]:
            return [self.parts(at, index) for at, step in enumerate(steps) if step.epoch == trainer.current_epoch]

        first = next((step for step in steps if step.epoch == trainer.current_epoch), steps[0])
        return batches.Replay(loader, first.lengths[index], this_epoch)


def count_devices(job: Job) -> int:
    _join(job, {})
    return namespace_of(job.module).pl.Trainer(**_arguments(job), strategy=job.strategy).num_devices


def fit_on_rank(conditions: Conditions, rank: int, size: int, file: Path, job: Job) -> RankReport:
    """All ranks call this. Rank 0 saves its observations in `file`."""
    _join(job, {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size})
    watcher = make_watcher(_RankWatcher, job, conditions)
    meeting_point = f"file://{file.with_suffix('.store')}"
    job.strategy.options = replace(job.strategy.options, init_method=meeting_point, rescue_dir=None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        watcher.report.batch_norm_inputs = _fit(job, watcher, strategy=job.strategy)
    job.strategy.close()
    watcher.report.warnings = [str(each.message) for each in caught if each.category is LockstepWarning]
    if rank == 0:
        watcher.observations.save(file)
    return watcher.report


def fit_alone(job: Job, watcher: ReplayWatcher) -> None:
    """Under Lightning's own strategy for one device."""
    _join(job, {})
    devices = job.arguments["devices"]
    with _group_of_one():
        _fit(job, watcher, strategy="auto", devices=list(devices[:1]) if isinstance(devices, list | tuple) else 1)


def make_watcher(kind: Any, job: Job, *args: Any) -> Any:
    return combine(kind, namespace_of(job.module).callbacks.Callback)(job, *args)


def _fit(job: Job, watcher: Watcher, **own: Any) -> list[float]:
    switch_off_dropout()
    batch_norm_inputs = watch_batch_norm(watcher.conditions.freezes_batch_norm)
    arguments = _arguments(job) | own
    arguments["callbacks"] = [watcher, *arguments["callbacks"]]
    trainer = namespace_of(job.module).pl.Trainer(**arguments)
    trainer.fit(job.module, job.loaders, datamodule=job.datamodule)
    return batch_norm_inputs


def _arguments(job: Job) -> dict[str, Any]:
    arguments, lightning = dict(job.arguments), namespace_of(job.module)
    arguments["callbacks"] = _needed(job.module, _listed(arguments.get("callbacks")))
    plugins = _listed(arguments.get("plugins"))
    arguments["plugins"] = [each for each in plugins if not isinstance(each, lightning.environments.ClusterEnvironment)]
    arguments["logger"] = arguments.get("logger") is not False and verifying.silent_logger(job.module)
    return arguments | {"default_root_dir": job.folder}


def _skip_hooks(trainer: Any, *names: str) -> None:
    for owner, name in product((trainer.lightning_module, *trainer.callbacks), names):
        Patches().set(owner, name, _nothing)


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _needed(module: Any, callbacks: list[Any]) -> list[Any]:
    """Less those that only save, show or wait for validation."""
    known = namespace_of(module).callbacks
    needless = (known.Checkpoint, known.EarlyStopping, known.ProgressBar, known.ModelSummary, known.Timer)
    return [callback for callback in callbacks if not isinstance(callback, needless)]


def _join(job: Job, variables: dict[str, int]) -> None:
    for name in [name for name in os.environ if name.startswith(_JOB_VARIABLES) or name in _RANK_VARIABLES]:
        del os.environ[name]
    os.environ.update({name: str(value) for name, value in variables.items()})
    rank_zero_only.rank = variables.get("RANK", 0)  # type: ignore[attr-defined]
    # The user's cache must not get code that was compiled without dropout.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(job.folder / "compiled")
    torch.compiler.reset()


@contextmanager
def _group_of_one() -> Iterator[None]:
    """A module that was written for ranks may call torch.distributed, or make a DistributedSampler."""
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    forward = torch.nn.SyncBatchNorm.forward
    torch.nn.SyncBatchNorm.forward = _BatchNorm.forward  # type: ignore[method-assign]  # in a group it refuses the CPU
    try:
        yield
    finally:
        torch.nn.SyncBatchNorm.forward = forward  # type: ignore[method-assign]
        dist.destroy_process_group()
