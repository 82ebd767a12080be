"""Averaging gradients across ranks while backward runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from lightning_lockstep.comm.agreement import Agreement, Scalar
from lightning_lockstep.comm.flat import FlatLayout
from lightning_lockstep.comm.transport import Transport
from lightning_lockstep.gradients import sparse
from lightning_lockstep.gradients.arrivals import Arrivals, union
from lightning_lockstep.gradients.buckets import DEFAULT_CAPS_BYTES, Bucket, assign
from lightning_lockstep.gradients.comm_hooks import HookedSum
from lightning_lockstep.gradients.nonfinite import NonFiniteGuard
from lightning_lockstep.gradients.unused import UnusedParameters

_REMEMBERED_PATTERNS = 16


class _Report(NamedTuple):
    """What a rank knows once its backward has ended."""

    dense: bytes
    sparse: list[int]
    changed_buckets: list[int]
    order: list[int] | None


class Reducer:
    """Fills buckets from gradient hooks, and launches them in one order on all ranks.

    A backward that syncs is bracketed by `begin` and `finish` on every rank, whether or not the rank has anything to
    differentiate. Any other backward only accumulates, and the next sync includes what it left.

    The first sync shows which parameters get gradients and in what order, and the buckets are laid out again to
    match. After that they are only added to, since communication hooks keep state by bucket index.
    """

    def __init__(
        self,
        agreement: Agreement,
        transport: Transport,
        guard: NonFiniteGuard,
        unused: UnusedParameters,
        caps_bytes: Sequence[int] = DEFAULT_CAPS_BYTES,
    ) -> None:
        self.transport, self.guard, self.unused = transport, guard, unused
        self.arrivals = Arrivals(self._on_arrival)
        self.buckets: list[Bucket] = []
        self._agreement, self._caps_bytes = agreement, caps_bytes
        self._bucket_of: dict[int, Bucket] = {}
        self._sparse: set[int] = set()
        self._laid_out = False
        # For each pattern of `requires_grad` (a GAN has two), the parameters that have had gradients under it.
        self._used_under: dict[bytes, bytes] = {}
        # Reentrant checkpointing makes a gradient arrive several times in one backward.
        self._most_arrivals: dict[int, int] = {}
        self._arrived: dict[int, int] | None = None
        self._trainable = self._expected = b""
        self._queue: list[Bucket] = []
        self._scale: Scalar = 1.0
        self._overlap = True

    def track(self, parameters: Mapping[str, torch.Tensor], known_sparse: Iterable[torch.Tensor] = ()) -> None:
        """Add parameters. All ranks call this with the same ones, outside backward."""
        self.arrivals.add(parameters)
        self._sparse.update(self.arrivals.index_of[id(p)] for p in known_sparse if id(p) in self.arrivals.index_of)
        self._used_under.clear()

    def accumulate(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        """Add a gradient that was computed without filling `.grad`, as if backward had produced it."""
        parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
        if id(parameter) in self.arrivals.index_of:
            self.arrivals.arrived(self.arrivals.index_of[id(parameter)])

    def begin(self, trainable: list[bytes], scale: Scalar, overlap: bool = True) -> None:
        """Prepare to sum `scale` times the gradients. `trainable` holds every rank's `arrivals.trainable()`."""
        self._trainable = union(trainable)
        self._expected = self._used_under.get(self._trainable, self._trainable)
        self._scale, self._overlap = scale, overlap
        if self._trainable not in self._used_under:
            self._add_buckets(i for i in reversed(range(len(self._expected))) if self._expected[i])
        self.arrivals.keep_hooks_last()
        expected, most = self._expected, self._most_arrivals
        for bucket in self.buckets:
            bucket.awaited = sum([most.get(index, 1) for index in bucket.members if expected[index]])
            bucket.launched = bucket.changed_since_launch = False
        self._queue = [bucket for bucket in reversed(self.buckets) if bucket.awaited]
        self._arrived = {}

    @torch.no_grad()
    def finish(self, step: int) -> bytes:
        """Leave the sums in `.grad` on every rank, and return which parameters have one.

        A parameter that no rank has a new gradient for is not touched. `step` is for messages.
        """
        arrived, self._arrived = self._arrived or {}, None
        self._most_arrivals.update((i, n) for i, n in arrived.items() if n > self._most_arrivals.get(i, 1))
        self._launch(lambda _: True)
        reports = self._agreement.exchange("backward", self._report(arrived))
        dense = union([report.dense for report in reports])
        only_sparse = sorted({index for report in reports for index in report.sparse if not dense[index]})
        turned_dense = {index for index in self._sparse if dense[index]}
        self._sparse = self._sparse.union(only_sparse) - turned_dense
        if turned_dense or dense != self._expected:
            self._add_buckets(index for index in reversed(range(len(dense))) if dense[index])

        finite = self._complete(dense, {index for report in reports for index in report.changed_buckets})
        sums = sparse.sum_gradients(self._agreement, [self.arrivals.parameters[i] for i in only_sparse], self._scale)
        self.guard.judge(self.arrivals, step, finite and all(map(sparse.is_finite, sums)))
        for bucket in self.buckets:
            self._deliver(bucket, dense)
        for index, total in zip(only_sparse, sums, strict=True):
            self.arrivals.parameters[index].grad = total

        used = bytearray(dense)
        for index in only_sparse:
            used[index] = 1
        self.guard.after_delivery(self.arrivals, used)
        self.unused.note(self.arrivals.names, self._trainable, used, step)
        self._learn(dense, reports)
        return bytes(used)

    def close(self) -> None:
        self._arrived = None
        self.arrivals.close()
        self.transport.close()
        self.buckets, self._queue, self._bucket_of = [], [], {}

    def _on_arrival(self, index: int) -> None:
        arrived = self._arrived
        if arrived is None:
            return
        arrived[index] = arrived.pop(index, 0) + 1  # so the dict is in the order of last arrival
        bucket = self._bucket_of.get(index)
        if bucket is None:
            return
        if bucket.launched:
            bucket.changed_since_launch = True
        elif self._expected[index]:
            bucket.awaited -= 1
            if bucket.awaited <= 0 and self._overlap:
                with torch.no_grad():
                    self._launch(lambda head: head.awaited <= 0)

    def _launch(self, ready: Callable[[Bucket], bool]) -> None:
        while self._queue and ready(self._queue[-1]):
            bucket = self._queue.pop()
            gradients = [self.arrivals.parameters[index].grad for index in bucket.members]
            if isinstance(bucket.sum, HookedSum):
                bucket.sum.index, bucket.sum.is_last = self.buckets.index(bucket), not self._queue
            bucket.launched = True
            bucket.sum.start([g.to_dense() if g is not None and g.is_sparse else g for g in gradients], self._scale)

    def _report(self, arrived: dict[int, int]) -> _Report:
        dense, sparse_indices = self.arrivals.unreduced, []
        self.arrivals.unreduced = bytearray(len(dense))
        for index, parameter in enumerate(self.arrivals.parameters):
            if dense[index] and ((gradient := parameter.grad) is None or gradient.is_sparse):
                dense[index] = 0
                if gradient is not None:
                    sparse_indices.append(index)
        changed = [position for position, bucket in enumerate(self.buckets) if bucket.changed_since_launch]
        return _Report(bytes(dense), sparse_indices, changed, None if self._laid_out else list(arrived))

    def _complete(self, dense: bytes, changed: set[int]) -> bool:
        """Finish the launched buckets, and run a second round for those that turn out to need one."""
        finite, again = True, []
        for position, bucket in enumerate(self.buckets):
            wanted = bucket.positions(dense)
            if wanted and (position in changed or not bucket.launched):
                again.append(bucket)
                wanted = []
            if bucket.launched:
                finite &= bucket.sum.complete(wanted, self.guard.checks_sums)
        if again:
            self._agreement.exchange("backward")  # nobody still reads the slots that are about to be filled again
            self._queue = again[::-1]
            self._launch(lambda _: True)
            self._agreement.exchange("backward")
            for bucket in again:
                finite &= bucket.sum.complete(bucket.positions(dense), self.guard.checks_sums)
        return finite

    def _deliver(self, bucket: Bucket, dense: bytes) -> None:
        positions, targets = bucket.positions(dense), []
        for position in positions:
            parameter = self.arrivals.parameters[bucket.members[position]]
            gradient = parameter.grad
            if gradient is None or gradient.is_sparse or gradient.stride() != parameter.stride():
                gradient = parameter.grad = torch.zeros_like(parameter)
            targets.append(gradient)
        bucket.sum.deliver(positions, targets)

    def _learn(self, dense: bytes, reports: list[_Report]) -> None:
        if not any(dense):
            return
        known = self._used_under.get(self._trainable)
        if known is None and len(self._used_under) >= _REMEMBERED_PATTERNS:
            del self._used_under[next(iter(self._used_under))]
        self._used_under[self._trainable] = dense if known is None else union([known, dense])
        if not self._laid_out:
            self._laid_out = True
            seen = [index for report in reports for index in report.order or ()]
            order = [index for index in dict.fromkeys([*seen, *reversed(range(len(dense)))]) if dense[index]]
            wanted = assign(self.arrivals.parameters, order, self._caps_bytes)
            if [set(members) for members in wanted] != [set(bucket.members) for bucket in self.buckets]:
                self.buckets, self._bucket_of = [], {}
                self._add_buckets(order)

    def _add_buckets(self, order: Iterable[int]) -> None:
        parameters = self.arrivals.parameters
        new = [index for index in order if index not in self._bucket_of and index not in self._sparse]
        for members in assign(parameters, new, self._caps_bytes):
            bucket = Bucket(members, self.transport.new_sum(FlatLayout([parameters[index] for index in members])))
            self.buckets.append(bucket)
            self._bucket_of.update(dict.fromkeys(members, bucket))
