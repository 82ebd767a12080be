"""Checkpoints that are whole or absent.

Lightning writes to the system's temporary folder and moves the file. Between file systems that is a copy over the
previous checkpoint, which a kill or a full disk leaves in ruins. It also says nothing if a store denies the write.
"""

import errno
import io
import os
import posixpath
import secrets
import shutil
import tempfile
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

_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EACCES, errno.EXDEV, errno.EINVAL)


class WholeCheckpointIO(TorchCheckpointIO):
    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        if storage_options is None:
            write_whole(checkpoint, path)
        else:  # Lightning explains why it cannot take them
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


def without_background(checkpoint_io: Any) -> Any:
    """The CheckpointIO that does the work, if `checkpoint_io` only moves that to a thread."""
    while isinstance(checkpoint_io, namespace_of(checkpoint_io).plugins.AsyncCheckpointIO):
        checkpoint_io = checkpoint_io.checkpoint_io
    return checkpoint_io


def has_torchs_format(checkpoint_io: Any) -> bool:
    """A CheckpointIO of the user's own may have any format."""
    inner = without_background(checkpoint_io)
    return type(inner) is namespace_of(inner).plugins.TorchCheckpointIO or isinstance(inner, WholeCheckpointIO)


def write_whole(checkpoint: dict[str, Any], path: str | Path) -> None:
    """Write to a disk, a mounted object store or an fsspec URL."""
    filesystem, inner_path = fsspec.core.url_to_fs(str(path))
    filesystem.makedirs(posixpath.dirname(inner_path), exist_ok=True)
    if type(filesystem) is not LocalFileSystem:
        content = io.BytesIO()
        _serialize(checkpoint, content)
        with filesystem.transaction:
            filesystem.pipe_file(inner_path, content.getvalue())
    elif _can_rename_in(Path(inner_path).parent):
        _write_and_rename(checkpoint, Path(inner_path))
    else:
        _write_and_copy(checkpoint, Path(inner_path))


def _can_rename_in(folder: Path) -> bool:
    """Try it on an empty folder, which is no object in a store. A file would stay where none may be deleted."""
    trial = folder / f".{secrets.token_hex(6)}"
    try:
        trial.mkdir()
        trial = trial.replace(trial.with_suffix(".renamed"))
    except OSError as error:
        return error.errno not in _UNSUPPORTED  # A full disk, above all, is no reason to write over a checkpoint.
    finally:
        with suppress(OSError):
            trial.rmdir()
    return True


def _write_and_rename(checkpoint: dict[str, Any], path: Path) -> None:
    """Write beside `path`, sync, and rename. Where Linux allows it the draft has no name, so a kill leaves nothing."""
    draft = path.with_name(f".{secrets.token_hex(6)}.partial")
    nameless = _open_nameless(path.parent)
    try:
        with nameless or open(draft, "xb") as file:
            _serialize(checkpoint, file)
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


def _write_and_copy(checkpoint: dict[str, Any], path: Path) -> None:
    """A mounted object store takes a file in one pass. So `path` is opened only once all of its bytes are at hand."""
    with tempfile.TemporaryFile(prefix="lockstep-") as draft:
        _serialize(checkpoint, draft)
        draft.seek(0)
        file = path.open("wb")
        try:
            with file:
                shutil.copyfileobj(draft, file)
        except BaseException:
            with suppress(OSError):  # a part of a file would pass for the latest checkpoint
                path.unlink()
            raise


def _serialize(checkpoint: dict[str, Any], file: IO[bytes]) -> None:
    try:
        torch.save(checkpoint, file)
    except RuntimeError as error:
        # Torch's writer fails again as it closes the archive, and hides what stopped the write.
        if isinstance(error.__context__, OSError | KeyboardInterrupt):
            raise error.__context__ from None
        raise
    file.flush()


def _open_nameless(folder: Path) -> IO[bytes] | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):  # NFS and some others lack it
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None
