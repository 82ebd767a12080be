"""Summing one flat tensor over a torch.distributed group."""

import os
import time

import torch
import torch.distributed as dist

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.job import neighbours

# Up to this size, latency costs more than the extra copy that two ranks need to swap their tensors.
_SMALL_BYTES = 1 << 20
# A rank polls for this long first, since sleeping and waking costs as much as a small sum on a fast network.
_SPIN_S = 0.002


class AllReduce:
    """One sum at a time, in place. All ranks of the group start their sums in the same order.

    Gloo's all-reduce makes several round trips however small the tensor is. Two ranks swap their tensors instead, which
    is one round trip and the same bytes, and both get the same bits since a + b is b + a.
    """

    def __init__(self, agreement: Agreement, group: dist.ProcessGroup, channel: str) -> None:
        self._agreement = agreement
        self._group = group
        self._channel = channel
        self._is_gloo_pair = group.size() == 2 and dist.get_backend(group) == "gloo"
        self._waiting = agreement.waiting if group is dist.group.WORLD else agreement.world.waiting
        self._spin_s = 0.0
        self._work: dist.Work | None = None
        self._swapped: tuple[torch.Tensor, torch.Tensor] | None = None

    def run(self, flat: torch.Tensor, phase: str) -> None:
        """Sum a small tensor on the CPU, and wait for the result. The group must be one that carries CPU tensors."""
        if not neighbours.is_large(self._group.size()):
            self.start(flat)
            self.wait(phase)
            return
        started = time.perf_counter()
        with self._waiting(self._channel, phase):
            neighbours.add_up(self._group, flat)
        self._agreement.waited_s += time.perf_counter() - started

    def start(self, flat: torch.Tensor) -> None:
        is_small = flat.is_cpu and flat.nbytes <= _SMALL_BYTES
        self._spin_s = _SPIN_S if is_small else 0.0
        if self._is_gloo_pair and is_small and not flat.is_complex():
            theirs = torch.empty_like(flat)
            splits = [len(flat), 0] if self._group.rank() else [0, len(flat)]
            gloo = self._group._get_backend(flat.device)
            self._work = gloo.alltoall_base(theirs, flat, splits, splits, dist.AllToAllOptions())  # type: ignore[attr-defined]
            self._swapped = flat, theirs
        else:
            with self._agreement.own_calls():
                self._work = dist.all_reduce(flat, group=self._group, async_op=True)

    def wait(self, phase: str) -> None:
        """Wait for the sum that was started, if any. On NCCL only the stream waits, and the host goes on."""
        work = self._work
        swapped = self._swapped
        self._work = None
        self._swapped = None
        if work is None:
            return
        started = time.perf_counter()
        while time.perf_counter() - started < self._spin_s and not work.is_completed():
            os.sched_yield()
        with self._waiting(self._channel, phase):
            work.wait()
        self._agreement.waited_s += time.perf_counter() - started
        if swapped is not None:
            ours, theirs = swapped
            ours.add_(theirs)
