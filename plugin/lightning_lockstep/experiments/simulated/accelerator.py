"""The simulated devices as a Lightning accelerator."""

from typing import Any

import torch
from lightning.pytorch.accelerators import Accelerator
from typing_extensions import override

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.experiments.simulated.backend import enable, live_bytes, peak_bytes
from lightning_lockstep.experiments.simulated.tensor import DEVICE_TYPE, Devices


class SimulatedAccelerator(Accelerator):
    """`Trainer(accelerator=SimulatedAccelerator(), devices=4, strategy=...)`. Enables as many devices as it needs.

    Name the strategy. For one device that is `SingleDeviceStrategy("sim:0")`, since Lightning's `"auto"` puts an
    accelerator that it does not know on the CPU.
    """

    def __init__(self) -> None:
        enable(max(Devices.count, 1))

    def __reduce__(self) -> tuple:
        return _restore, (Devices.count,)

    @override
    def setup_device(self, device: torch.device) -> None:
        if device.type != DEVICE_TYPE:
            raise ConfigurationError(
                f"The strategy chose the device {device}, which is not simulated. "
                f"For one simulated device, pass strategy=SingleDeviceStrategy('{DEVICE_TYPE}:0')."
            )
        Devices.current = device.index or 0
        enable(max(Devices.count, Devices.current + 1))

    @override
    def get_device_stats(self, device: Any) -> dict[str, Any]:
        index = torch.device(device).index or 0
        return {"simulated_live_bytes": live_bytes()[index], "simulated_peak_bytes": peak_bytes()[index]}

    @override
    def teardown(self) -> None:
        Devices.current = 0

    @staticmethod
    @override
    def parse_devices(devices: Any) -> list[int]:
        if str(devices).isdecimal() and int(devices) > 0:
            return list(range(int(devices)))
        listed = isinstance(devices, list | tuple) and all(isinstance(index, int) and index >= 0 for index in devices)
        if listed and devices and len(set(devices)) == len(devices):
            return list(devices)
        raise ConfigurationError(
            f"devices={devices!r} names no simulated devices. Give their number, or a list of distinct indices."
        )

    @staticmethod
    @override
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        indices = SimulatedAccelerator.parse_devices(devices)
        enable(max(Devices.count, max(indices) + 1))
        return [torch.device(DEVICE_TYPE, index) for index in indices]

    @staticmethod
    @override
    def auto_device_count() -> int:
        return Devices.count

    @staticmethod
    @override
    def is_available() -> bool:
        return True

    @staticmethod
    @override
    def name() -> str:
        return "simulated"


def _restore(device_count: int) -> SimulatedAccelerator:
    enable(max(Devices.count, device_count))
    return SimulatedAccelerator()
