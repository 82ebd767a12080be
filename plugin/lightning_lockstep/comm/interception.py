"""Seeing the calls that the user's code makes to torch.distributed, and checking their shapes before they are sent.

Gloo aborts the process when a message is larger than its receiver expects, and leaves the rest of the buffer unwritten
when it is smaller. Neither can be caught afterwards.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from lightning_lockstep.comm.agreement import Agreement

# For each of torch's operators, the argument whose shapes the ranks must share.
_REDUCTIONS = {
    **dict.fromkeys(("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_"), 0),
    **dict.fromkeys(("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"), 1),
}
_GATHERS = {
    **dict.fromkeys(("allgather_", "allgather_coalesced_", "scatter_", "send", "recv_"), 0),
    **dict.fromkeys(("_allgather_base_", "allgather_into_tensor_coalesced_", "gather_", "alltoall_base_"), 1),
}
_UNCHECKED = ("alltoall_", "barrier", "monitored_barrier_", "recv_any_source_")
_SHAPE_TAG = 1 << 30  # added to a message's own tag, for the shape that goes ahead of it
_SHOWN_DIMENSIONS = 6


class Call(NamedTuple):
    """`tensors` have the shapes that the ranks must share, and `run` makes the call."""

    name: str
    group: dist.ProcessGroup
    tensors: list[torch.Tensor]
    arguments: tuple[Any, ...]
    run: Callable[[], Any]

    @property
    def is_reduction(self) -> bool:
        return self.name in _REDUCTIONS


Refusal = Callable[[str, dict[int, tuple[int, ...]]], Exception]


class Interception:
    """Hands each call to `handler`, which must run it. It lasts until `close`, and costs other operators nothing."""

    def __init__(self, agreement: Agreement, handler: Callable[[Call], Any]) -> None:
        self._agreement, self._handler = agreement, handler
        self._receivers: dict[tuple[str, int], ThreadPoolExecutor] = defaultdict(partial(ThreadPoolExecutor, 1))
        self._pending: list[dist.Work] = []
        self._library = torch.library.Library("c10d", "IMPL")
        if not _open:
            for name in (*_REDUCTIONS, *_GATHERS, *_UNCHECKED):
                # Every call passes this dispatch key last, also under inference mode and from compiled code.
                self._library.impl(name, partial(_intercept, name), "BackendSelect", with_keyset=True)
        _open.append(self)

    def run_checked(self, call: Call, refusal: Refusal) -> Any:
        """All ranks of the call's group use this, or none. Raises `refusal` with each rank's shape if they differ."""
        if not call.tensors:
            return call.run()
        if call.name in ("send", "recv_"):
            # A receive that is put off would miss NCCL's batch of calls, so only messages on the host are checked.
            return self._run_checked_message(call, refusal) if call.tensors[0].is_cpu else call.run()
        mine = _describe(call.tensors).to(call.tensors[0].device)
        everyone = [torch.empty_like(mine) for _ in range(call.group.size())]
        call.group._get_backend(mine.device).allgather([everyone], [mine]).wait()  # type: ignore[attr-defined]
        if not all(torch.equal(theirs, mine) for theirs in everyone):
            ranks = dist.get_process_group_ranks(call.group)
            raise refusal(call.name, dict(zip(ranks, map(_shape_in, everyone), strict=True)))
        return call.run()

    def settle(self) -> None:
        """Call this once all ranks have finished a batch, and so have received the shapes that were sent in it."""
        while self._pending:
            if not isinstance(work := self._pending.pop(), _LaterWork):
                work.wait()

    def close(self) -> None:
        _open.remove(self)
        self._library._destroy()
        for receiver in self._receivers.values():
            receiver.shutdown(wait=not self._agreement.world.failed)

    def handle(self, name: str, arguments: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        group = dist.ProcessGroup.unbox(next(each for each in arguments if isinstance(each, torch.ScriptObject)))
        if self._agreement.owns(group):
            return run()
        position = _REDUCTIONS.get(name, _GATHERS.get(name))
        has_own_sizes = name == "alltoall_base_" and any(arguments[3:5])
        tensors = [] if position is None or has_own_sizes else tree_leaves(arguments[position])
        return self._handler(Call(name, group, tensors, arguments, run))

    def _run_checked_message(self, call: Call, refusal: Refusal) -> Any:
        """The sender sends the shape first. The receiver waits for it on a thread, since `irecv` must not block."""
        _, _, peer, tag = call.arguments
        gloo, shape = call.group._get_backend(torch.device("cpu")), _describe(call.tensors)
        if call.name == "send":
            self._pending.append(gloo.send([shape], peer, tag ^ _SHAPE_TAG))  # type: ignore[attr-defined]
            return call.run()
        sent = torch.empty_like(shape)
        announcement = gloo.recv([sent], peer, tag ^ _SHAPE_TAG)  # type: ignore[attr-defined]
        ranks = dist.get_global_rank(call.group, peer), self._agreement.rank

        def post() -> dist.Work:
            announcement.wait()
            if sent[0] != shape[0]:
                raise refusal("send", dict(zip(ranks, map(_shape_in, (sent, shape)), strict=True)))
            return dist.Work.unbox(call.run())

        self._pending.append(_LaterWork(self._receivers[call.group.group_name, peer].submit(post)))
        return self._pending[-1].boxed()


# A hook may call another Trainer. The outermost interception holds the kernels, and the innermost gets the calls.
_open: list[Interception] = []


def _intercept(name: str, keys: Any, *arguments: Any, **options: Any) -> Any:
    operator = getattr(torch.ops.c10d, name).default
    run = partial(operator.redispatch, keys.remove(torch._C.DispatchKey.BackendSelect), *arguments, **options)
    return _open[-1].handle(name, arguments, run) if _open else run()


class _LaterWork(dist.Work):
    """A receive that is posted once the sender's shape has come."""

    def __init__(self, posted: Future[dist.Work]) -> None:
        super().__init__()
        self._posted = posted

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        return self._posted.result(timeout.total_seconds() or None).wait(timeout)

    def is_completed(self) -> bool:
        return self._posted.done() and self._posted.result().is_completed()


def _describe(tensors: list[torch.Tensor]) -> torch.Tensor:
    """A checksum of all the sizes, and the first shape for a message."""
    checksum = zlib.crc32(repr([tensor.numel() for tensor in tensors]).encode())
    shape = tensors[0].shape[:_SHOWN_DIMENSIONS]
    return torch.tensor([checksum, *shape, *[-1] * (_SHOWN_DIMENSIONS - len(shape))])


def _shape_in(description: torch.Tensor) -> tuple[int, ...]:
    return tuple(size for size in description[1:].tolist() if size >= 0)
