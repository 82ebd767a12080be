"""A round of the reducer with all its exchanges: `begin`, a backward, `send`, and `finish` or `cancel`."""

from collections.abc import Hashable
from functools import reduce

import numpy as np
import torch

from lightning_lockstep.comm.agreement import Agreement, Scalar
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.records import Field, Fields, Parts, RecordChannel, from_float32, to_float32
from lightning_lockstep.engine.records import StepRecord
from lightning_lockstep.engine.replica import Replica
from lightning_lockstep.gradients import sparse

_REPORT = Field("report", None)


class Rounds:
    """All ranks call `begin`, `send`, `finish` and `cancel` together.

    `trainable` is the pattern of `requires_grad` that the ranks last agreed on, and decides which buckets launch.
    `scale` is the factor by which the last round multiplied the ranks' sum, and `used` flags the parameters that any
    rank had a gradient for in it.
    """

    def __init__(self, agreement: Agreement, replica: Replica, records: RecordChannel) -> None:
        self._agreement, self._replica, self._reducer, self._records = agreement, replica, replica.reducer, records
        self.trainable: bytes | None = None
        self.scale: Scalar = 1.0
        self.used = b""
        self.backward_communicates: bool | None = None
        self._is_open = False

    def own_flags(self) -> dict[Field, np.ndarray]:
        return _flags("trainable", self._reducer.arrivals.trainable())

    def agree_on_trainable(self, parts: Parts) -> None:
        """Take as trainable what any rank does, if `parts` come from a record that held the ranks' `own_flags`."""
        self.trainable = _union(parts, "trainable") if "trainable" in parts else self.trainable

    def may_overlap(self, step_communicates: bool, backward_will: bool) -> bool:
        """Whether buckets may launch while backward is still running.

        A rank with unused parameters launches them later than the others. If backward makes collectives of its own,
        their order then differs by rank. NCCL can deadlock on that, and a communication hook may pair them wrongly.
        """
        has_hook = self._replica.training.comm_hook is not None
        if not self._agreement.world.defers_collectives and not has_hook:
            return True
        seen = None if has_hook else self.backward_communicates  # A hook's calls look like backward's.
        return not (backward_will or (step_communicates if seen is None else seen))

    def begin(self, scale: Scalar, overlap: bool) -> None:
        assert self.trainable is not None
        self._agreement.check()
        self.scale, self._is_open = scale, True
        self._reducer.begin(self.trainable, scale, overlap)

    def send(self, record: StepRecord, fields: Fields, contributes: bool = True) -> tuple[StepRecord, Parts]:
        """Launch the remaining buckets and add up the ranks' records, in the last bucket if that can carry them."""
        reducer, records, phase = self._reducer, self._records, Phase.BACKWARD
        dense, report = reducer.end_backward(records.size, contributes)
        record = record._replace(nonfinite=reducer.guard.own_finding is not None)
        fields = {**fields, **_flags("dense", dense), **(self.own_flags() if contributes else {})}
        if report is not None:
            fields[_REPORT] = report
        if (tail := reducer.tail) is None:
            return records.exchange(phase, record, fields)
        narrow = tail.dtype is torch.float32
        vector = records.pack(phase, record, fields, narrow)
        numbers, room = to_float32(vector) if narrow else vector, tail.numpy()
        room[: len(numbers)], room[len(numbers) :] = numbers, 0
        reducer.send_tail()
        total = room[: len(numbers)]
        return records.unpack(phase, from_float32(total) if narrow else total.copy(), StepRecord, fields)

    def finish(self, record: StepRecord, parts: Parts, correction: Scalar, step: int) -> None:
        """Leave `correction` times the sums in `.grad` on every rank. `step` is for messages."""
        reducer, guard, arrivals = self._reducer, self._reducer.guard, self._reducer.arrivals
        dense, reports = _union(parts, "dense"), [part.value for part in parts.get(_REPORT.name, ())]
        self._is_open = False

        finite, again = reducer.complete(dense, reports)
        if again:
            self._barrier()  # No rank may still be reading the slots that are about to be filled again.
            reducer.launch_again(again)
            self._barrier()
            finite &= reducer.complete_again(again) and guard.own_finding is None
        if again or reducer.transport.needs_barriers:
            finite = all(self._agreement.exchange(Phase.BACKWARD, finite))
        sparse_sums = reducer.sparse_sums(dense, reports) if reports else {}
        if guard.checks_on_host and (
            record.nonfinite or not (finite and all(map(sparse.is_finite, sparse_sums.values())))
        ):
            guard.reject(step, self._agreement.exchange(Phase.BACKWARD, guard.finding(arrivals)))
        reducer.deliver(sparse_sums, correction)
        if reducer.transport.fill_overwrites_sums:
            self._barrier()  # The other rank must have read the sums before this one begins its next round.

        self.scale = self.scale * correction
        self.used = bytes(flag or index in sparse_sums for index, flag in enumerate(dense)) if sparse_sums else dense
        self.agree_on_trainable(parts)
        assert self.trainable is not None
        guard.after_delivery(arrivals, self.used, step)
        self._replica.unused.note(arrivals.names, self.trainable, self.used, step)
        reducer.learn(self.trainable, dense, reports)

    def cancel(self) -> None:
        """Drop the sums of a round that was sent, if there is one."""
        if self._is_open:
            self._is_open = False
            self._reducer.cancel()
            self._barrier()

    def _barrier(self) -> None:
        if self._reducer.transport.needs_barriers:
            self._agreement.exchange(Phase.BACKWARD)


def _flags(name: str, flags: bytes) -> dict[Field, np.ndarray]:
    return {Field(name, len(flags)): np.frombuffer(flags, np.uint8)}


def _union(parts: Parts, name: Hashable) -> bytes:
    """The flags that any rank has set."""
    first, *others = (part.value for part in parts[name])
    return reduce(np.logical_or, others, first != 0).tobytes()
