"""Finding what cannot be pickled, and saying where it is and what to do."""

import functools
import inspect
import io
import os
import pickle
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from lightning_lockstep.errors import ConfigurationError

_MAX_DEPTH = 60


def explain(error: Exception, roots: dict[str, object], new_pickler: Callable[[Any], pickle.Pickler]) -> Exception:
    """The error to raise for a failed pickle, with the path from one of `roots` to the innermost thing that fails."""
    trail: list[object] = []

    def failure(value: object) -> Exception | None:
        # What is on the trail fails already. A part that only points back to it is not the cause.
        above = {id(item) for item in trail}
        with open(os.devnull, "wb") as sink:
            pickler = new_pickler(sink)
            pickler.persistent_id = lambda item: 0 if id(item) in above else None  # type: ignore[method-assign]
            try:
                pickler.dump(value)
            except Exception as found:
                return found
        return None

    path, parts = "", iter(roots.items())
    while len(trail) < _MAX_DEPTH:
        for step, part in parts:
            if (found := failure(part)) is not None:
                path, error = path + step, found
                trail.append(part)
                parts = _parts(part)
                break
        else:
            break
    if not trail:
        return ConfigurationError(f"The caller's settings cannot be pickled for the other ranks: {error}")
    kind = type(trail[-1])
    return ConfigurationError(
        f"`{path}` ({kind.__module__}.{kind.__qualname__}) cannot be pickled, so it cannot be sent to the other ranks: "
        f"{error}. {_fix(trail[-1], path)}"
    )


def _fix(value: object, path: str) -> str:
    if "<global " in path:
        return "Code that the ranks run uses this global variable. Create it inside that code, or in `setup()`."
    if isinstance(value, types.FunctionType):  # `getclosurevars` does not look into nested functions
        return "Code nested in this function uses such a global variable. Create it inside that code, or in `setup()`."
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
        yield from ((f".{name}", part) for name, part in vars(value).items() if _is_own(name, part))
        yield from (("", base) for base in value.__bases__)
    else:
        if isinstance(value, Mapping):
            yield from ((f"[{key!r}]", part) for key, part in value.items())
            yield from ((".keys()", key) for key in value)
        elif isinstance(value, (list, tuple, set, frozenset)) or type(value).__name__ == "deque":
            yield from ((f"[{index}]", part) for index, part in enumerate(value))
        yield from _attributes(value)
        yield "", type(value)


def _is_own(name: str, part: object) -> bool:
    return name != "_abc_impl" and not isinstance(part, (types.GetSetDescriptorType, types.MemberDescriptorType))


def _function_parts(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    with suppress(ValueError):  # a variable of its closure has no value yet
        used = inspect.getclosurevars(function)
        yield from ((f".<closure {name}>", part) for name, part in used.nonlocals.items())
        yield from ((f".<global {name}>", part) for name, part in used.globals.items())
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
