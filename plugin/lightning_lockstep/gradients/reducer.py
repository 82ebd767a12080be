"""Averaging gradients across ranks while backward runs.

Unused parameters need no walk of the graph. The engine knows when backward has ended, so a parameter whose hook has not
fired by then is unused. A bucket that changed after its launch, on any rank, is summed again, and from then on waits
for that many arrivals. Dynamo is asked to split a compiled graph at the buckets' edges only where sums overlap with
backward.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

from lightning_lockstep import devices
from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.comm.flat import FlatLayout
from lightning_lockstep.comm.transport import Transport
from lightning_lockstep.gradients import sparse
from lightning_lockstep.gradients.arrivals import Arrivals, union
from lightning_lockstep.gradients.buckets import DEFAULT_CAPS_BYTES, Bucket, assign
from lightning_lockstep.gradients.comm_hooks import HookedSum
from lightning_lockstep.gradients.nonfinite import NonFiniteGuard

_REMEMBERED_PATTERNS = 16


class Report(NamedTuple):
    """What was out of the ordinary in one rank's backward. Parameters go by index, and buckets by position.

    Attributes:
        sparse_arrivals: The parameters that received a sparse gradient.
        sparse_gradients: All sparse gradients that the rank holds.
        changed_buckets: The buckets that received a gradient after their launch.
        order: The order in which gradients arrived. It is sent only until the buckets have been laid out to match.
    """

    sparse_arrivals: list[int]
    sparse_gradients: dict[int, sparse.Entries]
    changed_buckets: list[int]
    order: list[int]


class Reducer:
    """Fills buckets from gradient hooks, and launches them in one order on all ranks. `Rounds` makes its exchanges.

    Every rank goes through a round, whether or not it has anything to differentiate. A backward outside a round only
    accumulates, and the next round includes what it left.

    `Rounds` calls `begin`, `end_backward`, `complete`, `deliver` and `learn` in that order. The argument `dense` flags
    the parameters that have a new dense gradient on any rank. If the transport allows it, the last bucket has a *tail*,
    which is spare room for the ranks' record, so that the record needs no collective of its own.

    The first round shows which parameters get gradients and in what order, and the buckets are laid out again to
    match. After that they are only added to, since communication hooks keep state by a bucket's number. When the
    parameters themselves change, the buckets are made anew under numbers that no hook has seen.
    """

    def __init__(
        self, size: int, transport: Transport, guard: NonFiniteGuard, caps_bytes: Sequence[int] = DEFAULT_CAPS_BYTES
    ) -> None:
        self.transport = transport
        self.guard = guard
        self.arrivals = Arrivals(self._on_arrival)
        self.buckets: list[Bucket] = []
        self.is_held = False  # While this is true, a bucket does not launch when its gradients arrive.
        self._size = size
        self._caps_bytes = caps_bytes
        self._bucket_of: dict[int, Bucket] = {}
        self._sparse: set[int] = set()  # the parameters whose gradients are sparse, and so in no bucket
        self._trained: set[int] = set()  # those that have ever had a dense gradient
        self._laid_out = False  # whether a round has shown the order in which gradients arrive
        self._first_bucket_number = 0
        # For each pattern of `requires_grad` (a GAN has two), the parameters that have had gradients under it.
        self._used_under: dict[bytes, bytes] = {}
        # Reentrant checkpointing makes a gradient arrive several times in one backward.
        self._most_arrivals: dict[int, int] = {}
        # The rest belongs to the current round.
        self._arrived: dict[int, int] | None = None  # how often each gradient has arrived, or None outside backward
        self._expected = b""  # flags the parameters that the buckets wait for
        self._queue: list[Bucket] = []  # the buckets that are yet to launch, with the next one last
        self._tail_bucket: Bucket | None = None
        self._streams: dict[torch.device, devices.HomeStream] = {}
        self._scale: Scalar = 1.0
        self._overlap = True  # whether buckets may launch while backward runs
        self._contributes = True  # False makes this rank add zeros.

    @property
    def in_backward(self) -> bool:
        return self._arrived is not None

    @property
    def in_flight(self) -> list[Bucket]:
        """The buckets that this round's backward has launched so far."""
        return [bucket for bucket in self.buckets if bucket.launched and self.in_backward]

    def track(self, parameters: Mapping[str, torch.Tensor], known_sparse: Iterable[torch.Tensor] = ()) -> None:
        """Reduce these parameters from now on, and no others. All ranks call this with the same, outside backward."""
        earlier = self.arrivals.parameters
        self.arrivals.track(parameters)
        index_of, new_index = self.arrivals.index_of, self.arrivals.renumbering(earlier)
        self._sparse = {new_index[index] for index in self._sparse if index in new_index}
        self._sparse.update(index_of[id(p)] for p in known_sparse if id(p) in index_of)
        self._most_arrivals = {new_index[index]: n for index, n in self._most_arrivals.items() if index in new_index}
        self._trained = {new_index[index] for index in self._trained if index in new_index}
        self._used_under.clear()
        self._first_bucket_number += len(self.buckets)
        self._lay_out([new_index[index] for bucket in self.buckets for index in bucket.members if index in new_index])

    def is_trained(self, index: int) -> bool:
        """Whether a parameter requires a gradient and, unless no round has shown that yet, has ever had one."""
        has_had_one = index in self._trained or index in self._sparse or not self._laid_out
        return has_had_one and self.arrivals.parameters[index].requires_grad

    def accumulate(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        """Add a gradient that was computed without filling `.grad`, as if backward had produced it."""
        parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
        if id(parameter) in self.arrivals.index_of:
            self.arrivals.arrived(self.arrivals.index_of[id(parameter)])

    def accumulate_all(self, gradients: dict[torch.Tensor, torch.Tensor]) -> None:
        """Empty `gradients` into `accumulate`, the last layer's first as in backward."""
        while gradients:
            self.accumulate(*gradients.popitem())

    @contextmanager
    def collecting(self, more: Iterable[torch.Tensor] = ()) -> Iterator[dict[torch.Tensor, torch.Tensor]]:
        """The gradients of a backward in here go into the result, if it ends well, and never into `.grad` or a bucket.

        That holds for the parameters that are tracked, and for `more`.
        """
        before = {parameter: parameter.grad for parameter in (*self.arrivals.parameters, *more)}
        unreduced, arrived = self.arrivals.unreduced.copy(), self._arrived
        gradients: dict[torch.Tensor, torch.Tensor] = {}
        self._arrived = None
        try:
            for parameter in before:
                parameter.grad = None
            yield gradients
            gradients.update((parameter, parameter.grad) for parameter in before if parameter.grad is not None)
        finally:
            self._arrived = arrived
            self.arrivals.unreduced = unreduced
            for parameter, gradient in before.items():
                parameter.grad = gradient

    def begin(self, trainable: bytes, scale: Scalar, overlap: bool = True) -> None:
        """Start a round that sums `scale` times the gradients. `trainable` flags what any rank trains."""
        self._expected = expected = self._used_under.get(trainable, trainable)
        self._scale = scale
        self._overlap = overlap
        self._contributes = True
        if trainable not in self._used_under:
            self._add_buckets(index for index in reversed(range(len(expected))) if expected[index])
        self.arrivals.keep_hooks_last()
        self.guard.begin()
        most = self._most_arrivals
        for bucket in self.buckets:
            bucket.awaited = sum([most.get(index, 1) for index in bucket.members if expected[index]])
            bucket.launched = bucket.changed_since_launch = False
        self._queue = [bucket for bucket in reversed(self.buckets) if bucket.awaited]
        last = self._queue[0] if self._queue else None
        can_hold_tail = last is not None and last.layout.dtype in (torch.float32, torch.float64)
        self._tail_bucket = last if can_hold_tail and self.transport.has_tails else None
        places = {bucket.layout.device for bucket in self.buckets}
        self._streams = {device: devices.HomeStream(device) for device in places if devices.has_queue(device)}
        self._arrived = {}

    @torch.no_grad()
    def launch_before(self, parameter: object) -> None:
        """Launch the buckets that come before this parameter's. One that was not ready is summed again later."""
        bucket = self._bucket_of.get(self.arrivals.index_of.get(id(parameter), -1))
        stream = None if bucket is None else self._streams.get(bucket.layout.device)
        with nullcontext() if stream is None else stream.entered():
            while self._laid_out and bucket in self._queue and self._queue[-1] is not bucket:
                self._launch(self._queue.pop())

    @torch.no_grad()
    def end_backward(self, record_size: int, contributes: bool = True) -> tuple[bytes, Report | None]:
        """Launch the remaining buckets, and return which parameters have a new dense gradient here.

        If the last bucket can carry a record, it is only filled. Write the record to `tail` and call `send_tail`.
        """
        arrived = self._arrived or {}
        self._arrived = None
        self._contributes = contributes
        if max(arrived.values(), default=1) > 1:
            self._most_arrivals.update((i, n) for i, n in arrived.items() if n > self._most_arrivals.get(i, 1))
        while self._queue:
            bucket = self._queue.pop()
            if bucket is not self._tail_bucket:
                self._launch(bucket)
                continue
            tail_size = 2 * record_size  # In float32, each number takes two places.
            if len(bucket.sum.tail) < tail_size:
                next_power_of_two = 1 << (tail_size - 1).bit_length()
                bucket.sum = self.transport.new_sum(bucket.layout, next_power_of_two)
            self._fill(bucket)
        return self._report(arrived) if contributes else (bytes(len(self._expected)), None)

    @property
    def tail(self) -> torch.Tensor | None:
        return None if self._tail_bucket is None else self._tail_bucket.sum.tail

    def send_tail(self) -> None:
        """Launch the last bucket and wait for it, after which `tail` holds the ranks' sum."""
        assert self._tail_bucket is not None
        self._tail_bucket.sum.launch()
        self._tail_bucket.sum.wait()

    @torch.no_grad()
    def complete(self, dense: bytes, reports: Sequence[Report]) -> tuple[bool, list[Bucket]]:
        """Finish the launched buckets, given which parameters have a new dense gradient on any rank.

        Returns whether the sums are finite as far as this rank has seen, and the buckets that must be summed again.
        """
        if not (self._sparse or reports) and dense == self._expected:
            return self._complete_buckets(dense, changed=())
        turned_dense = {index for index in self._sparse if dense[index]}
        self._sparse.update(index for report in reports for index in report.sparse_arrivals if not dense[index])
        self._sparse -= turned_dense
        if turned_dense or dense != self._expected:
            self._add_buckets(index for index in reversed(range(len(dense))) if dense[index])
        return self._complete_buckets(dense, {position for report in reports for position in report.changed_buckets})

    def _complete_buckets(self, dense: bytes, changed: Container[int]) -> tuple[bool, list[Bucket]]:
        is_finite = True
        stale_buckets = []
        for position, bucket in enumerate(self.buckets):
            bucket.wanted = bucket.positions(dense)
            is_stale = bool(bucket.wanted) and (position in changed or not bucket.launched)
            if is_stale:
                stale_buckets.append(bucket)
            if bucket.launched:
                is_finite &= bucket.sum.complete([] if is_stale else bucket.wanted, self.guard.checks_on_host)
        return is_finite, stale_buckets

    @torch.no_grad()
    def launch_again(self, buckets: Sequence[Bucket]) -> None:
        self._queue = list(reversed(buckets))
        while self._queue:
            self._launch(self._queue.pop())

    @torch.no_grad()
    def complete_again(self, buckets: Sequence[Bucket]) -> bool:
        verdicts = [bucket.sum.complete(bucket.wanted, self.guard.checks_on_host) for bucket in buckets]
        return all(verdicts)

    def sparse_sums(self, dense: bytes, reports: Sequence[Report]) -> dict[int, torch.Tensor]:
        indices = sorted({index for report in reports for index in report.sparse_arrivals if not dense[index]})
        return {
            index: sparse.add_up(
                self.arrivals.parameters[index],
                [report.sparse_gradients[index] for report in reports if index in report.sparse_gradients],
                self._scale,
            )
            for index in indices
        }

    @torch.no_grad()
    def deliver(self, sparse_sums: Mapping[int, torch.Tensor]) -> None:
        """Leave the sums in `.grad`. One with no new gradient on any rank stays as it was."""
        for bucket in self.buckets:
            bucket.deliver()
        for index, total in sparse_sums.items():
            self.arrivals.parameters[index].grad = total

    def learn(self, trainable: bytes, dense: bytes, reports: Sequence[Report]) -> None:
        """Remember what to expect under this pattern of `requires_grad`."""
        known = self._used_under.get(trainable)
        if known == dense or not any(dense):
            return
        if known is None and len(self._used_under) >= _REMEMBERED_PATTERNS:
            del self._used_under[next(iter(self._used_under))]
        self._used_under[trainable] = dense if known is None else union([known, dense])
        self._trained.update(index for index, flag in enumerate(dense) if flag)
        if not self._laid_out:
            self._laid_out = True
            seen = [index for report in reports for index in report.order]
            order = [index for index in dict.fromkeys([*seen, *reversed(range(len(dense)))]) if dense[index]]
            wanted = assign(self.arrivals.parameters, order, self._caps_bytes)
            if [set(members) for members in wanted] != [set(bucket.members) for bucket in self.buckets]:
                self._lay_out(order)

    @torch.no_grad()
    def abandon(self) -> None:
        """End a round whose backward has failed. All ranks call this, with the same buckets in flight."""
        for bucket in self.in_flight:
            bucket.sum.complete([], check=False)
        for bucket in self.buckets:
            bucket.set_aside.clear()
            bucket.sum.release()
        self._arrived = None

    def close(self) -> None:
        self._arrived = None
        self.arrivals.close()
        self.transport.close()
        self._lay_out([])

    def _on_arrival(self, index: int) -> None:
        arrived = self._arrived
        if arrived is None:
            return
        arrived[index] = arrived.pop(index, 0) + 1  # so the dict is in the order of last arrival
        bucket = self._bucket_of.get(index)
        if bucket is None:
            return
        if (stream := self._streams.get(bucket.layout.device)) is None:
            self._add_to(bucket, index)
            return
        with stream.entered(self.arrivals.parameters[index].grad):
            self._add_to(bucket, index)

    def _add_to(self, bucket: Bucket, index: int) -> None:
        """Count a gradient that has arrived, and launch the buckets that are complete."""
        if bucket.launched:
            bucket.changed_since_launch = True
        elif self._expected[index]:
            bucket.awaited -= 1
            if bucket.sum.adopts:
                bucket.adopt(index)
            if self._overlap and not self.is_held and self._queue and self._queue[-1].awaited <= 0:
                queue = self._queue
                with torch.no_grad():
                    while queue and queue[-1].awaited <= 0 and queue[-1] is not self._tail_bucket:
                        self._launch(queue.pop())

    def _launch(self, bucket: Bucket) -> None:
        self._fill(bucket)
        if isinstance(bucket.sum, HookedSum):
            bucket.sum.launch(self._first_bucket_number + self.buckets.index(bucket), is_last=not self._queue)
        else:
            bucket.sum.launch()

    def _fill(self, bucket: Bucket) -> None:
        terms = bucket.sum.fill(bucket.terms(self._contributes, self._size * self._scale), self._scale)
        self.guard.inspect(terms, self.arrivals)
        if self._contributes:
            bucket.take(self.arrivals.unreduced)
        bucket.launched = True

    def _report(self, arrived: dict[int, int]) -> tuple[bytes, Report | None]:
        """Return the flags of this rank's new dense gradients and its report, and clear `unreduced`."""
        parameters = self.arrivals.parameters
        dense = self.arrivals.unreduced
        self.arrivals.unreduced = bytearray(len(dense))
        taken = {bucket.members[position] for bucket in self.buckets for position in bucket.set_aside}
        sparse_arrivals = []
        for index, parameter in enumerate(parameters):
            if not dense[index] or index in taken:
                continue
            gradient = parameter.grad
            if gradient is None:  # It arrived, and the user's code has dropped it since.
                dense[index] = 0
            elif gradient.is_sparse:
                dense[index] = 0
                sparse_arrivals.append(index)
        gradients = {index: parameters[index].grad for index in self._sparse.union(sparse_arrivals)}
        report = Report(
            sparse_arrivals,
            {index: sparse.entries(g) for index, g in gradients.items() if g is not None and g.is_sparse},
            [position for position, bucket in enumerate(self.buckets) if bucket.changed_since_launch],
            [] if self._laid_out else list(arrived),
        )
        return bytes(dense), report if any(report) else None

    def _lay_out(self, order: Iterable[int]) -> None:
        self.buckets = []
        self._queue = []
        self._bucket_of = {}
        self._tail_bucket = None
        self._add_buckets(order)

    def _add_buckets(self, order: Iterable[int]) -> None:
        parameters = self.arrivals.parameters
        new = [index for index in order if index not in self._bucket_of and index not in self._sparse]
        for members in assign(parameters, new, self._caps_bytes):
            layout = FlatLayout([parameters[index] for index in members])
            self.buckets.append(Bucket(members, layout, self.transport.new_sum(layout)))
            self._bucket_of.update(dict.fromkeys(members, self.buckets[-1]))
