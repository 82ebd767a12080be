"""What hooks have set and no `state_dict` holds, such as an accumulation schedule or which layers are frozen.

A resumed fit does not run those hooks again, so it must be given their results.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any, TypedDict

from torchmetrics import Metric

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.data.loaders import shard_of

_PLAIN = (bool, int, float, str, type(None))
_LAYERS_SWITCHES = ("training", "track_running_stats", "momentum")
_SETTINGS_OF_LOADERS = ("limit_train_batches", "limit_val_batches", "val_check_interval")
_LOOPS_LIMITS = ("max_epochs", "min_epochs", "max_steps", "min_steps", "_skip_backward")

Key = tuple[str, str]  # the name of an owner, and of its attribute
Values = dict[Key, Any]


class SavedSettings(TypedDict):
    """`changed` has each setting's value as training began, and now."""

    changed: dict[Key, tuple[Any, Any]]
    attributes: Values


class HookSettings:
    """It follows two kinds of value.

    *Settings* are the Trainer's, and the layers' modes and `requires_grad`. They are saved if anything has changed
    them since training began, and restored unless the user now begins with another value.

    *Attributes* are the numbers, flags and strings of the layers, the data module, the data sets and the samplers.
    They are saved once a hook between batches has been seen to change them.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._initial: Values = {}
        self._watched: dict[Key, Any] = {}  # with their owners

    def begin_training(self) -> None:
        """Call this after `on_train_start`, which a resumed fit runs again."""
        self._initial = {**self._settings(), **self._initial}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around hooks that run once an epoch or once a validation."""
        before = self._all_attributes(self._owners())
        try:
            yield
        finally:
            owners = self._owners()
            for key, value in self._all_attributes(owners).items():
                if key in self._watched or key not in before or before[key] != value:
                    self._watched[key] = owners[key[0]]

    def attributes(self) -> Values:
        """This is quick enough for every step."""
        values = {key: getattr(owner, key[1], None) for key, owner in self._watched.items()}
        return {key: value for key, value in values.items() if type(value) in _PLAIN}

    def save(self, attributes: Values) -> SavedSettings:
        initial = self._initial
        changed = {key: (initial[key], now) for key, now in self._settings().items() if initial.get(key, now) != now}
        return SavedSettings(changed=changed, attributes=attributes)

    def restore_for_loaders(self, saved: SavedSettings, is_in_epoch: bool) -> None:
        """What the loaders are built from. The rest waits, since `on_train_start` may check the Trainer."""
        changed = {key: change for key, change in saved["changed"].items() if key[1] in _SETTINGS_OF_LOADERS}
        self.restore(SavedSettings(changed=changed, attributes=saved["attributes"]), is_in_epoch)

    def restore(self, saved: SavedSettings, is_in_epoch: bool) -> None:
        """Call this after `begin_training`.

        A flag may guard work that a checkpoint does not hold, such as building an object. So where the next hook is
        `on_train_epoch_start`, only numbers are restored, and that hook sets flags anew.
        """
        present, owners = self._settings(), {**self._loops(), **self._owners(), **self._parameters()}
        for key, (initial, value) in saved["changed"].items():
            if key in present and present[key] == initial:
                self._initial[key] = initial
                setattr(owners[key[0]], key[1], value)
        for key, value in saved["attributes"].items():
            owner, name = owners.get(key[0]), key[1]
            if owner is None or not (is_in_epoch or type(value) in (int, float)):
                continue
            self._watched[key] = owner
            if name == "epoch" and hasattr(owner, "set_epoch"):
                owner.set_epoch(value)
            else:
                setattr(owner, name, value)

    def _settings(self) -> Values:
        trainer, module = self._context.trainer, self._context.module
        values: Values = {("trainer", name): value for name, value in vars(trainer).items() if name[0] != "_"}
        del values["trainer", "should_stop"]
        for owner, loop in self._loops().items():
            values.update({(owner, name): vars(loop)[name] for name in _LOOPS_LIMITS if name in vars(loop)})
        modes = trainer.fit_loop.epoch_loop.val_loop._module_mode.mode if trainer.validating else {}
        for path, layer in module.named_modules():
            owner = f"module.{path}"
            values.update({(owner, name): vars(layer)[name] for name in _LAYERS_SWITCHES if name in vars(layer)})
            values[owner, "training"] = modes.get(path, layer.training)
        toggled: Any = module._param_requires_grad_state  # by `toggle_optimizer`, in a step that is under way
        for owner, parameter in self._parameters().items():
            values[owner, "requires_grad"] = toggled.get(parameter, parameter.requires_grad)
        values = {key: value.value if isinstance(value, Enum) else value for key, value in values.items()}
        return {key: value for key, value in values.items() if type(value) in _PLAIN}

    def _loops(self) -> dict[str, Any]:
        trainer = self._context.trainer
        epoch_loop = trainer.fit_loop.epoch_loop
        return {
            "trainer": trainer,
            "fit loop": trainer.fit_loop,
            "epoch loop": epoch_loop,
            "optimization": epoch_loop.automatic_optimization,
        }

    def _parameters(self) -> dict[str, Any]:
        return {f"parameter {name}": parameter for name, parameter in self._context.module.named_parameters()}

    def _owners(self) -> dict[str, Any]:
        trainer = self._context.trainer
        owners: dict[str, Any] = {f"module.{path}": layer for path, layer in self._context.module.named_modules()}
        owners["datamodule"] = trainer.datamodule
        combined = trainer.fit_loop._combined_loader
        for index, loader in enumerate(() if combined is None else combined.flattened):
            if (shard := shard_of(loader)) is not None:
                owners.update({f"loader {index}.batches": shard.source, f"loader {index}.sampler": shard.sampler})
            path, owner = f"loader {index}", getattr(loader, "__dict__", {}).get("_unsharded", loader)
            while hasattr(owner, "__dict__") and len(path) < 100:  # A Subset or a wrapper has another data set.
                owners[path] = owner
                path, owner = f"{path}.dataset", vars(owner).get("dataset")
        return owners

    def _all_attributes(self, owners: dict[str, Any]) -> Values:
        values: Values = {}
        for path, owner in owners.items():
            if isinstance(owner, Metric):
                continue
            for name, value in getattr(owner, "__dict__", {}).items():
                if type(value) in _PLAIN and name[0] != "_" and name not in _LAYERS_SWITCHES:
                    values[path, name] = value
            if hasattr(type(owner), "set_epoch") and type(epoch := getattr(owner, "epoch", None)) is int:
                values[path, "epoch"] = epoch  # A Hugging Face stream keeps it in a tensor.
        return values
