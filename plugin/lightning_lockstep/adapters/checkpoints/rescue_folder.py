"""The files in `rescue_dir`. A name says which model a file is of, and its step."""

import hashlib
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.nn.parameter import is_lazy

from lightning_lockstep.adapters.checkpoints.damage import is_truncated
from lightning_lockstep.adapters.checkpoints.shared_folder import SharedFolder

log = logging.getLogger("lightning.pytorch.lockstep")

_NAME = re.compile(r"rescue-(?P<model>\w+)-step=(?P<step>\d+)\.ckpt")


class Rescued(NamedTuple):
    step: int
    path: str


def model_digest(module: Any) -> str:
    """Of its class, its parameters' shapes and its plain hyperparameters. A batch size may follow the ranks."""
    shapes = [(name, None if is_lazy(weight) else tuple(weight.shape)) for name, weight in module.named_parameters()]
    settings = {
        path: value
        for name, setting in dict(module.hparams_initial).items()
        for path, value in _plain_values(str(name), setting)
        if "batch_size" not in path
    }
    return hashlib.sha256(repr((type(module).__qualname__, shapes, sorted(settings.items()))).encode()).hexdigest()[:12]


def _plain_values(path: str, value: Any) -> Iterator[tuple[str, int | float | str]]:
    """The numbers and strings in a hyperparameter, also those within its lists and dictionaries."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None and omegaconf.OmegaConf.is_config(value):
        value = omegaconf.OmegaConf.to_container(value, resolve=False)  # An interpolation may name this run's folder.
    if isinstance(value, int | float | str):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if isinstance(key, int | str):
                yield from _plain_values(f"{path}.{key}", item)


class RescueFolder:
    """`folder` is a path or an fsspec URL. Survivors cannot talk to each other, so they take turns in it."""

    def __init__(self, folder: str, model: str) -> None:
        self._folder = SharedFolder(folder)
        self._model = model

    def latest(self) -> Rescued | None:
        """It waits for a file that is being written, and raises if no rescue could be written here."""
        with self._folder.turn():
            for step, name in sorted(self._own().items(), reverse=True):
                path = self._folder.path_of(name)
                if not is_truncated(path):
                    return Rescued(step, path)
                log.warning("%s is passed over, since it was not written to its end.", path)
        return None

    def of_other_models(self) -> list[str]:
        return [self._folder.path_of(found[0]) for found in self._files() if found["model"] != self._model]

    def add(self, step: int, write: Callable[[str], None]) -> str | None:
        """Returns None if the folder has that step or a later one. Earlier ones go once the new file is whole."""
        with self._folder.turn(unless=lambda: self._has_reached(step)) as is_needed:
            if not is_needed:
                return None
            self._remove(name for other, name in self._own().items() if other >= step)  # all of them are cut short
            path = self._folder.path_of(f"rescue-{self._model}-step={step}.ckpt")
            write(path)
            saved = self._own()
            if step not in saved:  # Lightning's own writer hides a PermissionError
                raise OSError(f"{path} is not there after it was written.")
            self._remove(name for other, name in saved.items() if other < step)
            return path

    def clear(self) -> None:
        self._remove(self._own().values())

    def _has_reached(self, step: int) -> bool:
        names = (name for other, name in self._own().items() if other >= step)
        return any(not is_truncated(self._folder.path_of(name)) for name in names)

    def _own(self) -> dict[int, str]:
        """The names of this model's files, by step."""
        return {int(found["step"]): found[0] for found in self._files() if found["model"] == self._model}

    def _files(self) -> list[re.Match[str]]:
        return [found for name in self._folder.names() if (found := _NAME.fullmatch(name))]

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._folder.remove(name)
