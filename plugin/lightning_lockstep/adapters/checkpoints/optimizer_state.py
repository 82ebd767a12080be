"""Saving and loading a sharded optimizer's state without ever holding all of it on an accelerator."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lightning_lockstep.adapters.trainer.run import TrainerRun
from lightning_lockstep.optim.sharded_state import split_saved
from lightning_lockstep.optim.sharded_update import ShardedUpdate


def gathered_for_saving(run: TrainerRun | None, optimizer: Any) -> AbstractContextManager[None]:
    """All ranks enter this around `state_dict`."""
    update = _sharded(run, optimizer)
    return nullcontext() if update is None else update.state_on_host()


def load(
    run: TrainerRun | None, optimizers: list[Any], checkpoint: Mapping[str, Any], plainly: Callable[[Any], None]
) -> None:
    """`plainly` is Lightning's loading. It copies all to the device, so it does not get what will be sharded."""
    visible, withheld = [], []
    for optimizer, saved in zip(optimizers, checkpoint["optimizer_states"], strict=False):
        on_device = _sharded(run, optimizer) is not None and run and run.context.agreement.world.device.type != "cpu"
        rest, tensors = split_saved(optimizer, saved) if on_device else (saved, {})
        visible.append(rest)
        withheld.append(tensors)
    plainly({**checkpoint, "optimizer_states": visible})
    for optimizer, tensors in zip(optimizers, withheld, strict=False):
        for parameter, state in tensors.items():
            optimizer.state[parameter].update(state)


def _sharded(run: TrainerRun | None, optimizer: Any) -> ShardedUpdate | None:
    if run is None or not run.engine.trains:
        return None
    plain = run.context.lightning.unwrapped(optimizer)
    return next((update.sharded for update in run.engine.replica.updates if update.optimizer is plain), None)
