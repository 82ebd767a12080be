"""Noticing that replicas are no longer equal."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_lockstep.comm.flat import is_dense, span

Description = dict[str, tuple[tuple[int, ...], int]]  # each parameter's shape and checksum

_WORDS = ((8, torch.int64), (4, torch.int32), (2, torch.int16), (1, torch.int8))
_BLOCK_WORDS = 1024
# Each place in a block has its own odd multiplier, so that moving a word changes the checksum, as changing it does.
_MULTIPLIERS = np.random.default_rng(0).integers(0, 1 << 62, _BLOCK_WORDS) * 2 + 1


def words(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's bits as the widest integers that fit."""
    tensor = tensor.detach()
    flat = span(tensor, 0, tensor.numel()) if is_dense(tensor) else tensor.to_dense().reshape(-1)
    size_bytes, offset_bytes = flat.numel() * flat.element_size(), flat.storage_offset() * flat.element_size()
    # The width must not depend on the offset, which can differ by rank.
    width, dtype = next((width, dtype) for width, dtype in _WORDS if size_bytes % width == 0)
    return (flat.clone() if offset_bytes % width else flat).view(torch.uint8).view(dtype)


def checksums(tensors: Sequence[torch.Tensor]) -> list[int]:
    """A number for each tensor, which depends on every bit and on the order of the elements."""
    on_device = [_device_checksum(words(tensor)) for tensor in tensors if tensor.numel() and not tensor.is_cpu]
    fetched = iter(torch.stack([each.to(on_device[0].device) for each in on_device]).tolist() if on_device else ())
    found = []
    for tensor in tensors:
        if not tensor.numel():
            found.append(0)
        else:
            found.append(joint_checksum([words(tensor).numpy()]) if tensor.is_cpu else next(fetched))
    return found


def joint_checksum(arrays: Sequence[np.ndarray]) -> int:
    """One number for the `words` of several tensors on the CPU.

    A CRC of all words would take four times as long as a weighted sum of each block and a CRC of those.
    """
    parts: list[Any] = []
    for array in arrays:
        in_blocks = len(array) - len(array) % _BLOCK_WORDS
        if in_blocks:
            parts.append(np.einsum("ij,j->i", array[:in_blocks].reshape(-1, _BLOCK_WORDS), _MULTIPLIERS))
        parts.append(array[in_blocks:])
    return zlib.crc32(b"".join(parts))


def _device_checksum(flat: torch.Tensor) -> torch.Tensor:
    return torch.arange(1, 2 * len(flat), 2, device=flat.device).mul_(flat).sum()


def describe(parameters: Mapping[str, torch.Tensor]) -> Description:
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
