"""Seeing the calls that a step makes to torch, by a `TorchFunctionMode`. The step gets what it would get without it."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._guards import CompileContext
from torch.overrides import TorchFunctionMode

from lightning_lockstep.compiler import keep_from_compiler
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.losses.calls import leaves_in
from lightning_lockstep.losses.guesses.batch_axis import BatchSizes
from lightning_lockstep.losses.guesses.clues import Clues
from lightning_lockstep.losses.recording.compiled import CompiledCalls, running_eagerly
from lightning_lockstep.losses.recording.layers import Layers
from lightning_lockstep.losses.recording.tape import Tape
from lightning_lockstep.losses.sites import Site
from lightning_lockstep.losses.tags import Shared, Tag


class Recorder(TorchFunctionMode):
    """Passes the step's calls to a `Tape` from `start` to `stop`, except while it is paused.

    The step's tags can be read until `release`. A recording `is_provisional` if it serves only reported values and no
    loss, so that the next training forward may replace it with a new one.
    """

    def __init__(self, ranks: int, is_enabled: bool, has_all_reduced: Callable[[], bool]) -> None:
        """`has_all_reduced` says whether the user's code has done so in this run."""
        super().__init__()
        self.is_enabled = is_enabled
        self.is_recording = False
        self.is_provisional = False
        self.tape: Tape | None = None
        self.layers = Layers(self)
        self.compiled = CompiledCalls()
        self._ranks = ranks
        self._has_all_reduced = has_all_reduced
        self._constants: dict[Site, float] = {}
        self._compiled_by_kind: dict[Hashable, CompiledCalls] = {}
        self._eager = ExitStack()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.compiled.trace(function, args, kwargs or {})
        if self.tape is None or CompileContext.try_get() is not None:  # The compiler is at work.
            return function(*args, **kwargs or {})
        return self.present_tape().run(function, args, kwargs or {})

    def present_tape(self) -> Tape:
        """The tape, once it has caught up with any compiled code."""
        assert self.tape is not None
        if self.compiled.is_ahead:
            self.compiled.catch_up(self.tape)
        return self.tape

    def watch(self, module: nn.Module) -> None:
        if self.is_enabled:
            self.layers.watch(module)

    def start(self, kind: Hashable, batches: Iterable[tuple[Any, BatchPlan]]) -> None:
        """Begin recording a step on these batches. Steps of one `kind` run the same code."""
        if not self.is_enabled:
            return
        self.release()
        clues = Clues(BatchSizes(), self._ranks, self._constants, may_have_totals=self._has_all_reduced())
        self.tape = Tape(clues, self.layers.is_buffer)
        for batch, plan in batches:
            self.tape.add_batch(batch, plan)
        if (compiled := self._compiled_by_kind.get(kind)) is None:
            compiled = self._compiled_by_kind[kind] = CompiledCalls()
        self.compiled = compiled
        compiled.begin(self.tape)
        if compiled.is_learning:
            self.layers.watch_all()
            if compiled.has_learnt:  # Something has been missed since, perhaps in a module that was skipped.
                self.layers.forget_what_is_skipped()
            self._eager.enter_context(running_eagerly())
        self.is_recording = True
        self.listen()

    def stop(self) -> None:
        if self.is_recording:
            self.is_recording = False
            self.is_provisional = False
            self.pause()
            self._eager.close()
            self.layers.end_step()

    def go_on_provisionally(self) -> None:
        """Keep recording, even after `stop`, for the values that the user's loop gives to its metrics."""
        if self.tape is not None:
            self.pause()
            self.is_recording = True
            self.is_provisional = True
            self.listen()

    def release(self) -> None:
        """Drop the tape, and with it the copies that keep autograd graphs alive."""
        self.stop()
        if self.tape is not None:
            self.compiled.end(self.tape)
            self.tape.close()
            self.tape = None

    def close(self) -> None:
        self.release()
        self.layers.close()

    def tag_of(self, value: Any) -> Tag:
        """The tag of a tensor with one element, or of a Python number that was read from one."""
        if self.tape is None:
            return None
        tape = self.present_tape()
        return tape.value_of(value) if isinstance(value, Tensor) else tape.clues.escaped_as(value)

    def gathered(self, gather: Callable[[], Any]) -> Any:
        """Run `lightning_lockstep.gather`, whose result is the same on all ranks."""
        with self.paused():
            result = gather()
            if self.is_recording and self.tape is not None:
                for leaf in leaves_in(result):
                    if isinstance(leaf, Tensor):
                        self.tape.put(leaf, Shared.CONSTANT)
                        self.tape.sizes.gathered_lengths.update(leaf.shape[:1])
        return result

    def paused(self) -> AbstractContextManager[None]:
        """Wrap Lockstep's own work within a step, which must not be recorded."""
        return _Paused(self)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Wrap the user's code when Lockstep calls back to it while `paused`."""
        is_resumed = self.is_recording and not _remove(self)
        self.listen()
        try:
            yield
        finally:
            if is_resumed:
                self.pause()

    def pause(self) -> bool:
        """Leave torch's stack of modes, since any mode turns fused paths off. Returns whether it was listening."""
        return _remove(self)

    def listen(self) -> None:
        """Enter torch's stack of modes, beneath the user's own, since those expect to be on top when they end."""
        if not self.is_recording:
            return
        above = []
        while (count := torch._C._len_torch_function_stack()) and not _is_default_device(count - 1):
            above.append(torch._C._pop_torch_function_stack())
        for mode in (self, *reversed(above)):
            torch._C._push_on_torch_function_stack(mode)


class _Paused:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __enter__(self) -> None:
        self._was_listening = _remove(self._recorder)

    def __exit__(self, *_: object) -> None:
        if self._was_listening:
            self._recorder.listen()


def _remove(recorder: Recorder) -> bool:
    """Take the recorder out of torch's stack of modes, wherever it is. Returns whether it was there."""
    modes = [*map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))]
    if recorder not in modes:
        return False
    above = modes[modes.index(recorder) + 1 :]
    for _ in range(len(above) + 1):
        torch._C._pop_torch_function_stack()
    for mode in above:
        torch._C._push_on_torch_function_stack(mode)
    return True


def _is_default_device(place: int) -> bool:
    """Torch keeps the mode of `set_default_device` at the bottom."""
    return torch._C._get_function_stack_at(place) is getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


keep_from_compiler(Recorder.__torch_function__, with_callees=True)
