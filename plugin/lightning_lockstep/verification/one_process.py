"""The fits in one process: the reference, its variations, and the one that runs each batch whole and in parts."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.adapters.trainer import verifying
from lightning_lockstep.data import randomness
from lightning_lockstep.verification import batches, comparison, fits, terms
from lightning_lockstep.verification.batches import LocalBatch
from lightning_lockstep.verification.callbacks import (
    TRAINING,
    VALIDATION,
    Inputs,
    RankReport,
    ReplayCallback,
    make_callback,
)
from lightning_lockstep.verification.conditions import Conditions, LossTerm, freeze_layers, switch_off_tf32
from lightning_lockstep.verification.logged import Moment

_JITTER = 4 * torch.finfo(torch.float32).eps
_PERTURBATION = 0.3  # of a parameter's size
# Solving for a term's factors takes one setting of the weights for each rank. These further settings test the solution.
_SPARE_SETTINGS = 4


@dataclass(frozen=True)
class Variation:
    """How a fit departs from a plain one.

    Args:
        follows: The ranks' observations. Once its own gradients are noted, the fit updates with theirs. So every step
            is compared at the same weights, and Adam cannot blow up the rounding of a gradient that should be zero.
        jitters: It starts from weights whose last bits are changed, which shows what rounding alone can do.
        reseeds: It draws other random numbers.
        changes_inputs: It has other weights and other samples, in batches of the same sizes.
        only_rank: It has the samples of this rank alone.
    """

    follows: Path | None = None
    jitters: bool = False
    reseeds: bool = False
    changes_inputs: bool = False
    only_rank: int | None = None


class _Reference(ReplayCallback):
    def __init__(self, inputs: Inputs, conditions: Conditions, reports: list[RankReport], variation: Variation) -> None:
        super().__init__(inputs, conditions, reports)
        self._variation = variation
        self._followed = variation.follows and comparison.load(variation.follows)
        self._weights: list[float] = []
        self._muted = Patches()

    def parts(self, stage: str, loader: int, epoch: int | None = None) -> list[list[LocalBatch | None]]:
        steps = super().parts(stage, loader, epoch)
        rank = self._variation.only_rank
        if self._variation.changes_inputs:
            return [_with_first_part_repeated(parts) for parts in steps]
        if rank is None:
            return steps
        if stage == VALIDATION:
            return [[parts[rank]] for parts in steps if parts[rank]]
        # Without samples it still runs a training step, since its weights must follow the ranks'.
        return [[parts[rank]] if parts[rank] else parts for parts in steps]

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if self._variation.jitters:
            _perturb(module, 0, lambda parameter: _JITTER * parameter)
        if self._variation.changes_inputs:
            _perturb(module, 0, _perturbation_size)
        if self._variation.reseeds:
            randomness.diverge(1, module.device)
            for generator in (each for layer in module.modules() for each in randomness.generators_of(layer)):
                _advance(generator)
        super().on_train_start(trainer, module)

    def start_batch(self, moment: Moment) -> None:
        module = self.inputs.module
        # Start from rank 0's random state, which its loaders have advanced by drawing their seeds.
        state = self.reports[0].random_states.get(moment)
        if state is not None and not self._variation.reseeds:
            randomness.restore(state, module.device)
        rank = self._variation.only_rank
        steps = [] if rank is None else self.reports[rank].steps_of(TRAINING)
        if any(step.moment == moment and not step.count for step in steps):
            self._muted.set(module, "log", lambda *_, **__: None)  # as on the rank, which stood in

    def on_train_batch_end(self, *args: Any) -> None:
        self._muted.undo()
        super().on_train_batch_end(*args)

    def step(self, step: Callable[..., Any], *args: Any) -> Any:
        """Apply the step's "weight", which Lightning ignores, so that accumulated batches count by their weights."""
        output = super().step(step, *args)
        if self.inputs.module.trainer.accumulate_grad_batches == 1:
            return output
        if (weight := self.inputs.weight_of(args[0], output)) is None:
            return output
        self._weights.append(weight)
        result = output if isinstance(output, dict) else {"loss": output}
        return {**result, "loss": result["loss"] * weight} if weight else None

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        total, self._weights = sum(self._weights), []
        for parameter in module.parameters() if total else ():
            if parameter.grad is not None:
                parameter.grad.mul_(trainer.accumulate_grad_batches / total)
        super().on_before_optimizer_step(trainer, module, optimizer)
        if self._followed:
            self.observer.take_gradients(self._followed)


class _TermClassifier(ReplayCallback):
    """Runs each batch whole and rank by rank, at several perturbed weights. It never updates the weights."""

    def __init__(self, inputs: Inputs, conditions: Conditions, reports: list[RankReport]) -> None:
        super().__init__(inputs, conditions, reports)
        self.kinds: dict[LossTerm, set[str]] = defaultdict(set)
        self._mode = terms.StepMode(conditions)
        self._values: terms.Values = {}

    def on_train_start(self, trainer: Any, module: Any) -> None:
        super().on_train_start(trainer, module)
        if not module.automatic_optimization:
            patches = Patches()
            patches.set(module, "manual_backward", lambda loss, *_, **__: self._note(loss))
            for stepping in (*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs)):
                patches.set(stepping, "step", lambda *_, closure=None, **__: closure and closure())

    def on_before_optimizer_step(self, *_: Any) -> None:
        pass

    def step(self, step: Callable[..., Any], *args: Any) -> None:
        module = self.inputs.module
        loaders = self.training_loaders
        parts = [self.parts(TRAINING, loader)[self.batches] for loader in range(len(loaders))]
        by_rank = [rank for rank in zip(*parts, strict=True) if any(rank)]
        start = {name: value.clone() for name, value in module.state_dict().items() if torch.is_tensor(value)}

        def run(setting: int, chosen: Any) -> tuple[terms.Values, float]:
            _restore(module, start)
            _perturb(module, setting, _perturbation_size)
            made = [batches.joined(loader, own) for loader, own in zip(loaders, chosen, strict=True)]
            batch = verifying.as_step_gets_it(module.trainer, made)
            weight = self.inputs.weight_of(batch, self._evaluate(step, batch, *args[1:]))
            return self._values, sum(part.count for own in chosen for part in own if part) if weight is None else weight

        settings = range(len(by_rank) + _SPARE_SETTINGS)
        wholes = [run(setting, parts)[0] for setting in settings]
        rows = [[run(setting, [[part] for part in rank]) for rank in by_rank] for setting in settings]
        shares = [share for _, share in rows[0]]
        if len(by_rank) > 1 and any(shares):
            for term, kind in terms.kinds_of(wholes, [[values for values, _ in row] for row in rows], shares).items():
                self.kinds[term].add(kind)
        _restore(module, start)

    def _evaluate(self, step: Callable[..., Any], *args: Any) -> Any:
        self._mode, self._values = terms.StepMode(self.conditions), defaultdict(float)
        switch_off_tf32()
        freeze_layers(self.inputs.module)
        with torch.compiler.set_stance("force_eager"), self._mode:
            output = step(*args)
        if self.inputs.module.automatic_optimization and output is not None:
            self._note(output["loss"] if isinstance(output, dict) else output)
        return output

    def _note(self, loss: torch.Tensor) -> None:
        for term, value in self._mode.values(loss).items():
            self._values[term] += value


def fit(conditions: Conditions, reports: list[RankReport], variation: Variation, file: Path, inputs: Inputs) -> None:
    callback = make_callback(_Reference, inputs, conditions, reports, variation)
    fits.fit_alone(inputs, callback)
    callback.observer.save(file)


def classify_terms(conditions: Conditions, reports: list[RankReport], inputs: Inputs) -> dict[LossTerm, str]:
    """Give each term's cause of a difference, or "" for none. Where batches disagree, the most general cause counts."""
    callback = make_callback(_TermClassifier, inputs, conditions, reports)
    fits.fit_alone(inputs, callback)
    order = ["", "summed_loss", "other_weights", "couples_samples"]
    return {term: max(kinds, key=order.index) for term, kinds in callback.kinds.items()}


def _with_first_part_repeated(parts: list[LocalBatch | None]) -> list[LocalBatch | None]:
    first = parts[0]
    return [first if first and part and part.count == first.count else part for part in parts]


def _perturbation_size(parameter: torch.Tensor) -> torch.Tensor:
    return _PERTURBATION * parameter.abs().mean().clamp(min=0.03)


@torch.no_grad()
def _perturb(module: torch.nn.Module, seed: int, size: Callable[[torch.Tensor], torch.Tensor]) -> None:
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.add_(size(parameter) * torch.randn(parameter.shape, generator=generator).to(parameter))


@torch.no_grad()
def _restore(module: torch.nn.Module, state: dict[str, torch.Tensor]) -> None:
    for name, value in module.state_dict().items():
        if name in state and value.shape == state[name].shape:
            value.copy_(state[name])


def _advance(generator: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(generator.initial_seed() ^ 1)
    else:
        generator.random()
