"""The functions that a tail may call, by names that mean the same on all ranks."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Name = tuple[str, str]

_NAMESPACES: dict[str, Any] = {
    "Tensor": Tensor,
    "torch": torch,
    "functional": functional,
    "linalg": torch.linalg,
    "special": torch.special,
    "tail": sys.modules[__name__],
}


@cache
def name_for(function: Any) -> Name | None:
    """The namespace and attribute under which `named` finds a function, or None if it is not torch's.

    Its `__name__` may differ from the attribute: `torch.linalg.norm` calls itself `linalg_norm`, and `logsigmoid` calls
    itself `log_sigmoid`.
    """
    name = getattr(function, "__name__", "")
    for candidate in (name, name.partition("_")[2], name.replace("_", ""), f"__{name}__"):
        for namespace, holder in _NAMESPACES.items():
            if getattr(holder, candidate, None) is function:
                return namespace, candidate
    return None


def named(name: Name) -> Callable[..., Any]:
    return getattr(_NAMESPACES[name[0]], name[1])


# A norm or a variance over the batch is recorded as sums or means, and one of these functions puts it together again.


def root(total: Tensor, power: float) -> Tensor:
    """`total ** power`, but with a gradient of 0 at 0, as torch's norms have."""
    is_zero = total == 0
    return torch.where(is_zero, 0, torch.where(is_zero, 1, total) ** power)


def var(mean: Tensor, mean_square: Tensor, count: Tensor, correction: float) -> Tensor:
    return (mean_square - mean**2).clamp(min=0) * count / (count - correction)


def std(mean: Tensor, mean_square: Tensor, count: Tensor, correction: float) -> Tensor:
    return root(var(mean, mean_square, count, correction), 0.5)


def item(results: tuple[Tensor, ...], position: int) -> Tensor:
    """One result of a call that returns several."""
    return results[position]
