"""Where each of several tensors lies in one flat buffer."""

from collections.abc import Sequence
from itertools import accumulate

import torch

# From this size on, a pass over a tensor's memory costs more than a call from Python.
LARGE_ELEMENTS = 1 << 15


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill one run of memory, in any order of dimensions (channels-last, say)."""
    if tensor.layout != torch.strided:
        return False
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def span(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """A flat view of part of a dense tensor, counted in the order of its memory."""
    return tensor.as_strided((stop - start,), (1,), tensor.storage_offset() + start)


def share_of(count: int, parts: int, part: int, multiple: int = 1) -> tuple[int, int]:
    """The start and stop of one of `parts` runs that cover `count`. Only the last ones can be short or empty."""
    width = -(-count // (parts * multiple)) * multiple
    return min(part * width, count), min((part + 1) * width, count)


class FlatLayout:
    """The places of tensors of one dtype and device, end to end in a flat buffer.

    Each keeps its own strides there, so copying a channels-last tensor is still one pass over contiguous memory.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.tensors = list(tensors)
        self.dtype = tensors[0].dtype
        self.device = tensors[0].device
        self.shapes = [tensor.shape for tensor in tensors]
        self.strides = [(tensor if is_dense(tensor) else tensor.contiguous()).stride() for tensor in tensors]
        self.counts = [tensor.numel() for tensor in tensors]
        *self.offsets, self.count = accumulate(self.counts, initial=0)

    def views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        base = flat.storage_offset()
        return [
            flat.as_strided(shape, strides, base + offset)
            for shape, strides, offset in zip(self.shapes, self.strides, self.offsets, strict=True)
        ]

    def conform(self, index: int, tensor: torch.Tensor | None) -> torch.Tensor:
        """`tensor` with the strides of its place here, so that `span` means the same in both. None gives zeros."""
        if tensor is not None and tensor.stride() == self.strides[index]:
            return tensor
        fresh = torch.empty_strided(self.shapes[index], self.strides[index], dtype=self.dtype, device=self.device)
        return fresh.zero_() if tensor is None else fresh.copy_(tensor)


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def all_finite(tensor: torch.Tensor) -> bool:
    """A finite sum proves it in one quick pass. Any other needs a full check, since finite values can overflow."""
    total = tensor.sum().item()
    return total - total == 0 or bool(tensor.isfinite().all())  # x - x is NaN for an infinite x and for NaN.
