"""Moving values that hold whole tables between processes, so that neither side needs room for a second copy."""

import io
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import rpc

from lightning_lockstep.comm.objects import reduce_parametrized
from lightning_lockstep.parameter_server import mapped, stream
from lightning_lockstep.parameter_server.pickling import SkeletonPickler, SkeletonUnpickler


class _Entry(NamedTuple):
    """`content` is the tensor itself, a ticket to read it by, or None for a tensor on the meta device."""

    content: Tensor | int | None
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool | None  # None unless it is a Parameter


class Offer(NamedTuple):
    owner: str
    skeleton: bytes
    entries: list[_Entry]


def offer(value: Any) -> Offer:
    """Describe `value` for one other process to `take`. Its tensors must not change until then."""
    buffer = io.BytesIO()
    pickler = _BulkPickler(buffer)
    pickler.dump(value)
    return Offer(rpc.get_worker_info().name, buffer.getvalue(), [_entry(tensor) for tensor in pickler.tensors])


def take(offered: Offer, *, in_files: bool) -> Any:
    """The value on offer. Tensors that were on the meta device arrive uninitialised.

    With `in_files`, large ones arrive as maps of temporary files.
    """
    tensors = []
    with torch.inference_mode(False):  # weights that come back from `test` must still be trainable
        for entry in offered.entries:
            if isinstance(entry.content, int):
                size_bytes = math.prod(entry.shape) * entry.dtype.itemsize
                pieces = stream.current().read(offered.owner, entry.content, size_bytes)
                tensor = mapped.from_pieces(pieces, entry.shape, entry.dtype, in_file=in_files)
            else:
                tensor = torch.empty(entry.shape, dtype=entry.dtype) if entry.content is None else entry.content
            tensors.append(tensor if entry.requires_grad is None else nn.Parameter(tensor, entry.requires_grad))
    return SkeletonUnpickler(offered.skeleton, tensors).load()


def _entry(tensor: Tensor) -> _Entry:
    content: Tensor | int | None = None
    if not tensor.is_meta:
        content = tensor.detach()
        is_large = tensor.layout == torch.strided and tensor.nbytes > mapped.LARGE_BYTES
        content = stream.current().hold(content) if is_large else content.cpu()
    is_parameter = isinstance(tensor, nn.Parameter)
    return _Entry(content, tuple(tensor.shape), tensor.dtype, tensor.requires_grad if is_parameter else None)


class _BulkPickler(SkeletonPickler):
    def reducer_override(self, value: Any) -> Any:
        return reduce_parametrized(value) or super().reducer_override(value)
