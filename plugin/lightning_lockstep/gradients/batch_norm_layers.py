"""Seeing the calls of BatchNorm layers, and reading and writing the buffers of many at once."""

import operator
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy

from lightning_lockstep.comm.flat import copy_all
from lightning_lockstep.compiler import keep_from_compiler
from lightning_lockstep.gradients.batch_norm_pooling import Pooling, Statistics

BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_CALL = "_call_impl"  # Torch calls this to run a module's hooks and `forward`.


def has_buffers(layer: _BatchNorm, device: torch.device) -> bool:
    """Whether the layer has running statistics on this device that a call can update."""
    for buffer in map(layer._buffers.get, BUFFERS):
        if buffer is None or is_lazy(buffer) or buffer.device.type != device.type or buffer.is_inference():
            return False
    return True


class WatchedCall:
    """Shows `listener` the input of each call in training, until it is removed.

    A hook or a patched `forward` would do that too, but would go into compiled graphs, TorchScript and copies.
    """

    def __init__(self, layer: _BatchNorm, listener: Callable[[_BatchNorm, Tensor], None]) -> None:
        self._layer = layer
        self._listener = listener
        self._run = getattr(type(layer), _CALL).__get__(layer)
        vars(layer)[_CALL] = self

    @staticmethod
    def remove(layer: _BatchNorm) -> None:
        vars(layer).pop(_CALL, None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._layer.training and not torch.compiler.is_compiling():
            x = args[0] if args else kwargs.get("input")
            if isinstance(x, Tensor):
                self._listener(self._layer, x)
        return self._run(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the layer gets the plain method."""
        return getattr, (self._layer, _CALL)


keep_from_compiler(WatchedCall.__call__, with_callees=False)


class LayerBuffers:
    """The running statistics of several layers, end to end. Their values may be written at any point of a step."""

    def __init__(self, layers: Sequence[_BatchNorm], device: torch.device) -> None:
        self._tensors = _buffers_of(layers)
        self._moments, self.counters = self._tensors[: 2 * len(layers)], self._tensors[2 * len(layers) :]
        self._lengths = [len(tensor) for tensor in self._moments]
        self._is_on_cpu = device.type == "cpu"
        self.pooling = Pooling(self._lengths[: len(layers)], device)

    @staticmethod
    def of(layers: Sequence[_BatchNorm], device: torch.device) -> "LayerBuffers":
        is_plain = all(tensor.is_cpu and tensor.dtype != torch.bfloat16 for tensor in _buffers_of(layers))
        return (_NumPyBuffers if is_plain else LayerBuffers)(layers, device)

    def are_those_of(self, layers: Sequence[_BatchNorm]) -> bool:
        tensors = _buffers_of(layers)
        are_same = len(tensors) == len(self._tensors) and all(map(operator.is_, tensors, self._tensors))
        return are_same and list(map(Tensor.numel, self._moments)) == self._lengths

    def versions(self) -> list[int]:
        """Autograd's versions of the counters, which tell the host what has changed without a wait for the device."""
        return [counter._version for counter in self.counters]

    def read(self) -> Statistics:
        values = torch.cat(self._moments).double().view(2, -1), torch.stack(self.counters).double()
        return Statistics(*(each.numpy() if self._is_on_cpu else each for each in values))

    def write(self, statistics: Statistics) -> None:
        """It bypasses the version counters, since the step's graph holds the buffers."""
        moments, counters = map(torch.as_tensor, statistics)
        if len(dtypes := {tensor.dtype for tensor in self._moments}) == 1:  # One kernel can then copy all.
            moments = moments.to(*dtypes)
        copy_all([tensor.data for tensor in self._moments], moments.view(-1).split(self._lengths))
        copy_all([tensor.data for tensor in self.counters], counters.long().unbind())


class _NumPyBuffers(LayerBuffers):
    """Goes through arrays that share the buffers' memory, which is several times as fast."""

    def __init__(self, layers: Sequence[_BatchNorm], device: torch.device) -> None:
        super().__init__(layers, device)
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._arrays = [tensor.numpy().reshape(-1) for tensor in self._tensors]
        self._places = [slice(*edges) for edges in pairwise(accumulate(map(len, self._arrays), initial=0))]
        self._counters_start = sum(self._lengths)

    def are_those_of(self, layers: Sequence[_BatchNorm]) -> bool:
        return super().are_those_of(layers) and list(map(Tensor.data_ptr, self._tensors)) == self._addresses

    def read(self) -> Statistics:
        flat = np.concatenate(self._arrays, dtype=np.float64)
        return Statistics(flat[: self._counters_start].reshape(2, -1), flat[self._counters_start :])

    def write(self, statistics: Statistics) -> None:
        flat = np.concatenate(statistics, axis=None)
        for array, place in zip(self._arrays, self._places, strict=True):
            array[:] = flat[place]


def _buffers_of(layers: Sequence[_BatchNorm]) -> list[Any]:
    tables = [layer._buffers for layer in layers]
    return [table.get(name) for name in BUFFERS for table in tables]
