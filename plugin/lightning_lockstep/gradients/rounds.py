"""A round, which is one backward whose gradients are summed, with the exchanges that complete it."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from lightning_lockstep.comm.agreement import Agreement, Scalar
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.records import Field, Fields, Parts, RecordChannel, from_float32, to_float32
from lightning_lockstep.gradients import sparse
from lightning_lockstep.gradients.reducer import Reducer
from lightning_lockstep.gradients.unused import UnusedParameters

_REPORT = Field("report", None)
_DENSE = "dense"


class _Record(NamedTuple):
    """Rides in the last bucket, along with flags for the parameters that got a gradient."""

    nonfinite: float  # the number of ranks that found a gradient that is not finite


class Rounds:
    """Takes the `Reducer` through each round, and has the ranks agree on which sums count and whether they are finite.

    Attributes:
        scale: The factor by which the last round multiplied the ranks' sum.
        used: Flags the parameters that any rank had a gradient for in that round.
    """

    def __init__(self, agreement: Agreement, reducer: Reducer, unused: UnusedParameters, has_comm_hook: bool) -> None:
        self.scale: Scalar = 1.0
        self.used = b""
        self._agreement = agreement
        self._reducer = reducer
        self._unused = unused
        self._has_comm_hook = has_comm_hook
        self._records = RecordChannel(agreement, "gradient records")
        self._backward_communicates: bool | None = None  # None until a backward has been seen

    @contextmanager
    def reducing(
        self, trainable: bytes, scale: Scalar, step: int, overlap: bool, contributes: bool = True
    ) -> Iterator[None]:
        """All ranks enter this, around their backward if they have one. Then `.grad` is `scale` times their sum.

        `trainable` flags the parameters that any rank trains, and `step` is for messages.
        """
        self._agreement.check()
        self.scale = scale
        self._reducer.begin(trainable, scale, overlap)
        yield
        before = self._agreement.clock.meet(Phase.BACKWARD)
        record, parts = self._send(contributes)
        self._finish(record, parts, trainable, step)
        self._agreement.clock.switch(before)

    def note_backward(self, has_communicated: bool) -> None:
        """Say whether a backward made collectives besides those of the buckets and of sync BatchNorm."""
        self._backward_communicates = self._backward_communicates or has_communicated

    def may_overlap(self, step_communicates: bool, backward_will: bool) -> bool:
        """Whether buckets may launch while backward is still running.

        A rank with unused parameters launches them later than the others. If backward makes collectives of its own,
        their order then differs by rank. NCCL can deadlock on that, and a communication hook may pair them wrongly.
        """
        if not self._agreement.world.defers_collectives and not self._has_comm_hook:
            return True
        if backward_will:
            return False
        # A hook's calls look like backward's own, so with a hook we go by the step's, as before the first backward.
        if self._has_comm_hook or self._backward_communicates is None:
            return not step_communicates
        return not self._backward_communicates

    def _send(self, contributes: bool) -> tuple[_Record, Parts]:
        """Launch the remaining buckets and add up the ranks' records, in the last bucket if that can carry them."""
        reducer, records = self._reducer, self._records
        dense, report = reducer.end_backward(records.size, contributes)
        record = _Record(nonfinite=reducer.guard.own_finding is not None)
        fields = {**flags_field(_DENSE, dense)}
        if report is not None:
            fields[_REPORT] = report
        if (tail := reducer.tail) is None:
            return records.exchange(Phase.BACKWARD, record, fields)

        is_float32 = tail.dtype is torch.float32
        vector = records.pack(Phase.BACKWARD, record, fields)
        numbers = to_float32(vector) if is_float32 else vector
        room = tail.numpy()
        room[: len(numbers)] = numbers
        room[len(numbers) :] = 0
        reducer.send_tail()
        total = room[: len(numbers)]
        return records.unpack(Phase.BACKWARD, from_float32(total) if is_float32 else total.copy(), _Record, fields)

    def _finish(self, record: _Record, parts: Parts, trainable: bytes, step: int) -> None:
        """Complete the sums, repeat those that missed a gradient, check them and leave them in `.grad`."""
        reducer, guard, arrivals = self._reducer, self._reducer.guard, self._reducer.arrivals
        dense = any_ranks_flags(parts, _DENSE)
        reports = [part.value for part in parts[_REPORT.name]] if _REPORT.name in parts else []
        is_finite, stale_buckets = reducer.complete(dense, reports)
        if stale_buckets:
            self._barrier()  # No rank may still be reading the slots that are about to be filled again.
            reducer.launch_again(stale_buckets)
            self._barrier()
            is_finite &= reducer.complete_again(stale_buckets) and guard.own_finding is None
        if stale_buckets or reducer.transport.needs_barriers:
            is_finite = all(self._agreement.exchange(Phase.BACKWARD, is_finite))

        sparse_sums = reducer.sparse_sums(dense, reports) if reports else {}
        if guard.checks_on_host:
            is_finite = is_finite and not record.nonfinite and all(map(sparse.is_finite, sparse_sums.values()))
            if not is_finite:
                guard.reject(step, self._agreement.exchange(Phase.BACKWARD, guard.finding(arrivals)))
        reducer.deliver(sparse_sums)
        if reducer.transport.fill_overwrites_sums:
            self._barrier()  # The other rank must have read the sums before this one begins its next round.

        self.used = bytes(flag or index in sparse_sums for index, flag in enumerate(dense)) if sparse_sums else dense
        guard.after_delivery(arrivals, self.used, step)
        self._unused.note(arrivals.names, trainable, self.used, step)
        reducer.learn(trainable, dense, reports)

    def _barrier(self) -> None:
        if self._reducer.transport.needs_barriers:
            self._agreement.exchange(Phase.BACKWARD)


def flags_field(name: str, flags: bytes) -> Fields:
    """A flag for each parameter, for a record."""
    return {Field(name, len(flags)): np.frombuffer(flags, np.uint8)}


def any_ranks_flags(parts: Parts, name: Hashable) -> bytes:
    """The flags of a `flags_field` that any rank has set."""
    first, *others = parts[name]
    flags = first.value != 0
    for part in others:
        flags |= part.value != 0
    return flags.tobytes()
