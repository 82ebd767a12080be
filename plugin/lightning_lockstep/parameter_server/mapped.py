"""Tables that are maps of files, so that a trainer can hold and read them without room for them in memory.

Pages that have been read count as resident, but the kernel drops them whenever memory runs short.
"""

import ctypes
import math
import mmap
import os
import sys
import tempfile
import warnings
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache
from typing import IO

import torch
from torch import Tensor

from lightning_lockstep.errors import LockstepWarning

LARGE_BYTES = 4 << 20
SLICE_BYTES = 1 << 20  # RPC allocates several buffers for each message, and glibc keeps dozens of them.

# Without this flag, Linux refuses a private map of a file that is larger than memory.
MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


def from_slices(slices: Iterable[Tensor], shape: tuple[int, ...], dtype: torch.dtype, *, in_file: bool) -> Tensor:
    """Join flat slices into one tensor. With `in_file`, it is a map of a temporary file, if the disk has room."""
    size_bytes = math.prod(shape) * dtype.itemsize
    file = _reserve(size_bytes) if in_file else None
    if file is None:
        tensor = torch.empty(shape, dtype=dtype)
        rest = tensor.view(-1)
        for values in slices:
            rest[: len(values)] = values
            rest = rest[len(values) :]
        return tensor
    with file:
        for values in slices:
            file.write(values.view(torch.uint8).numpy().data)
        file.flush()
        return torch.frombuffer(_map(file.fileno(), size_bytes), dtype=dtype).view(shape)


def filled(shape: tuple[int, ...], dtype: torch.dtype, value: float) -> Tensor:
    """As `torch.full`, but in a file if it is large."""
    count = math.prod(shape)
    step = SLICE_BYTES // dtype.itemsize
    slices = (torch.full((min(step, count - start),), value, dtype=dtype) for start in range(0, count, step))
    return from_slices(slices, shape, dtype, in_file=count * dtype.itemsize > LARGE_BYTES)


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
    """Map the file privately, even if it is larger than this machine's memory.

    `torch.from_file` cannot: it refused 47 GiB with "Cannot allocate memory" on a machine with half of that, where this
    succeeds. With `shared=True`, forked ranks would update one copy of the weights. Python's `mmap` would keep a
    descriptor open for each table.
    """
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = _libc().mmap(None, size_bytes, access, mmap.MAP_PRIVATE | MAP_NORESERVE, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), f"Cannot map {size_bytes} bytes: {os.strerror(ctypes.get_errno())}")
    memory = (ctypes.c_ubyte * size_bytes).from_address(address)
    weakref.finalize(memory, _libc().munmap, address, size_bytes).atexit = False  # type: ignore[misc]
    return memory


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    return libc
