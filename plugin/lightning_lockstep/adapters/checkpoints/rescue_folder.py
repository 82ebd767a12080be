"""The files in `rescue_dir`. A name says which model a file is of, and its step."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from torch.nn.parameter import is_lazy

_LOCK_TIMEOUT_S = 60


class Rescued(NamedTuple):
    step: int
    path: Path


def model_digest(module: Any) -> str:
    """Of its class, its parameters' shapes and its plain hyperparameters. A batch size may follow the ranks."""
    shapes = [(name, None if is_lazy(weight) else tuple(weight.shape)) for name, weight in module.named_parameters()]
    settings = {
        str(name): value
        for name, value in dict(module.hparams_initial).items()
        if isinstance(value, int | float | str) and "batch_size" not in str(name)
    }
    return hashlib.sha256(repr((type(module).__qualname__, shapes, sorted(settings.items()))).encode()).hexdigest()[:12]


class RescueFolder:
    """Survivors cannot talk to each other, so they take turns by a lock. It ends with the process that holds it."""

    def __init__(self, folder: Path, model: str) -> None:
        self._folder = folder
        self._prefix = f"rescue-{model}-step="
        self._lock_path = folder / f".{model}.lock"

    def latest(self) -> Rescued | None:
        """It waits for a file that is being written."""
        with self._locked():
            return max(self._own(), default=None)

    def of_other_models(self) -> list[Path]:
        return [path for path in sorted(self._folder.glob("rescue-*.ckpt")) if not path.name.startswith(self._prefix)]

    def add(self, step: int, write: Callable[[Path], None]) -> Path | None:
        """Returns None if the folder has that step or a later one. Earlier ones go once the new file is whole."""
        with self._locked():
            earlier = self._own()
            if any(found.step >= step for found in earlier):
                return None
            write(path := self._folder / f"{self._prefix}{step}.ckpt")
            for found in earlier:
                found.path.unlink(missing_ok=True)
            return path

    def clear(self) -> None:
        for path in (*(found.path for found in self._own()), self._lock_path):
            path.unlink(missing_ok=True)

    def _own(self) -> list[Rescued]:
        steps = ((path.stem.removeprefix(self._prefix), path) for path in self._folder.glob(f"{self._prefix}*.ckpt"))
        return [Rescued(int(step), path) for step, path in steps if step.isdecimal()]

    def _locked(self) -> FileLock:
        self._folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self._lock_path, timeout=_LOCK_TIMEOUT_S)
