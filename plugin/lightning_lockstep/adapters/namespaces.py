"""All that differs between Lightning's two namespaces, and between its versions.

`lightning.pytorch` and `pytorch_lightning` are two copies of one source, and each knows only its own classes. So the
adapters take Lightning's names from the `Namespace` of the object in hand. Importing this module touches nothing
private, which lets an unsupported version get as far as our own message.
"""

from functools import cache
from importlib import import_module
from typing import Any, TypeVar

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from lightning_lockstep.errors import ConfigurationError

T = TypeVar("T")

SUPPORTED = ">=2.5,<2.7"
# The top-level packages that Lightning's own code is in.
PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")

_combined: dict[tuple[type, type], Any] = {}


class Namespace:
    """One copy of Lightning: its names under their own spelling, and then what depends on its version."""

    def __init__(self, pytorch: str, fabric: str) -> None:
        def get(module: str, name: str) -> Any:
            return getattr(import_module(module), name)

        self.pl: Any = import_module(pytorch)
        self.callbacks = self.pl.callbacks
        self.plugins = self.pl.plugins
        self.strategies = self.pl.strategies
        self.fabric: Any = import_module(fabric)
        self.environments: Any = import_module(f"{fabric}.plugins.environments")
        self.optimizer: Any = import_module(f"{pytorch}.core.optimizer")
        self.call: Any = import_module(f"{pytorch}.trainer.call")
        self.result: Any = import_module(f"{pytorch}.trainer.connectors.logger_connector.result")
        self.combined_loader: Any = import_module(f"{pytorch}.utilities.combined_loader")
        self.Closure = get(f"{pytorch}.loops.optimization.automatic", "Closure")
        self.ClosureResult = get(f"{pytorch}.loops.optimization.automatic", "ClosureResult")
        self.DataFetcherWrapper = get(f"{pytorch}.loops.fetchers", "_DataFetcherWrapper")
        self.DataLoaderIterDataFetcher = get(f"{pytorch}.loops.fetchers", "_DataLoaderIterDataFetcher")
        self.DeviceDtypeModuleMixin = get(f"{fabric}.utilities.device_dtype_mixin", "_DeviceDtypeModuleMixin")
        self.FabricDataLoader = get(f"{fabric}.wrappers", "_FabricDataLoader")
        self.SIGTERMException = get(f"{pytorch}.utilities.exceptions", "SIGTERMException")
        self.TunerExitException = get(f"{pytorch}.utilities.exceptions", "_TunerExitException")
        self.WrappingCheckpointIO = get(f"{pytorch}.plugins.io.wrapper", "_WrappingCheckpointIO")
        self.auto_add_worker_init_fn = get(f"{fabric}.utilities.data", "_auto_add_worker_init_fn")
        self.extract_batch_size = get(f"{pytorch}.utilities.data", "extract_batch_size")
        self.is_overridden = get(f"{pytorch}.utilities.model_helpers", "is_overridden")
        self.pl_worker_init_function = get(f"{fabric}.utilities.seed", "pl_worker_init_function")
        self.set_sampler_epoch = get(f"{fabric}.utilities.data", "_set_sampler_epoch")

        version = Version(self.pl.__version__).release
        self._has_validation_by_clock = version >= (2, 6)
        # When `on_train_batch_start` returns -1, the batch counts as the epoch's last, and schedulers step.
        self.declined_batch_is_last = version >= (2, 6)
        self.weight_copying_callbacks = (
            self.callbacks.ModelPruning,
            self.callbacks.StochasticWeightAveraging,
            *([self.callbacks.WeightAveraging] if version >= (2, 6) else []),
        )

    def unwrapped(self, optimizer: Any) -> Any:
        return optimizer.optimizer if isinstance(optimizer, self.optimizer.LightningOptimizer) else optimizer

    def validates_by_clock(self, trainer: Any) -> bool:
        return self._has_validation_by_clock and trainer._val_check_time_interval is not None


def namespace_of(instance: object) -> Namespace:
    """The namespace of a Trainer, a module, a strategy or a plugin."""
    return _load(is_stand_alone(instance))


def is_stand_alone(instance: object) -> bool:
    """Whether its class derives from one of `pytorch_lightning` or `lightning_fabric`, which are shipped together."""
    return any(base.__module__.partition(".")[0] in PACKAGES[1:] for base in type(instance).__mro__)


def is_lightnings(module_name: str) -> bool:
    return module_name.partition(".")[0] in PACKAGES


def check_version(instance: object) -> None:
    """The two namespaces are separate distributions, so only that of `instance` must be supported."""
    package = "pytorch_lightning" if is_stand_alone(instance) else "lightning"
    version, name = import_module(package).__version__, package.replace("_", "-")
    if not SpecifierSet(SUPPORTED).contains(version, prereleases=True):
        raise ConfigurationError(
            f"Lockstep relies on Lightning's internals and was not tested with {name} {version}: "
            f"run `pip install '{name}{SUPPORTED}'`."
        )


def describe(strategy: object) -> str:
    """A strategy's `repr`. A Trainer of the other namespace calls nothing else of it, and quotes this in its error."""
    own, other, home = "lightning.pytorch", "pytorch_lightning", "lightning_lockstep.pytorch_lightning"
    if is_stand_alone(strategy):
        own, other, home = other, own, "lightning_lockstep"
    name = next(base for base in type(strategy).__mro__ if base.__module__.startswith("lightning_lockstep.")).__name__
    for_fabric = ", and Fabric the class in lightning_lockstep.fabric" if name == "LockstepStrategy" else ""
    return f"<{type(strategy).__name__} for {own}; a Trainer of {other} needs `from {home} import {name}`{for_fabric}>"


def describe_for_fabric(strategy: object) -> str:
    """As `describe`, for a strategy of Fabric."""
    own, other, home = "lightning.fabric", "lightning_fabric", "lightning_lockstep.lightning_fabric"
    if is_stand_alone(strategy):
        own, other, home = other, own, "lightning_lockstep.fabric"
    return (
        f"<{type(strategy).__name__} for {own}; a Fabric of {other} needs `from {home} import LockstepStrategy`, and "
        "a Trainer the class in lightning_lockstep>"
    )


def combine(mixin: type[T], base: type) -> type[T]:
    """A subclass of one namespace's `base`. It goes by the name and module of that, as in profilers' reports."""
    if (mixin, base) not in _combined:
        _combined[mixin, base] = type(base.__name__, (mixin, base), {"__module__": base.__module__})
    return _combined[mixin, base]


def combine_beneath(mixin: type[T], base: type) -> type[T]:
    """As `combine`, but if `base` is the user's subclass, its methods come first and reach the mixin's by `super()`."""
    lightnings = next(kind for kind in base.__mro__ if is_lightnings(kind.__module__))
    return combine(mixin, base) if base is lightnings else combine(base, combine(mixin, lightnings))


@cache
def _load(stand_alone: bool) -> Namespace:
    if stand_alone:
        return Namespace("pytorch_lightning", "lightning_fabric")
    return Namespace("lightning.pytorch", "lightning.fabric")
