"""A short fit of a copy, on a rank or in one process. All of this runs in the pool's processes."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_only
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_lockstep.adapters.namespaces import namespace_of
from lightning_lockstep.adapters.trainer import verifying
from lightning_lockstep.errors import LockstepWarning
from lightning_lockstep.job import interfaces
from lightning_lockstep.verification.callbacks import (
    FitCallback,
    Inputs,
    RankCallback,
    RankReport,
    ReplayCallback,
    make_callback,
    without_needless,
)
from lightning_lockstep.verification.conditions import Conditions, switch_off_dropout, watch_batch_norm

# The caller may be a rank of some job, which these processes are no part of.
_JOB_VARIABLES = ("SLURM_", "TORCHELASTIC_", "OMPI_", "PMI_", "LSB_", "JSM_", "MASTER_", "LOCAL_", "GROUP_")
_RANK_VARIABLES = ("RANK", "NODE_RANK", "WORLD_SIZE")


def count_devices(inputs: Inputs) -> int:
    _reset_process(inputs, {})
    return namespace_of(inputs.module).pl.Trainer(**_arguments(inputs), strategy=inputs.strategy).num_devices


def fit_on_rank(conditions: Conditions, rank: int, size: int, file: Path, inputs: Inputs) -> RankReport:
    """All ranks call this. Rank 0 saves its observations in `file`."""
    _reset_process(inputs, {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size})
    callback = make_callback(RankCallback, inputs, conditions)
    meeting_point = f"file://{file.with_suffix('.store')}"
    inputs.strategy.options = replace(inputs.strategy.options, init_method=meeting_point, rescue_dir=None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        callback.report.batch_norm_inputs = _fit(inputs, callback, strategy=inputs.strategy)
    inputs.strategy.close()
    callback.report.warnings = [str(each.message) for each in caught if each.category is LockstepWarning]
    if rank == 0:
        callback.observer.save(file)
    return callback.report


def fit_alone(inputs: Inputs, callback: ReplayCallback) -> None:
    """Fit in one process, under Lightning's own strategy for one device."""
    _reset_process(inputs, {})
    devices = inputs.arguments["devices"]
    with _group_of_one():
        _fit(inputs, callback, strategy="auto", devices=list(devices[:1]) if isinstance(devices, list | tuple) else 1)


def _fit(inputs: Inputs, callback: FitCallback, **overrides: Any) -> list[float]:
    switch_off_dropout()
    batch_norm_inputs = watch_batch_norm(callback.conditions.freezes_batch_norm)
    arguments = _arguments(inputs) | overrides
    arguments["callbacks"] = [callback, *arguments["callbacks"]]
    trainer = namespace_of(inputs.module).pl.Trainer(**arguments)
    trainer.fit(inputs.module, inputs.train_dataloaders, inputs.val_dataloaders, datamodule=inputs.datamodule)
    return batch_norm_inputs


def _arguments(inputs: Inputs) -> dict[str, Any]:
    arguments = dict(inputs.arguments)
    lightning = namespace_of(inputs.module)
    arguments["callbacks"] = without_needless(inputs.module, _listed(arguments.get("callbacks")))
    plugins = _listed(arguments.get("plugins"))
    arguments["plugins"] = [each for each in plugins if not isinstance(each, lightning.environments.ClusterEnvironment)]
    arguments["logger"] = arguments.get("logger") is not False and verifying.silent_logger(inputs.module)
    return arguments | {"default_root_dir": inputs.folder}


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _reset_process(inputs: Inputs, variables: dict[str, int]) -> None:
    """Make this process the rank that `variables` describe, or no rank at all, and forget what it has compiled."""
    for name in [name for name in os.environ if name.startswith(_JOB_VARIABLES) or name in _RANK_VARIABLES]:
        del os.environ[name]
    os.environ.update({name: str(value) for name, value in variables.items()})
    rank_zero_only.rank = variables.get("RANK", 0)  # type: ignore[attr-defined]
    # The user's cache must not get code that was compiled without dropout.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(inputs.folder / "compiled")
    torch.compiler.reset()


@contextmanager
def _group_of_one() -> Iterator[None]:
    """A module that was written for ranks may call torch.distributed, or make a DistributedSampler."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interfaces.loopback())
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    forward = torch.nn.SyncBatchNorm.forward
    # Once a process group exists, SyncBatchNorm refuses CPU tensors.
    torch.nn.SyncBatchNorm.forward = _BatchNorm.forward  # type: ignore[method-assign]
    try:
        yield
    finally:
        torch.nn.SyncBatchNorm.forward = forward  # type: ignore[method-assign]
        dist.destroy_process_group()
