"""Finding what cannot be pickled, and saying where it is and what to do."""

import functools
import io
import os
import pickle
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from lightning_lockstep.callers import names_in
from lightning_lockstep.errors import ConfigurationError

_MAX_DEPTH = 60
_GLOBAL = ".<global "
_OUTPUTS = {"tqdm", "SummaryWriter"}
# These are never left out: a pickler cannot replace plain containers, and a rank cannot do without code.
_INDISPENSABLE = (dict, list, tuple, set, frozenset, type, types.FunctionType, types.MethodType)


@dataclass
class Unpicklable:
    """`trail` leads from a root to what cannot be pickled, each object with the step that reaches it."""

    trail: list[tuple[str, object]]
    error: Exception

    @property
    def value(self) -> object:
        return self.trail[-1][1]

    @property
    def path(self) -> str:
        return "".join(step for step, _ in self.trail)

    @property
    def name(self) -> str:
        kind = type(self.value)
        return f"`{self.path}` ({kind.__module__}.{kind.__qualname__})"

    def dispensable_part(self) -> "Unpicklable | None":
        """The object on the trail, if any, that can be left out because the other ranks may well not use it.

        That is a progress bar, a writer or a log file, or else a global variable that a function refers to.
        """
        if _is_output(self.value):
            return self
        end = len(self.trail)
        last_global = max((index for index in range(end) if self.trail[index][0].startswith(_GLOBAL)), default=end)
        for index in range(last_global, end):
            if not isinstance(self.trail[index][1], _INDISPENSABLE):
                return Unpicklable(self.trail[: index + 1], self.error)
        return None

    def refusal(self) -> ConfigurationError:
        return ConfigurationError(
            f"{self.name} cannot be pickled, so it cannot be sent to the other ranks: {self.error}. "
            f"{_advice(self.value)}"
        )


def find_unpicklable(roots: dict[str, object], new_pickler: Callable[[Any], pickle.Pickler]) -> Unpicklable | None:
    """The way from one of `roots` to the innermost thing that cannot be pickled, if there is any."""
    trail: list[tuple[str, object]] = []

    def error_of(value: object) -> Exception | None:
        # What is on the trail fails already. A part that only points back to it is not the cause.
        above = {id(item) for _, item in trail}
        with open(os.devnull, "wb") as sink:
            pickler = new_pickler(sink)
            pickler.persistent_id = lambda item: 0 if id(item) in above else None  # type: ignore[method-assign]
            try:
                pickler.dump(value)
            except Exception as found:
                return found
        return None

    failure = None
    parts = iter(roots.items())
    while len(trail) < _MAX_DEPTH:
        for step, part in parts:
            if (error := error_of(part)) is not None:
                trail.append((step, part))
                failure = Unpicklable(trail, error)
                parts = iter(()) if _is_output(part) else _parts(part)
                break
        else:  # Every part can be pickled, so the fault is in the last object on the trail.
            break
    return failure


def _is_output(value: object) -> bool:
    if isinstance(value, io.IOBase):
        return value.closed or value.writable()
    return any(base.__name__ in _OUTPUTS for base in type(value).__mro__)


def _advice(value: object) -> str:
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        return "Pass a list or an IterableDataset instead, or create the iterator in `train_dataloader()`."
    return "Create it in `setup()` or on first use, which every rank does for itself, or drop it in `__getstate__`."


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    """What pickling `value` goes on to pickle, each with the step that leads to it."""
    if isinstance(value, types.FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, types.MethodType):
        yield ".__self__", value.__self__
        yield "", value.__func__
    elif isinstance(value, (staticmethod, classmethod)):
        yield "", value.__func__
    elif isinstance(value, property):
        yield "", value.fget
    elif isinstance(value, functools.partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif isinstance(value, type):
        yield from ((f".{name}", part) for name, part in vars(value).items() if _is_pickled_with_class(name, part))
        yield from (("", base) for base in value.__bases__)
    else:
        if isinstance(value, Mapping):
            yield from ((f"[{key!r}]", part) for key, part in value.items())
            yield from ((".keys()", key) for key in value)
        elif isinstance(value, (list, tuple, set, frozenset)) or type(value).__name__ == "deque":
            yield from ((f"[{index}]", part) for index, part in enumerate(value))
        yield from _attributes(value)
        yield "", type(value)


def _is_pickled_with_class(name: str, part: object) -> bool:
    return name != "_abc_impl" and not isinstance(part, (types.GetSetDescriptorType, types.MemberDescriptorType))


def _function_parts(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    if original := vars(function).get("_torchdynamo_orig_callable"):
        yield "", original
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            yield f".<closure {name}>", cell.cell_contents
    for name in dict.fromkeys(names_in(function.__code__)):
        if name in function.__globals__:
            yield f"{_GLOBAL}{name}>", function.__globals__[name]
    yield ".__defaults__", function.__defaults__
    yield ".__kwdefaults__", function.__kwdefaults__


def _attributes(value: Any) -> Iterator[tuple[str, object]]:
    try:
        state = value.__getstate__()
    except Exception:  # it refuses as a whole
        return
    for attributes in state if isinstance(state, tuple) else (state,):
        for name, part in attributes.items() if isinstance(attributes, dict) else ():
            if isinstance(value, torch.nn.Module) and name in ("_modules", "_parameters", "_buffers"):
                yield from ((f".{child}", member) for child, member in part.items())
            else:
                yield f".{name}", part
