"""Copying many tensors to another device, and their gradients back, a bucket at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from lightning_lockstep.comm.flat import FlatLayout, copy_all, is_dense

# The sending device holds one bucket beside the tensors themselves. A larger tensor travels alone, as it is.
BUCKET_BYTES = 4 << 20


def copies_on(device: torch.device, tensors: Sequence[torch.Tensor]) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield `id(tensor)` and `tensor.to(device)` for each tensor. They must all be on the same device."""
    for bucket in _buckets(tensors):
        copied = _CopyBucket.apply(device, *bucket) if len(bucket) > 1 else [bucket[0].to(device)]
        yield from zip(map(id, bucket), copied, strict=True)


def _buckets(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    plain = (nn.Parameter, type(torch.empty(0, device=tensors[0].device))) if tensors else ()
    filling: dict[tuple[torch.dtype, bool], tuple[list[torch.Tensor], int]] = {}
    for tensor in tensors:
        is_plain = type(tensor) in plain and not (tensor.is_nested or tensor.is_quantized) and is_dense(tensor)
        # In a bucket, a tensor that the call leaves unused would have its hooks called with None.
        if not is_plain or tensor._backward_hooks or tensor.nbytes > BUCKET_BYTES:
            yield [tensor]
            continue
        kind = tensor.dtype, tensor.requires_grad
        bucket, size_bytes = filling.get(kind, ([], 0))
        if size_bytes + tensor.nbytes > BUCKET_BYTES:
            yield bucket
            bucket = []
            size_bytes = 0
        bucket.append(tensor)
        filling[kind] = bucket, size_bytes + tensor.nbytes
    yield from (bucket for bucket, _ in filling.values())


class _CopyBucket(torch.autograd.Function):
    """Unlike torch's `Broadcast`, it leaves an unused parameter without a gradient, so weight decay passes it by."""

    @staticmethod
    def forward(ctx: Any, device: torch.device, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        layout = FlatLayout(tensors)
        ctx.source = layout.device
        flat = torch.empty(layout.count, dtype=layout.dtype, device=layout.device)
        copy_all(layout.views(flat), tensors)
        # Views would share one version counter, so a write to one would count as a write to all.
        return tuple(view.data for view in layout.views(flat.to(device)))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        results = [g.to(ctx.source) if g is not None and g.layout is not torch.strided else None for g in gradients]
        dense = {index: g for index, g in enumerate(gradients) if g is not None and g.layout is torch.strided}
        if dense:
            flat = torch.cat([gradient.reshape(-1) for gradient in dense.values()]).to(ctx.source)
            # As views, gradients would keep each replica's whole bucket alive, and share a version counter.
            runs = torch.ops.aten.split_with_sizes_copy(flat, [gradient.numel() for gradient in dense.values()])
            for (index, gradient), run in zip(dense.items(), runs, strict=True):
                results[index] = run.view(gradient.shape)
        return None, *results
