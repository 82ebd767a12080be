"""Registering the simulated devices with torch."""

import functools
import gc

import torch
from torch.utils import backend_registration

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.experiments.simulated.ledger import LEDGER
from lightning_lockstep.experiments.simulated.tensor import DEVICE_TYPE, Devices, Runtime, SimulatedTensor

_MOST_DEVICES = 127  # torch keeps a device's index in one signed byte


def enable(device_count: int, runtime: Runtime | None = None) -> None:
    """Make `sim:0` to `sim:<device_count - 1>` exist. A later call can change the count, but not the runtime."""
    if isinstance(device_count, bool) or not isinstance(device_count, int) or not 1 <= device_count <= _MOST_DEVICES:
        raise ConfigurationError(f"Cannot simulate {device_count!r} devices. Give a number from 1 to {_MOST_DEVICES}.")
    Devices.count = device_count
    Devices.runtime = runtime or Devices.runtime
    _register()
    # The device guard in C++ reports one device, so the autograd engine has no queue for the others.
    torch.autograd.set_multithreading_enabled(False)


def reset_peaks() -> None:
    """Start every device's peak again from what it holds now."""
    gc.collect()  # an earlier run's tensors may be waiting in reference cycles
    LEDGER.reset_peaks()


def peak_bytes() -> list[int]:
    """The most that each device has held in this process since `reset_peaks()`. A rank reads its own entry."""
    return [LEDGER.peak[index] for index in range(Devices.count)]


def live_bytes() -> list[int]:
    """What each device holds in this process now."""
    return [LEDGER.live[index] for index in range(Devices.count)]


@functools.cache  # also keeps the libraries alive, whose kernels go when they do
def _register() -> tuple[torch.library.Library, ...]:
    backend_registration._setup_privateuseone_for_python_backend(DEVICE_TYPE, Devices.runtime)
    torch.__future__.set_swap_module_params_on_conversion(True)  # `Module.to` then keeps tied parameters tied

    everything = torch.library.Library("_", "IMPL")
    everything.fallback(Devices.runtime.dispatch, "PrivateUse1")  # factories, which have no tensor to dispatch on
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

    aten = torch.library.Library("aten", "IMPL")
    aten.impl("_copy_from", _copy_from, "PrivateUse1")
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        aten.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        aten.impl("_thnn_fused_gru_cell", _gru_cell, key)
    return everything, aten


def _copy_from(source: torch.Tensor, target: SimulatedTensor, non_blocking: bool = False) -> torch.Tensor:
    """`torch.tensor(..., device=...)` calls this, and bypasses `__torch_dispatch__`."""
    Devices.runtime.synchronize()
    target.host.copy_(source)
    return target


# On any accelerator torch's recurrent layers call fused cells, which the CPU lacks.
def _lstm_cell(
    from_input: torch.Tensor,
    from_hidden: torch.Tensor,
    cell: torch.Tensor,
    input_bias: torch.Tensor | None = None,
    hidden_bias: torch.Tensor | None = None,
) -> tuple[torch.Tensor, ...]:
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    from_input: torch.Tensor,
    from_hidden: torch.Tensor,
    hidden: torch.Tensor,
    input_bias: torch.Tensor | None = None,
    hidden_bias: torch.Tensor | None = None,
) -> tuple[torch.Tensor, ...]:
    input_reset, input_keep, input_new = _biased(from_input, input_bias).chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = _biased(from_hidden, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_keep + hidden_keep).sigmoid() * (hidden - new), new


def _biased(gates: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return gates if bias is None else gates + bias
