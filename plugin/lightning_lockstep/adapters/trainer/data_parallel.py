"""What DataParallel needs of Lightning: a LightningModule that runs as a replica, in a Trainer of one process."""

from functools import partial

import torch
from lightning.pytorch.strategies import ParallelStrategy
from torch import nn

from lightning_lockstep.adapters.namespaces import Namespace
from lightning_lockstep.data_parallel.threads import call_on_root
from lightning_lockstep.errors import ConfigurationError


def adapt_replica(lightning: Namespace, original: nn.Module, twin: nn.Module, device: torch.device) -> None:
    if isinstance(twin, lightning.DeviceDtypeModuleMixin):
        vars(twin)["_device"] = device  # `self.device` has no setter, and `to()` would move the shared parameters
    if isinstance(original, lightning.pl.LightningModule):
        # Lightning's results are not thread-safe, and should hold one value a step, for the whole batch.
        vars(twin).update(log=partial(call_on_root, original.log), log_dict=partial(call_on_root, original.log_dict))


def refuse_several_processes(strategy: ParallelStrategy, num_nodes: int) -> None:
    """Raise if the job has more than one process."""
    launched = strategy.cluster_environment
    processes = launched.world_size() if launched and launched.creates_processes_externally else 1
    if num_nodes > 1 or processes > 1:
        raise ConfigurationError(
            f"DataParallelStrategy is one process, but this job has num_nodes={num_nodes} and {processes} "
            "processes, which would each train alone. Start one process, or use strategy='lockstep'."
        )


def syncs_batch_norm(strategy: ParallelStrategy) -> bool:
    """Whether the Trainer has `sync_batchnorm=True`, of which it keeps no public record."""
    return strategy._layer_sync is not None
