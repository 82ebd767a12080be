"""BatchNorm in replicas: each normalises its own chunk, and the running statistics are those of all chunks."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_lockstep.data_parallel.copies import copies_on
from lightning_lockstep.data_parallel.replicate import ModuleReplica

_torch_batch_norm = torch.batch_norm
_thread = threading.local()


class NormCall(NamedTuple):
    """The arguments of `torch.batch_norm`, which every BatchNorm layer and subclass ends up calling."""

    input: torch.Tensor
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    running_mean: torch.Tensor | None
    running_var: torch.Tensor | None
    training: bool
    momentum: float
    eps: float
    cudnn_enabled: bool

    def run(self) -> torch.Tensor:
        return _torch_batch_norm(*self)


Normalise = Callable[[NormCall], torch.Tensor]


@contextmanager
def intercepting_batch_norm() -> Iterator[None]:
    """Let the threads that run during this block use `normalising_with`. Other threads notice nothing."""

    def batch_norm(*args: Any, **kwargs: Any) -> torch.Tensor:
        call = NormCall(*args, **kwargs)
        normalise = getattr(_thread, "normalise", None)
        return normalise(call) if normalise is not None and call.training else call.run()

    before = torch.batch_norm
    torch.batch_norm = batch_norm
    try:
        yield
    finally:
        torch.batch_norm = before


@contextmanager
def normalising_with(normalise: Normalise) -> Iterator[None]:
    """Hand this thread's calls that would use the batch's statistics to `normalise`."""
    _thread.normalise = normalise
    try:
        yield
    finally:
        _thread.normalise = None


def uses_batch_statistics(module: nn.Module) -> bool:
    layers = (layer for layer in module.modules() if isinstance(layer, _BatchNorm))
    return any(layer.training or layer.running_mean is None for layer in layers)


class Moments(NamedTuple):
    """The mean and the unbiased variance of each channel's `size` values, in one replica's call to one layer."""

    mean: torch.Tensor
    variance: torch.Tensor
    size: int
    momentum: float
    running_mean: torch.Tensor
    running_var: torch.Tensor


class ChunkMoments:
    """Normalises one replica's chunk, and notes its moments instead of updating the running statistics."""

    def __init__(self, replica: ModuleReplica) -> None:
        self._replica = replica
        self.noted: list[Moments] = []
        # These are made ahead for each layer's first call, since an operator costs more on a CPU replica's thread.
        layers = (twin for _, _, twin in replica.pairs if isinstance(twin, _BatchNorm) and twin.training)
        buffers = (buffer for layer in layers for buffer in (layer.running_mean, layer.running_var))
        self._zeros = {id(buffer): torch.zeros_like(buffer) for buffer in buffers if buffer is not None}

    def __call__(self, call: NormCall) -> torch.Tensor:
        running_mean = self._replica.source_of(call.running_mean)
        running_var = self._replica.source_of(call.running_var)
        if running_mean is None or running_var is None or not call.input.numel():
            return call.run()
        # With a momentum of 1, the kernel writes this chunk's own moments into the running statistics that it is given.
        mean, variance = self._zeros_like(call.running_mean), self._zeros_like(call.running_var)
        size = call.input.numel() // call.input.shape[1]
        self.noted.append(Moments(mean, variance, size, call.momentum, running_mean, running_var))
        return call._replace(running_mean=mean, running_var=variance, momentum=1.0).run()

    def _zeros_like(self, buffer: Any) -> torch.Tensor:
        return self._zeros.pop(id(buffer)) if id(buffer) in self._zeros else torch.zeros_like(buffer)


def update_running_statistics(chunks: Sequence[ChunkMoments]) -> None:
    """Update each layer as often as it was called, with the moments of all the chunks that reached it."""
    by_call = defaultdict[tuple[int, int], list[Moments]](list)  # by the number of the layer's call, and the layer
    for chunk in chunks:
        calls = Counter[int]()
        for moments in _on_buffers_device(chunk.noted):
            layer = id(moments.running_mean)
            by_call[calls[layer], layer].append(moments)
            calls[layer] += 1
    # Layers are updated together, so that the number of kernels does not grow with theirs.
    groups = defaultdict[tuple[int, int], list[list[Moments]]](list)
    for (turn, _), of_layer in by_call.items():
        groups[turn, len(of_layer)].append(of_layer)
    for _, layers in sorted(groups.items()):
        _update(layers)


def _on_buffers_device(noted: list[Moments]) -> list[Moments]:
    if not noted or noted[0].mean.device == noted[0].running_mean.device:
        return noted
    tensors = [tensor for moments in noted for tensor in (moments.mean, moments.variance)]
    moved = dict(copies_on(noted[0].running_mean.device, tensors))
    return [each._replace(mean=moved[id(each.mean)], variance=moved[id(each.variance)]) for each in noted]


def _update(layers: list[list[Moments]]) -> None:
    """Update these layers, which all have the same number of chunks.

    The chunks are merged one by one, by Chan's formula. `n` values are merged already, and the next chunk has `m`.
    """
    first, *others = zip(*layers, strict=True)
    mean, variance = [each.mean for each in first], [each.variance for each in first]
    sizes = [each.size for each in first]
    for chunk in others:
        pairs = [(before, each.size) for before, each in zip(sizes, chunk, strict=True)]
        sizes = [n + m for n, m in pairs]
        gap = torch._foreach_sub([each.mean for each in chunk], mean)
        own = torch._foreach_mul([each.variance for each in chunk], [(m - 1) / (n + m - 1) for n, m in pairs])
        variance = list(torch._foreach_mul(variance, [(n - 1) / (n + m - 1) for n, m in pairs]))
        torch._foreach_add_(variance, own)
        torch._foreach_addcmul_(variance, gap, gap, [n * m / (n + m) / (n + m - 1) for n, m in pairs])
        mean = list(torch._foreach_lerp(mean, [each.mean for each in chunk], [m / (n + m) for n, m in pairs]))
    # Like BatchNorm's kernel, this leaves `_version` alone. An earlier call may have saved the buffers for backward.
    buffers = [each.running_mean.data for each in first] + [each.running_var.data for each in first]
    torch._foreach_lerp_(buffers, mean + variance, [each.momentum for each in first] * 2)
