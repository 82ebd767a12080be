"""Telling which Lightning is at work, and refusing one that the adapter was not written for."""

import importlib.util
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import lightning
from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.utilities import compile as compile_utilities
from packaging.specifiers import SpecifierSet

from lightning_lockstep.errors import ConfigurationError

TESTED_LIGHTNING = ">=2.6.6,<2.7"
_OTHER_CONNECTOR = "pytorch_lightning.trainer.connectors.accelerator_connector"
_SWITCH = "replace `pytorch_lightning` with `lightning.pytorch` in your imports"


class NamespaceError(ConfigurationError, TypeError):
    """Also a TypeError, which is what Lightning raises for a model of the wrong class."""


def check_lightning_version() -> None:
    if not SpecifierSet(TESTED_LIGHTNING).contains(lightning.__version__, prereleases=True):
        raise ConfigurationError(
            f"Lockstep relies on Lightning's internals and was not tested with lightning {lightning.__version__}: "
            f"run `pip install 'lightning{TESTED_LIGHTNING}'`."
        )


def refuse_mps(strategy: Any) -> None:
    """Lightning does this for a Strategy object, and for names with "ddp" in them."""
    if isinstance(strategy.accelerator, MPSAccelerator):
        raise ConfigurationError(
            "Lockstep cannot run on Apple's MPS, which is one device and has no collectives. Pass accelerator='cpu' "
            "for ranks on the CPU, or strategy='auto' for that one device."
        )


def called_by_lightning() -> bool:
    """Whether the nearest caller outside this package is Lightning, rather than the user's code."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((name for name in names if not name.startswith("lightning_lockstep.")), "").startswith("lightning.")


def explain_other_namespace() -> None:
    """Replace the puzzling errors that mixing in `pytorch_lightning` gives.

    Lightning raises them before it calls any strategy, so unlike the other patches these two cannot be made on an
    instance. They change only which error a failing call raises.
    """
    check_model = compile_utilities._check_mixed_imports

    def check_mixed_imports(model: object) -> None:
        if any(base.__module__.startswith("pytorch_lightning.") for base in type(model).__mro__):
            raise NamespaceError(
                f"{type(model).__name__} is a `pytorch_lightning` module, but Lockstep and this Trainer are built on "
                f"`lightning.pytorch`: {_SWITCH}."
            )
        check_model(model)

    compile_utilities._check_mixed_imports = check_mixed_imports  # type: ignore[assignment]
    if _OTHER_CONNECTOR in sys.modules:
        _guard_other_trainer(sys.modules[_OTHER_CONNECTOR])
    else:
        sys.meta_path.insert(0, _OnImport(_OTHER_CONNECTOR, _guard_other_trainer))


def _guard_other_trainer(connector: ModuleType) -> None:
    check = connector._AcceleratorConnector._check_config_and_set_final_flags

    def check_strategy(self: object, strategy: object, *args: Any, **kwargs: Any) -> None:
        name = strategy if isinstance(strategy, str) else type(strategy).__module__
        if name.startswith(("lockstep", "lightning_lockstep.")):
            raise NamespaceError(f"Lockstep does not work with the Trainer of `pytorch_lightning`: {_SWITCH}.")
        check(self, strategy, *args, **kwargs)

    connector._AcceleratorConnector._check_config_and_set_final_flags = check_strategy


class _OnImport:
    """Calls back once a module has been imported, so that we need not import a second Lightning ourselves."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_then_call(module: ModuleType) -> None:
                execute(module)
                self._callback(module)

            spec.loader.exec_module = execute_then_call
        return spec
