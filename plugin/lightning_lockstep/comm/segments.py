"""Memory that the ranks of one machine share.

It is a memfd, so none of it counts against /dev/shm, of which a container has 64 MB and DataLoader workers need all.
"""

import ctypes
import errno
import mmap
import os
import secrets
import sys
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch

from lightning_lockstep.errors import LockstepError

CACHE_LINE_BYTES = 64
_TOKEN_BYTES = 16
_MFD_CLOEXEC = 1

Exchange = Callable[[str, Any], list[Any]]


class SharedMemoryError(LockstepError):
    """Shared memory is not available. Every rank raises this together."""


def aligned(size_bytes: int) -> int:
    return -(-size_bytes // CACHE_LINE_BYTES) * CACHE_LINE_BYTES


def share_memory(exchange: Exchange, rank: int, machine: Sequence[int], size_bytes: int) -> mmap.mmap:
    """Map one zeroed segment for each machine. All ranks call this, each with the ranks of its own machine.

    The file never has a name, so no kill at any moment can leave it behind: the others reach it through the first
    rank's descriptor, which no other user can open. Its pages are reserved here, so that a lack of them shows at once.
    """
    descriptor = -1
    offer: tuple[str, bytes] | None = None
    memory = None
    problem = None
    try:
        if rank == machine[0]:
            try:
                descriptor, token = _create(size_bytes)
                offer = (f"/proc/{os.getpid()}/fd/{descriptor}", token)
            except OSError as error:
                problem = f"rank {rank} cannot have {size_bytes / 2**20:.1f} MiB of shared memory ({error.strerror})"
        offer = exchange("sharing memory", offer)[machine[0]]
        if offer is not None:
            try:
                memory = _attach(offer[0], offer[1], size_bytes)
            except OSError as error:
                problem = f"rank {rank} cannot open the memory of rank {machine[0]} ({error.strerror})"
        problems = [found for found in exchange("sharing memory", problem) if found]
    finally:
        if descriptor >= 0:
            os.close(descriptor)
    if problems or memory is None:
        raise SharedMemoryError(problems[0])
    return memory


def tensor_at(memory: mmap.mmap, offset_bytes: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    """A flat tensor over part of a segment, which stays mapped for as long as the tensor lives."""
    if count == 0:
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset_bytes)


def _create(size_bytes: int) -> tuple[int, bytes]:
    if sys.platform != "linux":
        raise OSError(0, "it needs Linux")
    if size_bytes > psutil.virtual_memory().available:  # The kernel would not refuse, but kill a process to make room.
        raise OSError(errno.ENOMEM, "too little memory is free")
    # `os.memfd_create` is missing from Pythons that were built for an old glibc, such as conda's.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"lockstep-segment", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.posix_fallocate(descriptor, 0, size_bytes + _TOKEN_BYTES)
        token = secrets.token_bytes(_TOKEN_BYTES)
        os.pwrite(descriptor, token, size_bytes)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor, token


def _attach(path: str, token: bytes, size_bytes: int) -> mmap.mmap:
    descriptor = os.open(path, os.O_RDWR)
    try:
        # In another PID namespace the same path is some other process's file.
        if os.pread(descriptor, _TOKEN_BYTES, size_bytes) != token:
            raise OSError(0, "they are in different containers")
        memory = mmap.mmap(descriptor, size_bytes + _TOKEN_BYTES)
    finally:
        os.close(descriptor)
    return memory
