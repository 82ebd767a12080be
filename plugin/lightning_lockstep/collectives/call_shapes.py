"""What the tensors of one of the user's collectives say about the batches that it counts on.

A gather or a message is taken to follow the batch size if a dimension equals it, or the first is a multiple of it. A
reduction or a broadcast is, if a dimension equals it and is above 2, or the first of several is the global batch size.
Within a step, the record of the loss knows better than a coincidence of sizes: a sum over the samples never follows
the batch size, and a reduction does only if its tensor has rows or room for all ranks' rows.
"""

import torch

from lightning_lockstep.collectives.batch import Origin
from lightning_lockstep.comm.interception import Call


def is_a_size(tensor: torch.Tensor) -> bool:
    return tensor.numel() == 1 and tensor.dtype in (torch.int32, torch.int64)


def may_count_on_equal_batches(call: Call) -> bool:
    """Any call may, except one that sends a count, a pickle, or one rank's single number."""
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
    if call.is_reduction:  # most are of statistics, such as a sum and a count
        size = call.group.size()
        has_room_for_all = tensor.dim() > 1 and (
            len(tensor) == rows * size or (tensor.shape[:2] == (size, rows) and rows > 2)
        )
        return has_room_for_all or (origin is not Origin.OTHER and rows > 2 and rows in tensor.shape)
    return tensor.numel() > 1 and (rows in tensor.shape or len(tensor) % rows == 0)


def _is_a_pickle(tensor: torch.Tensor) -> bool:
    return tensor.dtype == torch.uint8 and tensor.dim() == 1
