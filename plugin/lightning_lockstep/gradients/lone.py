"""The transport of a single rank, whose gradients are their own sum and need no buffer."""

import torch

from lightning_lockstep.comm.agreement import Agreement, Scalar
from lightning_lockstep.comm.flat import FlatLayout, all_finite
from lightning_lockstep.comm.transport import Sum, Tensors


class LoneTransport:
    communicates_during_backward = False

    def __init__(self, agreement: Agreement) -> None:
        self.name = agreement.world.backend

    def new_sum(self, layout: FlatLayout) -> Sum:
        return _LoneSum()

    def close(self) -> None:
        pass


class _LoneSum:
    def __init__(self) -> None:
        self._tensors: Tensors = ()
        self._scale: Scalar = 1.0

    def start(self, tensors: Tensors, scale: Scalar) -> None:
        self._tensors, self._scale = tensors, scale

    def complete(self, wanted: list[int], check: bool) -> bool:
        tensors = (self._tensors[position] for position in wanted)
        return not check or all(tensor is None or all_finite(tensor) for tensor in tensors)

    def deliver(self, positions: list[int], targets: list[torch.Tensor]) -> None:
        tensors, self._tensors = self._tensors, ()
        for position, target in zip(positions, targets, strict=True):
            if (tensor := tensors[position]) is None:
                target.zero_()
            elif tensor is not target:
                target.copy_(tensor)
        if targets and (isinstance(self._scale, torch.Tensor) or self._scale != 1):
            torch._foreach_mul_(targets, self._scale)
