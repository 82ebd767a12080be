"""Making the replicas equal."""

from collections.abc import Mapping, Sequence
from itertools import chain

import torch
import torch.distributed as dist
from torch import nn

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.flat import copy_all, is_dense
from lightning_lockstep.errors import ConfigurationError, ReplicaMismatchError

_BROADCAST_BYTES = 1 << 27
_ADVICE = (
    "Build the same model on every rank. If the script draws its settings, as a search does, "
    "start_method='spawn' has only rank 0 run it."
)


def ignored_names(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def replicated_parameters(module: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters that are meant to be equal on all ranks. A tied one is left out if any of its names is."""
    names = ignored_names(module)
    ignored = {id(p) for name, p in module.named_parameters(remove_duplicate=False) if name in names}
    return {name: p for name, p in module.named_parameters() if id(p) not in ignored}


def replicated_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    names = ignored_names(module)
    return {name: buffer for name, buffer in module.named_buffers(remove_duplicate=False) if name not in names}


def start_equal(agreement: Agreement, tensors: Mapping[str, torch.Tensor], kind: str, copy: bool = True) -> None:
    """All ranks call this. It refuses tensors whose names, shapes or dtypes differ, then gives all rank 0's values."""
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise ConfigurationError(
                f"{kind} '{name}' is lazy and has no shape yet. Run one batch through the model before the Trainer."
            )
    mine = {name: (tuple(t.shape), t.dtype, _memory_order(t)) for name, t in tensors.items()}
    first, *others = agreement.exchange("comparing the models", mine)
    for rank, theirs in enumerate(others, start=1):
        for name in chain(first, theirs):
            if name not in first or name not in theirs:
                has, lacks = (0, rank) if name in first else (rank, 0)
                shape = (first.get(name) or theirs[name])[0]
                raise ReplicaMismatchError(
                    f"{kind} '{name}' has shape {shape} on rank {has} and is missing on rank {lacks}. {_ADVICE}"
                )
            for what, here, there in zip(("shape", "dtype", "memory order"), first[name], theirs[name], strict=True):
                if here != there:
                    raise ReplicaMismatchError(
                        f"{kind} '{name}' has {what} {here} on rank 0 and {there} on rank {rank}. {_ADVICE}"
                    )
        for here_name, there_name in zip(first, theirs, strict=True):
            if here_name != there_name:
                raise ReplicaMismatchError(
                    f"{kind} '{here_name}' comes on rank 0 where '{there_name}' comes on rank {rank}. {_ADVICE} "
                    "A set of strings has another order in each process."
                )
    if copy:
        broadcast(agreement, list(tensors.values()), 0, "copying the model")


@torch.no_grad()
def broadcast(agreement: Agreement, tensors: Sequence[torch.Tensor], source: int, name: str) -> None:
    """All ranks call this with tensors of equal shapes, which then hold `source`'s values."""
    for message in _messages(tensors):
        flat = torch.cat([tensor.reshape(-1).to(agreement.world.device) for tensor in message])
        with agreement.calling("weights", name) as group:
            dist.broadcast(flat.view(torch.uint8), source, group=group)
        if agreement.rank != source:
            parts = zip(message, flat.split([tensor.numel() for tensor in message]), strict=True)
            overwrite_all(message, [values.view(tensor.shape) for tensor, values in parts])


def _messages(tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Group the tensors that can be sent by dtype, and begin a new message once one has `_BROADCAST_BYTES`."""
    messages: dict[torch.dtype, list[list[torch.Tensor]]] = {}
    last_message_bytes: dict[torch.dtype, int] = {}
    for tensor in tensors:
        if tensor.layout != torch.strided or tensor.is_meta:
            continue
        dtype = tensor.dtype
        if dtype not in messages or last_message_bytes[dtype] >= _BROADCAST_BYTES:
            messages.setdefault(dtype, []).append([])
            last_message_bytes[dtype] = 0
        messages[dtype][-1].append(tensor)
        last_message_bytes[dtype] += tensor.numel() * tensor.element_size()
    return list(chain.from_iterable(messages.values()))


def overwrite_all(tensors: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    if all(map(is_dense, tensors)) and not any(map(torch.is_inference, tensors)):
        copy_all([tensor.data for tensor in tensors], values)
    else:
        for tensor, its_values in zip(tensors, values, strict=True):
            overwrite(tensor, its_values)


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if is_dense(tensor) and not tensor.is_inference():
        tensor.data.copy_(values)  # This bypasses the version counter, since a kept graph may hold the tensor.
    else:
        tensor.data = values.to(tensor.device, copy=True)


def _memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    dimensions = [d for d in range(tensor.dim()) if tensor.size(d) > 1]
    return tuple(sorted(dimensions, key=tensor.stride, reverse=True) if is_dense(tensor) else dimensions)
