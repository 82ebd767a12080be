"""Catching a step's calls to its modules, and choosing which of them to split."""

import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad

from lightning_lockstep.data.structures import parts
from lightning_lockstep.data_parallel.batch_dims import BatchDims, Choices
from lightning_lockstep.data_parallel.batch_norm import uses_batch_statistics
from lightning_lockstep.data_parallel.call import ReplicaRunner, running_replica
from lightning_lockstep.data_parallel.proof import Objection, Proof
from lightning_lockstep.data_parallel.replicate import ForwardWrapper
from lightning_lockstep.data_parallel.scatter import CannotSplit, chunk_sizes, count_samples
from lightning_lockstep.data_parallel.targets import find_targets

_SYNCS_BATCH_NORM = Objection("the Trainer asks that BatchNorm see the whole batch")


class Splitter:
    """Splits the outermost calls to a model's modules while a step runs. Between steps the model is untouched."""

    def __init__(
        self, model: nn.Module, runner: ReplicaRunner, choices: Choices, parallelize: Sequence[str] | None
    ) -> None:
        self._model = model
        self._runner = runner
        self._choices = choices
        self._parallelize = parallelize
        self._dims_by_module: dict[int, BatchDims] = {}
        self._dims_of_batch = BatchDims("batch", nn.Module(), Choices(choices.default))
        self._objections: dict[Hashable, Objection | None] = {}  # The outcome of each kind of call's proof.
        # A module is *opened* if its call cannot be split. It runs on the root, and its submodules' calls are split.
        self._opened: dict[str, nn.Module] = {}
        self._wrappers: dict[int, ForwardWrapper] = {}
        self._lock = threading.RLock()  # on CUDA, checkpointed calls are repeated from autograd's threads
        self._intercepting = False
        self._in_call = False
        self._step_samples: int | None = None
        self._split_calls = 0
        self._whole_calls: dict[str, str] = {}  # by module, why its call in this step had no batch to split
        self._opened_calls = 0
        find_targets(model, parallelize)  # a wrong name should fail before any data is loaded

    @contextmanager
    def step(self, name: str, batch: Any) -> Iterator[None]:
        """Split the calls that this block makes, and warn about those that ran whole."""
        self._step_samples = self._count_batch(batch)
        self._whole_calls = {}
        before = self._split_calls + self._opened_calls
        with self.intercepting(), self._runner.meter.root(working=True):
            yield
        root = self._runner.root
        warn = self._runner.notices.once
        if self._split_calls + self._opened_calls == before:
            warn(("unsplit", name), f"Nothing was split in {name}, so it all ran on {root}: {self._why_unsplit()}.")
        else:
            for module, reason in self._whole_calls.items():
                warn(("whole", module), f"The call to '{module}' ran whole on {root}: {reason}.")

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        if self._intercepting:
            yield
            return
        self._wrap_targets()
        self._intercepting = True
        try:
            yield
        finally:
            self._intercepting = False
            while self._wrappers:
                _, wrapper = self._wrappers.popitem()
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
        """Split the call, or else the calls that it makes, or else nothing."""
        module = wrapper.module
        if (replica := running_replica()) is not None:  # reached through a closure or a plain list
            twin = replica.twins.get(id(module))
            if twin is None or wrapper.own_forward is not None:
                return wrapper.plain(*args, **kwargs)
            return twin.forward(*args, **kwargs)
        with self._lock:
            if self._in_call or not self._intercepting:
                return wrapper.plain(*args, **kwargs)
            dims = self._dims_of(wrapper)
            arguments = dims.name_arguments(args, kwargs)
            try:
                sizes = self._chunk_sizes(dims, arguments)
                objection = self._objection_to(dims, arguments, len(args), sizes)
            except CannotSplit as reason:
                self._whole_calls[wrapper.name] = str(reason)
                with self._inner_calls_unsplit():
                    return wrapper.plain(*args, **kwargs)
            if objection is None:
                self._split_calls += 1
                with self._inner_calls_unsplit():
                    return self._runner.call(dims, arguments, len(args), sizes)
            self._open(wrapper)
        opened_calls = self._opened_calls
        output = wrapper.plain(*args, **kwargs)
        # Warn only now. A call that raises needs no warning, and if a submodule was opened too, it has given one.
        if objection is not _SYNCS_BATCH_NORM and self._opened_calls == opened_calls:
            self._runner.notices.once(("opened", dims.name), _explain(dims, objection, self._runner.root))
        return output

    def _dims_of(self, wrapper: ForwardWrapper) -> BatchDims:
        if id(wrapper.module) not in self._dims_by_module:
            self._dims_by_module[id(wrapper.module)] = BatchDims(wrapper.name, wrapper.module, self._choices)
        return self._dims_by_module[id(wrapper.module)]

    def _chunk_sizes(self, dims: BatchDims, arguments: dict[str, Any]) -> list[int]:
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            raise CannotSplit("it is inside torch.func or forward-mode differentiation, which follow one thread only")
        samples = count_samples(arguments, dims, self._step_samples)
        if not samples:
            raise CannotSplit("its batch is empty")
        return chunk_sizes(samples, len(self._runner.devices))

    def _objection_to(
        self, dims: BatchDims, arguments: dict[str, Any], positional: int, sizes: list[int]
    ) -> Objection | None:
        """Why this call must not be split, if it must not. Each kind of call is proved once."""
        if self._runner.syncs_batch_norm and uses_batch_statistics(dims.module):
            return _SYNCS_BATCH_NORM
        has_the_steps_samples = sum(sizes) == self._step_samples
        kind = (id(dims.module), dims.module.training, has_the_steps_samples, len(sizes) > 1, _form(arguments))
        if kind not in self._objections:
            self._objections[kind] = self._prove(dims, arguments, positional, sizes)
        return self._objections[kind]

    def _prove(self, dims: BatchDims, arguments: dict[str, Any], positional: int, sizes: list[int]) -> Objection | None:
        if any(nn.parameter.is_lazy(tensor) for tensor in (*dims.module.parameters(), *dims.module.buffers())):
            raise CannotSplit("it has lazy parameters, which its first call creates")
        objection = Proof(self._runner, dims, arguments, positional, sizes).objection()
        if objection is not None and objection.is_side_effect and dims.name in (self._parallelize or ()):
            return None  # The user has asked for this very module, and is warned of each change that is lost.
        return objection

    def _open(self, wrapper: ForwardWrapper) -> None:
        """Have the calls to a module's submodules split, since its own call is about to run on the root."""
        self._opened_calls += 1
        if self._opened.get(wrapper.name) is not wrapper.module:
            self._opened[wrapper.name] = wrapper.module
            self._wrap_targets()

    @contextmanager
    def _inner_calls_unsplit(self) -> Iterator[None]:
        self._in_call = True
        try:
            yield
        finally:
            self._in_call = False

    def _wrap_targets(self) -> None:
        for name, module in find_targets(self._model, self._parallelize, self._opened.items()):
            if id(module) not in self._wrappers:
                self._wrappers[id(module)] = ForwardWrapper(self._forward, name, module)

    def _count_batch(self, batch: Any) -> int | None:
        items = parts(batch) if type(batch) in (list, tuple) else None
        with suppress(CannotSplit):
            return count_samples({str(key): item for key, item in (items or {0: batch}).items()}, self._dims_of_batch)
        return None

    def _why_unsplit(self) -> str:
        if self._whole_calls:
            return "; ".join(f"in the call to '{name}', {reason}" for name, reason in self._whole_calls.items())
        if self._parallelize is not None:
            return f"it called none of parallelize={list(self._parallelize)}. Name the modules that it calls"
        return (
            "it called neither the module's forward nor a child that has parameters. "
            "Move the computation into one of those, or name a module with parallelize=[...]"
        )


def _form(value: Any) -> Hashable:
    """The part of an argument that may send `forward` down another path, so that the call needs a new proof.

    Names and small integers count, since they may choose a mode. Sizes and counters would need a proof at every step.
    """
    if isinstance(value, torch.Tensor):
        return "tensor", value.dim()
    if isinstance(value, Mapping):
        return tuple((key, _form(item)) for key, item in value.items())
    is_name = isinstance(value, str) and value.replace("-", "_").isidentifier()
    is_choice = isinstance(value, Enum) or (isinstance(value, int) and 0 <= value < 8)
    return value if is_name or is_choice else id(type(value))


def _explain(dims: BatchDims, objection: Objection, root: torch.device) -> str:
    has_weighted_children = any(next(child.parameters(), None) is not None for child in dims.module.children())
    instead = ", and the calls to its submodules are split instead" if has_weighted_children else ""
    if objection.is_side_effect:
        advice = f"return the value instead, or accept its loss with parallelize=['{dims.name}']"
    else:
        advice = "combine samples in the step, and name arguments without a row a sample in batch_dim or unbatched"
    return (
        f"The call to '{dims.name}' cannot be split: {objection.reason}. So it runs on {root}{instead}, which gives "
        f"one device's result but is slower. To have it split, {advice}."
    )
