"""Seeing the calls that the user's code makes to torch.distributed, and checking their shapes before they are sent.

Gloo aborts the process when a message is larger than its receiver expects, and leaves the rest of the buffer unwritten
when it is smaller. Neither can be caught afterwards.

The calls are seen at torch's dispatcher, by kernels that last for the Trainer call. A dispatch mode would see them
too, but it slows every other operator and stops `torch.compile`.
"""

import sys
import threading
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from lightning_lockstep import devices
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.job import stacks
from lightning_lockstep.job.device_calls import USERS, QueuedCall

# The ranks must share the shapes of an operator's input. These are the exceptions, with the argument that counts.
_SHARED_ARGUMENT = {
    "allgather_": "output_tensors",
    "allgather_coalesced_": "output_lists",
    "scatter_": "output_tensors",
    "alltoall_": None,
}
_MARK = 0xA5
_SHOWN_DIMENSIONS = 6


class Call(NamedTuple):
    """A call of the user's. The ranks must share the shapes of `tensors`. `run_with` makes it with any arguments."""

    name: str
    group: dist.ProcessGroup
    tensors: list[torch.Tensor]
    arguments: tuple[Any, ...]
    run_with: Callable[..., Any]

    def run(self) -> Any:
        return self.run_with(*self.arguments)

    @property
    def is_reduction(self) -> bool:
        """Whether it combines the ranks' tensors instead of listing them. A broadcast counts, as it keeps just one."""
        return self.name == "broadcast_" or "reduce_op" in _argument_names(self.name)

    @property
    def pools_everyone(self) -> bool:
        """Whether it is a blocking call on the default group to which each rank gives tensors of its own."""
        is_one_way = self.name.startswith(("send", "recv_", "broadcast_", "scatter_"))
        return self.group is dist.group.WORLD and not is_one_way and _blocks(self.name, self.arguments)

    @property
    def is_sum(self) -> bool:
        return self.name == "allreduce_" and self.arguments[2].op() == dist.ReduceOp.SUM.value


Refusal = Callable[[str, str], Exception]  # makes the error from a call's name and the shapes that were found


class Interception:
    """Hands each call to `handler`, which must run it. It lasts until `close`, and costs other operators nothing."""

    def __init__(self, agreement: Agreement, handler: Callable[[Call], Any]) -> None:
        self._agreement = agreement
        self._handler = handler
        self._thread = threading.get_ident()
        self._receives: list[_CheckedReceive] = []  # Torch keeps only their C++ objects alive.
        self._library = torch.library.Library("c10d", "IMPL")
        if not _open:
            for name in _operators():
                # Every call passes this dispatch key last, also under inference mode and from compiled code.
                self._library.impl(name, partial(_intercept, name), "BackendSelect", with_keyset=True)
        _open.append(self)

    def run_checked(self, call: Call, refusal: Refusal, counts: Sequence[int] = ()) -> Any:
        """Raises `refusal` if the sizes differ. All ranks of a collective's group use this, or none.

        A receive needs `counts`, which has every rank's number of samples.
        """
        if call.name.startswith("recv_") and call.tensors[0].is_cpu and "gloo" in dist.get_backend(call.group):
            self._receives = [work for work in self._receives if not work.is_checked]
            self._receives.append(_CheckedReceive(call, refusal, counts))
            return self._receives[-1].boxed()
        if not call.tensors or call.name.startswith(("send", "recv_")):
            return call.run()
        mine = _describe(call.tensors).to(call.tensors[0].device)
        everyone = [torch.empty_like(mine) for _ in range(call.group.size())]
        with self._agreement.own_calls():
            dist.all_gather(everyone, mine, group=call.group)
        if not all(torch.equal(theirs, mine) for theirs in everyone):
            shapes = zip(map(_shape_in, everyone), dist.get_process_group_ranks(call.group), strict=True)
            raise refusal(call.name, ", ".join(f"{shape} on rank {rank}" for shape, rank in shapes))
        return call.run()

    def close(self) -> None:
        _open.remove(self)
        self._agreement.world.device_calls.stop_counting()
        self._library._destroy()

    def handle(self, name: str, arguments: tuple[Any, ...], run: Callable[..., Any]) -> Any:
        """The dispatcher's kernels call this. Lockstep's own calls run at once, and the user's go to the handler."""
        group = dist.ProcessGroup.unbox(next(each for each in arguments if isinstance(each, torch.ScriptObject)))
        is_own = self._agreement.owns(group)
        world = self._agreement.world
        world.note_caller()
        if world.defers_collectives and not name.startswith(("send", "recv_")):
            run = partial(self._run_counted, name, group, is_own, run)
        if is_own:
            return run(*arguments)
        call = Call(name, group, _shared_tensors(name, arguments), arguments, run)
        return self._handle_timed(call) if _blocks(name, arguments) else self._handler(call)

    def _handle_timed(self, call: Call) -> Any:
        """Time a blocking call as a collective, so that a wait for a slower rank does not count as computing."""
        clock = self._agreement.clock
        before = clock.meet("a collective of the user's")
        try:
            result = self._handler(call)
            # On the host, torch would wait for the call only after it has left the dispatcher.
            if not self._agreement.world.defers_collectives:
                dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
            return result
        finally:
            clock.switch(before)

    def _run_counted(
        self, name: str, group: dist.ProcessGroup, is_own: bool, run: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Run a call and list it. One on the device returns at once, so only the ranks' lists can show a mismatch."""
        world = self._agreement.world
        tensors = [leaf for leaf in tree_leaves(arguments[:2]) if isinstance(leaf, torch.Tensor)]
        if not tensors or tensors[0].is_cpu or group not in dist.distributed_c10d._world.pg_group_ranks:
            world.device_calls.note_on_host(group.group_name)
            return run(*arguments)
        if is_own:
            signature = zlib.crc32(f"{name} {tensors[0].nbytes}".encode()) | 1  # It is odd, and so never `USERS`.
            call = QueuedCall(signature, "one of Lockstep's own")
        else:
            stack = stacks.stack_of(sys._getframe())
            call = QueuedCall(USERS, stacks.call_name(stack) or name.strip("_"), stacks.user_location(stack))
        members = partial(dist.get_process_group_ranks, group)
        blocks = _blocks(name, arguments)
        blocks_main_thread = blocks and devices.works_for(self._thread)
        world.device_calls.note(group.group_name, members, call, blocks_main_thread, group is dist.group.WORLD)
        result = run(*arguments)
        if blocks_main_thread:
            world.device_calls.note_queued(group.group_name, devices.Marker(world.device).is_reached)
        if blocks and not is_own:
            world.note_input()
        return result


# A hook may call another Trainer. The outermost interception holds the kernels, and the innermost gets the calls.
_open: list[Interception] = []


def _intercept(name: str, keys: Any, *arguments: Any, **options: Any) -> Any:
    operator = getattr(torch.ops.c10d, name).default
    run = partial(operator.redispatch, keys.remove(torch._C.DispatchKey.BackendSelect), **options)
    return _open[-1].handle(name, arguments, run) if _open else run(*arguments)


def _operators() -> list[str]:
    """All of the installed torch's operators that communicate, since its releases add new ones."""
    names = [name.removeprefix("c10d::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    return [name for name in names if "." not in name and "process_group" in _argument_names(name)]


@cache
def _argument_names(name: str) -> list[str]:
    return [argument.name for argument in getattr(torch.ops.c10d, name).default._schema.arguments]


def _by_name(name: str, arguments: tuple[Any, ...]) -> dict[str, Any]:
    """The dispatcher leaves out the last arguments if they have their defaults."""
    return dict(zip(_argument_names(name), arguments, strict=False))


def _shared_tensors(name: str, arguments: tuple[Any, ...]) -> list[torch.Tensor]:
    """The tensors whose shapes must be the same on all ranks. A barrier has none."""
    given = _by_name(name, arguments)
    if given.get("input_split_sizes") or given.get("output_split_sizes"):
        return []
    inputs = (key for key in given if key == "tensors" or key.startswith("input"))
    key = _SHARED_ARGUMENT.get(name, next(inputs, None))
    return [] if key is None else tree_leaves(given[key])


def _blocks(name: str, arguments: tuple[Any, ...]) -> bool:
    return not _by_name(name, arguments).get("async_op", True)


class _CheckedReceive(dist.Work):
    """Receives into a larger buffer that is filled with a mark, and sees from the marks how much has come."""

    def __init__(self, call: Call, refusal: Refusal, counts: Sequence[int]) -> None:
        super().__init__()
        self.is_checked = False
        self._target = call.tensors[0]
        self._refusal = refusal
        size_bytes = self._target.nbytes
        self._row_bytes = max(1, size_bytes // max(counts))
        # The sender may have `growth` times as many samples, and two of its tensor's dimensions may follow that number.
        growth = -(-max(counts) // min(count for count in counts if count))
        self._buffer = torch.full((size_bytes * growth**2 + 64,), _MARK, dtype=torch.uint8)
        self._work = dist.Work.unbox(call.run_with([self._buffer], *call.arguments[1:]))

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if not self.is_checked and self._work.wait(timeout):
            self.is_checked = True
            size_bytes = self._target.nbytes
            is_short = size_bytes and self._buffer[size_bytes - self._row_bytes : size_bytes].eq(_MARK).all()
            if is_short or self._buffer[size_bytes:].ne(_MARK).any():
                sent = "a shorter one" if is_short else "a longer one"
                raise self._refusal(
                    "recv", f"{tuple(self._target.shape)} on rank {dist.get_rank()}, which was sent {sent}"
                )
            self._target.data.copy_(self._buffer[:size_bytes].view(self._target.dtype).view_as(self._target))
        return self.is_checked

    def is_completed(self) -> bool:
        return self.is_checked or (self._work.is_completed() and self.wait())

    def _source_rank(self) -> int:
        return self._work._source_rank()


def _describe(tensors: list[torch.Tensor]) -> torch.Tensor:
    """A checksum of all the sizes, and the first shape for a message."""
    checksum = zlib.crc32(repr([tensor.numel() for tensor in tensors]).encode())
    shape = tensors[0].shape[:_SHOWN_DIMENSIONS]
    return torch.tensor([checksum, *shape, *[-1] * (_SHOWN_DIMENSIONS - len(shape))])


def _shape_in(description: torch.Tensor) -> tuple[int, ...]:
    return tuple(size for size in description[1:].tolist() if size >= 0)
