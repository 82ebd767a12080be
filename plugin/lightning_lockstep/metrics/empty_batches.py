"""A batch of predictions with no samples in it, for a rank that had none.

It lets `torch.cat` work in a prediction writer. None can be made if predictions hold no arrays or lists, or hold single
values at batch size 1, and the writer's list then stays empty.
"""

from typing import Any

import numpy as np
import torch

from lightning_lockstep.data import structures
from lightning_lockstep.data.rows import take_rows
from lightning_lockstep.data.structures import leaves


def empty_batch(prediction: Any, rows: int, has_one_sample: bool) -> Any:
    """Empty all arrays and lists of values in a prediction of `rows` samples. None if a sample's data might remain.

    Single values stay, since they describe the batch. If every batch `has_one_sample` they may describe the sample
    instead, and the result is None.
    """
    empty = _emptied(take_rows(prediction, rows, []))
    kept = [leaf for leaf in leaves(empty) if not _is_array(leaf) and leaf is not None]
    holds_no_rows = len(kept) == len(list(leaves(prediction)))
    return None if kept and (has_one_sample or holds_no_rows) else empty


def _emptied(part: Any) -> Any:
    """Empty even the parts whose length is not the number of samples, such as detections."""
    if _is_array(part):
        return part[:0] if all(part.shape) else part
    items = structures.parts(part)
    if items is None:
        return part
    if type(part) is list and not any(map(_is_array, leaves(part))):
        return []
    return structures.rebuild(part, {key: _emptied(item) for key, item in items.items()})


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0
