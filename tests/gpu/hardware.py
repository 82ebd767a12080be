"""What the tests of this folder run on: the machine's CUDA devices, or the simulator."""

import math
import os
import time
from dataclasses import dataclass
from typing import ClassVar

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy

from lightning_lockstep.experiments import simulated
from lightning_lockstep.fabric import LockstepStrategy as FabricStrategy
from tests import toys
from tests.gpu import simulator
from tests.ranks import run_ranks, try_ranks

# The ranks are forked from a server, where an import that asked the driver about CUDA would spoil it for them.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

_CYCLES_A_SECOND = 1.5e9


class _Accelerator(simulated.SimulatedAccelerator):
    """It takes the simulator along into a process in which it is unpickled."""

    def __reduce__(self):
        return _with_simulator, (self.auto_device_count(),)

    def setup_device(self, device):
        if device.type != "cpu":  # where Lightning puts one process, if it does not know the accelerator
            super().setup_device(device)


def _with_simulator(device_count):
    if not hasattr(torch, "sim"):
        simulator.install(device_count)
    return _Accelerator()


@dataclass(frozen=True)
class Hardware:
    """`size` ranks on `cards` devices. All but `run` and `attempt` is for use on the ranks.

    No job runs past `deadline`, a time of `time.monotonic`.
    """

    deadline: ClassVar[float] = math.inf

    device_type: str
    size: int
    cards: int

    @classmethod
    def cuda(cls):
        return cls("cuda", max(2, torch.cuda.device_count()), torch.cuda.device_count())

    @classmethod
    def simulated(cls, size=2):
        return cls("sim", size, size)

    @property
    def is_simulated(self):
        return self.device_type == "sim"

    @property
    def backend(self):
        return simulator.nccl.NAME if self.is_simulated else "nccl"

    @property
    def devices(self):
        return [torch.device(self.device_type, rank % self.cards) for rank in range(self.size)]

    @property
    def device(self):
        return self.devices[toys.rank()]

    @property
    def module(self):
        """`torch.cuda`, or the simulator in its place."""
        return torch.get_device_module(self.device)

    def run(self, work, timeout_s=120, **options):
        return run_ranks(lambda: self._on_rank(work), self.size, timeout_s=self._allowed_s(timeout_s), **options)

    def attempt(self, work, timeout_s=120, **options):
        return try_ranks(lambda: self._on_rank(work), self.size, timeout_s=self._allowed_s(timeout_s), **options)

    def trainer(self, strategy=None, **options):
        """`strategy` is a dict of LockstepStrategy's options."""
        return toys.trainer({"parallel_devices": self.devices, **(strategy or {})}, **self.place(), **options)

    def ddp_trainer(self, strategy, **options):
        strategy = _Ddp(parallel_devices=self.devices, gradient_as_bucket_view=True, **strategy)
        return toys.trainer(strategy, **self.place(), **options)

    def fabric(self):
        fabric = L.Fabric(strategy=FabricStrategy(parallel_devices=self.devices), **self.place())
        fabric.launch()
        return fabric

    def lone_trainer(self, **options):
        """One process, which for the simulator is on the CPU, so that the oracle owes nothing to the simulation."""
        lone = toys.trainer("auto", accelerator="cpu" if self.is_simulated else "cuda", **options)
        if not self.is_simulated:
            lone.strategy.root_device = self.device
        return lone

    def keep_busy(self, seconds):
        """Put work in the device's queue, and return at once."""
        if self.is_simulated:
            torch.sim.keep_busy(seconds)
        else:
            torch.cuda._sleep(int(seconds * _CYCLES_A_SECOND))

    def synchronize(self):
        self.module.synchronize(self.device)

    def reset_peak(self):
        if self.is_simulated:
            torch.sim.launch_blocking = True
        self.module.init()
        self.module.reset_peak_memory_stats(self.device)

    def peak_bytes(self):
        return self.module.memory_stats(self.device)["requested_bytes.all.peak"]  # whatever blocks the cache had

    def place(self):
        # Lightning checks `devices` against the cards that exist, and then uses `parallel_devices`.
        return {"accelerator": _Accelerator() if self.is_simulated else "cuda", "devices": 1}

    def prepare_process(self):
        if self.is_simulated:
            simulator.install(self.cards)
        elif self.cards < self.size:  # NCCL lets two ranks share a card if it takes them for two machines
            os.environ.update(NCCL_HOSTID=f"process{os.getpid()}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")

    def _allowed_s(self, timeout_s):
        left_s = self.deadline - time.monotonic()
        assert left_s > 0, "This part has used up its time. Choose its remaining tests with -k."
        return min(timeout_s, left_s)

    def _on_rank(self, work):
        self.prepare_process()
        return work()


class _Ddp(DDPStrategy):
    """Lightning's own, which on any accelerator would ask CUDA for a stream."""

    def determine_ddp_device_ids(self):
        return super().determine_ddp_device_ids() if self.root_device.type == "cuda" else None
