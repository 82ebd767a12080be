"""Taking apart the containers that arguments and outputs come in, and putting them together again."""

import copy
import dataclasses
import sys
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

Path = tuple[str, ...]
"""Where a value lies: an argument's name or "output", then the keys, fields and indices that lead to it."""


def parts(value: Any) -> dict[Any, Any] | None:
    """A container's items by key, field or index. None for anything else."""
    if isinstance(value, torch.Tensor | torch.Size | type):
        return None
    if isinstance(value, Mapping):  # before dataclasses, since a transformers output is both
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, nn.Module):
        return None
    if dataclasses.is_dataclass(value):
        names = [*(field.name for field in dataclasses.fields(value)), *getattr(value, "__dict__", ())]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if isinstance(value, SimpleNamespace | torch.distributions.Distribution) or is_cache(value):
        return dict(vars(value))
    return None


def rebuild(like: Any, items: dict[Any, Any]) -> Any:
    """A container of the same class as `like`, holding `items`."""
    if isinstance(like, dict | UserDict):
        twin = copy.copy(like)
        for key, item in items.items():
            twin[key] = item
        return twin
    if isinstance(like, Mapping):
        return type(like)(items)  # type: ignore[call-arg]
    if isinstance(like, list | tuple):
        return sequence_like(like, list(items.values()))
    twin = copy.copy(like)  # a constructor would run `__post_init__` again
    for name, item in items.items():
        object.__setattr__(twin, name, item)  # frozen dataclasses too
    return twin


def sequence_like(like: list | tuple, items: list) -> Any:
    return type(like)(*items) if hasattr(like, "_fields") else type(like)(items)


def leaves(value: Any) -> Iterator[Any]:
    """Whatever in a nest is no container."""
    items = parts(value)
    if items is None:
        yield value
    else:
        for item in items.values():
            yield from leaves(item)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    return (leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor))


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Apply `function` to every tensor. A container in which nothing changes is returned itself."""
    if isinstance(value, torch.Tensor):
        return function(value)
    items = parts(value) or {}
    mapped = {key: map_tensors(function, item) for key, item in items.items()}
    return value if all(mapped[key] is item for key, item in items.items()) else rebuild(value, mapped)


def move(value: Any, source: torch.device, target: torch.device) -> Any:
    """Move the tensors that are on `source`. Others, such as lengths kept on the CPU, are where they are on purpose."""
    return map_tensors(lambda tensor: tensor.to(target) if tensor.device == source else tensor, value)


@contextmanager
def counting_versions() -> Iterator[None]:
    """Copies made here are ordinary tensors. An inference tensor counts no versions, which are how a write is seen."""
    tracked = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(tracked):
        yield


def hides_tensors(value: Any) -> bool:
    """Whether this is an object of an unknown class with tensors inside."""
    if isinstance(value, nn.Module | type) or callable(value):
        return False
    attributes = list(getattr(value, "__dict__", {}).values())
    attributes += [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
    return next(tensors_in(attributes), None) is not None


def is_cache(value: Any) -> bool:
    """Whether this is a transformers key-value cache, or a layer of one."""
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and isinstance(value, (caches.Cache, getattr(caches, "CacheLayerMixin", caches.Cache)))


def dotted(path: Path) -> str:
    return ".".join(path)
