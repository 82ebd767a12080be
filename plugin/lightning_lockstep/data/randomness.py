"""Random state: taking it, putting it back, and making it differ by rank.

A state holds only tensors and plain containers, so a checkpoint with one in it loads with `weights_only=True`.
"""

import hashlib
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from lightning_lockstep import devices

RandomState = dict[str, Any]
_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


def generators_of(loader: object) -> list[Any]:
    """The generators that a loader, its samplers and its data set keep as attributes."""
    found: dict[int, Any] = {}
    seen: set[int] = set()

    def visit(owner: object) -> None:
        if id(owner) not in seen:
            seen.add(id(owner))
            for name, value in getattr(owner, "__dict__", {}).items():
                if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
                    found[id(value)] = value
                elif "sampler" in name or name in ("dataset", "source", "loader"):
                    visit(value)

    visit(loader)
    return list(found.values())


def states_of(generators: Iterable[Any]) -> list[tuple[str, Any]]:
    return [_read(generator) for generator in generators]


def capture(device: torch.device, generators: Iterable[Any] = ()) -> RandomState:
    state = {
        "torch": torch.get_rng_state(),
        "python": _read(random),
        "numpy": _read(np.random),
        "generators": states_of(generators),
    }
    if own := devices.generator_of(device):
        state[device.type] = own.get_state()
    return state


def from_parts(torch_state: torch.Tensor, python: tuple[Any, ...], numpy: dict[str, Any]) -> RandomState:
    """What `capture` would have returned on the CPU, when the global generators had these states."""
    version, words, gauss = python
    return {
        "torch": torch_state,
        "python": ("python", (version, torch.tensor(words), gauss)),
        "numpy": ("numpy legacy", _convert(numpy, to_numpy=False)),
        "generators": [],
    }


def restore(state: RandomState, device: torch.device, generators: Sequence[Any] = ()) -> None:
    torch.set_rng_state(state["torch"])
    _write(random, state["python"])
    _write(np.random, state["numpy"])
    if device.type in state and (own := devices.generator_of(device)):
        own.set_state(state[device.type])
    restore_generators(generators, state["generators"])


def restore_generators(generators: Sequence[Any], states: Sequence[tuple[str, Any]]) -> None:
    """The reverse of `states_of`. A generator that is no longer of its saved kind stays as it is."""
    for generator, (kind, value) in zip(generators, states, strict=False):
        if kind == _read(generator)[0]:
            _write(generator, (kind, value))


def digest(*values: Any) -> int:
    """A 63-bit number that depends on all of `values`, which may be states, and is the same in every process."""
    hasher = hashlib.blake2b(digest_size=8)

    def add(value: Any) -> None:
        if isinstance(value, torch.Tensor):
            hasher.update(value.numpy().tobytes())
        elif isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                add(item)
        else:
            hasher.update(f"{value!r},".encode())

    add(values)
    return int.from_bytes(hasher.digest()) >> 1


def draw_loader_seed(generator: torch.Generator | None = None) -> int:
    """Draw what a DataLoader or a RandomSampler without a generator draws when it starts."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


def seed_host(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def seed_worker_by_rank(rank: int, users_init: Callable[[int], None] | None, worker: int) -> None:
    """A `worker_init_fn` for a loader that was started from the common stream, and so has one seed on all ranks."""
    seed_host(digest(torch.initial_seed(), rank))
    if users_init is not None:
        users_init(worker)


def diverge(rank: int, device: torch.device) -> None:
    """Seed the global generators from their present state and the rank. Those of rank 0 stay as they are."""
    if rank:
        seed = digest(torch.get_rng_state(), rank)
        seed_host(seed)
        if own := devices.generator_of(device):
            own.manual_seed(seed)


def _read(generator: Any) -> tuple[str, Any]:
    if isinstance(generator, torch.Generator):
        return "torch", generator.get_state()
    if generator is random or isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return "python", (version, torch.tensor(words), gauss)
    if isinstance(generator, np.random.Generator):
        return "numpy", _convert(generator.bit_generator.state, to_numpy=False)
    return "numpy legacy", _convert(generator.get_state(legacy=False), to_numpy=False)


def _write(generator: Any, state: tuple[str, Any]) -> None:
    kind, value = state
    if kind == "torch":
        generator.set_state(value)
    elif kind == "python":
        generator.setstate((value[0], tuple(value[1].tolist()), value[2]))
    elif kind == "numpy":
        generator.bit_generator.state = _convert(value, to_numpy=True)
    else:
        generator.set_state(_convert(value, to_numpy=True))


def _convert(value: Any, to_numpy: bool) -> Any:
    if isinstance(value, dict):
        return {key: _convert(item, to_numpy) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return (value.dtype.name, torch.from_numpy(value.view(np.uint8).copy()))
    return value[1].numpy().view(value[0]) if to_numpy and isinstance(value, tuple) else value
