"""Summing sparse gradients, which have no fixed size and so no place in a bucket."""

from collections.abc import Sequence

import torch
from torch import nn

from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.comm.flat import all_finite

Entries = tuple[torch.Tensor, torch.Tensor]  # indices and values


def known_sparse(module: nn.Module) -> list[torch.Tensor]:
    """Parameters that will get sparse gradients. Knowing them early saves a bucket the size of an embedding table."""
    kinds = (nn.Embedding, nn.EmbeddingBag)
    return [layer.weight for layer in module.modules() if isinstance(layer, kinds) and layer.sparse]


def entries(gradient: torch.Tensor) -> Entries:
    gradient = gradient.coalesce()
    return gradient.indices(), gradient.values()


def add_up(parameter: torch.Tensor, parts: Sequence[Entries], scale: Scalar) -> torch.Tensor:
    """`scale` times the sum of the ranks' gradients for this parameter, added in the order given."""
    indices, values = torch.cat([part[0] for part in parts], dim=1), torch.cat([part[1] for part in parts])
    total = torch.sparse_coo_tensor(indices, values * float(scale), parameter.shape, check_invariants=False)
    return total.coalesce().to(parameter.device)


def values_of(gradient: torch.Tensor) -> torch.Tensor:
    return gradient._values() if gradient.is_sparse else gradient


def is_finite(gradient: torch.Tensor) -> bool:
    return all_finite(values_of(gradient))
