"""The modules whose calls may be split: those that the user names, or else all that have parameters."""

from collections.abc import Iterable, Sequence

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from lightning_lockstep.data_parallel.replicate import METRICS, refusal, why_not_replicable
from lightning_lockstep.errors import ConfigurationError

SELF = "self"
"""The name of the outermost module."""


def find_targets(
    model: nn.Module, parallelize: Sequence[str] | None, opened: Iterable[tuple[str, nn.Module]] = ()
) -> list[tuple[str, nn.Module]]:
    """Each target with its name.

    `opened` are the modules whose own calls could not be split. Their submodules are targets in their place, even where
    `parallelize` omits them.
    """
    found: dict[int, tuple[str, nn.Module]] = {}
    if parallelize is None:
        _find_weighted(SELF, model, found)
    else:
        for name in parallelize:
            _find_named(name, _submodule(model, name), found)
        for name, module in opened:
            _find_weighted(name, module, found)
    for name, module in found.values():
        if reason := why_not_replicable(module):
            raise refusal(name, reason)
    return list(found.values())


def _submodule(model: nn.Module, name: str) -> nn.Module:
    try:
        path = [] if name in ("", SELF) else name.split(".")
        chain = [model.get_submodule(".".join(path[:end])) for end in range(len(path) + 1)]
    except AttributeError:
        known = [SELF, *(child for child, _ in model.named_children())]
        raise ConfigurationError(
            f"parallelize names '{name}', which is no submodule of {type(model).__name__}. "
            f"Choose from {known}, or give a dotted path below one of them."
        ) from None
    if any(isinstance(module, METRICS) for module in chain):
        raise ConfigurationError(
            f"parallelize names '{name}', which is or belongs to a metric. A replica's updates to it would be "
            "lost, so remove the name."
        )
    return chain[-1]


def _find_weighted(name: str, module: nn.Module, found: dict[int, tuple[str, nn.Module]]) -> bool:
    """Collect the modules that have parameters, their own or their children's, and say whether this one has."""
    if isinstance(module, METRICS):
        return False
    if isinstance(module, ParametrizationList):  # called with a weight, never with a batch
        return True
    prefix = "" if name == SELF else f"{name}."
    below = [_find_weighted(prefix + key, child, found) for key, child in module._modules.items() if child is not None]
    weighted = any(below) or any(parameter is not None for parameter in module._parameters.values())
    if weighted or name == SELF:
        found.setdefault(id(module), (name, module))
    return weighted


def _find_named(name: str, module: nn.Module, found: dict[int, tuple[str, nn.Module]]) -> None:
    """A list or dict of modules is never called itself, so its name stands for its members."""
    if isinstance(module, METRICS):
        return
    if isinstance(module, nn.ModuleList | nn.ModuleDict) and type(module).forward is nn.Module.forward:
        for key, child in module.named_children():
            _find_named(f"{name}.{key}", child, found)
    else:
        found.setdefault(id(module), (name or SELF, module))
