"""Whether two results are the same but for rounding, which differs with the size of the batch."""

from typing import Any

import numpy as np
import torch

from lightning_lockstep.data.structures import Path, parts
from lightning_lockstep.data_parallel.batch_dims import BatchDims
from lightning_lockstep.devices import has_queue


def first_difference(expected: Any, found: Any, path: Path, dims: BatchDims, device: torch.device) -> Path | None:
    """Where two nests differ, if they do. What the user has named in `unbatched` is not compared."""
    if expected is found or (path and dims.is_unbatched(path)):
        return None
    items = parts(expected)
    found_items = parts(found)
    if items is None or found_items is None:
        return None if items is found_items and _same_leaf(expected, found, device) else path
    if items.keys() != found_items.keys():
        return path
    inside = (first_difference(item, found_items[key], (*path, str(key)), dims, device) for key, item in items.items())
    return next(filter(None, inside), None)


def _same_leaf(expected: Any, found: Any, device: torch.device) -> bool:
    if isinstance(expected, torch.Tensor):
        return isinstance(found, torch.Tensor) and _same_tensor(expected, found, device)
    if isinstance(expected, float | np.ndarray | np.floating) and np.asarray(expected).dtype.kind == "f":
        return _same_tensor(torch.tensor(np.array(expected)), torch.tensor(np.array(found)), device)
    return bool(np.array_equal(expected, found) if isinstance(expected, np.ndarray) else expected == found)


def _same_tensor(expected: torch.Tensor, found: torch.Tensor, device: torch.device) -> bool:
    if expected.is_nested or expected.shape != found.shape:
        return False
    expected, found = (tensor.to_dense() for tensor in (expected, found))
    if expected.is_complex():
        expected, found = (torch.view_as_real(tensor.resolve_conj()) for tensor in (expected, found))
    if not expected.is_floating_point():
        return torch.equal(expected, found.to(expected.dtype)) and not found.is_floating_point()
    epsilon = _epsilon(expected.dtype, device)
    expected, found = (torch.atleast_1d(tensor).double() for tensor in (expected, found))
    differs = (expected != found) & ~(expected.isnan() & found.isnan())
    if not differs.any():
        return True
    # An untrained network gives nearly the same output for every sample, so mixing them up would be a tiny error beside
    # the values' size. The tolerance therefore goes mainly by how much the samples differ from each other.
    deviations = (expected - expected.mean(0)).abs()
    spread = deviations[deviations > 0].median().nan_to_num(0, 0)
    error, magnitude = ((values[differs].square().mean().sqrt()) for values in (expected - found, expected))
    allowed = epsilon**0.5 * spread + min(64 * epsilon, epsilon**0.5 / 2) * magnitude + 1e-7
    return bool(error.isfinite() and error <= allowed)


def _epsilon(dtype: torch.dtype, device: torch.device) -> float:
    """The precision of the coarsest arithmetic that may lie behind a result."""
    dtypes = [dtype, torch.float32]
    if torch.is_autocast_enabled(device.type):
        dtypes.append(torch.get_autocast_dtype(device.type))
    if has_queue(device):
        dtypes.append(torch.float16)  # TensorFloat-32 is as precise, and is on by default for convolutions.
    return max(torch.finfo(each).eps for each in dtypes)
