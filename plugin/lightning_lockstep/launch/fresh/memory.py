"""Handing large buffers to ranks without a copy for each.

A buffer is written once to a file that has no name, and every rank maps that copy-on-write: reading costs nothing, and
a page that a rank edits becomes its own. On Linux the file is a memfd, which does not count against /dev/shm. A buffer
that is a map of a file already is not written at all. The caller's own memory is only read.
"""

import ctypes
import mmap
import os
import tempfile
from dataclasses import dataclass
from typing import IO, Any, Self

from lightning_lockstep.errors import LockstepError
from lightning_lockstep.launch.fresh.mapped_files import MappedFiles
from lightning_lockstep.parameter_server.mapped import MAP_NORESERVE

_OWN_FILE_FROM_BYTES = 32 << 20
_MAX_FILES = 200  # Their descriptors go to a rank in one message, which holds at most 253.
_ALIGNMENT = 64


@dataclass(frozen=True)
class Block:
    """Where a rank finds a buffer. `file` is a path, or an index into the descriptors that it was sent.

    With `write_through`, the rank's edits reach the file, as the caller's own do. `inode` is what the path led to.
    """

    file: int | str
    offset: int
    size_bytes: int
    write_through: bool = False
    inode: int | None = None


def anonymous_file() -> IO[bytes]:
    """A file that is gone once nothing has it open or mapped."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("lockstep"), "w+b")
    return tempfile.TemporaryFile()


class BlockWriter:
    """The caller's side: turns buffers into blocks."""

    def __init__(self) -> None:
        self._common = anonymous_file()
        self.descriptors = [self._common.fileno()]
        self._blocks: dict[tuple[int, int], tuple[Block, object]] = {}
        self._mapped_files = MappedFiles()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._common.close()
        for descriptor in self.descriptors[1:]:
            os.close(descriptor)

    def add(self, owner: object, address: int, size_bytes: int, *, will_change: bool = False) -> Block:
        """The block for the memory that `owner` keeps alive. `will_change` says that training writes to it."""
        key = address, size_bytes
        if key not in self._blocks:
            block = self._in_mapped_file(address, size_bytes, will_change)
            # The owner is kept so that no other buffer can take its address while we pickle.
            self._blocks[key] = block or self._copied(address, size_bytes), owner
        return self._blocks[key][0]

    def _in_mapped_file(self, address: int, size_bytes: int, will_change: bool) -> Block | None:
        region = self._mapped_files.find(address, size_bytes)
        # Ranks that trained on one shared map would each apply their update to the same weights.
        if region is None or (will_change and region.shared):
            return None
        offset = region.offset + address - region.start
        return Block(region.path, offset, size_bytes, region.shared and region.writable, region.inode)

    def _copied(self, address: int, size_bytes: int) -> Block:
        """A large copy has a file to itself, so that its memory is freed when the ranks drop it."""
        if size_bytes < _OWN_FILE_FROM_BYTES or len(self.descriptors) >= _MAX_FILES:
            return Block(0, _append(self._common, address, size_bytes), size_bytes)
        with anonymous_file() as file:
            self.descriptors.append(os.dup(file.fileno()))
            return Block(len(self.descriptors) - 1, _append(file, address, size_bytes), size_bytes)


def _append(file: IO[bytes], address: int, size_bytes: int) -> int:
    offset = file.tell()
    offset += (address - offset) % _ALIGNMENT  # vectorised kernels may round differently at another alignment
    file.seek(offset)
    file.write((ctypes.c_char * size_bytes).from_address(address))
    file.flush()
    return offset


class BlockReader:
    """A rank's side: maps each file once."""

    def __init__(self, descriptors: list[int]) -> None:
        self._descriptors = descriptors
        self._maps: dict[tuple[int | str, bool], mmap.mmap] = {}

    def map(self, file: int | str, offset: int, size_bytes: int, write_through: bool, inode: int | None) -> memoryview:
        key = file, write_through
        if key not in self._maps:
            flags = mmap.MAP_SHARED if write_through else mmap.MAP_PRIVATE | MAP_NORESERVE
            if isinstance(file, int):
                self._maps[key] = mmap.mmap(self._descriptors[file], 0, flags)
            else:
                with open(file, "r+b" if write_through else "rb") as opened:
                    if os.fstat(opened.fileno()).st_ino != inode:
                        raise LockstepError(f"{file} was replaced while the ranks started. Load it again.")
                    self._maps[key] = mmap.mmap(opened.fileno(), 0, flags)
        return memoryview(self._maps[key])[offset : offset + size_bytes]
