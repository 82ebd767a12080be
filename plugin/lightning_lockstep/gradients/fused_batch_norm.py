"""BatchNorm over the samples of all ranks, by the fused kernels that torch has for GPUs.

Torch's own SyncBatchNorm uses the same ones, but it makes the host wait in every layer, and cannot leave a rank out.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.gradients.batch_norm import NAME, pool_statistics


def normalise(layer: _BatchNorm, x: torch.Tensor, agreement: Agreement, counted: bool) -> torch.Tensor:
    """`layer`'s forward in training, which all ranks call. Samples that are not `counted` move no statistics."""
    layer._check_input_dim(x)
    return _Normalise.apply(x, layer.weight, layer.bias, layer, agreement, counted)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: torch.Tensor, weight: Any, bias: Any, layer: _BatchNorm, agreement: Agreement, counted: bool
    ) -> torch.Tensor:
        x, channels = _dense(x), x.shape[1]
        if counted and x.numel():
            mean, invstd = torch.batch_norm_stats(x, layer.eps)
            mine = torch.stack([mean, invstd.pow(-2) - layer.eps, torch.full_like(mean, x.numel() // channels)])
        else:
            mine = x.new_zeros(3, channels, dtype=torch.promote_types(x.dtype, torch.float32))
        everyone = mine.new_empty(agreement.size, 3, channels)
        with agreement.calling("batch norm", NAME) as group:
            group._allgather_base(everyone.view(-1), mine.view(-1)).wait()
        mean, variance = pool_statistics(layer, everyone)
        invstd = (variance + layer.eps).rsqrt()

        context.save_for_backward(x, weight, mean, invstd, everyone[:, 2, 0].to(torch.int32))
        context.agreement, context.counted = agreement, counted
        return torch.batch_norm_elemt(x, weight, bias, mean, invstd, layer.eps) if x.numel() else torch.empty_like(x)

    @staticmethod
    @once_differentiable
    def backward(context: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, mean, invstd, counts = context.saved_tensors
        dy, wanted = _dense(dy), context.needs_input_grad[:3]
        dx = d_weight = d_bias = None
        if x.numel():
            *own, d_weight, d_bias = torch.batch_norm_backward_reduce(dy, x, mean, invstd, weight, *wanted)
        if wanted[0]:
            sums = torch.stack(own) if x.numel() else mean.new_zeros(2, len(mean))
            with context.agreement.calling("batch norm", NAME, is_input=False) as group:
                dist.all_reduce(sums, group=group)
            if x.numel():
                # These sums are the gradient by way of the statistics, which samples that are not counted do not move.
                sum_dy, sum_dy_xmu = sums if context.counted else sums.zero_()
                weight = None if weight is None else weight.to(mean.dtype)
                dx = torch.batch_norm_backward_elemt(dy, x, mean, invstd, weight, sum_dy, sum_dy_xmu, counts)
        return dx, d_weight if wanted[1] else None, d_bias if wanted[2] else None, None, None, None


def _dense(x: torch.Tensor) -> torch.Tensor:
    formats = (torch.channels_last, torch.channels_last_3d)
    return x if any(x.is_contiguous(memory_format=each) for each in formats) else x.contiguous()
