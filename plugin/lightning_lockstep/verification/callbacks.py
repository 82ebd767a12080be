"""The callbacks that observe a fit of a copy, and carry the ranks' samples over to the fit in one process."""

from collections import Counter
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
from lightning_lockstep.verification import batches, ragged
from lightning_lockstep.verification.batches import LocalBatch
from lightning_lockstep.verification.comparison import Observer
from lightning_lockstep.verification.conditions import Conditions, freeze_layers, switch_off_tf32
from lightning_lockstep.verification.logged import Moment
from lightning_lockstep.verification.terms import StepMode

TRAINING = "training"
VALIDATION = "validation"
_VALIDATION_BATCHES = 3  # of each loader


@dataclass
class Inputs:
    """What the user gave to `verify`."""

    module: Any
    train_dataloaders: Any
    val_dataloaders: Any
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
    """What one rank had in one batch. `parts` and `lengths` are by the number of each loader that the batch is from."""

    moment: Moment
    parts: dict[int, LocalBatch | None]
    lengths: dict[int, int | None]
    is_ragged: bool
    is_padded: bool

    @property
    def count(self) -> int:
        return sum(part.count for part in self.parts.values() if part)


@dataclass
class RankReport:
    steps: list[StepData] = field(default_factory=list)
    random_states: dict[Moment, randomness.RandomState] = field(default_factory=dict)  # at each batch's start
    batch_norm_inputs: list[float] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def steps_of(self, stage: str) -> list[StepData]:
        return [step for step in self.steps if step.moment.stage == stage]


class FitCallback:
    """The first callback of every fit. It applies the conditions, observes, and stops the fit.

    Lightning validates when a fit is stopped, so the validation pass sees the weights of the last step.
    """

    def __init__(self, inputs: Inputs, conditions: Conditions) -> None:
        self.inputs = inputs
        self.conditions = conditions
        self.observer = Observer(inputs.module)
        self.batches = 0
        self.real_validation_batches: list[float] = []
        self._steps = 0
        self._ended_batches = Counter[Moment]()

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        trainer.callbacks = without_needless(module, trainer.callbacks)  # the module may have configured more
        trainer.save_checkpoint = _nothing
        _skip_hooks(trainer, "on_train_end", "on_fit_end")  # they may save a copy as the trained model
        Patches().wrap(trainer.strategy, "process_dataloader", lambda process, loader: self.loader(process(loader)))
        Patches().wrap(trainer.strategy, "training_step", self.step)
        Patches().wrap(trainer.strategy, "validation_step", self._under_conditions)

    def loader(self, loader: Any) -> Any:
        return loader

    def step(self, step: Callable[..., Any], *args: Any) -> Any:
        return self._under_conditions(step, *args)

    def start_batch(self, moment: Moment) -> None:
        """It is called before the user's hooks of each batch that this process runs."""

    def this_pass(self, loader: int | None = None) -> Moment:
        trainer = self.inputs.module.trainer
        return Moment(VALIDATION if trainer.validating else TRAINING, trainer.current_epoch, loader)

    def this_batch(self, loader: int | None = None) -> Moment:
        whole = self.this_pass(loader)
        return whole._replace(batch=self._ended_batches[whole])

    def on_train_start(self, trainer: Any, module: Any) -> None:
        for config in trainer.lr_scheduler_configs:
            config.strict = False  # without validation data, the metric that it watches is missing
        self.observer.start()
        verifying.watch_logs(trainer, self._note_logs)
        verifying.shorten_validation(trainer, _VALIDATION_BATCHES, self._note_validation_limits)

    def on_train_batch_start(self, *_: Any) -> None:
        self.start_batch(self.this_batch())

    def on_validation_batch_start(
        self, trainer: Any, module: Any, batch: Any, index: int, dataloader_idx: int | None = None
    ) -> None:
        self.start_batch(self.this_batch(dataloader_idx))

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        self.observer.note_update(optimizer, self._steps + 1)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        self.batches += 1
        self._steps += (index + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch
        if self._steps >= self.inputs.steps or 0 <= trainer.max_steps <= trainer.global_step:
            trainer.should_stop = True
            _skip_hooks(trainer, "on_train_epoch_end")  # the real epoch would not have ended here

    def _under_conditions(self, step: Callable[..., Any], *args: Any) -> Any:
        switch_off_tf32()  # before each step, since the user's hooks may switch it on
        if self.conditions.freezes_batch_norm:
            freeze_layers(self.inputs.module)
        if not (self.conditions.replaces_draws or self.conditions.detached_terms):
            return step(*args)
        with torch.compiler.set_stance("force_eager"), StepMode(self.conditions):
            return step(*args)

    def _note_logs(self, values: list[verifying.LoggedValue], loader: int | None, on_step: bool) -> None:
        for each in values:
            moment = self.this_batch(each.loader) if on_step else self.this_pass(each.loader)
            self.observer.note_log(each.name, moment, each.value)
        if on_step:
            self._ended_batches[self.this_pass(loader)] += 1

    def _note_validation_limits(self, limits: list[float]) -> None:
        self.real_validation_batches = limits


class RankCallback(FitCallback):
    """The callback of a fit on a rank. It makes a ragged batch, and reports each batch's samples and random state."""

    def __init__(self, inputs: Inputs, conditions: Conditions) -> None:
        super().__init__(inputs, conditions)
        self.report = RankReport()

    def loader(self, loader: Any) -> Any:
        return batches.keep_samples(loader, self.inputs.folder)

    def start_batch(self, moment: Moment) -> None:
        self.report.random_states[moment] = randomness.capture(self.inputs.module.device)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        verifying.watch_steps(trainer, self._cut_if_last, self._note_step)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        verifying.watch_steps(trainer, self._cut_if_last, self._note_step)

    def _cut_if_last(self, step: verifying.NextStep) -> None:
        """Make the last batch that is run of a longer pass ragged. A first batch stays whole, to have one that is."""
        trainer = self.inputs.module.trainer
        if trainer.validating:
            last = _VALIDATION_BATCHES - 1
            limits = self.real_validation_batches
            real_batches = max(limits) if step.loader is None else limits[step.loader]
        else:
            last = self.inputs.steps * trainer.accumulate_grad_batches - 1
            real_batches = trainer.num_training_batches
            if trainer.max_steps >= 0:
                real_batches = min(real_batches, trainer.max_steps * trainer.accumulate_grad_batches)
        if last > 0 and self.this_batch(step.loader).batch == last:
            ragged.cut_like_last_batch(step, last, real_batches, self.inputs.folder)

    def _note_step(self, step: verifying.NextStep) -> None:
        first = step.loader or 0
        plans = [item.plan for item in step.items if item and item.plan]
        data = StepData(
            moment=self.this_batch(step.loader),
            parts={at: batches.local_batch(item, self.inputs.folder) for at, item in enumerate(step.items, first)},
            lengths={at: reader.steps for at, reader in enumerate(step.readers, first)},
            is_ragged=any(plan.is_ragged for plan in plans),
            is_padded=any(plan.is_padded for plan in plans),
        )
        self.report.steps.append(data)


class ReplayCallback(FitCallback):
    """The callback of a fit in one process, which gets the ranks' samples of each step as one batch."""

    def __init__(self, inputs: Inputs, conditions: Conditions, reports: list[RankReport]) -> None:
        super().__init__(inputs, conditions)
        self.reports = reports
        self._loaders: dict[Moment, list[Any]] = {}  # by the pass that they were made for

    @property
    def training_loaders(self) -> list[Any]:
        return [loaders for made, loaders in self._loaders.items() if made.stage == TRAINING][-1]

    def parts(self, stage: str, loader: int, epoch: int | None = None) -> list[list[LocalBatch | None]]:
        """For each of a loader's batches, in one epoch or in all, the part that each rank had."""
        by_step = zip(*(report.steps_of(stage) for report in self.reports), strict=True)
        chosen = [ranks for ranks in by_step if loader in ranks[0].parts and epoch in (None, ranks[0].moment.epoch)]
        return [[step.parts[loader] for step in ranks] for ranks in chosen]

    def loader(self, loader: Any) -> Any:
        trainer = self.inputs.module.trainer
        made = self.this_pass()
        siblings = self._loaders.setdefault(made, [])
        index = len(siblings)
        siblings.append(loader)
        steps = [step for step in self.reports[0].steps_of(made.stage) if index in step.lengths]
        length = next((step.lengths[index] for step in steps if step.moment.epoch >= made.epoch), 0)
        return batches.Replay(loader, length, lambda: self.parts(made.stage, index, trainer.current_epoch))


def make_callback(kind: Any, inputs: Inputs, *args: Any) -> Any:
    return combine(kind, namespace_of(inputs.module).callbacks.Callback)(inputs, *args)


def without_needless(module: Any, callbacks: list[Any]) -> list[Any]:
    """Leave out the callbacks that only save, display or stop the fit."""
    known = namespace_of(module).callbacks
    needless = (known.Checkpoint, known.EarlyStopping, known.ProgressBar, known.ModelSummary, known.Timer)
    return [callback for callback in callbacks if not isinstance(callback, needless)]


def _skip_hooks(trainer: Any, *names: str) -> None:
    for owner, name in product((trainer.lightning_module, *trainer.callbacks), names):
        Patches().set(owner, name, _nothing)


def _nothing(*_: Any, **__: Any) -> None:
    pass
