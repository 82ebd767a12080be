"""Summing sparse gradients, which have no fixed size and so no place in a bucket."""

from collections.abc import Sequence

import torch
from torch import nn

from lightning_lockstep.comm.agreement import Agreement, Scalar
from lightning_lockstep.comm.flat import all_finite


def known_sparse(module: nn.Module) -> list[torch.Tensor]:
    """Parameters that will get sparse gradients. Knowing them early saves a bucket the size of an embedding table."""
    kinds = (nn.Embedding, nn.EmbeddingBag)
    return [layer.weight for layer in module.modules() if isinstance(layer, kinds) and layer.sparse]


def sum_gradients(agreement: Agreement, parameters: Sequence[torch.Tensor], scale: Scalar) -> list[torch.Tensor]:
    """All ranks call this with the same parameters, and all get `scale` times the sums, added in rank order."""
    if not parameters:
        return []
    mine = [None if p.grad is None else _coalesced(p.grad) for p in parameters]
    everyone = agreement.gather_objects("backward", [g if g is None else (g.indices(), g.values()) for g in mine])
    sums = []
    for parameter, parts in zip(parameters, zip(*everyone, strict=True), strict=True):
        indices = torch.cat([part[0] for part in parts if part is not None], dim=1)
        values = torch.cat([part[1] for part in parts if part is not None])
        total = torch.sparse_coo_tensor(indices, values * float(scale), parameter.shape, check_invariants=False)
        sums.append(total.coalesce().to(parameter.device))
    return sums


def values_of(gradient: torch.Tensor) -> torch.Tensor:
    return gradient._values() if gradient.is_sparse else gradient


def is_finite(gradient: torch.Tensor) -> bool:
    return all_finite(values_of(gradient))


def _coalesced(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.coalesce() if gradient.is_sparse else gradient.to_sparse(1)
