"""Checkpoints whose tables do not fit in a trainer's memory."""

import copy
import os
import zipfile
from pathlib import Path
from typing import Any

import torch
from typing_extensions import override

from lightning_lockstep.adapters.checkpoints import entry
from lightning_lockstep.adapters.checkpoints.unpickling import read_checkpoint
from lightning_lockstep.adapters.checkpoints.writing import WholeCheckpointIO

_MAY_HOLD_TABLES = ("state_dict", "optimizer_states", entry.KEY)


class MappedCheckpointIO(WholeCheckpointIO):
    """Maps local files rather than reading them."""

    @override
    def load_checkpoint(
        self, path: str | Path, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        if not os.path.isfile(path) or not zipfile.is_zipfile(path):
            return read_checkpoint(path, map_location, weights_only)
        checkpoint = torch.load(path, map_location, mmap=True, weights_only=weights_only)
        # Callbacks and hooks keep what they are given, and a map of a file that is written over ends in SIGBUS.
        for key in checkpoint.keys() - _MAY_HOLD_TABLES:
            checkpoint[key] = copy.deepcopy(checkpoint[key])
        return checkpoint
