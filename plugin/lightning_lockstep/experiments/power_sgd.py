"""PowerSGD's state, in a form that can be sent to ranks that have not met yet."""

from typing import Any

from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState


class PortableState(PowerSGDState):
    """Torch's class looks up the default process group when it is unpickled. None stands for that group already."""

    def __getstate__(self) -> dict[str, Any]:
        return {slot: getattr(self, slot) for slot in PowerSGDState.__slots__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for slot, value in state.items():
            setattr(self, slot, value)
