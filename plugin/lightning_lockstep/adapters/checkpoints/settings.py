"""What hooks have set and no `state_dict` holds, such as an accumulation schedule or which layers are frozen.

A resumed fit does not run those hooks again, so it must be given their results.
"""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any, TypedDict

import numpy as np
from torchmetrics import Metric

from lightning_lockstep.adapters.namespaces import is_lightnings
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.data.loaders import shard_of

_PLAIN = (bool, int, float, str, type(None))
_LAYERS_SWITCHES = ("training", "track_running_stats", "momentum")
_SETTINGS_OF_LOADERS = ("limit_train_batches", "limit_val_batches", "val_check_interval")
_LOOPS_LIMITS = ("max_epochs", "min_epochs", "max_steps", "min_steps", "_skip_backward")

Key = tuple[str, str]  # the name of an owner, and of its attribute
Values = dict[Key, Any]


class SavedSettings(TypedDict):
    """`changed` has each setting's value as training began, and now. `authors` names whose hook set a value."""

    changed: dict[Key, tuple[Any, Any]]
    attributes: Values
    authors: dict[Key, str]


class HookSettings:
    """It follows two kinds of value.

    *Settings* are the Trainer's, and the layers' modes and `requires_grad`. They are saved if anything has changed
    them since training began, and restored unless the user now begins with another value.

    *Attributes* are the numbers, flags and strings of the layers, the user's callbacks, the data module, the data sets
    and the samplers. They are saved once an `on_train_epoch_start` has changed them, for the epoch whose start a
    resumed fit leaves out. Otherwise that hook must find them as new, since it may go by them in building what no
    checkpoint holds.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._initial: Values = {}
        self._watched: dict[Key, Any] = {}  # with their owners
        self._authors: dict[Key, str] = {}
        self._running: tuple[str, Values] | None = None  # whose hook is being watched, and the values before it

    def begin_training(self) -> None:
        """Call this after `on_train_start`, which a resumed fit runs again."""
        self._initial = {**self._settings(), **self._initial}

    @contextmanager
    def watching(self, author: str) -> Iterator[None]:
        """Around one callback's or the module's `on_train_epoch_start`."""
        self._running = author, {**self._settings(), **self._all_attributes(self._owners())}
        try:
            yield
            self._note_changes()
        finally:
            self._running = None

    def attributes(self) -> Values:
        """This is quick enough for every step."""
        self._note_changes()  # The hook that is being watched may be the one that saves.
        return _plain({key: getattr(owner, key[1], None) for key, owner in self._watched.items()})

    def save(self, attributes: Values) -> SavedSettings:
        initial = self._initial
        changed = {key: (initial[key], now) for key, now in self._settings().items() if initial.get(key, now) != now}
        return SavedSettings(changed=changed, attributes=attributes, authors=dict(self._authors))

    def restore_limits(self, saved: SavedSettings, receivers: Container[str]) -> None:
        """What the loaders are built from. The rest waits, since `on_train_start` may check the Trainer."""
        changed = {key: change for key, change in saved["changed"].items() if key[1] in _SETTINGS_OF_LOADERS}
        self.restore(SavedSettings(changed=changed, attributes={}, authors=saved["authors"]), receivers)

    def restore(self, saved: SavedSettings, receivers: Container[str]) -> None:
        """It leaves out what a callback has set that is no longer among the `receivers`."""
        gone = {key for key, author in saved["authors"].items() if author not in receivers}
        self._authors = {key: author for key, author in saved["authors"].items() if key not in gone}
        present, owners = self._settings(), {**self._loops(), **self._owners(), **self._parameters()}
        for key, (initial, value) in saved["changed"].items():
            if key in present and present[key] == initial and key not in gone:
                self._initial[key] = initial
                setattr(owners[key[0]], key[1], value)
        self.restore_attributes({key: value for key, value in saved["attributes"].items() if key not in gone})

    def restore_attributes(self, attributes: Values) -> None:
        owners = self._owners()
        for key, value in attributes.items():
            if (owner := owners.get(key[0])) is None:
                continue
            self._watched[key] = owner
            if key[1] == "epoch" and hasattr(owner, "set_epoch"):
                owner.set_epoch(value)
            else:
                setattr(owner, key[1], value)

    def _note_changes(self) -> None:
        if self._running is None:
            return
        author, before = self._running
        owners = self._owners()
        attributes = self._all_attributes(owners)
        now = {**self._settings(), **attributes}
        changed = {key for key, value in now.items() if key not in before or before[key] != value}
        self._authors.update(dict.fromkeys(changed, author))
        self._watched.update({key: owners[key[0]] for key in attributes if key in changed or key in self._watched})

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
        return _plain({key: value.value if isinstance(value, Enum) else value for key, value in values.items()})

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
        own_callbacks = (each for each in trainer.callbacks if not is_lightnings(type(each).__module__))
        owners.update({f"callback {callback.state_key}": callback for callback in own_callbacks})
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
            names = getattr(owner, "__dict__", {}).keys() - _LAYERS_SWITCHES
            values.update({(path, name): vars(owner)[name] for name in names})
            if hasattr(type(owner), "set_epoch") and hasattr(owner, "epoch"):
                values[path, "epoch"] = owner.epoch  # A Hugging Face stream keeps it in a tensor.
        return _plain(values)


def _plain(values: Values) -> Values:
    """Those that load with `weights_only=True`."""
    numbers = {key: value.item() for key, value in values.items() if isinstance(value, np.number | np.bool_)}
    return {**{key: value for key, value in values.items() if type(value) in _PLAIN}, **numbers}
