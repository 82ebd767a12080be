"""Choosing a torch.distributed backend, and breaking its waits."""

import re
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_lockstep import devices
from lightning_lockstep.errors import ConfigurationError, LockstepError
from lightning_lockstep.job import neighbours

_LOST_PEER = re.compile(
    r"Connection (closed|reset)|Broken pipe|Socket (unexpectedly )?closed|gloo.*(Read error|writev)"
    r"|Failed to recv|NCCL.*(abort|remote process)|ncclRemoteError",
    re.IGNORECASE | re.DOTALL,
)
_GLOO_ABORTED = "Application timeout caused pair closure"
_UNUSED_TAG = 0x7FFF_F5E0  # nothing is ever sent with it


def choose_backend(backend: str | None, device: torch.device) -> str:
    if not dist.is_available():
        raise ConfigurationError("This torch was built without torch.distributed. Install a build that has it.")
    backend = (backend or dist.Backend.default_device_backend_map.get(device.type, "gloo")).lower()
    available = [
        n for n in dist.Backend.backend_list if n not in ("undefined", "fake") and dist.is_backend_available(n)
    ]
    for name in (part.rpartition(":")[2] for part in backend.split(",")):
        if name not in available:
            why = "is not in this build of torch"
            if name == "tcp":
                why = "was removed from torch (gloo runs over TCP, and init_method='tcp://host:port' still works)"
            raise ConfigurationError(f"The backend {name!r} {why}. Available backends: {', '.join(available)}.")
    if "nccl" in backend and devices.backend_for(backend, device) is None:
        raise ConfigurationError(f"The backend {backend!r} needs CUDA devices, but the device is {device}. Use 'gloo'.")
    return backend


def is_lost_peer(error: BaseException) -> bool:
    """Whether `error` only says that another rank hung up, or that `abort` was called. Neither is a first cause."""
    if not isinstance(error, RuntimeError) or isinstance(error, LockstepError):
        return False
    text = str(error)
    from_backend = isinstance(error, dist.DistError) or "gloo" in text.lower() or "NCCL" in text
    return _GLOO_ABORTED in text or (from_backend and bool(_LOST_PEER.search(text)))


def abort(group: dist.ProcessGroup, peers: Collection[int | None] = ()) -> None:
    """Make the group's collectives on the host raise on this rank, now and later. Any thread may call it.

    If this rank is not connected to all others, `peers` must be those that it is connected to.
    """
    with suppress(RuntimeError, ValueError):  # it has no CPU backend, or the user has destroyed it
        if group._get_backend(torch.device("cpu")).name() == "gloo":
            # Gloo has no abort, but when a receive times out, it closes all of the group's connections on that
            # interface and fails what waits on them. The tag chooses the interface.
            for tag in range(_UNUSED_TAG, _UNUSED_TAG + neighbours.interface_count()):
                for source in peers or [None]:  # A receive from any source would first connect to every rank.
                    with suppress(RuntimeError):
                        _receive(group, source, tag).wait(timedelta(milliseconds=1))


def _receive(group: dist.ProcessGroup, source: int | None, tag: int) -> dist.Work:
    room = [torch.empty(1, device="cpu")]
    return group.recv_anysource(room, tag) if source is None else group.recv(room, source, tag)
