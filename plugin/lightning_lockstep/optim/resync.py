"""Giving all ranks rank 0's optimizer state, to go with rank 0's weights."""

from collections.abc import Collection
from typing import Any

import torch

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.gradients.drift import checksums


def copy_settings(agreement: Agreement, optimizer: Any, replicated: Collection[int], name: str) -> None:
    """All ranks call this, and get rank 0's floats, such as the learning rate, in each group that is replicated."""
    groups = [group for group in optimizer.param_groups if any(id(p) in replicated for p in group["params"])]
    own = [{key: value for key, value in group.items() if isinstance(value, float)} for group in groups]
    for group, settings in zip(groups, agreement.broadcast_object(name, own), strict=True):
        group.update(settings)


def copy_state(agreement: Agreement, optimizer: Any, replicated: Collection[int], name: str) -> None:
    """All ranks call this, and get rank 0's state for the parameters whose ids are in `replicated`.

    Only the states that differ by rank are sent.
    """
    # A sharded state is a `StateOnDemand` until someone reads it. Until then there is one copy, which cannot differ.
    if not any(agreement.exchange(name, isinstance(getattr(optimizer, "state", None), dict))):
        return
    parameters = [p for group in optimizer.param_groups for p in group["params"] if id(p) in replicated]
    everyone = agreement.exchange(name, [_describe(optimizer.state.get(p, {})) for p in parameters])
    for parameter, (first, *others) in zip(parameters, zip(*everyone, strict=True), strict=True):
        if all(theirs == first for theirs in others):
            continue
        state = optimizer.state[parameter]
        on_host = {key for key, value in state.items() if isinstance(value, torch.Tensor) and value.is_cpu}
        values, on_host = agreement.broadcast_object(name, (dict(state), on_host))
        if agreement.rank:
            state.clear()
            state.update({key: _placed(value, parameter, key in on_host) for key, value in values.items()})


def _describe(state: dict[str, Any]) -> dict[str, Any]:
    return {
        key: checksums([value]) if isinstance(value, torch.Tensor) else repr(value)
        for key, value in state.items()
        if isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel())
    }


def _placed(value: Any, parameter: torch.Tensor, is_on_host: bool) -> Any:
    """A value that has arrived on the CPU, with the device and the memory order that it had on rank 0."""
    if isinstance(value, list):  # LBFGS keeps its history in lists
        return [_placed(item, parameter, is_on_host) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    device = value.device if is_on_host else parameter.device
    if value.shape == parameter.shape and not value.is_sparse:
        return torch.empty_like(parameter, dtype=value.dtype, device=device, requires_grad=False).copy_(value)
    return value.to(device)
