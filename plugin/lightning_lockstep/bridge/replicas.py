"""What a copy of a LightningModule needs in order to run as a replica."""

from functools import partial

import torch
from lightning.fabric.utilities.device_dtype_mixin import _DeviceDtypeModuleMixin
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ParallelStrategy
from torch import nn

from lightning_lockstep.replicas.threads import call_on_root


def adapt_replica(original: nn.Module, twin: nn.Module, device: torch.device) -> None:
    if isinstance(twin, _DeviceDtypeModuleMixin):
        vars(twin)["_device"] = device  # `self.device` has no setter, and `to()` would move the shared parameters
    if isinstance(original, LightningModule):
        # Lightning's results are not thread-safe, and should hold one value a step, for the whole batch.
        vars(twin).update(log=partial(call_on_root, original.log), log_dict=partial(call_on_root, original.log_dict))


def asked_for_sync_batchnorm(strategy: ParallelStrategy) -> bool:
    """The Trainer keeps no public record of `sync_batchnorm=True`."""
    return strategy._layer_sync is not None
