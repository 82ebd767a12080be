"""Which jobs train the same thing, and which layers can make their results differ even so."""

import hashlib
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from lightning_lockstep.experiments.sources import leaves

# These say where a job runs and what it measures or shows, and not what it computes.
_GROUPS_OF_NO_CONSEQUENCE = (
    *("strategy", "replicas", "hardware", "data_divides_batch", "warmup_steps", "memory_budget", "simulate_memory"),
    *("monitor", "monitor_mode", "verify"),
)
_ARGUMENTS_OF_NO_CONSEQUENCE = (
    *("num_workers", "pin_memory", "persistent_workers", "prefetch_factor"),
    *("num_nodes", "benchmark", "deterministic", "profiler", "logger", "log_every_n_steps", "default_root_dir"),
    *("enable_checkpointing", "enable_progress_bar", "enable_model_summary"),
)
_STRATEGY_OPTIONS_OF_CONSEQUENCE = ("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "loss_weight")


def changes_training(key: str) -> bool:
    """Whether two jobs that differ in this config key are meant to end with different weights."""
    group, *rest = key.split(".")
    argument = rest[0] if rest else None
    if group == "strategy":
        return argument in _STRATEGY_OPTIONS_OF_CONSEQUENCE
    return group not in _GROUPS_OF_NO_CONSEQUENCE and argument not in _ARGUMENTS_OF_NO_CONSEQUENCE


def training_hash(config: dict[str, Any], folder: str, batch_size: int | None) -> str:
    """A hash of the settings that decide what is trained, except for the seed.

    The job's `folder` is taken out of any path, since it differs from job to job.
    """
    read = {group: config[group] for group in ("model", "data", "trainer", "strategy", "ckpt_path")}
    settings = {".".join(path): value for path, value in leaves(read) if value is not None}
    decisive = sorted((key, value) for key, value in settings.items() if changes_training(key))
    return hashlib.sha256(ascii((decisive, batch_size)).replace(ascii(folder)[1:-1], "").encode()).hexdigest()[:16]


def split_dependent_layers(model: nn.Module, syncs_batch_norm: bool) -> list[str]:
    """The kinds of layer in `model` whose output depends on how a batch is divided among devices."""
    found = []
    if any(map(_has_dropout, model.modules())):
        found.append("dropout")
    normalises = (
        isinstance(layer, _BatchNorm) and not isinstance(layer, nn.SyncBatchNorm) for layer in model.modules()
    )
    if not syncs_batch_norm and any(normalises):
        found.append("BatchNorm")
    return found


def _has_dropout(layer: nn.Module) -> bool:
    if isinstance(layer, _DropoutNd):
        return layer.p > 0
    return isinstance(layer, nn.RNNBase | nn.MultiheadAttention) and layer.dropout > 0
