"""Running DistributedDataParallel's communication hooks on our buckets."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from lightning_lockstep.comm.agreement import Agreement, Scalar
from lightning_lockstep.comm.flat import FlatLayout, all_finite
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.transient_sum import TransientSum
from lightning_lockstep.comm.transport import Sum, Tensors, Transport
from lightning_lockstep.errors import ConfigurationError

CommHook = Callable[[Any, Any], torch.futures.Future[torch.Tensor]]


def keeps_replicas_equal(hook: CommHook) -> bool:
    """Whether this is one of torch's hooks that give every rank the same average. Of any other we cannot know."""
    package, _, module = getattr(hook, "__module__", "").rpartition(".")
    return package == default_hooks.__package__ and module in ("default_hooks", "powerSGD_hook")


class GradBucket:
    """What a hook receives. It has the methods of `torch.distributed.GradBucket`, which Python cannot construct."""

    def __init__(self, index: int, is_last: bool, flat: torch.Tensor, layout: FlatLayout) -> None:
        self._index = index
        self._is_last = is_last
        self._flat = flat
        self._layout = layout

    def index(self) -> int:
        return self._index

    def is_last(self) -> bool:
        return self._is_last

    def buffer(self) -> torch.Tensor:
        return self._flat

    def set_buffer(self, buffer: torch.Tensor) -> None:
        self._flat = buffer

    def gradients(self) -> list[torch.Tensor]:
        parts = self._flat.split(self._layout.counts)
        return [part.view(shape) for part, shape in zip(parts, self._layout.shapes, strict=True)]

    def parameters(self) -> list[torch.Tensor]:
        return list(self._layout.tensors)


class HookTransport(Transport):
    """Hands each bucket to the hook, which does the communicating and the dividing by the rank count."""

    def __init__(
        self, agreement: Agreement, hook: CommHook, state: object, gives_equal_sums: bool, lends: bool
    ) -> None:
        self.name = f"{agreement.world.backend} through {getattr(hook, '__name__', 'a communication hook')}"
        self.size = agreement.size
        self.gives_equal_sums = gives_equal_sums
        self._agreement = agreement
        self._hook = hook
        self._state = state
        self._lends = lends
        self._in_flight: torch.futures.Future[torch.Tensor] | None = None

    def new_sum(self, layout: FlatLayout, tail_size: int = 0) -> Sum:
        return HookedSum(layout, self, self._lends)

    def run(self, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
        # PowerSGD starts further collectives from callbacks. On gloo these run on worker threads, so two buckets in
        # flight would start theirs in an order that differs by rank.
        if self._in_flight is not None:
            self.wait(self._in_flight)
        future = self._hook(self._state, bucket)
        if not hasattr(future, "wait"):
            raise ConfigurationError(
                f"ddp_comm_hook returned {type(future).__name__}. It must return a Future of the bucket's tensor."
            )
        self._in_flight = None if self._agreement.world.defers_collectives else future
        return future

    def wait(self, future: torch.futures.Future[torch.Tensor]) -> torch.Tensor:
        with self._agreement.waiting("gradients", Phase.BACKWARD):
            result: Any = future.wait()
        if future is self._in_flight:
            self._in_flight = None
        return result[0] if isinstance(result, list) else result

    def close(self) -> None:
        self._in_flight = None


class HookedSum(TransientSum):
    def __init__(self, layout: FlatLayout, transport: HookTransport, lends: bool) -> None:
        super().__init__(layout, lends)
        self._future: torch.futures.Future[torch.Tensor] | None = None
        self._transport = transport

    def fill(self, tensors: Tensors, scale: Scalar) -> Sequence[torch.Tensor]:
        """The hook divides by the number of ranks, so the terms are multiplied by it first."""
        return super().fill(tensors, scale * self._transport.size)

    def launch(self, index: int = 0, is_last: bool = False) -> None:
        """The hook is told the bucket's `index`, and whether it is the round's last."""
        self._future = self._transport.run(GradBucket(index, is_last, self._allocate(), self._layout))

    def complete(self, wanted: list[int], check: bool) -> bool:
        flat = self._allocate()
        future = self._future
        self._future = None
        assert future is not None
        if (result := self._transport.wait(future)) is not flat:
            flat.copy_(result.view(-1))
        # A hook that compresses can overflow. Only where the sums are equal do all ranks find that together.
        return all_finite(flat) if wanted and check and self._transport.gives_equal_sums else True
