"""Checkpoints that are whole or absent.

Lightning writes to the system's temporary folder and moves the file. Between file systems that is a copy over the
previous checkpoint, which a kill or a full disk leaves in ruins.
"""

import errno
import os
import secrets
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.plugins.io import TorchCheckpointIO
from typing_extensions import override

from lightning_lockstep.adapters.namespaces import namespace_of
from lightning_lockstep.job.lifetime import current_world

Save = Callable[[dict[str, Any], IO[bytes]], None]


class WholeCheckpointIO(TorchCheckpointIO):
    def __init__(self, save: Save | None = None) -> None:
        """`save` takes the place of `torch.save` for local files."""
        self._save = save

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        filesystem, local_path = fsspec.core.url_to_fs(str(path))
        if storage_options is None and isinstance(filesystem, LocalFileSystem):
            write_whole(checkpoint, Path(local_path), self._save)
        else:  # object stores replace whole objects by themselves
            super().save_checkpoint(checkpoint, path, storage_options)


def save_whole(strategy: Any, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
    """All ranks call it, and rank 0 writes. It does not communicate. A user's own CheckpointIO is used as it is."""
    if not strategy.is_global_zero:
        return
    writer, lightning = strategy.checkpoint_io, namespace_of(strategy)
    plain = lightning.plugins.TorchCheckpointIO
    if type(writer) is plain:
        writer = WholeCheckpointIO()
    elif isinstance(writer, lightning.WrappingCheckpointIO) and type(writer.checkpoint_io) is plain:
        writer._checkpoint_io = WholeCheckpointIO()  # for good, since AsyncCheckpointIO writes later
    world = current_world()
    with world.saving() if world else nullcontext():
        writer.save_checkpoint(checkpoint, path, storage_options=storage_options)


def write_whole(checkpoint: dict[str, Any], path: Path, save: Save | None = None) -> None:
    """Write beside `path`, sync, and rename. Where Linux allows it the draft has no name, so a kill leaves nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(6)}.partial")
    nameless = _open_nameless(path.parent)
    try:
        with nameless or open(draft, "x+b") as file:
            _serialize(save or torch.save, checkpoint, file)
            os.fsync(file.fileno())
            if nameless:
                # Any `src_dir_fd` makes Python call linkat, which can follow the link in /proc.
                os.link(f"/proc/self/fd/{file.fileno()}", draft, src_dir_fd=file.fileno(), follow_symlinks=True)
        draft.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        reason = f"{error.strerror}. The checkpoint was not saved, and earlier ones are intact"
        raise OSError(error.errno, reason, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def _serialize(save: Save, checkpoint: dict[str, Any], file: IO[bytes]) -> None:
    try:
        save(checkpoint, file)
    except RuntimeError as error:
        # Torch's writer fails again as it closes the archive, and hides what stopped the write.
        if isinstance(error.__context__, OSError | KeyboardInterrupt):
            raise error.__context__ from None
        raise
    file.flush()


def _open_nameless(folder: Path) -> IO[bytes] | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):  # NFS and some others lack it
            return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "w+b")
    return None
