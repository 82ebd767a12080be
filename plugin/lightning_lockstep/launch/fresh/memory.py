"""Handing large buffers to ranks without a copy for each.

A buffer is written once to a file that has no name, and every rank maps that copy-on-write: reading costs nothing, and
a page that a rank edits becomes its own. On Linux the file is a memfd, which does not count against /dev/shm. A buffer
that is a map of a file already is not written at all.
"""

import ctypes
import mmap
import os
import sys
import sysconfig
import tempfile
import threading
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import IO, Any, Self

import torch

from lightning_lockstep.health import stacks
from lightning_lockstep.launch.fresh import pages

# Above this, the caller gives up its own copy too. glibc gives any allocation this large a mapping of its own.
ADOPTED_FROM_BYTES = 32 << 20
_MAX_FILES = 200  # they all go to a rank in one message
_ALIGNMENT = 64
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # or a private map of a file larger than memory is refused

# The files that now back buffers of this process, by the buffer's address, for as long as the buffer lives.
_adopted: dict[int, IO[bytes]] = {}


@dataclass(frozen=True)
class Block:
    """Where a rank finds a buffer. `file` is a path, or an index into the descriptors that it was sent."""

    file: int | str
    offset: int
    size_bytes: int
    write_through: bool = False


def anonymous_file() -> IO[bytes]:
    """A file that is gone once nothing has it open or mapped."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("lockstep"), "w+b")
    return tempfile.TemporaryFile()


def _view(address: int, size_bytes: int) -> memoryview:
    return memoryview((ctypes.c_char * size_bytes).from_address(address))


class BlockWriter:
    """The caller's side: turns buffers into blocks."""

    def __init__(self) -> None:
        self._common = anonymous_file()
        self.descriptors = [self._common.fileno()]
        self._blocks: dict[tuple[int, int], tuple[Block, object]] = {}
        self._map = pages.AddressSpace()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._common.close()
        for descriptor in self.descriptors[1:]:
            os.close(descriptor)

    def read(self, address: int, size_bytes: int) -> bytes:
        return ctypes.string_at(address, size_bytes)

    def add(self, owner: object, address: int, size_bytes: int, *, will_change: bool = False) -> Block:
        """The block for the memory that `owner` keeps alive. `will_change` says that training writes to it."""
        key = address, size_bytes
        if key not in self._blocks:
            block = self._in_mapped_file(address, size_bytes, will_change)
            if block is None and not will_change:
                block = self._in_own_file(owner, address, size_bytes)
            # The owner is kept so that no other buffer can take its address while we pickle.
            self._blocks[key] = block or self._copied(address, size_bytes), owner
        return self._blocks[key][0]

    def _in_mapped_file(self, address: int, size_bytes: int, will_change: bool) -> Block | None:
        region = self._map.find_file(address, size_bytes)
        if region is None or (will_change and region.shared) or not self._map.equals_file(region):
            return None
        offset = region.offset + address - region.start
        if region.has_name():
            return Block(region.path, offset, size_bytes, region.shared and region.writable)
        # Shared memory without a name is some process's working state, so ranks get it as it is now.
        if region.shared or len(self.descriptors) >= _MAX_FILES or (descriptor := region.descriptor()) is None:
            return None
        self.descriptors.append(os.dup(descriptor))
        return Block(len(self.descriptors) - 1, offset, size_bytes)

    def _in_own_file(self, owner: object, address: int, size_bytes: int) -> Block | None:
        if size_bytes < ADOPTED_FROM_BYTES or len(self.descriptors) >= _MAX_FILES:
            return None
        # The file starts on a page boundary, so that the buffer's pages and the file's coincide.
        offset = address % mmap.PAGESIZE
        file = _adopted.get(address)
        if file is None or not self._map.still_mirrors(file.fileno(), address, size_bytes):
            if file is None and len(_adopted) >= _MAX_FILES:
                return None
            if _other_threads_may_write() or _is_pinned(address, size_bytes):
                return None
            if not pages.AddressSpace().can_remap(address, size_bytes, file.fileno() if file else None):
                return None
            _release(address)
            file = _adopted[address] = anonymous_file()
            weakref.finalize(owner, _release, address, file).atexit = False
            pages.move_to_file(file.fileno(), address, size_bytes)
        self.descriptors.append(os.dup(file.fileno()))
        return Block(len(self.descriptors) - 1, offset, size_bytes)

    def _copied(self, address: int, size_bytes: int) -> Block:
        """A large copy has a file to itself, so that its memory is freed when the ranks drop it."""
        if size_bytes < ADOPTED_FROM_BYTES or len(self.descriptors) >= _MAX_FILES:
            return Block(0, _append(self._common, address, size_bytes), size_bytes)
        with anonymous_file() as file:
            self.descriptors.append(os.dup(file.fileno()))
            return Block(len(self.descriptors) - 1, _append(file, address, size_bytes), size_bytes)


def _other_threads_may_write() -> bool:
    """Whether another thread runs the user's code or a pool's task. Those of a kernel or a progress bar do neither."""
    with stacks.collector_paused():
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        return any(_is_users_work(frame) for top in frames.values() for frame, _ in stacks.stack_of(top))


def _is_users_work(frame: FrameType) -> bool:
    path, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
    installed = "-packages" in path or path.startswith(("<frozen", sysconfig.get_path("stdlib")))
    return frame.f_code.co_qualname == "_WorkItem.run" or not (installed or module.startswith("lightning_lockstep."))


def _is_pinned(address: int, size_bytes: int) -> bool:
    """After `cudaHostRegister`, the GPU would go on using the old pages."""
    return torch.cuda.is_initialized() and torch.frombuffer(_view(address, size_bytes), dtype=torch.uint8).is_pinned()


def _append(file: IO[bytes], address: int, size_bytes: int) -> int:
    offset = file.tell()
    offset += (address - offset) % _ALIGNMENT  # vectorised kernels may round differently at another alignment
    file.seek(offset)
    file.write(_view(address, size_bytes))
    file.flush()
    return offset


def _release(address: int, only: IO[bytes] | None = None) -> None:
    file = _adopted.get(address)
    if file is not None and only in (None, file):
        _adopted.pop(address).close()


class BlockReader:
    """A rank's side: maps each file once."""

    def __init__(self, descriptors: list[int]) -> None:
        self._descriptors = descriptors
        self._maps: dict[tuple[int | str, bool], mmap.mmap] = {}

    def map(self, file: int | str, offset: int, size_bytes: int, write_through: bool) -> memoryview:
        key = file, write_through
        if key not in self._maps:
            flags = mmap.MAP_SHARED if write_through else mmap.MAP_PRIVATE | _MAP_NORESERVE
            if isinstance(file, int):
                self._maps[key] = mmap.mmap(self._descriptors[file], 0, flags)
            else:
                with open(file, "r+b" if write_through else "rb") as opened:
                    self._maps[key] = mmap.mmap(opened.fileno(), 0, flags)
        return memoryview(self._maps[key])[offset : offset + size_bytes]
