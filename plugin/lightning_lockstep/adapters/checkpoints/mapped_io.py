"""Checkpoints whose tables do not fit in a trainer's memory."""

import copy
import os
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree
from typing_extensions import override

from lightning_lockstep.adapters.checkpoints import entry
from lightning_lockstep.adapters.checkpoints.writing import WholeCheckpointIO
from lightning_lockstep.parameter_server import archive, mapped

_MAY_HOLD_TABLES = ("state_dict", "optimizer_states", entry.KEY)


class MappedCheckpointIO(WholeCheckpointIO):
    """Writes local files in pieces, and maps them rather than reading them."""

    def __init__(self) -> None:
        super().__init__(archive.save)

    @override
    def load_checkpoint(self, path: str | Path, map_location: Any = "cpu", **options: Any) -> dict[str, Any]:  # type: ignore[override]
        if not os.path.isfile(path) or not zipfile.is_zipfile(path):
            return super().load_checkpoint(path, map_location, **options)
        # A Lightning that does not pass `weights_only` loads any pickle.
        checkpoint = torch.load(path, map_location, mmap=True, weights_only=options.get("weights_only", False))
        # Callbacks and hooks keep what they are given, and a map of a file that is written over ends in SIGBUS.
        for key in checkpoint.keys() - _MAY_HOLD_TABLES:
            checkpoint[key] = copy.deepcopy(checkpoint[key])
        for value in pytree.tree_leaves([checkpoint.get(key) for key in _MAY_HOLD_TABLES]):
            if type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided:
                mapped.claim(value)
        return checkpoint
