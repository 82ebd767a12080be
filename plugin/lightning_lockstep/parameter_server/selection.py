"""Which submodules `remote=[...]` names, and whether they can live apart from the rest."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.parameter_server.remote_tensor import hook_refused


def check_names(remote: Any) -> list[str]:
    names = [remote] if isinstance(remote, str) else list(remote) if isinstance(remote, Sequence) else []
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ConfigurationError(
            f"remote={remote!r} names no submodule. Give names as in model.named_modules(), such as "
            "remote=['embedding', 'decoder'], or use strategy='lockstep' to keep the whole model on the trainers."
        )
    return list(dict.fromkeys(names))


def select(model: nn.Module, names: list[str]) -> dict[str, nn.Module]:
    """The named submodules that are not inside another. Raises ConfigurationError if they cannot go to a server."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for name in names:
        if name not in modules:
            raise ConfigurationError(f"remote names {name!r}, {_not_a_module(model, name, list(modules)[1:])}")
    chosen = {name: modules[name] for name in names if not is_inside(name.rpartition(".")[0], names)}
    _refuse_ties(model, list(chosen))
    for name, module in modules.items():
        if is_inside(name, names):
            _check_module(name, module)
    return chosen


def is_inside(name: str, roots: Sequence[str]) -> bool:
    return any(name == root or name.startswith(f"{root}.") for root in roots)


def members_of(roots: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """The modules and all their descendants, under each name that they have in the model."""
    return {
        name: member
        for root, module in roots.items()
        for name, member in module.named_modules(prefix=root, remove_duplicate=False)
    }


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=False, remove_duplicate=False)
    yield from module.named_buffers(recurse=False, remove_duplicate=False)


def _not_a_module(model: nn.Module, name: str, known: list[str]) -> str:
    if name in dict(model.named_parameters(remove_duplicate=False)):
        return "which is a parameter. Name the submodule that holds it."
    close = [other for other in known if other.endswith(f".{name}")] or difflib.get_close_matches(name, known, 3)
    children = ", ".join(repr(child) for child, _ in model.named_children()) or "none"
    hint = f"Did you mean {' or '.join(map(repr, close[:3]))}? " if close else ""
    return f"which is not a submodule of {type(model).__name__}. {hint}Its children are: {children}."


def _refuse_ties(model: nn.Module, roots: list[str]) -> None:
    # Each of these has the first tensor that was found in a piece of memory.
    remote_names: dict[object, str] = {}
    local_names: dict[object, str] = {}
    holders: dict[object, tuple[str, Tensor]] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for key, tensor in own_tensors(module):
            name = f"{prefix}.{key}" if prefix else key
            memory = _memory_of(tensor)
            (remote_names if is_inside(prefix, roots) else local_names).setdefault(memory, name)
            if memory in remote_names and memory in local_names:
                remote = remote_names[memory]
                local = local_names[memory]
                holder = local.rpartition(".")[0]
                fix = f"Add {holder!r} to remote" if holder else "Move it into a remote submodule"
                raise ConfigurationError(
                    f"'{remote}' would be on the parameter server, but it is tied to '{local}', which "
                    f"stays on the trainers, so the two would drift apart. {fix}, or untie them."
                )
            first, twin = holders.setdefault(memory, (name, tensor))
            if memory in remote_names and twin is not tensor:
                raise ConfigurationError(
                    f"'{name}' and '{first}' share their memory, which would not survive the way to the parameter "
                    "server. Tie them by assigning the Parameter itself, not its `.data`."
                )


def _memory_of(tensor: Tensor) -> object:
    """A key that tied tensors share. It goes by address, since two Parameters can be tied through `.data` too."""
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_meta or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr()


def _check_module(name: str, module: nn.Module) -> None:
    tensors = dict(own_tensors(module))
    if any(map(nn.parameter.is_lazy, tensors.values())):
        raise ConfigurationError(f"'{name}' is lazy and has no shape yet. Run one batch through it before the Trainer.")
    for key, tensor in tensors.items():
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            raise hook_refused(f"{name}.{key}")
    if isinstance(module, nn.SyncBatchNorm):
        raise ConfigurationError(
            f"'{name}' is a SyncBatchNorm, and the parameter server takes no part in the trainers' collectives. "
            "Keep it on the trainers."
        )
    on_meta = [tensor.is_meta for tensor in tensors.values()]
    if any(on_meta) and not (all(on_meta) and hasattr(module, "reset_parameters")):
        raise ConfigurationError(
            f"'{name}' has weights on the meta device, and the parameter server cannot initialise them. Give "
            f"{type(module).__name__} a `reset_parameters` method and build all of it there, or none of it."
        )
