"""Guessing from a collective's tensors whether it needs the ranks' batches to be of one size.

A call *follows the batch size* if its shapes would differ between ranks that have different numbers of samples.

- A gather, a send or a receive is taken to follow it if a dimension equals the batch size, or the first dimension is a
  multiple of it.
- A reduction or a broadcast is taken to follow it if the tensor has room for the rows of all ranks, or if a dimension
  equals a batch size above 2.

Sizes can be equal by chance, so within a step the tensor's `Origin` counts too. A sum over the samples never follows
the batch size, and in a reduction a dimension that equals it counts only if the tensor has rows.
"""

import torch

from lightning_lockstep.collectives.batch import Origin
from lightning_lockstep.comm.interception import Call


def is_a_size(tensor: torch.Tensor) -> bool:
    """Whether the tensor is one integer, such as a length that the ranks exchange before they send their data."""
    return tensor.numel() == 1 and tensor.dtype in (torch.int32, torch.int64)


def may_count_on_equal_batches(call: Call) -> bool:
    """Whether the call may be part of a mean of means. Sizes, pickles and broadcast numbers cannot be."""
    if not call.tensors:
        return True
    tensor = call.tensors[0]
    return not (_is_a_pickle(tensor) or is_a_size(tensor) or (call.name == "broadcast_" and tensor.numel() == 1))


def follows_batch_size(call: Call, rows: int, origin: Origin) -> bool:
    """Guess from one batch whether the call's shape depends on the number of samples.

    A wrong yes pads a ragged batch, with a notice. A wrong no ends in an error when the ranks' shapes differ.
    """
    if not call.tensors or rows < 2 or origin is Origin.REDUCED:
        return False
    tensor = call.tensors[0]
    if _is_a_pickle(tensor):
        return False
    if call.is_reduction:  # Most reductions are of statistics, such as a sum and a count.
        size = call.group.size()
        has_room_for_all = tensor.dim() > 1 and (
            len(tensor) == rows * size or (tensor.shape[:2] == (size, rows) and rows > 2)
        )
        return has_room_for_all or (origin is not Origin.OTHER and rows > 2 and rows in tensor.shape)
    return tensor.numel() > 1 and (rows in tensor.shape or len(tensor) % rows == 0)


def _is_a_pickle(tensor: torch.Tensor) -> bool:
    return tensor.dtype == torch.uint8 and tensor.dim() == 1
