"""Simulated devices, `sim:0`, `sim:1` and so on, for seeing memory per device on a machine without GPUs.

They compute real values on the CPU, refuse to mix tensors of different devices, and count the bytes that each holds.
Their timing means nothing, autocast does nothing on them, and their backward runs on the caller's thread.

Importing this package changes nothing. `enable()` cannot be undone: for the rest of the process torch takes `sim` for
its accelerator in place of CUDA, backward on the enabling thread is serial, and `Module.to` swaps parameters in place.
Call it before the first backward, in a process that ends with the simulated work. Every rank must call it for itself,
which building or unpickling a `SimulatedAccelerator` does.
"""

from lightning_lockstep.experiments.simulated.accelerator import SimulatedAccelerator
from lightning_lockstep.experiments.simulated.backend import enable, live_bytes, peak_bytes, reset_peaks

__all__ = ["SimulatedAccelerator", "enable", "live_bytes", "peak_bytes", "reset_peaks"]
