"""One forward call, split over the devices."""

import functools
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from lightning_lockstep.data.structures import move
from lightning_lockstep.data_parallel.batch_dims import BatchDims, Choices
from lightning_lockstep.data_parallel.batch_norm import (
    ChunkMoments,
    intercepting_batch_norm,
    normalising_with,
    update_running_statistics,
)
from lightning_lockstep.data_parallel.busy import BusyMeter
from lightning_lockstep.data_parallel.changes import ChangeMerger, ReplicaChanges
from lightning_lockstep.data_parallel.gather import Gather
from lightning_lockstep.data_parallel.randomness import Seeds, replica_rng_state, separate_device_seeds
from lightning_lockstep.data_parallel.replicate import Adapt, ModuleReplica
from lightning_lockstep.data_parallel.scatter import Scatter
from lightning_lockstep.data_parallel.threads import DeviceThreads, Request, first_failure
from lightning_lockstep.devices import has_queue
from lightning_lockstep.errors import ConfigurationError, LockstepError
from lightning_lockstep.job.notices import Notices
from lightning_lockstep.timing.clock import Part, StepClock

_thread = threading.local()


def running_replica() -> ModuleReplica | None:
    """The replica that this thread is running, if any."""
    return getattr(_thread, "replica", None)


def run_forward(replica: ModuleReplica, chunk: dict[str, Any], positional: int) -> Any:
    """Run a replica on this thread. The first `positional` arguments go by position."""
    items = list(chunk.items())
    _thread.replica = replica
    try:
        # This bypasses `__call__`, because the module's own hooks have run already, on the whole batch.
        return replica.module.forward(*(value for _, value in items[:positional]), **dict(items[positional:]))
    finally:
        _thread.replica = None


def output_index(output_device: int | None, count: int) -> int | None:
    """The place of the output device among `count` devices, from 0."""
    if output_device is None:
        return None
    if count < 2:
        raise ConfigurationError(
            f"output_device={output_device} needs at least 2 devices, one for outputs and one to compute, "
            f"but the Trainer has {count}. Raise devices, or use strategy='lockstep_dp'."
        )
    if not -count <= output_device < count:
        raise ConfigurationError(
            f"output_device={output_device} is out of range for {count} devices. "
            f"Give a position from {-count} to {count - 1}."
        )
    return output_device % count


class ReplicaRunner:
    """The devices that compute, their threads, and the root device that their results go to."""

    def __init__(
        self,
        devices: Sequence[torch.device],
        output: int | None,
        meter: BusyMeter,
        clock: StepClock,
        notices: Notices,
        adapt: Adapt,
        *,
        syncs_batch_norm: bool = False,
    ) -> None:
        self.syncs_batch_norm = syncs_batch_norm
        self.root = devices[output or 0]
        # The output device, if there is one, is the root and runs no replica. Otherwise the first device does both.
        self._indices = [index for index in range(len(devices)) if index != output]
        self.devices = [devices[index] for index in self._indices]
        self.meter = meter
        self.notices = notices
        self.adapt = adapt
        self._clock = clock
        self._device_threads: DeviceThreads | None = None
        self._merger = ChangeMerger(notices)

    @property
    def threads(self) -> DeviceThreads:
        self._device_threads = self._device_threads or DeviceThreads(self.devices)
        return self._device_threads

    def close(self) -> None:
        if self._device_threads is not None:
            self._device_threads.close()
            self._device_threads = None

    def call(self, dims: BatchDims, arguments: dict[str, Any], positional: int, sizes: list[int]) -> Any:
        """Run the module's `forward` on chunks of these sizes. The first `positional` arguments go by position."""
        callers_part = self._clock.switch(Part.EXCHANGE)
        devices = self.devices[: len(sizes)]
        self.meter.claim_graph(arguments)
        scatter = Scatter(arguments, dims, sizes, self.root, devices)
        replicas = [
            ModuleReplica(dims.name, dims.module, self.root, device, first=index == 0, adapt=self.adapt)
            for index, device in enumerate(devices)
        ]
        changes = [ReplicaChanges(replica, chunk) for replica, chunk in zip(replicas, scatter.chunks, strict=True)]
        seeds = None if has_queue(self.root) else Seeds()  # Each GPU has a generator of its own already.
        if seeds is None:
            separate_device_seeds(self.devices)
        moments = [ChunkMoments(replica) for replica in replicas]

        def run(index: int) -> Any:
            with (
                self.meter.span(self._indices[index]),
                seeds.used_by(index) if seeds else nullcontext(),
                normalising_with(moments[index]),
            ):
                return run_forward(replicas[index], scatter.chunks[index], positional)

        jobs = [functools.partial(run, index) for index in range(len(sizes))]
        with (
            self._clock.during(callers_part),
            self.meter.root(working=False),
            replica_rng_state() if seeds else nullcontext(),
            intercepting_batch_norm(),
        ):
            results = self.threads.run(jobs, functools.partial(self._serve, dims, sizes, replicas))

        if (failed := first_failure(results)) is not None:
            where = f"replica {failed} of '{dims.name}' on {devices[failed]}"
            how = "; ".join(scatter.descriptions)
            detail = f"It had {sizes[failed]} of {sum(sizes)} samples. The call was split: {how}."
            raise _with_location(results[failed].error, where, detail)
        self._merger.merge(dims.name, changes, scatter.cuts)
        update_running_statistics(moments)
        for replica in replicas:
            replica.release()
        for index, result in zip(self._indices, results, strict=False):
            self.meter.claim_graph(result.value, index)
        shared = {id(tensor) for tensor in (*scatter.whole, *replicas[0].tensors.values())}
        gather = Gather(dims, sizes, self.root, devices, self.notices, shared)
        output = gather([result.value for result in results])
        self._clock.switch(callers_part)
        return output

    def _serve(
        self, dims: BatchDims, sizes: list[int], replicas: list[ModuleReplica], asked: dict[int, Request]
    ) -> list:
        """Make a metric's or a logger's call once, with the replicas' arguments joined."""
        devices = [replicas[index].device for index in asked]
        calls = [arguments_of(request, replicas[index]) for index, request in asked.items()]
        joined = join_arguments(calls, dims, [sizes[index] for index in asked], self.root, devices, self.notices)
        request = next(iter(asked.values()))
        args = [joined.pop(position) for position in range(len(request.args))]
        result = request.function(*args, **joined)
        return [move(result, self.root, device) for device in devices]


def arguments_of(request: Request, replica: ModuleReplica) -> dict[Any, Any]:
    """The arguments of a replica's call to a metric or a logger, by position or name."""
    return _with_originals({**dict(enumerate(request.args)), **request.kwargs}, replica)


def join_arguments(
    calls: list[dict[Any, Any]],
    dims: BatchDims,
    sizes: Sequence[int],
    root: torch.device,
    devices: Sequence[torch.device],
    notices: Notices,
) -> dict[Any, Any]:
    """The arguments of the one call that stands for the replicas' calls to a metric or a logger."""
    plain = BatchDims(dims.name, nn.Module(), Choices(dims.choices.default))
    counted = [call.pop("batch_size") for call in calls if call.get("batch_size") is not None]
    joined = Gather(plain, sizes, root, devices, notices)(calls, ("argument",)) if calls[0] else {}
    return {**joined, "batch_size": sum(counted)} if counted else joined


def _with_originals(value: Any, replica: ModuleReplica) -> Any:
    """Put the original in place of each copied module, as for `self.log("accuracy", self.accuracy)`."""
    if isinstance(value, nn.Module):
        return replica.originals.get(id(value), value)
    if type(value) is dict:
        return {key: _with_originals(item, replica) for key, item in value.items()}
    return value


def _with_location(error: Any, where: str, detail: str) -> BaseException:
    """The replica's own exception, so that handlers for its type still work, saying where it was raised."""
    if isinstance(error, StopIteration):  # a training loop would take it for the end of the data
        cause = error
        error = LockstepError(f"StopIteration was raised in {where}.")
        error.__cause__ = cause
    elif len(error.args) == 1 and isinstance(error.args[0], str) and not isinstance(error, KeyError | SystemExit):
        error.args = (f"In {where}: {error.args[0]}",)
    error.add_note(f"Raised in {where}. {detail}")
    return error
