"""The models and optimizers that have been set up, which the engine trains as one replica."""

import gc
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lightning_lockstep.adapters.options import Options
from lightning_lockstep.engine.replica import start_equal
from lightning_lockstep.engine.settings import Training
from lightning_lockstep.engine.step import Engine
from lightning_lockstep.errors import LockstepError
from lightning_lockstep.gradients import replication

T = TypeVar("T")


class Models:
    """Holds the models weakly, since Fabric has no call that ends a model's life.

    Those that a script has dropped, as in cross-validation, are let go when the next one is set up.
    """

    def __init__(self, engine: Engine, options: Options, has_scaler: bool) -> None:
        self._engine = engine
        self._agreement = engine.agreement
        self._options = options
        self._training = Training(is_manual=True, begins_at_backward=True, has_scaler=has_scaler)
        self._known_modules: list[weakref.ref[nn.Module]] = []
        self._known_optimizers: list[weakref.ref[Optimizer]] = []
        self._shapes = WeakIdKeyDictionary()  # of the parameters that have been made equal
        self._modules: list[nn.Module] = []
        self.optimizers: list[Optimizer] = []
        self._blocked: list[nn.Module] = []
        self._has_trained = False

    def add_module(self, module: nn.Module) -> None:
        """All ranks call this, and get rank 0's weights."""
        start_equal(self._agreement, self._options, module)
        self._note_shapes(module.parameters())
        self._known_modules.append(weakref.ref(module))
        self._engine.losses.recorder.watch(module)
        # The first forward runs before the engine trains, so BatchNorm's statistics are watched from here.
        if self._options.sync_buffers and self._agreement.size > 1:
            statistics = self._engine.statistics
            statistics.watch(list(statistics.poolable(_as_one(self._alive(self._known_modules))).values()))

    def modules(self) -> list[nn.Module]:
        return [module for known in self._known_modules if (module := known()) is not None]

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """All ranks call this. A model's parameters that are new or resized since its setup get rank 0's values."""
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        new = {
            name: parameter
            for name, parameter in replication.replicated_parameters(_as_one(self._alive(self._known_modules))).items()
            if id(parameter) in held and self._shapes.get(parameter) != parameter.size()
        }
        replication.start_equal(self._agreement, new, "Parameter", self._options.sync_at_start)
        self._note_shapes(new.values())
        self._known_optimizers.append(weakref.ref(optimizer))

    def start_training(self) -> None:
        """All ranks call this."""
        if self._has_trained:
            gc.collect()  # A dropped model may be kept alive by a reference cycle.
        self._modules = self._alive(self._known_modules)
        self.optimizers = self._alive(self._known_optimizers)
        if not self._modules:
            raise LockstepError("No model has been set up, so no gradients can be averaged. Call `fabric.setup` first.")
        optimizers = self.optimizers
        self._has_trained = True
        self._engine.train(_as_one(self._modules), lambda: optimizers, self._training)

    def stop_training(self) -> None:
        self._engine.stop_training()
        self._modules = []
        self.optimizers = []

    @contextmanager
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> Iterator[None]:
        """Fabric calls this for `fabric.no_backward_sync`, since we are the strategy's `_backward_sync_control`."""
        before = self._blocked
        if enabled:
            self._blocked = [*before, module]
        try:
            yield
        finally:
            self._blocked = before

    @property
    def may_train(self) -> bool:
        return self._has_trained or bool(self._known_optimizers)

    @property
    def blocks_sync(self) -> bool:
        """Whether every model that trains is in `no_backward_sync`.

        All models' gradients are averaged together. Doing so needlessly costs time, but changes no result.
        """
        others = (module for module in self._modules if module not in self._blocked)
        return bool(self._blocked) and not any(p.requires_grad for module in others for p in module.parameters())

    def _note_shapes(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            self._shapes[parameter] = parameter.size()

    def _alive(self, known: list[weakref.ref[T]]) -> list[T]:
        """All ranks call this, and get the objects that no rank has dropped."""
        found = [each() for each in known]
        everyone = self._agreement.exchange("setting up training", [each is not None for each in found])
        flags = map(all, zip(*everyone, strict=True))
        return [each for each, is_alive in zip(found, flags, strict=True) if is_alive and each is not None]


def _as_one(modules: list[nn.Module]) -> nn.Module:
    """One module that holds all these, and ignores the parameters and buffers that they ignore."""
    if len(modules) == 1:
        return modules[0]
    whole: Any = nn.ModuleList(modules)
    whole._ddp_params_and_buffers_to_ignore = [
        f"{index}.{name}" for index, module in enumerate(modules) for name in replication.ignored_names(module)
    ]
    return whole
