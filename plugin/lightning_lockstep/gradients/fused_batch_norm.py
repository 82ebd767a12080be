"""BatchNorm over the samples of all ranks, by the fused kernels that torch has for GPUs.

Torch's own SyncBatchNorm uses the same ones, but it makes the host wait in every layer, and cannot leave a rank out.
"""

from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_lockstep.gradients.batch_norm import (
    NAME,
    Ranks,
    counts_by_rank,
    normalise_by,
    pool_statistics,
    stack_statistics,
)


def normalise(layer: _BatchNorm, x: torch.Tensor, ranks: Ranks) -> torch.Tensor:
    """`layer`'s forward in training, which all ranks call."""
    layer._check_input_dim(x)
    return _Normalise.apply(_dense(x), layer.weight, layer.bias, layer, ranks)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: Any, bias: Any, layer: _BatchNorm, ranks: Ranks) -> torch.Tensor:
        agreement, channels = ranks.agreement, x.shape[1]
        if ranks.counted and x.numel():
            mean, invstd = torch.batch_norm_stats(x, layer.eps)
            mine = torch.stack([mean, invstd.pow(-2) - layer.eps, torch.full_like(mean, x.numel() // channels)])
        else:
            mine = x.new_zeros(3, channels, dtype=torch.promote_types(x.dtype, torch.float32))
        everyone = mine.new_empty(agreement.size, 3, channels)
        with agreement.calling("batch norm", NAME) as group:
            group._allgather_base(everyone.view(-1), mine.view(-1)).wait()
        mean, variance = pool_statistics(everyone, layer)
        invstd = (variance + layer.eps).rsqrt()

        context.save_for_backward(x, weight, mean, invstd, counts_by_rank(everyone).to(torch.int32))
        context.ranks = ranks
        context.eps = layer.eps
        return torch.batch_norm_elemt(x, weight, bias, mean, invstd, layer.eps) if x.numel() else torch.empty_like(x)

    @staticmethod
    def backward(context: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, mean, invstd, counts = context.saved_tensors
        dy, wanted = _dense(dy), context.needs_input_grad[:3]
        if torch.is_grad_enabled():
            return *_differentiable_gradients(x, weight, dy, wanted, context.eps, context.ranks), None, None
        dx = d_weight = d_bias = None
        if x.numel():
            *own, d_weight, d_bias = torch.batch_norm_backward_reduce(dy, x, mean, invstd, weight, *wanted)
        if wanted[0]:
            sums = torch.stack(own) if x.numel() and context.ranks.counted else mean.new_zeros(2, len(mean))
            with context.ranks.agreement.calling("batch norm", NAME, is_input=False) as group:
                dist.all_reduce(sums, group=group)
            if x.numel():
                # These sums are the gradient by way of the statistics, which samples that are not counted do not move.
                sum_dy, sum_dy_xmu = sums if context.ranks.counted else sums.zero_()
                weight = None if weight is None else weight.to(mean.dtype)
                dx = torch.batch_norm_backward_elemt(dy, x, mean, invstd, weight, sum_dy, sum_dy_xmu, counts)
        return dx, d_weight if wanted[1] else None, d_bias if wanted[2] else None, None, None


def _differentiable_gradients(
    x: torch.Tensor, weight: torch.Tensor | None, dy: torch.Tensor, wanted: tuple[bool, ...], eps: float, ranks: Ranks
) -> list[torch.Tensor | None]:
    """The kernels have no derivatives, so for `create_graph=True` the layer runs again as ordinary operations."""
    # With views, the gradients stop here even if `x` was computed from the same weight.
    x = x.view_as(x)
    weight = None if weight is None else weight.view_as(weight)
    bias = torch.zeros_like(weight, requires_grad=True) if weight is not None and wanted[2] else None
    output = normalise_by(x, *pool_statistics(stack_statistics(x, ranks)), weight, bias, eps)
    inputs: list[Any] = list(compress((x, weight, bias), wanted))
    gradients = iter(torch.autograd.grad(output, inputs, dy, create_graph=True))
    return [next(gradients) if is_wanted else None for is_wanted in wanted]


def _dense(x: torch.Tensor) -> torch.Tensor:
    formats = (torch.channels_last, torch.channels_last_3d)
    return x if any(x.is_contiguous(memory_format=each) for each in formats) else x.contiguous()
