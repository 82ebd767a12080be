"""The callbacks that observe a fit of a copy, and carry the ranks' samples over to the fit in one process."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import torch

from lightning_lockstep.adapters.namespaces import combine, namespace_of
from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.adapters.trainer import verifying
from lightning_lockstep.data import randomness
from lightning_lockstep.data.shard import length_of
from lightning_lockstep.verification import batches
from lightning_lockstep.verification.batches import LocalBatch
from lightning_lockstep.verification.comparison import Observer
from lightning_lockstep.verification.conditions import Conditions, freeze_layers
from lightning_lockstep.verification.terms import StepMode


@dataclass
class Inputs:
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
class StepData:
    epoch: int
    parts: list[LocalBatch | None]  # one for each loader
    lengths: list[int | None]


@dataclass
class RankReport:
    steps: list[StepData] = field(default_factory=list)
    random_states: list[randomness.RandomState] = field(default_factory=list)  # at each batch's start
    batch_norm_inputs: list[float] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class FitCallback:
    """The first callback of every fit. It applies the conditions, observes, and stops the fit."""

    def __init__(self, inputs: Inputs, conditions: Conditions) -> None:
        self.inputs, self.conditions = inputs, conditions
        self.observer = Observer(inputs.module)
        self.batches = self._steps = 0

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        trainer.callbacks = without_needless(module, trainer.callbacks)  # the module may have configured more
        trainer.save_checkpoint = _nothing
        _skip_hooks(trainer, "on_train_end", "on_fit_end")  # they may save a copy as the trained model
        Patches().wrap(trainer.strategy, "process_dataloader", lambda process, loader: self.loader(process(loader)))
        Patches().wrap(trainer.strategy, "training_step", self.step)

    def loader(self, loader: Any) -> Any:
        return loader

    def step(self, step: Callable[..., Any], *args: Any) -> Any:
        if self.conditions.freezes_batch_norm:
            freeze_layers(self.inputs.module)
        if not (self.conditions.replaces_draws or self.conditions.detached_terms):
            return step(*args)
        with torch.compiler.set_stance("force_eager"), StepMode(self.conditions):
            return step(*args)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        for config in trainer.lr_scheduler_configs:
            config.strict = False  # without validation, the metric that it watches is missing
        self.observer.start()

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        self.observer.note_update(optimizer, self._steps + 1)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        self.batches += 1
        self._steps += (index + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch
        if self._steps >= self.inputs.steps:
            trainer.should_stop = True
            _skip_hooks(trainer, "on_train_epoch_end")  # the real epoch would not have ended here


class RankCallback(FitCallback):
    """The callback of a fit on a rank. It reports the samples and the random state of each step."""

    def __init__(self, inputs: Inputs, conditions: Conditions) -> None:
        super().__init__(inputs, conditions)
        self.report = RankReport()

    def loader(self, loader: Any) -> Any:
        return batches.keep_samples(loader, self.inputs.folder)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        def note(loaders: list[Any], step: Any) -> None:
            parts = [batches.local_batch(item, self.inputs.folder) for item in step.items]
            self.report.steps.append(StepData(trainer.current_epoch, parts, list(map(length_of, loaders))))

        verifying.watch_steps(trainer, note)

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        self.report.random_states.append(randomness.capture(module.device))


class ReplayCallback(FitCallback):
    """The callback of a fit in one process, which gets the ranks' samples of each step as one batch."""

    def __init__(self, inputs: Inputs, conditions: Conditions, reports: list[RankReport]) -> None:
        super().__init__(inputs, conditions)
        self.reports = reports
        self.loaders: list[Any] = []

    def parts(self, step: int, loader: int) -> list[LocalBatch | None]:
        return [report.steps[step].parts[loader] for report in self.reports]

    def loader(self, loader: Any) -> Any:
        trainer, steps = self.inputs.module.trainer, self.reports[0].steps
        if len(self.loaders) == len(steps[0].parts):  # they are being reloaded
            self.loaders = []
        index = len(self.loaders)
        self.loaders.append(loader)

        def this_epoch() -> list[list[LocalBatch | None]]:
            return [self.parts(at, index) for at, step in enumerate(steps) if step.epoch == trainer.current_epoch]

        first = next((step for step in steps if step.epoch == trainer.current_epoch), steps[0])
        return batches.Replay(loader, first.lengths[index], this_epoch)


def make_callback(kind: Any, inputs: Inputs, *args: Any) -> Any:
    return combine(kind, namespace_of(inputs.module).callbacks.Callback)(inputs, *args)


def without_needless(module: Any, callbacks: list[Any]) -> list[Any]:
    """Leave out the callbacks that only save, display or depend on validation."""
    known = namespace_of(module).callbacks
    needless = (known.Checkpoint, known.EarlyStopping, known.ProgressBar, known.ModelSummary, known.Timer)
    return [callback for callback in callbacks if not isinstance(callback, needless)]


def _skip_hooks(trainer: Any, *names: str) -> None:
    for owner, name in product((trainer.lightning_module, *trainer.callbacks), names):
        Patches().set(owner, name, _nothing)


def _nothing(*_: Any, **__: Any) -> None:
    pass
