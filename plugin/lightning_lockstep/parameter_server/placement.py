"""Sending submodules to the server for one Trainer call, and fetching them back."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep.errors import ConfigurationError, LockstepError
from lightning_lockstep.parameter_server import bulk, mapped
from lightning_lockstep.parameter_server.call_context import CallRecorder, generator_state
from lightning_lockstep.parameter_server.client import Client
from lightning_lockstep.parameter_server.remote_tensor import RemoteTensor
from lightning_lockstep.parameter_server.selection import is_inside, members_of, own_tensors


class Placement:
    """The modules stay in the model, but their calls go to the server and their weights are placeholders."""

    def __init__(self, roots: dict[str, nn.Module], client: Client) -> None:
        self._roots = roots
        self._client = client
        self._undo = ExitStack()
        self._modules = members_of(roots)
        # For each full name of a tensor: its module, its attribute there, and the name by which the server knows it.
        # A tied weight has several places, and the server knows it by the first one's name.
        self._places: dict[str, tuple[nn.Module, str, str]] = {}
        self._originals: dict[str, Tensor] = {}
        self._name_of: dict[int, str] = {}
        for prefix, module in self._modules.items():
            for key, tensor in own_tensors(module):
                name = self._name_of.setdefault(id(tensor), f"{prefix}.{key}")
                self._places[f"{prefix}.{key}"] = module, key, name
                self._originals[name] = tensor
        self._placeholders: dict[str, RemoteTensor] = {}
        self._in_state_dict = False

    @property
    def tensor_names(self) -> list[str]:
        return list(self._places)

    def originals(self) -> dict[str, Tensor]:
        return dict(self._originals)

    def placeholder_for(self, tensor: Tensor) -> Tensor:
        """Give the placeholder of a remote weight, or else `tensor`. An optimizer made earlier holds the originals."""
        return self._placeholders.get(self._name_of.get(id(tensor), ""), tensor)

    def send(self) -> None:
        """One trainer calls it, and its weights become the server's."""
        on_meta = {id(m): name for name, m in self._modules.items() if any(t.is_meta for _, t in own_tensors(m))}
        try:
            offered = bulk.offer(self._roots)
        except (TypeError, AttributeError, RuntimeError) as error:
            raise ConfigurationError(
                f"The modules {list(self._roots)} cannot be pickled for the parameter server: {error}. "
                "Keep locks, files and connections out of them and of their hooks."
            ) from error
        self._client.ask("install", offered, list(on_meta.values()), generator_state())

    def vacate(self) -> None:
        """Free the weights here, and send the modules' calls to the server. Every trainer calls it after `send`."""
        with torch.inference_mode(False):
            self._placeholders = {name: RemoteTensor.of(t, name, self._client) for name, t in self._originals.items()}
            for module, key, name in self._places.values():
                setattr(module, key, self._placeholders[name])
            for original in self._originals.values():
                if isinstance(original, nn.Parameter) and not original.is_meta:  # free it even if others refer to it
                    original.grad = None
                    original.data = original.new_empty(0)
        self._originals = {n: t if isinstance(t, nn.Parameter) else t.new_empty(0) for n, t in self._originals.items()}
        self._name_of = {id(t): name for name, t in self._originals.items()}
        recorder = CallRecorder(self._modules, self._client.rank, self._client.device)
        # A module that has several names is redirected once, under the first.
        by_id = {id(module): (name, module) for name, module in reversed(self._modules.items())}
        for name, module in by_id.values():
            self._redirect(name, module, recorder)

    def fetch(self) -> dict[str, Tensor]:
        return self._client.fetch("weights", list(self._originals))

    def restore(self, weights: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
        """Put the modules back as they were, with `weights`, or with NaN if those are lost. Returns the new tensors."""
        self._undo.close()
        restored = {}
        with torch.inference_mode(False):
            for name, placeholder in self._placeholders.items():
                tensor = _lost(placeholder) if weights is None else weights[name]
                original = self._originals[name]
                if isinstance(original, nn.Parameter):
                    if original.is_meta:
                        original = nn.Parameter(tensor, requires_grad=False)
                    original.data = tensor
                    tensor = original.requires_grad_(placeholder.requires_grad)
                restored[name] = tensor
            for module, key, name in self._places.values() if restored else ():
                if getattr(module, key, None) is self._placeholders[name]:  # or the user has since put another there
                    setattr(module, key, restored[name])
        self._placeholders = {}
        return restored

    def _redirect(self, name: str, module: nn.Module, recorder: CallRecorder) -> None:
        members = dict(module.named_modules(prefix=name))
        replacements: dict[str, Any] = {
            "forward": torch.compiler.disable(partial(self._client.call, name, members, recorder)),
            "state_dict": partial(self._state_dict, module.state_dict),
            "_apply": lambda *_, **__: module,  # `.to(device)` is not meant for the server
        }
        # The server has these hooks and runs them. Weight normalisation and pruning rely on that.
        for hooks in ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"):
            replacements[hooks] = type(getattr(module, hooks))()
        own = vars(module)
        for key, value in replacements.items():
            if key in own:
                self._undo.callback(own.__setitem__, key, own[key])
            else:
                self._undo.callback(own.pop, key)
            own[key] = value

    def _state_dict(self, original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        """A remote module's `state_dict`, with the weights fetched from the server.

        It calls its children's too. Only the outermost call fetches, so that tied weights travel once.
        """
        outermost = not self._in_state_dict
        self._in_state_dict = True
        try:
            state = original(*args, **kwargs)
        finally:
            self._in_state_dict = not outermost
        keys = {key: value.remote_name for key, value in state.items() if outermost and isinstance(value, RemoteTensor)}
        if keys and self._client.fetches_for_state_dict:
            weights = self._client.fetch("weights", list(dict.fromkeys(keys.values())))
            state.update({key: weights[name] for key, name in keys.items()})
        else:
            state.update({key: torch.empty_like(state[key]) for key in keys})
        return state


def adopt_saved(model: nn.Module, roots: list[str], saved: Mapping[str, Any]) -> None:
    """Before a checkpoint is loaded, give remote weights that are on the meta device the checkpoint's own tensors.

    Loading would otherwise skip them, and the server would initialise them anew.
    """
    adopted: dict[int, tuple[Tensor, Tensor]] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for key, tensor in list(own_tensors(module)) if is_inside(prefix, roots) else ():
            value = saved.get(f"{prefix}.{key}")
            if tensor.is_meta and isinstance(value, Tensor) and value.shape == tensor.shape:
                if value.is_meta:
                    raise LockstepError(f"The checkpoint holds no values for '{prefix}.{key}'.")
                value = value.to(tensor.dtype)
                value = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
                setattr(module, key, adopted.setdefault(id(tensor), (tensor, value))[1])


def _lost(placeholder: RemoteTensor) -> Tensor:
    """Values that nobody can mistake for trained ones, and that `load_state_dict` can overwrite."""
    return mapped.filled(
        tuple(placeholder.shape), placeholder.dtype, math.nan if placeholder.is_floating_point() else 0
    )
