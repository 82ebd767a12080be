"""A simulated GPU with a simulated NCCL. It registers with torch, and touches nothing of Lockstep's.

Kernels run later than the host's call, on a thread for each stream. A collective returns at once, and spins if a peer
has died or made another call. An abort releases it with half a sum, and blocks until the device is idle.

Backward runs on a thread of the device, and torch's NCCL watchdog acts on a peer's death as its variables tell it to.

It has no autocast and no real kernels, a graph's capture only checks its streams, and its speed means nothing.
"""

from lightning_lockstep.experiments import simulated
from lightning_lockstep.experiments.simulated.tensor import SimulatedTensor
from tests.gpu.simulator import autograd, batch_norm, nccl
from tests.gpu.simulator.runtime import GpuRuntime


def install(device_count):
    """Make `sim:0` and so on exist, with "simnccl" as their default backend. It cannot be undone in this process."""
    runtime = GpuRuntime(device_count, batch_norm.KERNELS)
    simulated.enable(device_count, runtime)
    autograd.install(runtime)
    nccl.register(runtime)
    SimulatedTensor.record_stream = lambda tensor, stream: None  # A queued kernel keeps its tensors alive.
    return runtime
