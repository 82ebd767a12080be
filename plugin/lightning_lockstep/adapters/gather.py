"""`lightning_lockstep.gather`, which has no argument to tell it who is running."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_lockstep import callers
from lightning_lockstep.adapters.namespaces import is_lightnings
from lightning_lockstep.collectives.gather import innermost_gatherer
from lightning_lockstep.errors import ConfigurationError, LockstepError
from lightning_lockstep.job.lifetime import current_world
from lightning_lockstep.job.notices import warn

T = TypeVar("T")


@torch.compiler.disable
def gather(x: T, *, dataloader_idx: int | None = None) -> T:
    """Return what `x` would be in one process, by joining all ranks' rows. All ranks must call this.

    Outside a Trainer or Fabric, on one device and under DataParallel, this returns `x`. Under `ddp` it raises.

    Args:
        x: During a batch, a tensor, or a dict, list or tuple of tensors. Each comes back with all ranks' rows in the
            batch's order, and gradients flow back to the rank that each row came from. Between batches, a list with an
            output for each batch or each sample, such a list concatenated, or a dict or tuple of those. That comes
            back detached, with each sample once, in the order of the data.
        dataloader_idx: The loader that the outputs came from, if there are several.

    Returns:
        The joined rows, which are the same on every rank.
    """
    trainer, gatherer = _running_trainer(), innermost_gatherer()
    if trainer is None and gatherer is None:
        _mention_foreign_ranks()
        return x
    if trainer is not None and trainer.world_size == 1:
        return x
    if torch.utils.data.get_worker_info() is not None:
        raise LockstepError("gather was called in a DataLoader's worker, which is no rank. Call it in the step.")
    if trainer is not None:
        if not hasattr(trainer.strategy, "_peers"):
            raise ConfigurationError(
                f"gather works across ranks only under Lockstep, and this Trainer runs {trainer.world_size} ranks "
                f"under {type(trainer.strategy).__name__}. Pass strategy='lockstep', or use `self.all_gather`."
            )
        if trainer.strategy._run is None:
            return trainer.strategy._peers.gather_after_loops(x, dataloader_idx)
    assert gatherer is not None
    return gatherer.gather(x, dataloader_idx)


def _running_trainer() -> Any:
    """The innermost Trainer on this thread's stack. A hook may run a Trainer of its own, on one device."""
    for frame in callers.frames():
        if frame.f_code.co_qualname == "Trainer._run" and is_lightnings(callers.module_of(frame)):
            return frame.f_locals["self"]
    return None


def _mention_foreign_ranks() -> None:
    """A plain loop under torch's or Fabric's DDP cannot be told from a script that goes on after `trainer.fit`."""
    if dist.is_initialized() and dist.get_world_size() > 1 and current_world() is None:
        warn(
            dist.get_rank(),
            f"gather returns this rank's own rows, since the {dist.get_world_size()} ranks of torch.distributed are "
            "not running under Lockstep. For all ranks' rows, use a Lockstep strategy.",
        )
