"""Copies of what a step or a validation changes in place, for a checkpoint that has to go back to before it."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from lightning_lockstep.adapters.namespaces import is_lightnings
from lightning_lockstep.adapters.trainer.batches import users_hooks
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.comm.flat import copy_all
from lightning_lockstep.gradients import drift

_SMALL_BYTES = 1 << 20
_OPENING_HOOKS = ("on_validation_model_eval", "on_validation_start", "on_validation_epoch_start")
_CLOSING_HOOKS = ("on_validation_epoch_end", "on_validation_end", "on_validation_model_train")
VALIDATION_HOOKS = (*_OPENING_HOOKS, *_CLOSING_HOOKS)


class _Place(NamedTuple):
    """Where a tensor is kept, since a step may put another one there."""

    name: str
    table: dict[str, Any]
    key: str


class StepTensors:
    """The buffers, and the parameters that no optimizer holds, such as a teacher's.

    A frozen backbone is too large to copy for each update. So a large tensor is copied only once its checksum has been
    seen to change, which is looked at in the first updates and then at ever longer intervals.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._calls = 0
        self._places: list[_Place] = []
        self._checksums: dict[str, int] = {}
        self._changing: set[str] = set()
        self._copies: dict[str, torch.Tensor] = {}

    @torch.no_grad()
    def copy(self, follows_hooks: bool) -> dict[str, torch.Tensor]:
        """By name. This overwrites the previous copies. Hooks between epochs may have added layers."""
        self._calls += 1
        if follows_hooks or self._calls.bit_count() == 1:
            self._choose()
        tensors = {name: table[key] for name, table, key in self._places if table.get(key) is not None}
        if _layout(tensors) == _layout(self._copies):
            copy_all(list(self._copies.values()), list(tensors.values()))
        else:
            self._copies = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        return self._copies

    def _choose(self) -> None:
        groups = (group for optimizer in self._context.trainer.optimizers for group in optimizer.param_groups)
        optimized = {id(parameter) for group in groups for parameter in group["params"] if parameter.requires_grad}
        places = [place for place in _places(self._context.module) if id(place.table[place.key]) not in optimized]
        large = {name: table[key] for name, table, key in places if table[key].nbytes > _SMALL_BYTES}
        doubtful = {name: tensor for name, tensor in large.items() if name not in self._changing}
        checksums = dict(zip(doubtful, drift.checksums(list(doubtful.values())), strict=True))
        self._changing.update(name for name, now in checksums.items() if self._checksums.get(name, now) != now)
        self._checksums = checksums
        self._places = [place for place in places if place.name not in large or place.name in self._changing]


class Weights(NamedTuple):
    """All parameters and buffers on the host, and the optimizers' settings, which may say what those hold."""

    tensors: dict[str, torch.Tensor]
    optimizer_groups: list[list[dict[str, Any]]]


def may_swap_for_validation(context: Context) -> bool:
    """Whether the user has hooks at both ends of a validation, as for an average of the weights."""
    return all(any(users_hooks(context, name) for name in hooks) for hooks in (_OPENING_HOOKS, _CLOSING_HOOKS))


def copy_weights(context: Context) -> Weights:
    tensors = {name: tensor.detach().to("cpu", copy=True) for name, tensor in named_tensors(context.module).items()}
    return Weights(tensors, copy_groups(context))


def copy_groups(context: Context) -> list[list[dict[str, Any]]]:
    """Each optimizer's settings, such as its learning rates."""
    return [
        [copy.deepcopy({key: value for key, value in group.items() if key != "params"}) for group in each.param_groups]
        for each in context.trainer.optimizers
    ]


def copy_callback_states(context: Context, hooks: Iterable[str] = VALIDATION_HOOKS) -> dict[str, Any]:
    """Of those that these hooks change. A checkpoint callback's state lists its files, so it never goes back."""
    callbacks, states = context.lightning.callbacks, {}
    hooks = [name for name in hooks if hasattr(callbacks.Callback, name)]
    for callback in context.trainer.callbacks:
        is_users = not is_lightnings(type(callback).__module__)
        has_hook = any(context.lightning.is_overridden(name, callback) for name in hooks)
        counts = isinstance(callback, callbacks.EarlyStopping) or (is_users and has_hook)
        if counts and not isinstance(callback, callbacks.Checkpoint) and (state := callback.state_dict()):
            states[callback.state_key] = copy.deepcopy(state)
    return states


def named_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: table[key] for name, table, key in _places(module)}


def _places(module: torch.nn.Module) -> Iterator[_Place]:
    for path, layer in module.named_modules(remove_duplicate=False):
        table: dict[str, Any]
        for table in (layer._buffers, layer._parameters):
            for key, tensor in table.items():
                if tensor is not None and not (is_lazy(tensor) or tensor.is_meta) and tensor.layout is torch.strided:
                    yield _Place(f"{path}.{key}" if path else key, table, key)


def _layout(tensors: dict[str, torch.Tensor]) -> list[Any]:
    return [(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()]
