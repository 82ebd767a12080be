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
from lightning_lockstep.verification.conditions import Conditions, Term, freeze_layers
from lightning_lockstep.verification.fits import Job, RankReport, ReplayWatcher

_JITTER = 4 * torch.finfo(torch.float32).eps
_SHAKE = 0.3  # of a parameter's size
_SPARE_SETTINGS = 4  # beyond those that a term's factors take up


@dataclass(frozen=True)
class Variation:
    """How a fit departs from a plain one.

    Args:
        follows: The ranks' observations. Once its own gradients are noted, the fit updates with theirs. So every step
            is compared at the same weights, and Adam cannot blow up the rounding of a gradient that should be zero.
        jitters: It starts from weights whose last bits are changed, which shows what rounding alone can do.
        reseeds: It draws other random numbers.
    """

    follows: Path | None = None
    jitters: bool = False
    reseeds: bool = False


class _Reference(ReplayWatcher):
    def __init__(self, job: Job, conditions: Conditions, reports: list[RankReport], variation: Variation) -> None:
        super().__init__(job, conditions, reports)
        self._variation = variation
        self._followed = variation.follows and comparison.load(variation.follows)
        self._weights: list[float] = []

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if self._variation.jitters:
            _shake(module, 0, lambda parameter: _JITTER * parameter)
        if self._variation.reseeds:
            randomness.diverge(1, module.device)
            for generator in (each for layer in module.modules() for each in randomness.generators_of(layer)):
                _advance(generator)
        super().on_train_start(trainer, module)

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        # Rank 0's random numbers are one process's, and it has also drawn its loaders' seeds.
        states = self.reports[0].random_states
        if not self._variation.reseeds and self.batches < len(states):
            randomness.restore(states[self.batches], module.device)

    def step(self, step: Callable[..., Any], *args: Any) -> Any:
        """Lightning knows no weights. With them, the loss is a mean over the units of all accumulated batches."""
        output = super().step(step, *args)
        if self.job.module.trainer.accumulate_grad_batches == 1:
            return output
        if (weight := self.job.weight_of(args[0], output)) is None:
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
            self.observations.take_gradients(self._followed)


class _Parts(ReplayWatcher):
    """It makes no update, so only the shaking changes the weights."""

    def __init__(self, job: Job, conditions: Conditions, reports: list[RankReport]) -> None:
        super().__init__(job, conditions, reports)
        self.kinds: dict[Term, set[str]] = defaultdict(set)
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
        module = self.job.module
        parts = [self.parts(self.batches, loader) for loader in range(len(self.loaders))]
        by_rank = [rank for rank in zip(*parts, strict=True) if any(rank)]
        start = {name: value.clone() for name, value in module.state_dict().items() if torch.is_tensor(value)}

        def run(setting: int, chosen: Any) -> tuple[terms.Values, float]:
            _restore(module, start)
            _shake(module, setting, _shaking)
            made = [batches.joined(loader, own) for loader, own in zip(self.loaders, chosen, strict=True)]
            batch = verifying.as_step_gets_it(module.trainer, made)
            weight = self.job.weight_of(batch, self._evaluate(step, batch, *args[1:]))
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
        freeze_layers(self.job.module)
        with torch.compiler.set_stance("force_eager"), self._mode:
            output = step(*args)
        if self.job.module.automatic_optimization and output is not None:
            self._note(output["loss"] if isinstance(output, dict) else output)
        return output

    def _note(self, loss: torch.Tensor) -> None:
        for term, value in self._mode.values(loss).items():
            self._values[term] += value


def fit(conditions: Conditions, reports: list[RankReport], variation: Variation, file: Path, job: Job) -> None:
    watcher = fits.make_watcher(_Reference, job, conditions, reports, variation)
    fits.fit_alone(job, watcher)
    watcher.observations.save(file)


def sort_terms(conditions: Conditions, reports: list[RankReport], job: Job) -> dict[Term, str]:
    """Each term's cause, or "". One batch can hide what another shows, so the most general one counts."""
    watcher = fits.make_watcher(_Parts, job, conditions, reports)
    fits.fit_alone(job, watcher)
    order = ["", "summed_loss", "other_weights", "couples_samples"]
    return {term: max(kinds, key=order.index) for term, kinds in watcher.kinds.items()}


def _shaking(parameter: torch.Tensor) -> torch.Tensor:
    return _SHAKE * parameter.abs().mean().clamp(min=0.03)


@torch.no_grad()
def _shake(module: torch.nn.Module, seed: int, size: Callable[[torch.Tensor], torch.Tensor]) -> None:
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
