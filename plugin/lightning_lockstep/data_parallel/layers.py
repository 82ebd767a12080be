"""Torch's recurrent and attention layers, whose batch dimension need not be the first.

The check that time was not cut needs chunks of different sizes. So the first step of a module that holds such a layer
is split unevenly, and its batches of two samples run on one device until a larger one has been seen.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from lightning_lockstep.data.structures import Path
from lightning_lockstep.errors import ConfigurationError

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
    if "mask" in path[0] and "padding" not in path[0]:
        return 0 if ndim == 3 else None
    if ndim < 3:
        return 0
    return 1 if isinstance(module, nn.RNNBase) else sequence_dim


def hides_batch_dim(module: nn.Module) -> bool:
    """Whether a layer inside takes or returns tensors whose batch dimension is the second."""
    return sequence_batch_dim(module) is None and any(
        isinstance(inner, nn.RNNBase) or sequence_batch_dim(inner) == 1 for inner in module.modules()
    )


def sequence_extent(layer: nn.Module, sequence: Any) -> tuple[int, int] | None:
    """How many time steps and how many samples a layer was given."""
    if isinstance(sequence, PackedSequence):
        return len(sequence.batch_sizes), int(sequence.batch_sizes[0])
    if not isinstance(sequence, torch.Tensor) or sequence.is_nested or sequence.dim() not in (2, 3):
        return None
    if sequence.dim() == 2:
        return len(sequence), 1
    dim = sequence_batch_dim(layer) or 0
    return sequence.shape[1 - dim], sequence.shape[dim]


def refuse_cut_along_time(name: str, sizes: Sequence[int], extents: Sequence[dict[str, tuple[int, int]]]) -> None:
    """Raise if a layer's sequences grew with its replica's chunk while their number stayed the same."""
    for layer in extents[0]:
        seen = [(size, *extent[layer]) for size, extent in zip(sizes, extents, strict=True) if layer in extent]
        chunk_sizes, steps, samples = (set(column) for column in zip(*seen, strict=True))
        if len(chunk_sizes) > 1 and len(steps) > 1 and len(samples) == 1:
            raise ConfigurationError(
                f"Splitting the call to '{name}' cut its sequences along time: the replicas of the layer '{layer}' "
                f"got {sorted(steps)} time steps of the same {samples.pop()} samples. Name the batch dimension, as in "
                f"DataParallelStrategy(batch_dim={{'{name}': 1}}), or build the layer with batch_first=True."
            )
