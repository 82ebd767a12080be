"""Running a module's `forward` for a trial that leaves no trace, and in which chance plays no part."""

import builtins
import copy
import io
import random
import threading
from collections import OrderedDict, deque
from collections.abc import Iterator, Sized
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_lockstep.data.structures import counting_versions
from lightning_lockstep.data_parallel.batch_norm import NormCall
from lightning_lockstep.data_parallel.randomness import arguments_if_random
from lightning_lockstep.data_parallel.replicate import LONGEST_SEARCHED, ModuleReplica
from lightning_lockstep.devices import generator_of

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_COPIED_DEPTH = 3
# Every random float in a trial has this value. It is above the usual dropout rates and below the usual rates of
# keeping, so a mask that is made by comparing it with either keeps its input.
_DRAWN = 0.6
# After this many draws the numbers are random again, so that a loop such as rejection sampling still ends.
_FIXED_DRAWS = 10_000


def private_copy(tensor: torch.Tensor, root: torch.device, device: torch.device) -> torch.Tensor:
    """A copy that shares neither memory nor a graph with the tensor."""
    with counting_versions():
        copied = tensor.detach().to(device if tensor.device == root else tensor.device, copy=True)
        return copied.requires_grad_(tensor.requires_grad)


class IsolatedReplica(ModuleReplica):
    """A replica that has its own copy of every tensor and attribute, and that calls none of the user's hooks."""

    @property
    def shares_weights(self) -> bool:
        return False

    def release(self) -> None:
        for _, _, twin in self.pairs:
            vars(twin).clear()

    def _copy_in_buckets(self) -> None:
        """Do nothing, since a copy from a bucket would pass its gradient on to the original."""

    def _copy_tensor(self, tensor: torch.Tensor, private: bool) -> torch.Tensor:
        copied = private_copy(tensor, self.root, self.device)
        if isinstance(tensor, nn.Parameter) and is_plain_float(copied) and copied.detach().norm(torch.inf) < 1e-3:
            # A layer that starts at zero would hide what the layers before it do, until training has changed it.
            with torch.no_grad():
                copied.copy_(torch.randn(copied.shape, generator=torch.Generator().manual_seed(0)) / 8)
        return copied

    def _carry_attributes(self, path: str, twin: nn.Module) -> None:
        super()._carry_attributes(path, twin)
        for table in _HOOK_TABLES:
            hooks = vars(twin)[table]
            # Torch's own hooks stay, since they compute a weight, as that of `weight_norm` does.
            for key in [key for key, hook in hooks.items() if not type(hook).__module__.startswith("torch.nn.utils")]:
                del hooks[key]
        if isinstance(twin, nn.RNNBase):
            twin.dropout = 0.0  # cuDNN keeps a random state of its own for this.

    def _carry(self, value: Any, depth: int = _COPIED_DEPTH) -> Any:
        if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            return copy.deepcopy(value)
        if isinstance(value, torch.Tensor) or callable(value):
            return super()._carry(value)
        return self._copy_contents(value, depth - 1) if depth else value

    def _copy_contents(self, value: Any, depth: int) -> Any:
        if type(value) is tuple and len(value) <= LONGEST_SEARCHED:
            return tuple(self._carry(item, depth) for item in value)
        if isinstance(value, list | deque | dict | set) and type(value).__module__ in ("builtins", "collections"):
            twin: Any = value.copy()
            if not isinstance(value, set) and len(value) <= LONGEST_SEARCHED:
                for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                    twin[key] = self._carry(item, depth)
            return twin
        if _is_plain_object(value):
            twin = object.__new__(type(value))
            vars(twin).update({name: self._carry(item, depth) for name, item in list(vars(value).items())})
            return twin
        return value


def is_plain_float(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta
    return is_dense and tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0


def _is_plain_object(value: Any) -> bool:
    """Whether an object can be copied by copying its attributes. A running average can, and a file's owner cannot."""
    cls: Any = type(value)
    has_more = hasattr(cls, "__del__") or bool(getattr(cls, "__slots__", None))
    return cls.__new__ is object.__new__ and not has_more and bool(getattr(value, "__dict__", None))


@contextmanager
def process_left_alone(device: torch.device) -> Iterator[None]:
    """Keep a trial from leaving traces in the process.

    The random generators are put back afterwards. Global module hooks are not called, the cache of parametrized weights
    is not filled, and nothing is appended to files.
    """
    thread = threading.get_ident()
    plain_open = builtins.open

    def open_without_appending(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        # A file that is written anew needs no care, since the real call follows and writes it again.
        opened = plain_open(file, mode, *args, **kwargs)
        if "a" in mode and threading.get_ident() == thread:
            # Only writing is held back, since whoever has opened the file may keep it, as a log handler does.
            for name in ("write", "writelines"):
                setattr(opened, name, _write_nothing)
                undo.callback(delattr, opened, name)
        return opened

    replacements: list[tuple[Any, str, Any]] = [
        *((nn.modules.module, f"_global{table}", OrderedDict()) for table in _HOOK_TABLES),
        (parametrize, "_cache", {}),
        (builtins, "open", open_without_appending),
        (io, "open", open_without_appending),
    ]
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        for generator in filter(None, [torch.default_generator, generator_of(device)]):
            undo.callback(generator.set_state, generator.get_state())
        for owner, name, replacement in replacements:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield


def _write_nothing(data: Any) -> int:
    return len(data) if isinstance(data, Sized) else 0


class WithoutChance(TorchDispatchMode):
    """Switches dropout off, and has every other random operator give each sample the same value."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._draws = 0
        self.saw_forward_ad = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper that torch would add imports the compiler, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        self.saw_forward_ad |= forward_ad._current_level >= 0
        defaults = arguments_if_random(op)
        if defaults is None:
            return op(*args, **(kwargs or {}))
        given = {**dict(zip(defaults, args, strict=False)), **(kwargs or {})}
        if "generator" in given:
            given["generator"] = None  # The user's own generator must stay where it is.
        for switch, off in (("dropout_p", 0.0), ("dropout", 0.0), ("train", False), ("training", False)):
            if switch in defaults:
                return _call(op, {**given, switch: off}, len(args))
        drawn = _call(op, given, len(args))
        self._draws += 1
        if self._draws > _FIXED_DRAWS or not isinstance(drawn, torch.Tensor):
            return drawn
        if op.overloadpacket is torch.ops.aten.randperm:
            return drawn.copy_(torch.arange(len(drawn)).roll(1))
        if op.overloadpacket is torch.ops.aten.normal:
            return drawn.fill_(_DRAWN).mul_(given.get("std", 1)).add_(given.get("mean", 0))
        if drawn.dtype == torch.bool or op.overloadpacket in (torch.ops.aten.bernoulli, torch.ops.aten.bernoulli_):
            return drawn.fill_(1)
        return drawn.fill_(_DRAWN if drawn.is_floating_point() else given.get("low", 0))


def _call(op: Any, given: dict[str, Any], positional: int) -> Any:
    items = list(given.items())
    return op(*(value for _, value in items[:positional]), **dict(items[positional:]))


class FixedStatistics:
    """Has each BatchNorm layer normalise with the statistics of the first input that it gets, in all trials.

    Replicas are meant to normalise their own chunks, so that must not count as a difference.
    """

    def __init__(self) -> None:
        self._by_layer: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}

    def normalise(self, replica: ModuleReplica, call: NormCall) -> torch.Tensor:
        own = call.weight if call.running_mean is None else call.running_mean
        source = replica.source_of(own)
        if source is None and call.running_mean is not None:
            return call.run()  # These statistics are no buffers, so the real call could not pool them.
        layer = id(source), call.input.shape[1]
        if layer not in self._by_layer:
            values = call.input.detach().transpose(0, 1).flatten(1).to(call.input.dtype if own is None else own.dtype)
            # Among so few samples some channel hardly varies, and its own variance would magnify rounding errors.
            self._by_layer[layer] = values.mean(1), values.var(1).mean().repeat(len(values))
        mean, variance = self._by_layer[layer]
        return call._replace(running_mean=mean, running_var=variance, training=False).run()
