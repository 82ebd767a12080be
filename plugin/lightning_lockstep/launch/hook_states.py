"""The states of torch's communication hooks, for ranks that last for one Trainer call."""

import copyreg
from typing import Any

from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState


def reduce(obj: Any) -> tuple[Any, ...] | None:
    """How to pickle PowerSGD's state, in the form of `__reduce__`. It is None for any other object.

    PowerSGD's state looks up the default process group as it is unpickled, which is before a rank has one.
    """
    if getattr(type(obj), "__setstate__", None) is not PowerSGDState.__setstate__:
        return None
    return copyreg.__newobj__, (type(obj),), object.__getstate__(obj), None, None, _set_attributes  # type: ignore[attr-defined]


def forget_ranks(state: object) -> None:
    """Drop what belongs to ranks that have ended, since the next call's ranks all start from this state."""
    if isinstance(state, PostLocalSGDState):
        state.process_group = state.subgroup = None
    elif isinstance(state, PowerSGDState):
        # The ranks' compression errors largely cancel, so rank 0's on every rank would be a large false gradient.
        # P and Q have the shapes of the last call's buckets. A new fit lays its buckets out anew, which it must do
        # during PowerSGD's first, uncompressed steps, so the count of steps starts again.
        state.process_group = None
        state.iter = 0
        for memory in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
            memory.clear()


def _set_attributes(obj: object, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
    own, slots = state
    for name, value in {**(own or {}), **slots}.items():
        setattr(obj, name, value)
