"""Sums whose buffer is made anew in each round and then serves as the gradients, so that those exist only once."""

from collections.abc import Sequence

import torch

from lightning_lockstep.comm.agreement import Agreement, Scalar
from lightning_lockstep.comm.all_reduce import AllReduce
from lightning_lockstep.comm.flat import FlatLayout, copy_all
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.transport import Sum, Tensors, Transport


class TransientSum(Sum):
    """Makes a new buffer in each round. That is cheap on an accelerator, and lets forward use the same memory."""

    def __init__(self, layout: FlatLayout, lends: bool) -> None:
        self.lendable = range(len(layout.counts) if lends else 0)
        self.adopts = lends
        self._layout = layout
        self._buffer: torch.Tensor | None = None
        self._views: list[torch.Tensor] = []

    def adopt(self, position: int, tensor: torch.Tensor) -> torch.Tensor:
        return self.lend(position).copy_(tensor)

    def fill(self, tensors: Tensors, scale: Scalar) -> Sequence[torch.Tensor]:
        flat = self._allocate()
        pairs = list(zip(self._views, tensors, strict=True))
        if absent := [view for view, tensor in pairs if tensor is None]:
            torch._foreach_zero_(absent)
        elsewhere = [(view, tensor) for view, tensor in pairs if tensor is not None and tensor is not view]
        copy_all([view for view, _ in elsewhere], [tensor for _, tensor in elsewhere])
        return [flat.mul_(scale) if isinstance(scale, torch.Tensor) or scale != 1 else flat]

    def deliver(self, positions: list[int], targets: list[torch.Tensor]) -> None:
        pairs = [(t, self._views[p]) for p, t in zip(positions, targets, strict=True) if t is not self._views[p]]
        copy_all([target for target, _ in pairs], [view for _, view in pairs])

    def lend(self, position: int) -> torch.Tensor:
        self._allocate()
        return self._views[position]

    def release(self) -> None:
        self._buffer = None
        self._views = []

    def _allocate(self) -> torch.Tensor:
        """Returns this round's buffer, which the round's first call makes."""
        if self._buffer is None:
            layout = self._layout
            self._buffer = torch.empty(layout.count, dtype=layout.dtype, device=layout.device)
            # With `.data` each view has its own version counter, so writing to one does not count as changing the
            # others.
            self._views = [view.data for view in layout.views(self._buffer)]
        return self._buffer


class DeviceTransport(Transport):
    """torch.distributed's all-reduce, for accelerators. It has no tails, since the host would wait to read them."""

    def __init__(self, agreement: Agreement, lends: bool) -> None:
        self.name = agreement.world.backend
        self._agreement = agreement
        self._lends = lends

    def new_sum(self, layout: FlatLayout, tail_size: int = 0) -> Sum:
        return _DeviceSum(self._agreement, layout, self._lends)


class _DeviceSum(TransientSum):
    def __init__(self, agreement: Agreement, layout: FlatLayout, lends: bool) -> None:
        super().__init__(layout, lends)
        self._all_reduce = AllReduce(agreement, agreement.group("gradients"), "gradients")

    def launch(self) -> None:
        self._all_reduce.start(self._allocate())

    def wait(self) -> None:
        self._all_reduce.wait(Phase.BACKWARD)
