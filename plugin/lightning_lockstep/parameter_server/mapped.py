"""Tables that are maps of files, so that a trainer can hold and read them without room for them in memory.

The kernel would drop the pages that were read when it ran short, but schedulers end a job by its resident size. So
`pieces` drops them as it goes, from the maps that Lockstep made and from no others.
"""

import ctypes
import math
import mmap
import os
import sys
import tempfile
import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from typing import IO

import numpy as np
import torch
from torch import Tensor

from lightning_lockstep.errors import LockstepWarning

PIECE_BYTES = 1 << 20
LARGE_BYTES = 4 << 20

_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # or a private map larger than memory is refused
_FAULT_BYTES = 2 << 20  # a page fault can map this much around its address
# A page's flags in /proc/self/pagemap.
_PRESENT_OR_SWAPPED = np.uint64(3 << 62)
_FROM_THE_FILE = np.uint64(1 << 61)

# The addresses of Lockstep's own maps, for as long as each lives.
_own_maps: set[range] = set()


def from_pieces(contents: Iterable[memoryview], shape: tuple[int, ...], dtype: torch.dtype, *, in_file: bool) -> Tensor:
    """A tensor with these bytes. With `in_file`, it maps a nameless temporary file, if there is room for one."""
    size_bytes = math.prod(shape) * dtype.itemsize
    file = _reserve(size_bytes) if in_file else None
    if file is None:
        tensor = torch.empty(shape, dtype=dtype)
        rest = bytes_of(tensor)
        for piece in contents:
            rest[: len(piece)] = piece
            rest = rest[len(piece) :]
        return tensor
    with file:
        for piece in contents:
            file.write(piece)
        file.flush()
        tensor = torch.frombuffer(_map(file.fileno(), size_bytes), dtype=dtype).view(shape)
    claim(tensor)
    return tensor


def claim(tensor: Tensor) -> None:
    """Note that Lockstep has mapped this tensor from a file, so that `pieces` may drop its pages."""
    storage = tensor.untyped_storage()
    extent = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
    _own_maps.add(extent)
    weakref.finalize(storage, _own_maps.discard, extent)


def filled(shape: tuple[int, ...], dtype: torch.dtype, value: float) -> Tensor:
    """As `torch.full`, but in a file if it is large."""
    size_bytes = math.prod(shape) * dtype.itemsize
    if size_bytes <= LARGE_BYTES:
        return torch.full(shape, value, dtype=dtype)
    piece = bytes_of(torch.full((PIECE_BYTES // dtype.itemsize,), value, dtype=dtype))
    contents = (piece[: size_bytes - start] for start in range(0, size_bytes, PIECE_BYTES))
    return from_pieces(contents, shape, dtype, in_file=True)


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor on the CPU."""
    return tensor.view(-1).view(torch.uint8).numpy().data


def pieces(memory: memoryview) -> Iterator[memoryview]:
    """All of `memory`, in order. If it is in a map that was claimed, what has been read stops being resident."""
    address = np.frombuffer(memory, np.uint8).ctypes.data
    extent = _own_map_around(address) if len(memory) > LARGE_BYTES else None
    for start in range(0, len(memory), PIECE_BYTES):
        yield memory[start : start + PIECE_BYTES]
        if extent is not None:
            at = address + start
            _release(max(at - _FAULT_BYTES, extent.start), min(at + PIECE_BYTES + _FAULT_BYTES, extent.stop))


def _reserve(size_bytes: int) -> IO[bytes] | None:
    with ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.TemporaryFile(prefix="lockstep-"))
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size_bytes)
        except OSError as error:
            warnings.warn(
                f"A remote tensor of {size_bytes >> 20} MiB is held in this trainer's memory, because it cannot have a "
                f"temporary file: {error}. Set TMPDIR to a folder with room for the remote weights and their state.",
                LockstepWarning,
                stacklevel=1,
            )
            return None
        stack.pop_all()
        return file


def _map(descriptor: int, size_bytes: int) -> ctypes.Array:
    """Map the file through libc, because Python's `mmap` would keep a descriptor open for each table."""
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE
    address = _libc().mmap(None, size_bytes, access, flags, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), f"Cannot map {size_bytes} bytes: {os.strerror(ctypes.get_errno())}")
    memory = (ctypes.c_ubyte * size_bytes).from_address(address)
    weakref.finalize(memory, _libc().munmap, address, size_bytes).atexit = False  # type: ignore[misc]
    return memory


def _release(start: int, stop: int) -> None:
    """Unmap the pages if the kernel says that none was written to: the file would not have those values."""
    start += -start % mmap.PAGESIZE
    count = (stop - start) // mmap.PAGESIZE
    with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        pagemap.seek(start // mmap.PAGESIZE * 8)
        pages = np.frombuffer(pagemap.read(count * 8), np.uint64)
        held = pages[pages & _PRESENT_OR_SWAPPED != 0]
        if len(pages) == count and len(held) and np.all(held & _FROM_THE_FILE):
            _libc().madvise(start, count * mmap.PAGESIZE, mmap.MADV_DONTNEED)


@cache
def _libc() -> ctypes.CDLL:
    libc, address, size, number = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes, libc.mmap.restype = (address, size, number, number, number, ctypes.c_long), address
    libc.munmap.argtypes, libc.madvise.argtypes = (address, size), (address, size, number)
    return libc


def _own_map_around(address: int) -> range | None:
    return next((extent for extent in _own_maps.copy() if address in extent), None)
