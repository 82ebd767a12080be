"""Every question that Lockstep asks about an accelerator.

The answers come from torch's module for the device's type and from its table of backends. So a simulated GPU that
registers with torch takes the same branches as CUDA does.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

# These move a device's tensors through the host, and a wait for one of their collectives blocks it.
_HOST_BACKENDS = ("gloo", "mpi")


def backend_for(backend: str, device: torch.device) -> str | None:
    """The part of `backend` that serves `device`. It may be spelt "nccl", "cpu:gloo,cuda:nccl" or "undefined"."""
    return dist.BackendConfig(dist.Backend(backend)).get_device_backend_map().get(device.type)


def defers_collectives(backend: str, device: torch.device) -> bool:
    """Whether a collective only joins the device's queue and returns at once, as NCCL's do."""
    return device.type != "cpu" and backend_for(backend, device) not in (None, *_HOST_BACKENDS)


def can_bind(backend: str, device: torch.device) -> bool:
    """Whether `init_process_group` takes `device_id`, with which it connects at once and not in a later collective."""
    return backend_for(backend, device) == dist.Backend.NCCL


def make_current(device: torch.device) -> None:
    if device.index is not None:
        torch.get_device_module(device).set_device(device)


def has_queue(device: torch.device) -> bool:
    """Whether its kernels run later than the host's calls. Such a device has streams, events and a generator."""
    return device.type != "cpu" and hasattr(torch.get_device_module(device), "Event")


def generator_of(device: torch.device) -> torch.Generator | None:
    """The device's own source of random numbers, if it has one."""
    if not has_queue(device):
        return None
    module = torch.get_device_module(device)
    module.init()
    return module.default_generators[module.current_device() if device.index is None else device.index]


def thread_settings(device: torch.device) -> list[Callable[[], AbstractContextManager[Any]]]:
    """What another thread must enter to queue its work where this one would."""
    if not has_queue(device):
        return []
    module = torch.get_device_module(device)
    return [partial(module.device, device), partial(module.stream, module.current_stream(device))]


def works_for(thread: int | None) -> bool:
    """Whether the calling code is `thread`'s own or a part of its backward, which an accelerator runs on another."""
    if thread is None:
        return False
    if threading.get_ident() == thread:
        return True
    return torch._C._current_graph_task_id() != -1 and awaits_backward(sys._current_frames().get(thread))


def awaits_backward(innermost: FrameType | None) -> bool:
    """Whether the thread with this frame is inside the autograd engine, and in none of its hooks."""
    return innermost is not None and innermost.f_code.co_name == "_engine_run_backward"


class HomeStream:
    """The stream that is current now, for work that hooks will later do on gradients.

    A gradient's hooks run on the stream on which its node was made. That is another one if forward uses several, or
    if a CUDA graph has kept the node.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = torch.get_device_module(device)
        self._stream = self._module.current_stream(device)

    @contextmanager
    def entered(self, gradient: torch.Tensor | None = None) -> Iterator[None]:
        """Queue the block's work here, in its place among the calling stream's. It may read and free `gradient`."""
        calling = self._module.current_stream(self._device)
        if calling == self._stream:
            yield
            return
        if gradient is not None and not gradient.is_sparse:
            gradient.record_stream(self._stream)
        self._stream.wait_stream(calling)
        with self._module.stream(self._stream):
            yield
        calling.wait_stream(self._stream)


class Marker:
    """The present end of the device's queue."""

    def __init__(self, device: torch.device, is_timed: bool = False) -> None:
        module = torch.get_device_module(device)
        self._event = module.Event(enable_timing=is_timed)
        self._event.record(module.current_stream(device))

    def wait(self) -> None:
        self._event.synchronize()

    def seconds_since(self, start: "Marker") -> float:
        """For two timed markers that have been reached."""
        return start._event.elapsed_time(self._event) / 1000

    def is_reached(self, within_s: float = 0) -> bool:
        """Unlike `wait`, this returns even if the device is stuck. Any thread may ask."""
        deadline = time.monotonic() + within_s
        while not self._event.query():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.005)
        return True


def communicator_error(device: torch.device) -> str | None:
    """What torch's watchdog has found in any group on the device, such as "COMM_ERROR" or "TIMEOUT"."""
    for group in _deferring_groups(device):
        backend: Any = group._get_backend(device)
        if hasattr(backend, "get_error") and (name := backend.get_error().name) != "SUCCESS":
            return name
    return None


def abort_communicators(device: torch.device) -> None:
    """End the collectives of every group on the device, the user's too. It can block, and any thread may call it.

    One abort waits for the whole device, and so for the other groups' collectives. Therefore all begin at once.
    """

    def abort(group: dist.ProcessGroup) -> None:
        with suppress(RuntimeError):  # the device has faulted, or the group has been destroyed meanwhile
            make_current(device)
            group.abort()

    threads = [
        threading.Thread(target=abort, args=[group], name="lockstep-abort", daemon=True)
        for group in _deferring_groups(device)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _deferring_groups(device: torch.device) -> list[dist.ProcessGroup]:
    configs = dist.distributed_c10d._world.pg_backend_config.copy()
    return [group for group, config in configs.items() if defers_collectives(config, device)]
