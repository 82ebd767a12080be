"""Seeing the calls of BatchNorm layers, and reading and writing the buffers of many at once."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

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
    """The running statistics of several layers, end to end."""

    def __init__(self, layers: Sequence[_BatchNorm], device: torch.device) -> None:
        self._tensors = _buffers_of(layers)
        self._shapes = list(map(Tensor.size, self._tensors))
        self._moments, self.counters = self._tensors[: 2 * len(layers)], self._tensors[2 * len(layers) :]
        lengths = [len(tensor) for tensor in self._moments]
        self.pooling = Pooling(lengths[: len(layers)], device)
        # Values are written through these, since cutting a new tensor into views would cost more than all the rest.
        dtype = self._moments[0].dtype if len({tensor.dtype for tensor in self._moments}) == 1 else torch.float64
        with torch.inference_mode(False):
            self._flat_moments = torch.empty(sum(lengths), dtype=dtype, device=device)
            self._flat_counters = torch.empty(len(layers), dtype=torch.int64, device=device)
            self._moment_views, self._counter_views = self._flat_moments.split(lengths), self._flat_counters.unbind()

    def are_those_of(self, layers: Sequence[_BatchNorm]) -> bool:
        tensors = _buffers_of(layers)
        are_same = len(tensors) == len(self._tensors) and all(map(operator.is_, tensors, self._tensors))
        return are_same and list(map(Tensor.size, tensors)) == self._shapes

    def versions(self) -> list[int]:
        """They tell the host which counters have changed, without a look at the device."""
        return [counter._version for counter in self.counters]

    def read(self) -> Statistics:
        return Statistics(torch.cat(self._moments).double().view(2, -1), torch.stack(self.counters).double())

    def write(self, statistics: Statistics) -> None:
        """This bypasses the version counters, since the step's graph holds the buffers."""
        self._flat_moments.copy_(statistics.moments.view(-1))
        self._flat_counters.copy_(statistics.counters)
        copy_all([tensor.data for tensor in self._moments], self._moment_views)
        copy_all([tensor.data for tensor in self.counters], self._counter_views)


def _buffers_of(layers: Sequence[_BatchNorm]) -> list[Any]:
    return [layer._buffers.get(name) for name in BUFFERS for layer in layers]
