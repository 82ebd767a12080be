"""Pickling tensors and numpy arrays by the memory that they view, so that views and ties stay what they are.

`comm.objects` cannot serve here. It sends each tensor's own elements, detached, which unties a model's weights.
"""

import ctypes
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
import torch

from lightning_lockstep.launch.fresh.memory import BlockWriter

# Smaller buffers travel inside the pickle.
SHARED_FROM_BYTES = 1 << 16


class ArrayPickler:
    """Reduces storages and arrays for one pickle. Without `blocks` it leaves their contents out."""

    def __init__(self, blocks: BlockWriter | None) -> None:
        self._blocks = blocks
        self._weights: set[int] = set()

    def reduce(self, obj: Any) -> tuple[Any, ...] | None:
        """How to pickle `obj`, in the form of `__reduce__`, or None if the usual way will do."""
        kind = type(obj)
        if kind is torch.nn.Parameter and obj.layout == torch.strided:
            self._weights.add(obj.untyped_storage().data_ptr())
        elif kind is torch.TypedStorage:
            # Each tensor makes a new TypedStorage. Pickling the untyped one inside lets pickle see that it is shared.
            return partial(torch.TypedStorage, wrap_storage=obj._untyped_storage, dtype=obj.dtype, _internal=True), ()
        elif kind is torch.UntypedStorage:
            return self._reduce_storage(obj)
        elif kind in (np.ndarray, np.memmap) and not obj.dtype.hasobject and obj.dtype.kind != "T" and obj.size:
            return self._reduce_array(obj)
        return None

    def _reduce_storage(self, storage: torch.UntypedStorage) -> tuple[Any, ...]:
        size_bytes = storage.nbytes()
        if self._blocks is None or size_bytes == 0 or storage.device.type == "meta":
            return partial(torch.UntypedStorage, device=storage.device), (size_bytes,)
        if storage.device.type != "cpu":
            return methodcaller("to", device=storage.device), (storage.cpu(),)
        address = storage.data_ptr()
        if size_bytes < SHARED_FROM_BYTES:
            return _copied_storage, (ctypes.string_at(address, size_bytes),)
        return _mapped_storage, (self._blocks.add(storage, address, size_bytes, will_change=address in self._weights),)

    def _reduce_array(self, array: np.ndarray) -> tuple[Any, ...] | None:
        if self._blocks is None:
            return tuple, ()
        owner = array
        while isinstance(base := _base_of(owner), np.ndarray):
            owner = base
        start, end = _bounds(owner)
        is_map = isinstance(owner, np.memmap)
        if end - start < SHARED_FROM_BYTES and not is_map:
            if owner is array or not (owner.flags.c_contiguous or owner.flags.f_contiguous) or owner.dtype.hasobject:
                return None
            memory: Any = owner
        else:
            memory = self._blocks.add(owner, start, end - start)
        file = (array.filename, array.offset, array.mode) if isinstance(array, np.memmap) else None
        layout = (array.shape, array.dtype, array.ctypes.data - start, array.strides)
        return _array, (memory, *layout, array.flags.writeable, file)


def _base_of(array: np.ndarray) -> Any:
    """`as_strided` and `sliding_window_view` put a wrapper object between a view and its base."""
    base = array.base
    return base if isinstance(base, np.ndarray) else getattr(base, "base", None)


def _bounds(array: np.ndarray) -> tuple[int, int]:
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    first = array.ctypes.data
    return first + sum(min(0, r) for r in reaches), first + sum(max(0, r) for r in reaches) + array.itemsize


def _copied_storage(data: bytes) -> torch.UntypedStorage:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).clone().untyped_storage()


def _mapped_storage(memory: memoryview) -> torch.UntypedStorage:
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def _array(
    memory: Any,
    shape: tuple[int, ...],
    dtype: np.dtype,
    offset: int,
    strides: tuple[int, ...],
    writeable: bool,
    file: tuple[Any, ...] | None,
) -> np.ndarray:
    array: Any = np.ndarray.__new__(np.memmap if file else np.ndarray, shape, dtype, memory, offset, strides)
    if file:
        array.filename, array.offset, array.mode = file
        array._mmap = getattr(memory, "obj", None)
    if not writeable:
        array.flags.writeable = False
    return array
