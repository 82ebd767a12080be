"""Tables that are maps of files, so that a trainer can hold and read them without room for them in memory.

The kernel would drop the pages that were read when it ran short, but schedulers end a job by its resident size. So
`pieces` drops them as it goes.
"""

import ctypes
import math
import mmap
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache

import numpy as np
import torch
from torch import Tensor

PIECE_BYTES = 1 << 20
LARGE_BYTES = 4 << 20

_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # or a private map larger than memory is refused
_FAULT_BYTES = 2 << 20  # a page fault can map this much around its address
# A page's flags in /proc/self/pagemap.
_PRESENT_OR_SWAPPED = np.uint64(3 << 62)
_FROM_THE_FILE = np.uint64(1 << 61)


def from_pieces(contents: Iterable[memoryview], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Write the bytes to a nameless temporary file, and map that."""
    with tempfile.TemporaryFile(prefix="lockstep-") as file:
        for piece in contents:
            file.write(piece)
        file.flush()
        memory = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def filled(shape: tuple[int, ...], dtype: torch.dtype, value: float) -> Tensor:
    """As `torch.full`, but in a file if it is large."""
    size_bytes = math.prod(shape) * dtype.itemsize
    if size_bytes <= LARGE_BYTES:
        return torch.full(shape, value, dtype=dtype)
    piece = bytes_of(torch.full((PIECE_BYTES // dtype.itemsize,), value, dtype=dtype))
    return from_pieces((piece[: size_bytes - start] for start in range(0, size_bytes, PIECE_BYTES)), shape, dtype)


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor on the CPU."""
    return tensor.view(-1).view(torch.uint8).numpy().data


def pieces(memory: memoryview) -> Iterator[memoryview]:
    """All of `memory`, in order. If it is the map of a file, what has been read stops being resident."""
    address = np.frombuffer(memory, np.uint8).ctypes.data
    extent = _file_map_around(address) if len(memory) > LARGE_BYTES else None
    for start in range(0, len(memory), PIECE_BYTES):
        yield memory[start : start + PIECE_BYTES]
        if extent is not None:
            at = (address + start) // mmap.PAGESIZE * mmap.PAGESIZE
            _release(max(at - _FAULT_BYTES, extent.start), min(at + PIECE_BYTES + _FAULT_BYTES, extent.stop))


def _release(start: int, stop: int) -> None:
    """Unmap the pages, unless one was written to: the file does not have those values."""
    with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        pagemap.seek(start // mmap.PAGESIZE * 8)
        pages = np.frombuffer(pagemap.read((stop - start) // mmap.PAGESIZE * 8), np.uint64)
        if not np.any((pages & _PRESENT_OR_SWAPPED != 0) & (pages & _FROM_THE_FILE == 0)):
            _madvise()(start, stop - start, mmap.MADV_DONTNEED)


@cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function


def _file_map_around(address: int) -> range | None:
    with suppress(FileNotFoundError), open("/proc/self/maps", "rb") as maps:
        for line in maps:
            bounds, _, _, _, inode = line.split()[:5]
            extent = range(*(int(bound, 16) for bound in bounds.split(b"-")))
            if address in extent:
                return extent if int(inode) else None
    return None
