"""Torch's recurrent and attention layers, whose batch dimension need not be the first."""

import inspect
from typing import Any

from torch import nn

from lightning_lockstep.data.structures import Path

_SEQUENCE_LAYERS = (
    nn.RNNBase,
    nn.MultiheadAttention,
    nn.Transformer,
    nn.TransformerEncoder,
    nn.TransformerDecoder,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoderLayer,
)


def sequence_batch_dim(module: Any) -> int | None:
    """The batch dimension of the sequences that this layer takes. None if it is no such layer."""
    if not isinstance(module, _SEQUENCE_LAYERS):
        return None
    flags = (vars(inner)["batch_first"] for inner in module.modules() if "batch_first" in vars(inner))
    return 0 if next(flags, True) else 1


def argument_names(module: nn.Module) -> list[str]:
    """The names of `forward`'s positional parameters. A subclass that takes `*args` has those of its base."""
    for cls in type(module).__mro__:
        if cls is not nn.Module and inspect.isfunction(forward := vars(cls).get("forward")):
            parameters = list(inspect.signature(forward).parameters.values())[1:]
            if names := [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]:
                return names
    return []


def layer_dim(module: nn.Module, sequence_dim: int, first_argument: str, path: Path, ndim: int) -> int | None:
    """The batch dimension of one of a sequence layer's arguments or outputs. None if it has none."""
    if path[:2] == ("output", "1"):  # a recurrent layer's last state, or attention weights
        return 1 if isinstance(module, nn.RNNBase) else 0
    if path[0] in ("output", first_argument):
        return sequence_dim if ndim == 3 else 0
    if "mask" in path[0] and "padding" not in path[0]:  # An attention mask of two dimensions serves all samples.
        return 0 if ndim == 3 else None
    if ndim < 3:
        return 0
    return 1 if isinstance(module, nn.RNNBase) else sequence_dim
