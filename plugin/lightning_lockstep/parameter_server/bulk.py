"""Moving values that hold whole tables between processes, so that neither side needs room for a second copy.

One side makes an `offer` and sends it in a request or a reply. The other side calls `take`, which fetches each large
tensor slice by slice.
"""

import io
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import rpc

from lightning_lockstep.comm.objects import reduce_parametrized
from lightning_lockstep.parameter_server import mapped
from lightning_lockstep.parameter_server.pickling import SkeletonPickler, SkeletonUnpickler

# This process's large tensors that are on offer, flat and by ticket.
_held: dict[int, Tensor] = {}
_tickets = itertools.count()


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
                slices = _slices(offered.owner, entry.content, math.prod(entry.shape))
                tensor = mapped.from_slices(slices, entry.shape, entry.dtype, in_file=in_files)
            else:
                tensor = torch.empty(entry.shape, dtype=entry.dtype) if entry.content is None else entry.content
            tensors.append(tensor if entry.requires_grad is None else nn.Parameter(tensor, entry.requires_grad))
    return SkeletonUnpickler(offered.skeleton, tensors).load()


def withdraw_offers() -> None:
    """Let go of the tensors that nobody has taken, as after a failure."""
    _held.clear()


def _slices(owner: str, ticket: int, count: int) -> Iterator[Tensor]:
    start = 0
    while start < count:
        values = rpc.rpc_sync(owner, _give_slice, (ticket, start))
        start += len(values)
        yield values


def _give_slice(ticket: int, start: int) -> Tensor:
    """What the taker calls in the owner's process. The last slice ends the offer."""
    tensor = _held[ticket]
    stop = start + mapped.SLICE_BYTES // tensor.itemsize
    if stop >= len(tensor):
        del _held[ticket]
    return tensor[start:stop].to("cpu", copy=True)  # RPC would send all of a view's storage


def _entry(tensor: Tensor) -> _Entry:
    content: Tensor | int | None = None
    if not tensor.is_meta:
        if tensor.layout == torch.strided and tensor.nbytes > mapped.LARGE_BYTES:
            content = next(_tickets)
            _held[content] = tensor.detach().reshape(-1)
        else:
            content = tensor.detach().cpu()
    is_parameter = isinstance(tensor, nn.Parameter)
    return _Entry(content, tuple(tensor.shape), tensor.dtype, tensor.requires_grad if is_parameter else None)


class _BulkPickler(SkeletonPickler):
    def reducer_override(self, value: Any) -> Any:
        return reduce_parametrized(value) or super().reducer_override(value)
