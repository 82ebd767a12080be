"""Taking back the early end of an epoch that `max_steps` or `should_stop` has cut short.

Lightning runs `on_train_epoch_end` and `on_train_end` at the cut, which a longer run would not have. They may step a
scheduler, use up a callback's patience or put averaged weights in the model. The checkpoint keeps those results, since
they are the fit's. Its entry has the earlier value of whatever they changed, for a fit that goes on with the epoch.
"""

import copy
from typing import Any

import numpy as np
import torch

from lightning_lockstep.adapters.checkpoints import rollback
from lightning_lockstep.adapters.trainer.batches import users_hooks
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.data.structures import leaves

_HOOKS = ("on_train_epoch_end", "on_train_end")

# By kind ("tensors", "groups", "schedulers" and "callbacks"), and then by name or index.
BeforeCut = dict[str, dict[Any, Any]]


def copy_before_cut(context: Context) -> BeforeCut:
    averages = any(isinstance(each, context.lightning.weight_copying_callbacks) for each in context.trainer.callbacks)
    may_change_weights = averages or any(users_hooks(context, name) for name in _HOOKS)
    return {**_small_parts(context), "tensors": rollback.copy_weights(context).tensors if may_change_weights else {}}


def changed_since(context: Context, before: BeforeCut) -> BeforeCut:
    now = {**_small_parts(context), "tensors": rollback.named_tensors(context.module)}
    return {
        kind: {name: value for name, value in values.items() if not _are_equal(value, now[kind].get(name))}
        for kind, values in before.items()
    }


def restore_before_cut(context: Context, before: BeforeCut) -> None:
    trainer = context.trainer
    for name, tensor in rollback.named_tensors(context.module).items():
        if name in before["tensors"]:
            tensor.data.copy_(before["tensors"][name])
    for index, optimizer in enumerate(trainer.optimizers):
        for group, settings in zip(optimizer.param_groups, before["groups"].get(index, ()), strict=False):
            group.update(settings)
    for index, config in enumerate(trainer.lr_scheduler_configs):
        if index in before["schedulers"]:
            config.scheduler.load_state_dict(before["schedulers"][index])
    for callback in trainer.callbacks:
        if callback.state_key in before["callbacks"]:
            callback.load_state_dict(before["callbacks"][callback.state_key])


def _small_parts(context: Context) -> BeforeCut:
    schedulers = (copy.deepcopy(config.scheduler.state_dict()) for config in context.trainer.lr_scheduler_configs)
    return {
        "groups": dict(enumerate(rollback.copy_groups(context))),
        "schedulers": dict(enumerate(schedulers)),
        "callbacks": rollback.copy_callback_states(context, (*_HOOKS, *rollback.VALIDATION_HOOKS)),
    }


def _are_equal(first: Any, second: Any) -> bool:
    firsts, seconds = list(leaves(first)), list(leaves(second))
    return len(firsts) == len(seconds) and all(map(_are_equal_leaves, firsts, seconds))


def _are_equal_leaves(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor):
        are_tensors = isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)
        return are_tensors and torch.equal(first.cpu(), second.detach().cpu())
    return bool(np.array_equal(first, second))
