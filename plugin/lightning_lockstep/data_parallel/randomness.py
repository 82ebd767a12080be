"""Random numbers that differ by replica and repeat from a seed, however the threads interleave."""

import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_lockstep.devices import generator_of

_default_generator_lock = threading.RLock()
_thread = threading.local()
# A random operator draws nothing if one of these arguments is 0 or False.
_SWITCHES = ("train", "dropout", "dropout_p")


def separate_device_seeds(devices: Sequence[torch.device]) -> None:
    """Reseed the GPUs that share the first one's seed, as all do after `torch.manual_seed`."""
    first, *others = filter(None, map(generator_of, devices))
    for offset, generator in enumerate(others, 1):
        if generator.initial_seed() == first.initial_seed():
            generator.manual_seed((first.initial_seed() + offset * 0x9E3779B97F4A7C15) % 2**63)


class Seeds:
    """One call's seeds, for replicas that would share the CPU's generator.

    They are drawn from that generator, but only if a replica asks: a model without randomness must leave it where one
    device would, or the data would be shuffled differently.
    """

    def __init__(self) -> None:
        self._first: int | None = None

    def generator(self, replica: int) -> torch.Generator:
        with _default_generator_lock:
            if self._first is None:
                self._first = int(torch.randint(2**62, (), device="cpu"))
        return torch.Generator().manual_seed(self._first + replica)

    @contextmanager
    def used_by(self, replica: int) -> Iterator[None]:
        """Have this thread's random operators draw from the replica's generator."""
        _thread.mode = _OwnGenerator(self, replica)
        # `with mode` would save and restore process-wide flags, which goes wrong when threads overlap.
        torch._C._push_on_torch_dispatch_stack(_thread.mode)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)
            _thread.mode = None


@contextmanager
def replica_rng_state() -> Iterator[None]:
    """Make `torch.get_rng_state` and `torch.set_rng_state` mean the replica's generator on a replica's thread.

    Activation checkpointing saves the state with them in order to draw the same dropout mask again in backward.
    """
    get_state, set_state = torch.get_rng_state, torch.set_rng_state

    def get_own() -> torch.Tensor:
        mode = getattr(_thread, "mode", None)
        return get_state() if mode is None else mode.generator().get_state()

    def set_own(new_state: torch.Tensor) -> None:
        mode = getattr(_thread, "mode", None)
        if mode is None:
            set_state(new_state)
        else:
            mode.generator().set_state(new_state)

    torch.get_rng_state, torch.set_rng_state = get_own, set_own
    try:
        yield
    finally:
        torch.get_rng_state, torch.set_rng_state = get_state, set_state


class _OwnGenerator(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, seeds: Seeds, replica: int) -> None:
        super().__init__()
        self._seeds = seeds
        self._replica = replica
        self._generator: torch.Generator | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper that torch would add costs more than a small operator

    def generator(self) -> torch.Generator:
        if self._generator is None:
            with torch._C._DisableTorchDispatch():
                self._generator = self._seeds.generator(self._replica)
        return self._generator

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        defaults = arguments_if_random(op)
        if defaults is None:
            return op(*args, **kwargs)
        given = {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}
        switched_off = any(given.get(name) in (0, False) for name in _SWITCHES)
        if switched_off or given.get("generator") is not None:
            return op(*args, **kwargs)
        generator = self.generator()
        if "generator" in list(defaults)[len(args) :]:
            return op(*args, **{**kwargs, "generator": generator})
        with _default_generator_lock:  # the operator takes no generator, so lend the default one our state
            before = torch.default_generator.get_state()
            torch.default_generator.set_state(generator.get_state())
            try:
                return op(*args, **kwargs)
            finally:
                generator.set_state(torch.default_generator.get_state())
                torch.default_generator.set_state(before)


@functools.cache
def arguments_if_random(op: Any) -> dict[str, Any] | None:
    """If the operator draws random numbers, the default of each of its arguments by name, in order."""
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return None
    return {argument.name: argument.default_value for argument in op._schema.arguments}
