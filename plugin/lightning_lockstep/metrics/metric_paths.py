"""Names by which ranks can tell each other which Metric they mean."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import ModuleType
from typing import Any

from torch import Tensor
from torchmetrics import Metric

_MOST_OBJECTS = 100_000  # Beyond this, the search has wandered into the data.
_MOST_ITEMS = 4096


def metric_paths(roots: Mapping[str, object], barrier: object) -> Iterator[tuple[str, Metric]]:
    """Each Metric with its shortest path through attributes, lists and dicts. `barrier` is an object not to enter."""
    queue = deque[tuple[str, Any]](roots.items())
    seen = {id(barrier), *map(id, roots.values())}
    while queue:
        path, value = queue.popleft()
        if issubclass(type(value), Metric):
            yield path, value
        for key, part in islice(_parts(value), _MOST_ITEMS if len(seen) < _MOST_OBJECTS else 0):
            if id(part) not in seen and not issubclass(type(part), (Tensor, str, int, float, type, ModuleType)):
                seen.add(id(part))
                queue.append((f"{path}.{key}", part))


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    """An object's items or attributes. This asks only its type, since a proxy would run code at the first look.

    A dict is copied, because another thread or the garbage collector may change it during the search.
    """
    kind = type(value)
    if issubclass(kind, dict):
        return dict.copy(value).items()
    if issubclass(kind, (list, tuple)):
        return enumerate(value)
    try:
        return object.__getattribute__(value, "__dict__").copy().items()
    except AttributeError:
        return ()
