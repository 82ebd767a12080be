"""A backend that acts as NCCL does. Gloo moves its bytes, out of the host's sight."""

import os
import socket
import threading
import time
import warnings
import weakref
import zlib
from collections import deque
from functools import partial

import torch
import torch.distributed as dist
from torch._C import DispatchKey, DispatchKeySet
from torch._C._distributed_c10d import ErrorType
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_lockstep.experiments.simulated.tensor import DEVICE_TYPE, SimulatedTensor
from lightning_lockstep.job.backends import is_lost_peer
from tests.gpu.simulator.streams import Stream, block_until, fault, in_native_code, start_unlisted

NAME = "simnccl"
_OPERATORS = ("allreduce_", "broadcast_", "allgather_", "_allgather_base_", "reduce_scatter_", "alltoall_", "barrier")

communicators = []
_kept = deque(maxlen=256)  # torch holds only the C++ half of a Work
_library = torch.library.Library("c10d", "IMPL")


class Communicator(dist.ProcessGroup):
    """Set `abort_never_returns` for a driver that has hung, and `has_lost_its_link` for a network that has failed."""

    abort_never_returns = False
    has_lost_its_link = False

    def __init__(self, runtime, store, rank, size, timeout):
        super().__init__(rank, size)
        self.runtime, self.stream, self.is_aborted = runtime, Stream(), False
        self.watchdog = Watchdog()
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._carrier = dist.ProcessGroup(store, rank, size)
        self._carrier._register_backend(torch.device("cpu"), self.GLOO, self._gloo)
        self._register_backend(torch.device(DEVICE_TYPE), self.CUSTOM, self._gloo)
        self._set_default_backend(self.CUSTOM)
        if not communicators:
            _send_keep_alives()
        communicators.append(self)

    def getBackendName(self):
        return NAME

    def _get_backend(self, device):
        return self if device.type == DEVICE_TYPE else super()._get_backend(device)

    def get_error(self):
        return self.watchdog.error

    def shutdown(self):
        block_until(self.stream.mark())
        self.watchdog.wait_for_lock()

    def abort(self):
        """It frees memory, which waits for the whole device. So aborts that come one by one can block for ever."""
        self.is_aborted = not self.abort_never_returns
        for stream in (self.runtime.default_stream, *(each.stream for each in communicators)):
            block_until(stream.mark())

    def run(self, op, arguments):
        """The kernel. After an abort it leaves this rank's own terms where the sum should be."""
        done = threading.Event()
        start_unlisted(self._transfer, op, arguments, done)
        while not (self.is_aborted or done.wait(0.01)):
            pass

    def _transfer(self, op, arguments, done):
        if self.has_lost_its_link:
            self.watchdog.handle_error()
            return
        sizes = [leaf.nbytes for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        mine = torch.tensor([zlib.crc32(f"{op} {sizes}".encode())])
        everyone = [torch.empty_like(mine) for _ in range(self.size())]
        try:
            self._gloo.allgather([everyone], [mine]).wait()
            if any(theirs != mine for theirs in everyone):
                return
            with torch.inference_mode():
                self._by_gloo(op, arguments)
        except RuntimeError as error:
            if not is_lost_peer(error):
                fault()
            if not self.is_aborted:
                self.watchdog.handle_error()  # The kernel knows nothing of it, and spins on.
            return
        done.set()

    def _by_gloo(self, op, arguments):
        if op is torch.ops.c10d.alltoall_.default:  # older gloo has only the form with one tensor
            sent = torch.stack(arguments[1])
            self._carrier.alltoall_base(received := torch.empty_like(sent), sent, [], []).wait()
            torch._foreach_copy_(arguments[0], received.unbind())
            return
        arguments = [self._carrier.boxed() if _is_group(argument) else argument for argument in arguments]
        result = op.redispatch(DispatchKeySet(DispatchKey.CPU), *arguments)
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()


class Watchdog:
    """ProcessGroupNCCL's, which reads its variables when the group is made."""

    def __init__(self):
        self.error = ErrorType.SUCCESS
        self._ends_the_process = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3") in ("1", "3")
        self._sleep_s = 4 * int(os.environ.get("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", 15_000)) / 1000
        self._lock = threading.Lock()

    def handle_error(self):
        """It sleeps even if its error handling is off."""
        with self._lock:
            self.error = ErrorType.COMM_ERROR
            time.sleep(self._sleep_s)
            if self._ends_the_process:
                os._exit(128 + 6)

    def wait_for_lock(self):
        """Each new collective needs it, to join the list of pending work."""
        with in_native_code(), self._lock:
            pass


class _Work(dist.Work):
    def __init__(self, runtime, reached, results):
        super().__init__()
        self._runtime, self._reached = runtime, reached
        self._results = [weakref.ref(tensor) for tensor in results]

    def wait(self, timeout=None):
        """The current stream waits, and the host goes on."""
        self._runtime.queue.put(self._reached.wait)
        return True

    def is_completed(self):
        return self._reached.is_set()

    def get_future(self):
        self.wait()
        future = torch.futures.Future()
        future.set_result([reference() for reference in self._results])
        return future


def register(runtime):
    dist.Backend.register_backend(NAME, partial(Communicator, runtime), devices=[DEVICE_TYPE])
    dist.Backend.default_device_backend_map[DEVICE_TYPE] = NAME
    with warnings.catch_warnings(action="ignore"):  # these replace torch's kernels, which would call gloo
        for name in _OPERATORS:
            _library.impl(name, partial(_enqueue, getattr(torch.ops.c10d, name).default), "PrivateUse1")


def _enqueue(op, *arguments):
    communicator = dist.ProcessGroup.unbox(next(filter(_is_group, arguments)))
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    if communicator.is_aborted:
        raise dist.DistBackendError(f"NCCL communicator was aborted on rank {communicator.rank()}.")
    if not all(isinstance(tensor, SimulatedTensor) and tensor.is_contiguous() for tensor in tensors):
        raise ValueError("Tensors must be on the device and contiguous.")
    runtime, stream = communicator.runtime, communicator.stream
    communicator.watchdog.wait_for_lock()
    runtime.launches.append(op.overloadpacket.__name__)
    stream.wait_stream(runtime.queue)
    stream.put(
        partial(communicator.run, op, tree_map_only(torch.Tensor, lambda t: t.host.detach().view(-1), arguments))
    )
    _kept.append(work := _Work(runtime, stream.mark(), tree_leaves(arguments[0])))
    if op is torch.ops.c10d.barrier.default:
        work.wait()
        runtime.synchronize()
        return work.boxed()
    if not dict(zip((each.name for each in op._schema.arguments), arguments, strict=False)).get("async_op", True):
        work.wait()  # torch queues a blocking call on the current stream
    if runtime.launch_blocking:
        block_until(stream.mark())
    return arguments[0], work.boxed()


def _is_group(argument):
    return isinstance(argument, torch.ScriptObject) and argument._type().name() == "ProcessGroup"


def _send_keep_alives():
    """NCCL's monitor does so once a second, on a connection that opens with the first communicator."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        sender, receiver = socket.create_connection(server.getsockname()), server.accept()[0]

    def beat():
        while True:
            sender.sendall(bytes(64))
            receiver.recv(64)
            time.sleep(1)

    start_unlisted(beat)
