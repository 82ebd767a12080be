"""Shallow copies of a module tree whose weights are on another device, and whose gradients reach the original."""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torchmetrics import Metric, MetricCollection

from lightning_lockstep.data.structures import counting_versions, map_tensors
from lightning_lockstep.data_parallel.copies import copies_on
from lightning_lockstep.data_parallel.threads import call_on_root
from lightning_lockstep.errors import ConfigurationError

Adapt = Callable[[nn.Module, nn.Module, torch.device], None]
"""Called with an original, its copy and the copy's device, for what only the training framework knows."""

METRICS = (Metric, MetricCollection)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_MODULE_TABLES = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)]
# Longer lists and dicts, such as a vocabulary, are not searched for tensors at every call.
LONGEST_SEARCHED = 256


class ForwardWrapper:
    """Takes the place of one module's `forward`, so that `module(x)` and `module.forward(x)` both go to `handle`."""

    def __init__(self, handle: Callable[..., Any], name: str, module: nn.Module) -> None:
        self._handle = handle
        self.name = name
        self.module = module
        self.own_forward = vars(module).get("forward")
        self.plain = module.forward
        functools.update_wrapper(self, self.plain, updated=())  # libraries read forward's signature
        vars(module)["forward"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.plain(*args, **kwargs)
        return self._handle(self, args, kwargs)

    def __reduce__(self) -> tuple:
        """A module that is copied or pickled during a step gets its plain `forward`."""
        if self.own_forward is not None:
            return functools.partial, (self.own_forward,)
        return functools.partial, (type(self.module).forward, self.module)

    def remove_from(self, module: nn.Module) -> None:
        """Give the module, or a shallow copy of it, the `forward` that it had before."""
        state = vars(module)
        if state.get("forward") is self:
            del state["forward"]
            if self.own_forward is not None:
                state["forward"] = self.own_forward


class ModuleReplica:
    """A module tree on one device, for one call.

    On the original's device it uses the very same parameters. Buffers are written to, so only the first replica, whose
    updates are the ones kept, may use the original's.

    Attributes:
        twins: The copy of each module, by the original's id. `originals` is the reverse.
        tensors: The copy of each tensor, by the original's id.
        pairs: The path, the original and the copy of each module, except for metrics.
        plain_tensors: By path, the tensors that are plain attributes, and neither parameters nor buffers.
        plain_containers: By path, the lists and dicts that are plain attributes.
    """

    def __init__(
        self, name: str, module: nn.Module, root: torch.device, device: torch.device, *, first: bool, adapt: Adapt
    ) -> None:
        self.device = device
        self.twins: dict[int, nn.Module] = {}
        self.originals: dict[int, nn.Module] = {}
        self.tensors: dict[int, torch.Tensor] = {}
        self.plain_tensors: dict[str, torch.Tensor] = {}
        self.plain_containers: dict[str, list | dict] = {}
        self.pairs: list[tuple[str, nn.Module, nn.Module]] = []
        self._sources: dict[int, torch.Tensor] = {}
        self.root = root
        self._first = first
        self.module = self._copy(name, module)
        with counting_versions():
            self._copy_weights()
            for path, original, twin in self.pairs:
                self._carry_attributes(path, twin)
                adapt(original, twin, device)

    @property
    def shares_weights(self) -> bool:
        return self.device == self.root

    def source_of(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        """The original of one of this replica's parameters or buffers. None for anything else."""
        return self._sources.get(id(tensor))

    def buffers(self) -> Iterator[tuple[str, nn.Module, torch.Tensor]]:
        """The original's buffers, each with its name and its module."""
        for path, original, _ in self.pairs:
            for name, buffer in original._buffers.items():
                if buffer is not None and id(buffer) in self.tensors:
                    yield f"{path}.{name}", original, buffer

    def release(self) -> None:
        """End the call.

        Activation checkpointing may repeat a part of it in backward. With a momentum of 0, that leaves BatchNorm's
        running statistics alone, which have counted this chunk already.
        """
        for _, _, twin in self.pairs:
            if isinstance(twin, _BatchNorm):
                vars(twin)["momentum"] = 0.0

    def _copy(self, path: str, module: Any) -> Any:
        if module is None or id(module) in self.twins:
            return self.twins.get(id(module))
        if reason := why_not_replicable(module):
            self.twins[id(module)] = _Refusal(path, reason)
            return self.twins[id(module)]
        if isinstance(module, torch.jit.ScriptModule):
            return module
        twin = self.twins[id(module)] = object.__new__(type(module))
        self.originals[id(twin)] = module
        state = vars(twin)
        state.update(vars(module))
        if isinstance(wrapper := state.get("forward"), ForwardWrapper):
            wrapper.remove_from(twin)
        if isinstance(module, METRICS):  # A metric's copy only passes calls on to the original.
            for method in ("forward", "update", "compute", "reset"):
                state[method] = functools.partial(call_on_root, getattr(module, method))
            if isinstance(module, MetricCollection):
                state["_modules"] = {name: self._copy(name, item) for name, item in module._modules.items()}
            return twin
        self.pairs.append((path, module, twin))
        for table in _MODULE_TABLES:  # or a hook that a replica registers would pile up on the original
            state[table] = state[table].copy()
        state["_modules"] = {name: self._copy(f"{path}.{name}", child) for name, child in module._modules.items()}
        return twin

    def _copy_in_buckets(self) -> None:
        tables = [table for _, module, _ in self.pairs for table in (module._parameters, module._buffers)]
        moving = {id(t): t for table in tables for t in table.values() if t is not None and t.device == self.root}
        self.tensors.update(copies_on(self.device, list(moving.values())))

    def _copy_weights(self) -> None:
        if not self.shares_weights:
            self._copy_in_buckets()
        for _, module, twin in self.pairs:
            vars(twin).update(
                _parameters={name: self._copy_once(tensor) for name, tensor in module._parameters.items()},
                _buffers={name: self._copy_once(tensor, not self._first) for name, tensor in module._buffers.items()},
            )

    def _copy_once(self, tensor: Any, private: bool = False) -> Any:
        if tensor is None:
            return None
        if id(tensor) not in self.tensors:
            self.tensors[id(tensor)] = self._copy_tensor(tensor, private)
        copied = self.tensors[id(tensor)]
        self._sources[id(copied)] = tensor
        return copied

    def _copy_tensor(self, tensor: torch.Tensor, private: bool) -> torch.Tensor:
        return tensor.to(self.device if tensor.device == self.root else tensor.device, copy=private)

    def _carry_attributes(self, path: str, twin: nn.Module) -> None:
        state = vars(twin)
        for name in state.keys() - _MODULE_INTERNALS:
            value = state[name] = self._carry(state[name])
            if isinstance(value, torch.Tensor):
                self.plain_tensors[f"{path}.{name}"] = value
            elif isinstance(value, list | dict) and len(value) <= LONGEST_SEARCHED:
                self.plain_containers[f"{path}.{name}"] = value
        if isinstance(twin, nn.RNNBase) and not self.shares_weights:
            twin._init_flat_weights()

    def _carry(self, value: Any) -> Any:
        """A plain attribute as the copy should see it: tensors on its device, methods bound to it."""
        if isinstance(value, torch.Tensor):
            return self._copy_once(value)
        if isinstance(value, types.MethodType) and id(value.__self__) in self.twins:
            return types.MethodType(value.__func__, self.twins[id(value.__self__)])
        if type(value) is functools.partial:
            keywords = {name: self._carry(item) for name, item in value.keywords.items()}
            return functools.partial(self._carry(value.func), *map(self._carry, value.args), **keywords)
        if isinstance(value, nn.Module):
            return self.twins.get(id(value), value)
        if type(value) in (list, tuple, dict) and self.device != self.root and len(value) <= LONGEST_SEARCHED:
            # Replace only the module's own weights, so that a list which collects results stays the shared one.
            return map_tensors(lambda tensor: self.tensors.get(id(tensor), tensor), value)
        return value


def why_not_replicable(module: nn.Module) -> str | None:
    compiled = vars(module).get("_compiled_call_impl") is not None or "dynamo_ctx" in vars(module)
    forward = getattr(type(module), "forward", None) if not isinstance(module, torch.jit.ScriptModule) else None
    if compiled or hasattr(forward, "get_compiler_config"):
        return "it is compiled, and torch.compile binds its code to one module and cannot trace on several threads"
    if isinstance(module, torch.jit.ScriptModule) and module.state_dict():
        return "it is a TorchScript module, whose weights cannot be swapped for a replica's"
    return None


def refusal(path: str, reason: str) -> ConfigurationError:
    return ConfigurationError(
        f"Cannot replicate '{path}': {reason}. Use the plain module, leave it out with parallelize=[...], or use "
        "strategy='lockstep'."
    )


class _Refusal(nn.Module):
    """Replaces a module that cannot be copied, which does no harm unless the call reaches it."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__()
        self.why = (path, reason)

    def forward(self, *args: Any, **kwargs: Any) -> None:
        raise refusal(*self.why)
