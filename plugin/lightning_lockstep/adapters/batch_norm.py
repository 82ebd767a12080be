"""`sync_batchnorm=True`, without replacing the user's layers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_lockstep.adapters.namespaces import namespace_of
from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.engine.step import Engine
from lightning_lockstep.gradients import batch_norm, fused_batch_norm
from lightning_lockstep.job.notices import Notices


@contextmanager
def kept_from_lightning(strategy: Any) -> Iterator[bool]:
    """Hide the plugin that `sync_batchnorm=True` stands for, and say whether it was there.

    Torch's SyncBatchNorm needs a GPU, and cannot leave a rank's samples out. Any other plugin is the user's.
    """
    plugin = strategy._layer_sync
    is_ours = type(plugin) is namespace_of(strategy).plugins.TorchSyncBatchNorm
    strategy._layer_sync = None if is_ours else plugin
    try:
        yield is_ours
    finally:
        strategy._layer_sync = plugin


def sync_batch_norm(module: nn.Module, engine: Engine, patches: Patches, notices: Notices, all_layers: bool) -> None:
    """Sync every BatchNorm layer, or only those that the user has converted to SyncBatchNorm."""
    agreement = engine.agreement

    @torch.compiler.disable
    def forward(layer: _BatchNorm, original: Callable[..., torch.Tensor], input: torch.Tensor) -> torch.Tensor:
        if not layer.training:
            return original(input)
        engine.collectives.announce()
        ranks = batch_norm.Ranks(agreement, not engine.is_standing_in, engine.collectives.note_output)
        with engine.losses.recorder.paused():  # These statistics are all ranks' already.
            if agreement.world.defers_collectives:
                return _fused_forward(engine, layer, original, input, ranks)
            return batch_norm.normalise(layer, input, ranks)

    for layer in module.modules() if agreement.size > 1 else ():
        if isinstance(layer, nn.SyncBatchNorm):
            wanted = layer.process_group in (None, dist.group.WORLD)
        else:
            wanted = all_layers and isinstance(layer, _BatchNorm)
        if not wanted or layer in engine.statistics.synced:
            continue
        if type(layer).forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
            patches.wrap(layer, "forward", partial(forward, layer))
            engine.statistics.synced.add(layer)
        else:
            notices.once(
                "batch norm",
                f"{type(layer).__name__} has a forward of its own, so it normalises by each rank's own samples.",
            )


def _fused_forward(
    engine: Engine,
    layer: _BatchNorm,
    original: Callable[..., torch.Tensor],
    input: torch.Tensor,
    ranks: batch_norm.Ranks,
) -> torch.Tensor:
    """The user's own SyncBatchNorm runs as it is, except on a batch in which it would count a stand-in's samples."""
    agreement, counts = engine.agreement, engine.batch.plan.counts
    has_stand_in = engine.in_batch and 0 in counts
    if has_stand_in and sum(counts) == 1 and input.dim() > 1 and input.numel() == input.shape[1]:
        raise batch_norm.too_few_values(1)  # as one process does. The true total is on the device.
    if isinstance(layer, nn.SyncBatchNorm) and not has_stand_in:
        with agreement.calling("batch norm", batch_norm.NAME):
            output = original(input)
    else:
        output = fused_batch_norm.normalise(layer, input, ranks)
    if output.grad_fn is not None:
        if engine.trains:  # Under Fabric that begins with the first backward.
            engine.replica.backward_calls.expect(layer, output.grad_fn)
        engine.collectives.note_output(output[:0].clone())  # it leads to the same node, and holds no memory
    return output
