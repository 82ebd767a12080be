"""BatchNorm over the samples of all ranks, from ordinary tensor operations and with batches of any sizes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.errors import LockstepError
from lightning_lockstep.job.notices import Notices

NAME = "sync BatchNorm"


def _stack_ranks(agreement: Agreement, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.device.type == "cpu":
        return torch.stack(agreement.gather_objects(NAME, tensor))
    rows = [torch.empty_like(tensor) for _ in range(agreement.size)]
    with agreement.calling("batch norm", NAME) as group:
        dist.all_gather(rows, tensor.contiguous(), group=group)
    return torch.stack(rows)


class Ranks(NamedTuple):
    """How one call of a layer reaches the other ranks.

    A rank whose samples are not `counted` takes part without moving the statistics. `note_output` receives each tensor
    through which gradients pass between ranks.
    """

    agreement: Agreement
    counted: bool
    note_output: Callable[[torch.Tensor], None]


class _StackRanks(torch.autograd.Function):
    """An all-gather whose backward calls it again, so that it has derivatives of any order. `gather` has not."""

    @staticmethod
    def forward(context: Any, ranks: Ranks, tensor: torch.Tensor) -> torch.Tensor:
        context.ranks = ranks
        return _stack_ranks(ranks.agreement, tensor if ranks.counted else torch.zeros_like(tensor))

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        ranks = context.ranks
        everyone = _StackRanks.apply(ranks, gradient)
        ranks.note_output(everyone)
        return None, everyone[:, ranks.agreement.rank].sum(0) * ranks.counted


def normalise(layer: _BatchNorm, x: torch.Tensor, ranks: Ranks) -> torch.Tensor:
    """`layer`'s forward in training, with the statistics of all ranks, which all call this."""
    layer._check_input_dim(x)
    everyone = stack_statistics(x, ranks)
    if x.device.type == "cpu":  # On an accelerator, the check would make the host wait.
        total = int(counts_by_rank(everyone).sum().item())
        if total <= 1:
            raise too_few_values(total)
    return normalise_by(x, *pool_statistics(everyone, layer), layer.weight, layer.bias, layer.eps)


def stack_statistics(x: torch.Tensor, ranks: Ranks) -> torch.Tensor:
    """All ranks call this. The result has the shape (ranks, 3, channels), and the 3 are mean, variance and count."""
    values = x.to(torch.promote_types(x.dtype, torch.float32))
    dimensions = [0, *range(2, x.dim())]
    count = x.numel() // x.shape[1]
    if count:
        variance, mean = torch.var_mean(values, dimensions, correction=0)
    else:
        variance = mean = values.sum(dimensions)
    everyone = _StackRanks.apply(ranks, torch.stack([mean, variance, torch.full_like(mean, count)]))
    ranks.note_output(everyone)
    return everyone


def counts_by_rank(everyone: torch.Tensor) -> torch.Tensor:
    """The number of values that each rank has for a channel, from what `stack_statistics` returns."""
    return everyone[:, 2, 0]


def normalise_by(
    x: torch.Tensor,
    mean: torch.Tensor,
    variance: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
) -> torch.Tensor:
    shape = [1, -1] + [1] * (x.dim() - 2)
    gain = torch.rsqrt(variance + eps)
    if weight is not None:
        gain = gain * weight
    result = (x - mean.view(shape)) * gain.view(shape)
    return (result if bias is None else result + bias.view(shape)).to(x.dtype)


def mention_unsynced(module: nn.Module, notices: Notices) -> None:
    """Tell the user if a plain BatchNorm layer normalises by the statistics of this rank's batch."""
    for layer in module.modules():
        is_plain = isinstance(layer, _BatchNorm) and not isinstance(layer, nn.SyncBatchNorm)
        if is_plain and (layer.training or layer.running_mean is None):
            notices.once(
                "batch norm",
                "In training, BatchNorm normalises by each rank's own samples, as under ddp. For one process's result, "
                "pass sync_batchnorm=True.",
            )


def too_few_values(total: int) -> LockstepError:
    return LockstepError(
        f"BatchNorm needs more than 1 value per channel in training, and all ranks have {total}. "
        "If this is the epoch's last batch, pass drop_last=True."
    )


def pool_statistics(everyone: torch.Tensor, layer: _BatchNorm | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and variance from each rank's means, variances and counts. They go into `layer`'s running ones too."""
    means, variances, counts = everyone[:, 0], everyone[:, 1], everyone[:, 2].detach()
    total = counts.sum(0)
    mean = (means * counts).sum(0) / total
    variance = ((variances + (means - mean).square()) * counts).sum(0) / total
    if layer is not None and layer.track_running_stats and layer.running_mean is not None:
        _update_running_statistics(layer, mean.detach(), variance.detach() * total / (total - 1).clamp(min=1))
    return mean, variance


def _update_running_statistics(layer: Any, mean: torch.Tensor, variance: torch.Tensor) -> None:
    layer.num_batches_tracked.add_(1)
    momentum = layer.momentum if layer.momentum is not None else 1 / layer.num_batches_tracked.double()
    for running, new in ((layer.running_mean, mean), (layer.running_var, variance)):
        running.add_((new.to(running.dtype) - running) * momentum)
