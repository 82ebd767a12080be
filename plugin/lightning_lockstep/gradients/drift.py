"""Noticing that replicas are no longer equal."""

from collections.abc import Sequence

import numpy as np
import torch

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.flat import is_dense, span
from lightning_lockstep.errors import ReplicaMismatchError

_WORDS = ((8, torch.int64), (4, torch.int32), (2, torch.int16), (1, torch.int8))


def words(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's bits as the widest integers that fit. Their sum is exact, whatever the order of adding."""
    tensor = tensor.detach()
    flat = span(tensor, 0, tensor.numel()) if is_dense(tensor) else tensor.to_dense().reshape(-1)
    size_bytes, offset_bytes = flat.numel() * flat.element_size(), flat.storage_offset() * flat.element_size()
    # The width must not depend on the offset, which can differ by rank.
    width, dtype = next((width, dtype) for width, dtype in _WORDS if size_bytes % width == 0)
    return (flat.clone() if offset_bytes % width else flat).view(torch.uint8).view(dtype)


def checksums(tensors: Sequence[torch.Tensor]) -> list[int]:
    if all(tensor.device.type == "cpu" for tensor in tensors):
        return [int(np.add.reduce(words(tensor).numpy())) if tensor.numel() else 0 for tensor in tensors]
    return torch.stack([words(tensor).sum().to(tensors[0].device) for tensor in tensors if tensor.numel()]).tolist()


def check_replicas(agreement: Agreement, names: Sequence[str], parameters: Sequence[torch.Tensor], when: str) -> None:
    """All ranks call this, and all raise if any parameter differs from rank 0's by so much as a bit."""
    filled = [index for index, parameter in enumerate(parameters) if parameter.numel()]
    first, *others = agreement.exchange(when, checksums([parameters[index] for index in filled]))
    for rank, theirs in enumerate(others, start=1):
        drifted = [names[index] for index, here, there in zip(filled, first, theirs, strict=True) if here != there]
        if drifted:
            more = f" and {len(drifted) - 1} more" if len(drifted) > 1 else ""
            raise ReplicaMismatchError(
                f"The replicas have drifted apart, as found at {when}: parameter '{drifted[0]}'{more} "
                f"differ{'' if more else 's'} between rank 0 and rank {rank}. Look for a learning rate that depends "
                "on the rank, or for an edit of weights or gradients that only some ranks make or that is random. "
                "List a parameter that is meant to differ in `_ddp_params_and_buffers_to_ignore`."
            )
