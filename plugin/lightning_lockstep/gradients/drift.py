"""Noticing that replicas are no longer equal."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_lockstep.comm.flat import is_dense, span

Description = dict[str, tuple[tuple[int, ...], int]]  # each parameter's shape and checksum

_WORDS = ((8, torch.int64), (4, torch.int32), (2, torch.int16), (1, torch.int8))
# Up to this length a call of NumPy's costs more than a CRC does.
_FEW_WORDS = 1024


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


def joint_checksum(arrays: Sequence[np.ndarray]) -> int:
    """One number for the `words` of several tensors on the CPU."""
    parts: list[Any] = [array if len(array) <= _FEW_WORDS else np.add.reduce(array) for array in arrays]
    return zlib.crc32(b"".join(parts))


def describe(parameters: Mapping[str, torch.Tensor]) -> Description:
    """None of the parameters may be empty."""
    pairs = zip(parameters.items(), checksums(list(parameters.values())), strict=True)
    return {name: (tuple(parameter.shape), checksum) for (name, parameter), checksum in pairs}


def differences(everyone: Sequence[Description]) -> dict[str, int]:
    """The parameters that differ from rank 0's by so much as a bit, each with the first rank on which it does.

    One that some rank lacks, or has in another shape, is left out: it can be neither compared nor copied.
    """
    found = {}
    for name, (shape, checksum) in everyone[0].items():
        if any(name not in theirs or theirs[name][0] != shape for theirs in everyone):
            continue
        if ranks := [rank for rank, theirs in enumerate(everyone) if theirs[name][1] != checksum]:
            found[name] = ranks[0]
    return found
