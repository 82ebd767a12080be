"""One call of a torch function, with the tags of its tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, is_dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep.losses.remarks import Reason, Remark
from lightning_lockstep.losses.sites import Site, calling_site
from lightning_lockstep.losses.tags import Opaque, Tag

_ALIASES = {
    "__radd__": "add",
    "__rmul__": "mul",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "subtract": "sub",
    "negative": "neg",
    "concat": "cat",
    "concatenate": "cat",
    "__eq__": "eq",
}
_POINTWISE = {"__rsub__", "__rdiv__", "__rpow__", "__floordiv__", "__and__", "__or__", "__invert__", "where", "clip"}
_HOLDERS = (SimpleNamespace, torch.distributions.Distribution)
_MOST_DEPTH = 6

CASTS = {"to", "type", "type_as", "cpu", "cuda", "float", "double", "half", "bfloat16", "long", "int", "bool"}
COPIES = {"clone", "contiguous", "detach", "data", "as_tensor", "tensor", "requires_grad"}
RESHAPES = {"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze"}


@dataclass(slots=True)
class Call:
    """One call that the step has made.

    Attributes:
        name: The function's usual name. `add_` and `__radd__` are both "add".
        writes: The call changes its first argument in place.
        tensors: Those arguments whose values the result can depend on.
        tags: The tag of each of `tensors`.
    """

    function: Callable[..., Any]
    name: str
    writes: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Tensor]
    tags: list[Tag]
    known_site: Site | None = None

    @property
    def site(self) -> Site:
        if self.known_site is None:
            self.known_site = calling_site()
        return self.known_site

    def tag_of(self, argument: Any) -> Tag:
        for tensor, tag in zip(self.tensors, self.tags, strict=True):
            if tensor is argument:
                return tag
        return None

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def dims(self, position: int = 1, default: int | None = None) -> list[int]:
        """The dimensions of the first tensor that the call works along, which are all unless it names some.

        `position` is where the function takes its `dim` argument, and `default` is that argument's default.
        """
        count = self.tensors[0].dim()
        named = self.argument(position, "dim", self.kwargs.get("axis", self.kwargs.get("dims", default)))
        if type(named) is int:
            named = [named]
        return [dim % max(count, 1) for dim in named] if isinstance(named, list | tuple) and named else [*range(count)]

    def replace_first(self, tensor: Tensor) -> None:
        self.args = tensor, *self.args[1:]
        self.tensors[0] = tensor

    def opaque(self, reason: Reason) -> Opaque:
        """The tag for a result that cannot be followed, with a remark that points to this call's line."""
        return Opaque(Remark(reason, self.site.place))


@cache
def _plain_name(name: str) -> tuple[str, bool]:
    writes = name in ("__setitem__", "__ior__", "__iand__", "__ipow__") or (name[-1] == "_" and name[-2:] != "__")
    plain = name.removesuffix("_") if name[-2:] != "__" else name
    return _ALIASES.get(plain, plain), writes


def name_of(function: Any) -> tuple[str, bool]:
    """A function's name, or that of the property that it reads, and whether it works in place."""
    name = getattr(function, "__name__", "unnamed")
    if name == "__get__":
        name = getattr(function.__self__, "__name__", name)
        name = "stored_grad" if name == "grad" else name  # This is `tensor.grad`, and not `torch.autograd.grad`.
    return _plain_name(name)


@cache
def is_pointwise(name: str) -> bool:
    """Whether a function broadcasts its tensors against each other, and works on each element alone."""
    if name in _POINTWISE or name in CASTS or name in COPIES:
        return True
    operator = None if name.startswith("_") else getattr(torch.ops.aten, name, None)
    if not isinstance(operator, torch._ops.OpOverloadPacket) or name in ("max", "min"):  # Those may also reduce.
        return False
    return any(torch.Tag.pointwise in getattr(operator, each).tags for each in operator.overloads())


def leaves_in(value: Any, depth: int = 0) -> list[Any]:
    """The tensors and other values in a batch, or in a module's inputs or outputs.

    It also looks into dataclasses, and into objects that have a `to` method. Of a list of strings it gives only the
    first. It runs for every recorded call, on whose arguments it takes 7 µs where `structures.leaves` takes 19.
    """
    if isinstance(value, list | tuple):
        items: Any = value if not value or not isinstance(value[0], str) else value[:1]
    elif isinstance(value, Mapping):
        items = value.values()
    elif isinstance(value, Tensor | nn.Module | type) or not hasattr(value, "__dict__"):
        return [value]
    elif is_dataclass(value) or isinstance(value, _HOLDERS) or hasattr(type(value), "to"):
        items = vars(value).values()
    else:
        return [value]
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif depth < _MOST_DEPTH:
            found += leaves_in(item, depth + 1)
    return found
