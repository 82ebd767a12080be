"""Optimizers whose state is spread over ranks that end with the fit, such as ZeroRedundancyOptimizer.

Lightning calls their `consolidate_state_dict` for every checkpoint, also when the other ranks are gone.
"""

from typing import Any, NoReturn

import lightning.pytorch as pl

from lightning_lockstep.errors import LockstepError

_CONSOLIDATE = "consolidate_state_dict"


def collect_states(trainer: pl.Trainer) -> None:
    """All ranks call this after their last step. Rank 0 can then save checkpoints alone."""
    for optimizer in _spread(trainer):
        optimizer.consolidate_state_dict()
        _detach(optimizer, lambda *args, **kwargs: None)


def give_up_states(trainer: pl.Trainer) -> None:
    """After a failed fit, have the optimizers whose state was not collected refuse to be saved."""
    for optimizer in _spread(trainer):
        _detach(optimizer, _refuse)


def _spread(trainer: pl.Trainer) -> list[Any]:
    return [each for each in trainer.optimizers if hasattr(each, _CONSOLIDATE) and _CONSOLIDATE not in vars(each)]


def _detach(optimizer: Any, consolidate: Any) -> None:
    setattr(optimizer, _CONSOLIDATE, consolidate)
    if hasattr(optimizer, "process_group"):
        optimizer.process_group = None  # a group keeps its threads and sockets for as long as anything refers to it


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise LockstepError(
        "The optimizer's state was spread over the ranks, and the others' parts ended with them when the fit was cut "
        "short. Pass `weights_only=True` to `save_checkpoint`, or save during the fit, as ModelCheckpoint does."
    )
