"""Finding out whether a call may be split, by trying it on a few samples: once whole, and once in two chunks."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_lockstep.data.structures import counting_versions, dotted, map_tensors, parts, rebuild, tensors_in
from lightning_lockstep.data_parallel.batch_dims import BatchDims
from lightning_lockstep.data_parallel.batch_norm import intercepting_batch_norm, normalising_with
from lightning_lockstep.data_parallel.call import ReplicaRunner, arguments_of, join_arguments, run_forward
from lightning_lockstep.data_parallel.changes import ReplicaChanges
from lightning_lockstep.data_parallel.comparison import first_difference
from lightning_lockstep.data_parallel.gather import CannotJoin, Gather
from lightning_lockstep.data_parallel.isolation import (
    FixedStatistics,
    IsolatedReplica,
    WithoutChance,
    is_plain_float,
    private_copy,
    process_left_alone,
)
from lightning_lockstep.data_parallel.scatter import Array, Cut, Scatter
from lightning_lockstep.data_parallel.threads import Request
from lightning_lockstep.devices import thread_settings
from lightning_lockstep.job.notices import Notices

# Only chunks of different sizes show which dimension of each output follows the samples.
_CHUNK_SIZES = (3, 2)
_HOST = torch.device("cpu")


class Objection(NamedTuple):
    """Why a call must not be split. With `is_side_effect`, its result would be right, but a change would be lost."""

    reason: str
    is_side_effect: bool = False


@dataclass
class Trial:
    """What one run of `forward` returned, passed to metrics and to `log`, left in buffers, and changed besides."""

    output: Any
    requests: list[dict[Any, Any]]
    buffers: dict[str, torch.Tensor]
    lost_changes: list[str]


class TrialFailed(Exception):
    """A trial could not be run. The message becomes the reason of an `Objection`."""


class Proof:
    """The trials for one call, which is to be cut into chunks of `sizes`. They run one after another."""

    def __init__(
        self, runner: ReplicaRunner, dims: BatchDims, arguments: dict[str, Any], positional: int, sizes: list[int]
    ) -> None:
        self._runner = runner
        self._dims = dims
        self._arguments = arguments
        self._positional = positional
        self._samples = sum(sizes)
        self._in_chunks = len(sizes) > 1
        # If the real chunks are smaller than the trial, their devices may lack the memory for it. The root has room.
        self._device = runner.root if self._in_chunks and sizes[0] < sum(_CHUNK_SIZES) else runner.devices[0]
        self._statistics = FixedStatistics()
        # Only rank 0's notices are shown. The trials need none, since the real call gives its own.
        self._silent_notices = Notices(rank=1)

    def objection(self) -> Objection | None:
        """What speaks against running the call in replicas, if anything does."""
        count = sum(_CHUNK_SIZES) if self._in_chunks else min(self._samples, sum(_CHUNK_SIZES))
        # The samples are spread over the batch. If it has only four, the first is picked twice, within one chunk.
        picks = np.linspace(0, self._samples - 1, count).astype(int).tolist()
        picks_by_chunk = [picks[: _CHUNK_SIZES[0]], picks[_CHUNK_SIZES[0] :]] if self._in_chunks else []
        # Try it first without gradients and autocast. A graph could take more memory than a real chunk does, and half
        # precision would hide the small differences between an untrained network's outputs. The caller's own modes
        # apply only to a module that fails without them.
        with suppress(TrialFailed), torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            return self._judge(picks, picks_by_chunk)
        try:
            return self._judge(picks, picks_by_chunk)
        except TrialFailed as failure:
            return Objection(str(failure))

    def _judge(self, picks: list[int], picks_by_chunk: list[list[int]]) -> Objection | None:
        self._statistics = FixedStatistics()
        with self._replica() as replica:
            whole = self._try(replica, picks)
            if whole.lost_changes:  # What only a first call sets is a cache, which each replica can fill itself.
                whole.lost_changes = self._try(replica, picks).lost_changes
        chunks = []
        for chunk_picks in picks_by_chunk:
            with self._replica() as replica:
                chunks.append(self._try(replica, chunk_picks))
        try:
            if chunks and (difference := self._compare(whole, chunks)):
                return Objection(difference)
        except CannotJoin as failure:
            return Objection(f"'{dotted(failure.path)}' cannot be joined, since {failure.reason}")
        if whole.lost_changes:
            return Objection(f"it changes '{whole.lost_changes[0]}', which a replica cannot do", is_side_effect=True)
        if chunks and (path := first_difference(whole.buffers, chunks[0].buffers, (), self._dims, self._device)):
            return Objection(f"it updates the buffer '{path[0]}' from the samples", is_side_effect=True)
        return None

    def _compare(self, whole: Trial, chunks: list[Trial]) -> str | None:
        """Say how the chunks' joined results differ from those of the whole, if they do."""
        dims = self._dims
        device = self._device
        hosts = [_HOST] * len(chunks)
        joined = Gather(dims, _CHUNK_SIZES, _HOST, hosts, self._silent_notices)([chunk.output for chunk in chunks])
        if path := first_difference(whole.output, joined, ("output",), dims, device):
            return f"'{dotted(path)}' is not the same when it is computed in chunks and joined"
        if any(len(chunk.requests) != len(whole.requests) for chunk in chunks):
            return "how often it logs or calls a metric depends on the samples"
        for expected, *calls in zip(whole.requests, *(chunk.requests for chunk in chunks), strict=True):
            joined = join_arguments(calls, dims, _CHUNK_SIZES, _HOST, hosts, self._silent_notices)
            if first_difference(expected, joined, ("argument",), dims, device):
                return "what it logs or gives to a metric is not the same when it is computed in chunks and joined"
        return None

    @contextmanager
    def _replica(self) -> Iterator[IsolatedReplica]:
        dims = self._dims
        runner = self._runner
        replica = IsolatedReplica(dims.name, dims.module, runner.root, self._device, first=False, adapt=runner.adapt)
        try:
            yield replica
        finally:
            replica.release()

    def _try(self, replica: IsolatedReplica, picks: list[int]) -> Trial:
        """Run the replica on these samples. It runs on a device's thread, where no mode of the caller's sees it."""
        excerpt = Excerpt(self._arguments, self._dims, self._samples, picks, self._runner.root, self._device)
        arguments = _with_own_containers(excerpt.chunks[0])
        given = list(tensors_in(arguments))
        changes = ReplicaChanges(replica, arguments)
        sums = dict(_sums_of_weights(replica))
        without_chance = WithoutChance()
        settings = thread_settings(self._device)
        requests = []

        def job() -> Any:
            normalise = functools.partial(self._statistics.normalise, replica)
            statistics = nullcontext() if self._runner.syncs_batch_norm else normalising_with(normalise)
            with ExitStack() as stack, process_left_alone(self._device), statistics, without_chance:
                for setting in settings:
                    stack.enter_context(setting())
                return run_forward(replica, arguments, self._positional)

        def note(asked: dict[int, Request]) -> list[None]:
            requests.append(map_tensors(_host_copy, arguments_of(asked[0], replica)))
            return [None]

        with intercepting_batch_norm():
            (result,) = self._runner.threads.run([job], note)
        if result.error is not None:
            raise TrialFailed(f"on {len(picks)} of its samples it raises {result.error!r:.200}")
        if without_chance.saw_forward_ad:
            raise TrialFailed("it uses forward-mode differentiation, which torch allows on one thread at a time")

        copied_back = {id(cut.pieces[0]) for cut in excerpt.cuts if not changes.reshaped(cut.pieces[0])}
        known_to_the_step = {id(tensor) for tensor in (*given, *tensors_in(result.value))}
        changed_weights = [name for name, total in _sums_of_weights(replica) if total != sums.get(name)]
        # A replica has put tensors into these lists or dicts among its arguments, and the step would not get them.
        filled = [name for name, value in arguments.items() if set(map(id, tensors_in(value))) - known_to_the_step]
        return Trial(
            output=map_tensors(_host_copy, result.value),
            requests=requests,
            buffers={name: _host_copy(replica.tensors[id(buffer)]) for name, _, buffer in replica.buffers()},
            lost_changes=[
                *changes.set_attributes(),
                *changes.written_tensors(),
                *changes.filled_containers(),
                *changes.written_arguments(but=copied_back),
                *changed_weights,
                *filled,
            ],
        )


class Excerpt(Scatter):
    """Private copies of the samples in `picks`, as one chunk.

    It is a `Scatter`, so that it cuts the same arguments as the real call will.
    """

    def __init__(
        self,
        arguments: dict[str, Any],
        dims: BatchDims,
        samples: int,
        picks: list[int],
        root: torch.device,
        device: torch.device,
    ) -> None:
        self._picks = picks
        self._private = functools.partial(private_copy, root=root, device=device)
        super().__init__(arguments, dims, [samples], root, [device])

    def _cut_list(self, value: Sequence) -> list:
        return self._copy(type(value)([value[index] for index in self._picks]))  # type: ignore[call-arg]

    def _cut(self, value: Array, dim: int, rows_per_sample: int) -> list:
        rows = [index * rows_per_sample + row for index in self._picks for row in range(rows_per_sample)]
        if isinstance(value, np.ndarray):
            return [value.take(rows, dim)]
        picked = self._private(value.detach().index_select(dim, torch.tensor(rows, device=value.device)))
        picked.requires_grad_(value.requires_grad)
        with counting_versions():
            self.cuts.append(Cut(value, dim, [picked.clone()]))  # A leaf could not be changed in place.
        return self.cuts[-1].pieces

    def _copy(self, value: Any) -> list:
        return [value.copy() if isinstance(value, np.ndarray) else map_tensors(self._private, value)]


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A trial's results wait on the host, so that they take no memory from the next trial."""
    return tensor.detach().to(_HOST, copy=True)


def _with_own_containers(value: Any) -> Any:
    """Copy the lists, tuples and dicts in `value`, so that a trial cannot add to the caller's."""
    items = parts(value)
    if items is None or not isinstance(value, list | tuple | dict):
        return value
    return rebuild(value, {key: _with_own_containers(item) for key, item in items.items()})


def _sums_of_weights(replica: IsolatedReplica) -> Iterator[tuple[str, float]]:
    """A checksum of each weight. An edit through `.data` leaves `_version` as it is, so only the values show it."""
    for path, _, twin in replica.pairs:
        for name, weight in twin._parameters.items():
            if weight is not None and is_plain_float(weight):
                yield f"{path}.{name}", weight.detach().norm(1).nan_to_num().item()
