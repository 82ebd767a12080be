"""Carrying a step that makes its own collectives through a ragged batch.

Most steps make none. A rank with no samples then sits the step out, and the others run on what they have. Where a
step does communicate, a ragged one is run under watch: each collective is announced with its shapes first. That wakes
a rank that was sitting out, which then runs the step on a borrowed batch. If the shapes differ, all ranks drop the
attempt and run it again on padded batches.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group, _world
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.errors import LockstepError

_NAME = "a collective in a step"
_DONE, _SITTING_OUT = "done", "sitting out"
# Which argument of a c10d operator has shapes that all ranks must share. Any other is announced by name alone.
_SHAPED_ARGUMENT = {
    **dict.fromkeys(("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "scatter_"), 0),
    **dict.fromkeys(("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"), 0),
    **dict.fromkeys(("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"), 0),
    **dict.fromkeys(("gather_", "reduce_scatter_", "_reduce_scatter_base_"), 1),
}
_POINT_TO_POINT = ("send", "recv_", "recv_any_source_")


class ShapesDiffer(BaseException):
    """Abandons an attempt at a step. It is no Exception, so that the user's handlers let it pass."""


class Habits(NamedTuple):
    """What one kind of step has been seen to do. The ranks pool this after every batch."""

    seen: bool = False
    communicates: bool = False
    calls_torch: bool = False
    needs_padding: bool = False


class Collectives:
    def __init__(self, context: Context) -> None:
        self._context, self._agreement = context, context.agreement
        self.habits: dict[str, Habits] = {}
        self.crossings: list[torch.Tensor] = []
        self.standing_in = False
        self.watching = False
        self._padded = False
        self._announced = self._calls_set_aside = 0
        self._calls_when_committed: int | None = None
        self._groups: list[Any] = []
        self._groups_known = -1
        self._marks = (0, 0)

    def torch_calls(self) -> int:
        """A count of the collectives that the user's code has made through torch.distributed."""
        if self._groups_known != _world.group_count:
            self._groups_known = _world.group_count
            groups = (group for group in _world.pg_map if self._agreement.is_users(group))
            self._groups = [group for group in groups if dist.get_backend(group) != "mpi"]
        return sum([group._get_sequence_number_for_group() for group in self._groups]) - self._calls_set_aside

    @contextmanager
    def attempt(self, kind: str, watched: bool, padded: bool) -> Iterator[None]:
        """All ranks that run the step do so inside this. Raises ShapesDiffer on all of them, or on none."""
        habits = self.habits.get(kind, Habits())
        self.crossings.clear()
        self.watching = watched
        self._padded, self._calls_when_committed = padded, None
        announced, calls = self._marks = self._announced, self.torch_calls()
        spy = self._spying() if self.watching and (habits.calls_torch or not habits.seen) else nullcontext()
        try:
            with spy:
                yield
            if self.watching:
                self._meet(_DONE)
        except ShapesDiffer:
            self.habits[kind] = Habits(True, True, True, True)
            raise
        finally:
            self.watching = False
        calls_now = self.torch_calls()
        if not habits.seen or calls_now != calls or self._announced != announced:
            too_late = self._calls_when_committed is not None and calls_now != self._calls_when_committed
            self.learn(
                kind, [Habits(True, calls_now != calls or self._announced != announced, calls_now != calls, too_late)]
            )

    @contextmanager
    def _spying(self) -> Iterator[None]:
        """Torch's own calls can be seen only from a dispatch mode. Code that Dynamo meets under one is never compiled
        afterwards, so it must not look.
        """
        with torch.compiler.set_stance("force_eager"), _Spy(self):
            yield

    def sit_out(self) -> bool:
        """For a rank with no samples. True means that the others are at a collective, and it must run the step."""
        replies = self._agreement.exchange(_NAME, _SITTING_OUT)
        if any(isinstance(reply, tuple) for reply in replies) and _DONE in replies:
            self._agreement.world.part_ways(_NAME)
        return any(isinstance(reply, tuple) for reply in replies)

    def may_communicate(self, kind: str) -> bool:
        habits = self.habits.get(kind, Habits())
        return self._agreement.size > 1 and (habits.communicates or not habits.seen)

    def has_communicated(self, kind: str) -> bool:
        """Whether this kind of step has made a collective, so far in this one or in any before."""
        return self.habits.get(kind, Habits()).communicates or self._marks != (self._announced, self.torch_calls())

    def learn(self, kind: str, habits: list[Habits]) -> None:
        self.habits[kind] = Habits(*map(any, zip(self.habits.get(kind, Habits()), *habits, strict=True)))

    @torch.compiler.disable
    def announce(self, name: str, shapes: object = None, can_pad: bool = False) -> None:
        """Call this before any collective on the user's behalf. `can_pad` says that it copes with unequal shapes."""
        self._announced += 1
        if not self.watching:
            return
        replies = self._meet((name, shapes))
        if any(reply[0] != name for reply in replies):
            self._agreement.world.part_ways(name)
        if replies.count(replies[0]) == len(replies):
            return
        if not self._padded and self._calls_when_committed is None:
            raise ShapesDiffer
        if not can_pad:
            found = ", ".join(f"{reply[1]} on rank {rank}" for rank, reply in enumerate(replies))
            raise LockstepError(
                f"On a ragged batch, the step calls {name} with shapes that differ by rank ({found}), and padding the "
                "batch cannot make them equal. Pass drop_last=True, or pad the tensor before the call."
            )

    @contextmanager
    def committing(self) -> Iterator[None]:
        """Around a backward or an update within a step: it cannot be run again, and its collectives are not its own."""
        watching, self.watching = self.watching, False
        before = self.torch_calls()
        try:
            yield
        finally:
            self.watching = watching
            self._calls_set_aside += self.torch_calls() - before
            if self._calls_when_committed is None:
                self._calls_when_committed = before

    def crossed(self, tensor: torch.Tensor) -> None:
        """Note a tensor whose backward is a collective, so that a rank without a loss can still take part in it."""
        if tensor.requires_grad and self._context.trainer.training and self._context.module.automatic_optimization:
            self.crossings.append(tensor)

    def is_users(self, group: dist.ProcessGroup) -> bool:
        return self._agreement.is_users(group)

    def _meet(self, record: Any) -> list[Any]:
        while True:
            replies = self._agreement.exchange(_NAME, record)
            at_collective = any(isinstance(reply, tuple) for reply in replies)
            if at_collective and _DONE in replies:
                self._agreement.world.part_ways(record[0] if isinstance(record, tuple) else "the end of the step")
            if not at_collective or _SITTING_OUT not in replies:
                return replies


class _Spy(TorchDispatchMode):
    def __init__(self, collectives: Collectives) -> None:
        super().__init__()
        self._collectives = collectives

    supports_higher_order_operators = True

    def __torch_dispatch__(self, operator: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(operator, "namespace", "") in ("c10d", "_c10d_functional") and self._collectives.watching:
            name = operator.__name__.partition(".")[0]
            group = _group_among(args)
            if group is not None and name not in _POINT_TO_POINT and self._collectives.is_users(group):
                shaped = tree_leaves(args[_SHAPED_ARGUMENT[name]]) if name in _SHAPED_ARGUMENT else []
                self._collectives.announce(name.strip("_"), [tuple(tensor.shape) for tensor in shaped])
        return operator(*args, **(kwargs or {}))


def _group_among(args: Any) -> dist.ProcessGroup | None:
    for argument in args:
        if isinstance(argument, torch.ScriptObject):
            return dist.ProcessGroup.unbox(argument)  # the first such argument; a ReduceOp may follow
    name = args[-1]  # a functional collective's last argument
    return _resolve_process_group(name) if type(name) is str else None  # type: ignore[arg-type]
