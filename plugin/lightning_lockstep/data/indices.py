"""Samples' indices as the user gives them, which may be on an accelerator."""

from typing import Any

import numpy as np
import torch


def as_array(indices: Any) -> np.ndarray:
    """`indices` is a sequence, a tensor, or a sequence of tensors such as iterating over a tensor gives."""
    if isinstance(indices, torch.Tensor):
        return np.asarray(indices.cpu())
    if isinstance(indices, list | tuple) and indices and isinstance(indices[0], torch.Tensor):
        return np.asarray([torch.as_tensor(index).tolist() for index in indices])
    return np.asarray(indices)
