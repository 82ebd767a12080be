"""Reading a checkpoint without running code that is in it, unless the user has asked for that.

Lightning 2.5 unpickles anything, and 2.6 does for a URL that starts with "http". Torch's own default refuses all but
tensors, plain containers and the classes that the user has allowed.
"""

import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec
import torch

from lightning_lockstep.adapters.checkpoints.writing import WholeCheckpointIO
from lightning_lockstep.adapters.namespaces import namespace_of
from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.errors import ConfigurationError


def read_checkpoint(path: str | Path, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
    """`weights_only=None` leaves the choice to torch, so that its environment variables count."""
    filesystem, inner_path = fsspec.core.url_to_fs(str(path))
    with filesystem.open(inner_path, "rb") as file:
        return torch.load(file, map_location, weights_only=weights_only)


@contextmanager
def without_running_code(strategy: Any, path: str) -> Iterator[None]:
    """For loading a file that the user did not name. It covers subclasses and wrappers of Lightning's reader too."""
    patches = Patches()
    for reader in (namespace_of(strategy).plugins.TorchCheckpointIO, WholeCheckpointIO):
        patches.set(sys.modules[reader.load_checkpoint.__module__], "pl_load", read_checkpoint)
    try:
        yield
    except pickle.UnpicklingError as error:
        raise ConfigurationError(
            f"{path} was not loaded, since it holds objects that could run code. If you trust it, allow their classes "
            "with torch.serialization.add_safe_globals, or set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1. The error above "
            "names the first."
        ) from error
    finally:
        patches.undo()
