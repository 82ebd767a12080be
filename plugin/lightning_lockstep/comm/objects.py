"""Pickling of users' objects (batches, predictions, metric states) on their way to another rank."""

import copyreg
import io
import pickle
from typing import Any

import cloudpickle
import torch
from torch.nn.utils import parametrize

_SHARED_FROM_BYTES = 1 << 12


def pack(value: Any) -> bytes:
    """Tensors arrive on the CPU, detached, and without the rest of the storage that they may be a view of."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


unpack = pickle.loads


def tensor_bytes(tensor: torch.Tensor) -> bytearray:
    """A copy of a CPU tensor's elements, in row-major order."""
    return bytearray(_memory(tensor))


def reduce_parametrized(value: Any) -> tuple[Any, ...] | None:
    """Torch refuses to pickle a parametrized module, whose class is made on the fly. Cloudpickle can send it."""
    if not (isinstance(value, torch.nn.Module) and parametrize.is_parametrized(value)):
        return None
    return copyreg.__newobj__, (type(value),), super(type(value), value).__getstate__()  # type: ignore


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: Any) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return super().reducer_override(value)
        host = value.detach().cpu()
        if type(host) is not torch.Tensor or host.layout != torch.strided or host.is_quantized or host.is_nested:
            return host.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return self._reduce_dense(host)

    def _reduce_dense(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        return _rebuild, (tensor_bytes(tensor), tensor.dtype, tuple(tensor.shape))


class SharingPickler(_Pickler):
    """Pickles like `pack`, but into a file, and neither side makes a copy of a large tensor.

    Such a tensor stays in the memory that the unpickler read it into. Like one from numpy, it cannot be resized.
    """

    def _reduce_dense(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        if tensor.nbytes < _SHARED_FROM_BYTES:
            return super()._reduce_dense(tensor)
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)  # so that a transpose needs no copy
        stored = tensor.permute(order)
        return _permuted_back, (pickle.PickleBuffer(_memory(stored)), tensor.dtype, tuple(stored.shape), order)


def _memory(tensor: torch.Tensor) -> memoryview:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


def _permuted_back(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...], order: list[int]) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape).movedim(list(range(len(order))), order).detach()


def _rebuild(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(data, dtype=dtype).view(shape).clone()  # the clone owns resizable, aligned memory
