"""Pickling of users' objects (batches, predictions, metric states) on their way to another rank."""

import io
import pickle
from typing import Any

import cloudpickle
import torch


def pack(value: Any) -> bytes:
    """Tensors arrive on the CPU, detached, and without the rest of the storage that they may be a view of."""
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


unpack = pickle.loads


def tensor_bytes(tensor: torch.Tensor) -> bytearray:
    """A copy of a CPU tensor's elements, in row-major order."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    return bytearray(flat.view(torch.uint8).numpy().data)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return super().reducer_override(value)
        host = value.detach().cpu()
        if type(host) is not torch.Tensor or host.layout != torch.strided or host.is_quantized or host.is_nested:
            return host.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return _rebuild, (tensor_bytes(host), host.dtype, tuple(host.shape))


def _rebuild(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(data, dtype=dtype).view(shape).clone()  # the clone owns resizable, aligned memory
