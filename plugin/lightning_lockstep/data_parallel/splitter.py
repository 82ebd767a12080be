"""Catching a step's calls to its modules, and choosing which of them to split."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from lightning_lockstep.data.structures import parts
from lightning_lockstep.data_parallel.batch_dims import BatchDims, Choices
from lightning_lockstep.data_parallel.call import ReplicaRunner, running_replica
from lightning_lockstep.data_parallel.replicate import METRICS, ForwardWrapper, refusal, why_not_replicable
from lightning_lockstep.data_parallel.scatter import CannotSplit, chunk_sizes, count_samples
from lightning_lockstep.errors import ConfigurationError

SELF = "self"
"""The name of the outermost module."""


class Splitter:
    """Splits the outermost calls to a model's modules while a step runs. Between steps the model is untouched."""

    def __init__(
        self, model: nn.Module, runner: ReplicaRunner, choices: Choices, parallelize: Sequence[str] | None
    ) -> None:
        self._model, self._runner, self._choices, self._parallelize = model, runner, choices, parallelize
        self._dims_by_module: dict[int, BatchDims] = {}
        self._dims_of_batch = BatchDims("batch", nn.Module(), Choices(choices.default))
        self._seen_uneven: list[BatchDims] = []
        self._lock = threading.RLock()  # on CUDA, checkpointed calls are repeated from autograd's threads
        self._intercepting = self._in_call = False
        self._step_samples: int | None = None
        self._split_calls = 0
        self._whole_calls: dict[str, str] = {}
        self._targets()  # a wrong name should fail before any data is loaded

    @contextmanager
    def step(self, name: str, batch: Any) -> Iterator[None]:
        """Split the calls that this block makes, and warn about those that ran whole."""
        # Chunks turn even only between steps, since backward must repeat a checkpointed call with the same chunks.
        while self._seen_uneven:
            self._seen_uneven.pop().needs_uneven_chunks = False
        self._step_samples = self._count_batch(batch)
        self._whole_calls = {}
        before = self._split_calls
        with self.intercepting(), self._runner.meter.root(working=True):
            yield
        root, warn = self._runner.root, self._runner.notices.once
        if self._split_calls == before:
            warn(("unsplit", name), f"Nothing was split in {name}, so it all ran on {root}: {self._why_unsplit()}.")
        else:
            for module, reason in self._whole_calls.items():
                warn(("whole", module), f"The call to '{module}' ran whole on {root}: {reason}.")

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        if self._intercepting:
            yield
            return
        wrappers = [ForwardWrapper(self._forward, name, module) for name, module in self._targets()]
        self._intercepting = True
        try:
            yield
        finally:
            self._intercepting = False
            for wrapper in wrappers:
                wrapper.remove_from(wrapper.module)

    def close(self) -> None:
        self._runner.close()
        if self._split_calls and (unused := sorted(self._choices.unused)):
            self._runner.notices.once(
                "unused",
                f"{unused} in batch_dim or unbatched matched no argument, output or module of a split call. "
                "Check the spelling against forward's parameters.",
            )

    def _forward(self, wrapper: ForwardWrapper, args: tuple, kwargs: dict[str, Any]) -> Any:
        module = wrapper.module
        if (replica := running_replica()) is not None:  # reached through a closure or a plain list
            twin = replica.twins.get(id(module))
            if twin is None or wrapper.own_forward is not None:
                return wrapper.plain(*args, **kwargs)
            return twin.forward(*args, **kwargs)
        with self._lock:
            if self._in_call or not self._intercepting:
                return wrapper.plain(*args, **kwargs)
            self._in_call = True
            try:
                return self._split(wrapper, args, kwargs)
            finally:
                self._in_call = False

    def _split(self, wrapper: ForwardWrapper, args: tuple, kwargs: dict[str, Any]) -> Any:
        module = wrapper.module
        if id(module) not in self._dims_by_module:
            self._dims_by_module[id(module)] = BatchDims(wrapper.name, module, self._choices)
        dims = self._dims_by_module[id(module)]
        arguments = dims.name_arguments(args, kwargs)
        try:
            if any(nn.parameter.is_lazy(tensor) for tensor in (*module.parameters(), *module.buffers())):
                raise CannotSplit("it has lazy parameters, which its first call creates")
            samples = count_samples(arguments, dims, self._step_samples)
            if not samples:
                raise CannotSplit("its batch is empty")
        except CannotSplit as reason:
            self._whole_calls[wrapper.name] = str(reason)
        else:
            self._check_for_time_first(dims, arguments, samples)
            # Only chunks of different sizes show which dimension of an inner layer's tensors follows them.
            sizes = chunk_sizes(samples, len(self._runner.devices), uneven=dims.needs_uneven_chunks)
            output = self._runner.call(dims, arguments, len(args), sizes)
            self._split_calls += 1
            if dims.needs_uneven_chunks and len(sizes) > 1:
                self._seen_uneven.append(dims)
            return output
        return wrapper.plain(*args, **kwargs)

    def _check_for_time_first(self, dims: BatchDims, arguments: dict[str, Any], samples: int) -> None:
        """Warn if the step's samples seem to lie along the second dimension of what is cut along the first."""
        expected, name = self._step_samples, next(iter(arguments))
        first, torchs_own = arguments[name], type(dims.module).forward.__module__.startswith("torch.")
        if not expected or samples % expected == 0 or torchs_own or dims.is_certain((name,)):
            return
        if isinstance(first, torch.Tensor) and first.dim() > 2 and first.shape[:2] == (samples, expected):
            self._runner.notices.once(
                ("time first", dims.name),
                f"'{name}' of '{dims.name}' has shape {tuple(first.shape)} in a step of {expected} samples, and is "
                f"split along dimension 0. If that is time, pass batch_dim={{'{dims.name}': 1}}; if not, "
                f"batch_dim={{'{dims.name}.{name}': 0}} confirms the split.",
            )

    def _count_batch(self, batch: Any) -> int | None:
        items = parts(batch) if type(batch) in (list, tuple) else None
        with suppress(CannotSplit):
            return count_samples({str(key): item for key, item in (items or {0: batch}).items()}, self._dims_of_batch)
        return None

    def _targets(self) -> list[tuple[str, nn.Module]]:
        found: dict[int, tuple[str, nn.Module]] = {}
        if self._parallelize is None:
            _find_weighted(SELF, self._model, found)
        for name in self._parallelize or ():
            _find_named(name, self._submodule(name), found)
        for name, module in found.values():
            if reason := why_not_replicable(module):
                raise refusal(name, reason)
        return list(found.values())

    def _submodule(self, name: str) -> nn.Module:
        try:
            path = [] if name in ("", SELF) else name.split(".")
            chain = [self._model.get_submodule(".".join(path[:end])) for end in range(len(path) + 1)]
        except AttributeError:
            known = [SELF, *(child for child, _ in self._model.named_children())]
            raise ConfigurationError(
                f"parallelize names '{name}', which is no submodule of {type(self._model).__name__}. "
                f"Choose from {known}, or give a dotted path below one of them."
            ) from None
        if any(isinstance(module, METRICS) for module in chain):
            raise ConfigurationError(
                f"parallelize names '{name}', which is or belongs to a metric. A replica's updates to it would be "
                "lost, so remove the name."
            )
        return chain[-1]

    def _why_unsplit(self) -> str:
        if self._whole_calls:
            return "; ".join(f"in the call to '{name}', {reason}" for name, reason in self._whole_calls.items())
        if self._parallelize is not None:
            return f"it called none of parallelize={list(self._parallelize)}. Name the modules that it calls"
        return (
            "it called neither the module's forward nor a child that has parameters. "
            "Move the computation into one of those, or name a module with parallelize=[...]"
        )


def _find_weighted(name: str, module: nn.Module, found: dict[int, tuple[str, nn.Module]]) -> bool:
    """Collect the modules that have parameters, their own or their children's, and say whether this one has."""
    if isinstance(module, METRICS):
        return False
    if isinstance(module, ParametrizationList):  # called with a weight, never with a batch
        return True
    prefix = "" if name == SELF else f"{name}."
    below = [_find_weighted(prefix + key, child, found) for key, child in module._modules.items() if child is not None]
    weighted = any(below) or any(parameter is not None for parameter in module._parameters.values())
    if weighted or name == SELF:
        found.setdefault(id(module), (name, module))
    return weighted


def _find_named(name: str, module: nn.Module, found: dict[int, tuple[str, nn.Module]]) -> None:
    """A list or dict of modules is never called itself, so its name stands for its members."""
    if isinstance(module, METRICS):
        return
    if isinstance(module, nn.ModuleList | nn.ModuleDict) and type(module).forward is nn.Module.forward:
        for key, child in module.named_children():
            _find_named(f"{name}.{key}", child, found)
    else:
        found.setdefault(id(module), (name or SELF, module))
