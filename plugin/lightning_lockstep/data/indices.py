"""Samples' indices as the user gives them, which may be on an accelerator."""

import re
import zlib
from typing import Any

import numpy as np
import torch

from lightning_lockstep.data.structures import leaves


def as_array(indices: Any) -> np.ndarray:
    """`indices` is a sequence, a tensor, or a sequence of tensors such as iterating over a tensor gives."""
    if isinstance(indices, torch.Tensor):
        return np.asarray(indices.cpu())
    if isinstance(indices, list | tuple) and indices and isinstance(indices[0], torch.Tensor):
        return np.asarray([torch.as_tensor(index).tolist() for index in indices])
    return np.asarray(indices)


def checksum_of(indices: Any) -> int:
    """It is the same in every process, since it leaves out a tensor's device and an object's address."""
    text = repr([leaf.tolist() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves(indices)])
    return zlib.crc32(re.sub(r" at 0x\w+", "", text).encode())
