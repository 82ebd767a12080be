"""Checkpoints whose tables do not fit in a trainer's memory."""

import os
import zipfile
from pathlib import Path
from typing import Any

import torch
from typing_extensions import override

from lightning_lockstep.bridge.checkpoint_io import WholeCheckpointIO
from lightning_lockstep.remote import archive


class MappedCheckpointIO(WholeCheckpointIO):
    """Writes local files in pieces, and maps them rather than reading them."""

    def __init__(self) -> None:
        super().__init__(archive.save)

    @override
    def load_checkpoint(
        self, path: str | Path, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        if os.path.isfile(path) and zipfile.is_zipfile(path):
            return torch.load(path, map_location=map_location, weights_only=weights_only, mmap=True)
        return super().load_checkpoint(path, map_location, weights_only)
