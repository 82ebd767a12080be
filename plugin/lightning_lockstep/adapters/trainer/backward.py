"""A backward, with the averaging of its gradients."""

from collections.abc import Callable

from lightning_lockstep.adapters.trainer.averaging import Averaging
from lightning_lockstep.adapters.trainer.batches import KIND
from lightning_lockstep.adapters.trainer.collectives import Collectives
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.comm.agreement import Scalar


class Backward:
    """Runs a backward, and averages its gradients unless they are only being accumulated."""

    def __init__(self, context: Context, averaging: Averaging, collectives: Collectives) -> None:
        self._context, self.averaging, self.collectives = context, averaging, collectives
        self.reducer = averaging.reducer
        self.blocked = False
        self._holds_collectives: bool | None = None

    def run(self, differentiate: Callable[[], None], trainable: list[bytes], scale: Scalar, sync: bool) -> bytes:
        """All ranks call this. With `sync`, `.grad` ends as `scale` times the ranks' sum; returns whose does."""
        if not sync:
            differentiate()
            return b""
        self.reducer.begin(trainable, scale, self._may_overlap())
        calls = self.collectives.torch_calls()
        differentiate()
        if not self.averaging.has_comm_hook:  # whose own calls would count
            self._holds_collectives = bool(self._holds_collectives) or self.collectives.torch_calls() != calls
        return self.reducer.finish(self._context.trainer.global_step)

    def _may_overlap(self) -> bool:
        """A rank with unused parameters launches late. NCCL can deadlock if that changes the order of two groups'
        collectives, and a communication hook may be using the very group that backward does.
        """
        if self._context.agreement.world.backend != "nccl" and not self.averaging.has_comm_hook:
            return True
        if self._holds_collectives or self.collectives.crossings:
            return False
        manual = not self._context.module.automatic_optimization
        known = self._holds_collectives is not None and not manual
        return known or not self.collectives.has_communicated(KIND)
