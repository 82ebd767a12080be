"""A tensor that claims to be on a simulated device and keeps its values in a CPU tensor."""

import copy
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.backend_registration import _DummyBackendModule

from lightning_lockstep.experiments.simulated.ledger import LEDGER

aten = torch.ops.aten
DEVICE_TYPE = "sim"
_CPU = torch.device("cpu")
_DATA: Any = torch._C.TensorBase.data

# Under inference mode these arrive undecomposed, without a `device` keyword for `run` to read. So it decomposes them.
_MOVES = {aten.to, aten.type_as}
_CROSS_DEVICE = {aten.copy_, aten._foreach_copy_, aten.is_same_size, aten._has_compatible_shallow_copy_type}
# As on CUDA, these take indices or lengths from the CPU.
_CPU_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


Execute = Callable[..., Any]  # takes an operator and its arguments, with CPU tensors in them


class Runtime(_DummyBackendModule):
    """What torch finds at `torch.sim`. Operators finish before they return, and draw from the CPU's generator.

    A subclass can run them in another way, and add streams and events.
    """

    def dispatch(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Every operator on a simulated device comes here."""
        return run(op, args, kwargs, operator.call)

    def device_count(self) -> int:
        return Devices.count

    def current_device(self) -> int:
        return Devices.current

    def set_device(self, device: torch.device) -> None:
        Devices.current = device.index or 0

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def synchronize(self, device: object = None) -> None:
        """There is nothing to wait for."""

    def get_rng_state(self, device: object = None) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: torch.Tensor, device: object = None) -> None:
        torch.set_rng_state(state)


class Devices:
    """How many simulated devices exist, which one a bare `"sim"` means, and what runs their operators."""

    count = 0
    current = 0
    runtime = Runtime()


class SimulatedTensor(torch.Tensor):
    host: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, host: torch.Tensor, device: torch.device) -> "SimulatedTensor":
        tensor = cls._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=device
        )
        tensor.host = host
        LEDGER.add(host.untyped_storage(), device.index)
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        return Devices.runtime.dispatch(op, *args, **(kwargs or {}))

    @property
    def data(self) -> torch.Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: Any) -> None:
        _DATA.__set__(self, value)
        self.host = value.host

    def data_ptr(self) -> int:
        return self.host.data_ptr()

    def tolist(self) -> Any:
        return self._values().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{repr(self._values())[:-1]}, device='{self.device}')"

    def __format__(self, spec: str) -> str:
        return format(self._values().item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Save as a CPU tensor, so that a checkpoint loads in a process without simulated devices."""
        return self._values().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict) -> torch.Tensor:
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy({name: value for name, value in vars(self).items() if name != "host"}, memo))
        return twin

    def _values(self) -> torch.Tensor:
        Devices.runtime.synchronize()
        return self.host


def run(op: Any, args: tuple, kwargs: dict[str, Any], execute: Execute) -> Any:
    """Run an operator on the CPU tensors behind its arguments, and put the results on the arguments' device."""
    if op.overloadpacket in _MOVES:
        return op.decompose(*args, **kwargs)
    tensors: list[torch.Tensor] = []
    given: dict[int, torch.Tensor] = {}

    def unwrap(tensor: torch.Tensor) -> torch.Tensor:
        host = tensor.host if isinstance(tensor, SimulatedTensor) else tensor
        tensors.append(tensor)
        given[id(host)] = tensor
        return host

    host_args = _map_tensors(unwrap, args)
    host_kwargs = {name: _map_tensors(unwrap, value) for name, value in kwargs.items()}
    device = _result_device(op, tensors, kwargs.get("device"))
    if kwargs.get("device") is not None:
        host_kwargs["device"] = _CPU

    def wrap(host: torch.Tensor) -> torch.Tensor:
        known = given.get(id(host))
        if known is None:
            return host if device.type == "cpu" else SimulatedTensor(host, device)
        if isinstance(known, SimulatedTensor) and (known.shape != host.shape or known.stride() != host.stride()):
            _DATA.__set__(known, SimulatedTensor(host, known.device))  # reshaped in place, as by `out=` or `t_`
        return known

    result = execute(op, *host_args, **host_kwargs)
    if op.is_view:  # a view is an inference tensor exactly when its base is one
        with torch._C._InferenceMode(tensors[0].is_inference()):
            return _map_tensors(wrap, result)
    return _map_tensors(wrap, result)


def _result_device(op: Any, tensors: list[torch.Tensor], asked: torch.device | None) -> torch.device:
    takes_cpu_indices = op.overloadpacket in _CPU_INDICES
    devices = {t.device for t in tensors if isinstance(t, SimulatedTensor) or (t.dim() and not takes_cpu_indices)}
    if takes_cpu_indices:
        devices.add(tensors[0].device)
    if len(devices) > 1 and op.overloadpacket not in _CROSS_DEVICE:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {found} in {op}.")
    if asked is None:
        return devices.pop() if devices else _CPU
    if asked.type != DEVICE_TYPE:
        return asked
    index = Devices.current if asked.index is None else asked.index
    if index >= Devices.count:
        raise RuntimeError(f"There is no device {asked}: {Devices.count} simulated devices are enabled.")
    return torch.device(DEVICE_TYPE, index)


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    # Operators nest tensors in lists and tuples only, so this takes 3 µs where `structures.map_tensors` takes 20.
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([_map_tensors(function, item) for item in value])
    return value
