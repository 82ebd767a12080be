"""Telling a damaged checkpoint from a store that fails. Torch's files are zip archives."""

import zipfile
from collections.abc import Callable
from typing import IO, Any

import fsspec

_ZIP_START = b"PK\x03\x04"
_OLD_FORMAT_START = b"\x80\x02\x8a\x0a"  # a pickle of torch's magic number


def is_damaged(path: str) -> bool:
    """Whether the file's own bytes prove it. One that cannot be read, or is in torch's old format, may be sound."""
    try:
        filesystem, inner_path = fsspec.core.url_to_fs(path)
        with filesystem.open(inner_path, "rb") as file:
            return file.read(4) != _OLD_FORMAT_START and not _passes(_has_right_checksums, file)
    except Exception:  # each store has errors of its own
        return False


def is_truncated(path: str) -> bool:
    """Whether the file begins as an archive and lacks an archive's end. It raises if the store does."""
    filesystem, inner_path = fsspec.core.url_to_fs(path)
    if filesystem.isdir(inner_path):  # as a user's own CheckpointIO may write
        return False
    with filesystem.open(inner_path, "rb") as file:
        return _ZIP_START.startswith(file.read(4)) and not _passes(zipfile.is_zipfile, file)


def _has_right_checksums(file: IO[bytes]) -> bool:
    with zipfile.ZipFile(file) as archive:
        has_checksums = any(record.CRC for record in archive.infolist())  # torch can be told to leave them out
        return not has_checksums or archive.testzip() is None


def _passes(test: Callable[[Any], bool], file: IO[bytes]) -> bool:
    """Raises the error of a read that failed, which `zipfile` would report as a bad archive."""
    watched = _WatchedFile(file)
    try:
        has_passed = test(watched)
    except Exception:  # random bytes can raise nearly anything
        has_passed = False
    if watched.error is not None:
        raise watched.error
    return has_passed


class _WatchedFile:
    def __init__(self, file: IO[bytes]) -> None:
        self.error: Exception | None = None
        self._file = file

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def read(self, size: int = -1) -> bytes:
        try:
            return self._file.read(size)
        except Exception as error:
            self.error = error
            raise
