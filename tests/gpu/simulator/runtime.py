"""`torch.sim` for the simulated GPU: which operators are queued, and which make the host wait."""

import contextlib
import sys
import threading
import time
import traceback
from functools import partial
from typing import NamedTuple

import torch
from torch._C import DispatchKey, DispatchKeySet

from lightning_lockstep.experiments import simulated
from lightning_lockstep.experiments.simulated.tensor import DEVICE_TYPE, Runtime, SimulatedTensor, run
from tests.gpu.simulator import autograd
from tests.gpu.simulator.streams import Stream, block_until

aten = torch.ops.aten

_NO_KERNEL = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten._unsafe_view, aten.is_same_size, aten.is_pinned, aten._has_compatible_shallow_copy_type),
}
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_OWN_MODULES = ("torch.", "tests.gpu.simulator", "lightning_lockstep.experiments.simulated", "contextlib")
_shapes = {}


class HostWait(NamedTuple):
    """The host has waited, at `place`, until the first `launches` kernels had run."""

    launches: int
    place: str


class GpuRuntime(Runtime):
    """`launches` has the name of every kernel so far, and `waits` every `HostWait`. `queue` is the current stream.

    With `launch_blocking`, as with CUDA_LAUNCH_BLOCKING=1, nothing stays queued. Set it to count bytes, since a queued
    kernel holds on to tensors whose memory CUDA would have reused.
    """

    Stream = Stream

    def __init__(self, device_count, kernels):
        self.default_stream = Stream()
        self.launches, self.waits = [], []
        self.launch_blocking = False
        self.Event = partial(_Event, self)
        self._kernels = kernels
        self.default_generators = [torch.Generator() for _ in range(device_count)]
        self._drawing = threading.Lock()
        self._thread = threading.local()
        self._has_started = False

    @property
    def queue(self):
        return getattr(self._thread, "stream", self.default_stream)

    def dispatch(self, op, /, *args, **kwargs):
        self.init()
        if op.namespace == "c10d":
            return _past_python(op, args, kwargs)
        if op.overloadpacket not in _NO_KERNEL and op.has_kernel_for_dispatch_key(
            DispatchKey.CompositeImplicitAutograd
        ):
            return op.decompose(*args, **kwargs)  # under inference mode these arrive whole
        if op is aten.native_dropout.default:
            mask = torch.empty_like(args[0]).bernoulli_(1 - args[1])
            return args[0] * mask / (1 - args[1]), mask.bool()
        tensors = _tensors((args, kwargs))
        autograd.note_leaves(self, tensors)
        on_host = {id(tensor) for tensor in tensors if not isinstance(tensor, SimulatedTensor)}
        device = kwargs.get("device") or tensors[0].device
        generator = self.default_generators[self.current_device() if device.index is None else device.index]
        return run(op, args, kwargs, partial(self._launch, generator, on_host, _must_wait(op, tensors, args, kwargs)))

    def current_stream(self, device=None):
        return self.queue

    def device(self, device):
        return contextlib.nullcontext()

    def set_stream(self, stream):
        self._thread.stream = stream

    @contextlib.contextmanager
    def stream(self, stream):
        before = self.queue
        self.set_stream(stream)
        try:
            yield
        finally:
            self.set_stream(before)

    def make_graphed_callables(self, module, sample_args):
        """It captures a forward and a backward as CUDA's does, and then leaves the module to run as always."""
        (capturing := Stream()).wait_stream(self.queue)
        capturing.is_capturing = True
        with self.stream(capturing):
            output = module(*sample_args)
            torch.autograd.grad(output, list(module.parameters()), torch.ones_like(output))
        capturing.is_capturing = False
        self.queue.wait_stream(capturing)
        module.captured_output = output  # Its graph keeps the parameters' nodes, and they keep the capture's stream.
        return module

    def init(self):
        self._has_started = True

    def reset_peak_memory_stats(self, device):
        """Unlike most of `torch.cuda`, this does not start CUDA, whose allocator then knows no device."""
        if not self._has_started:
            raise RuntimeError("Invalid device argument")
        simulated.reset_peaks()

    def memory_stats(self, device):
        return {"requested_bytes.all.peak": simulated.peak_bytes()[device.index]}

    def synchronize(self, device=None):
        event = self.Event()
        event.record()
        event.synchronize()

    def keep_busy(self, seconds):
        self.queue.put(partial(time.sleep, seconds))

    def manual_seed_all(self, seed):
        for generator in self.default_generators:
            generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.default_generators[self.current_device()].get_state()

    def set_rng_state(self, state, device=None):
        self.default_generators[self.current_device()].set_state(state)

    def _launch(self, generator, on_host, must_wait, op, *args, **kwargs):
        """The arguments hold the CPU tensors behind the device's. `on_host` has the ids of those that are not."""
        if op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket in _NO_KERNEL:
            return op(*args, **kwargs)
        self.launches.append(op.overloadpacket.__name__)
        kernel = self._kernels.get(op, op)
        if op.overloadpacket in (aten.mm, aten.addmm) and torch.backends.cuda.matmul.fp32_precision == "tf32":
            kernel = partial(_in_tf32, op)
        if torch.Tag.nondeterministic_seeded in op.tags:
            kernel = self._drawn_now(generator, op, args, kwargs)
        if must_wait:
            self.synchronize()
        elif self.launch_blocking:
            block_until(self.queue.mark())
        if must_wait or self.launch_blocking:
            return kernel(*args, **kwargs)

        def keep(tensor):  # the host may go on to change its own values, or a tensor's shape
            is_target = op._schema.is_mutable and tensor is args[0]
            return tensor.clone() if id(tensor) in on_host and not is_target else tensor.detach()

        if isinstance(out := kwargs.get("out"), torch.Tensor) and not out.numel():  # the kernel would resize it
            out.resize_(_unwritten_results(op, args, kwargs).shape)
        kept_args, kept_kwargs = _map(keep, (args, kwargs))
        if op._schema.is_mutable and all(result.alias_info for result in op._schema.returns):
            self.queue.put(partial(kernel, *kept_args, **kept_kwargs))
            return kwargs.get("out", args[0]) if op._schema.returns else None
        results = _unwritten_results(self._kernels.get(op, op), args, kwargs)

        def fill(targets):
            for target, values in zip(targets, _listed(kernel(*kept_args, **kept_kwargs)), strict=True):
                if target is not None and values is not None and values.numel():  # the CPU leaves some results empty
                    target.copy_(values)

        self.queue.put(partial(fill, _map(torch.detach, _listed(results))))
        return results

    def _drawn_now(self, generator, op, args, kwargs):
        """As on CUDA, a kernel's random numbers are settled when it is launched. They must not depend on values."""
        with self._drawing, torch.random.fork_rng(devices=[], device_type=DEVICE_TYPE):
            torch.default_generator.set_state(generator.get_state())
            drawn = op(*_map(torch.empty_like, args), **kwargs)
            generator.set_state(torch.default_generator.get_state())
        return lambda *args, **kwargs: args[0].copy_(drawn) if op._schema.is_mutable else drawn


class _Event:
    def __init__(self, runtime, enable_timing=False):
        self._runtime = runtime

    def record(self, stream=None):
        stream = stream or self._runtime.queue
        stream.put(lambda: setattr(self, "_time_s", time.perf_counter()))
        self._launches, self._reached = len(self._runtime.launches), stream.mark()

    def elapsed_time(self, end):
        return (end._time_s - self._time_s) * 1000

    def query(self):
        return self._reached.is_set()

    def synchronize(self):
        frames = traceback.walk_stack(sys._getframe())
        frame, line = next(entry for entry in frames if not entry[0].f_globals["__name__"].startswith(_OWN_MODULES))
        self._runtime.waits.append(HostWait(self._launches, f"{frame.f_globals['__name__']}:{line}"))
        block_until(self._reached)


def _in_tf32(op, *args, **kwargs):
    """The two factors of a product in float32 keep 10 bits of their mantissas."""
    factors = [(x.view(torch.int32) >> 13 << 13).view(x.dtype) if x.dtype is torch.float32 else x for x in args[-2:]]
    return op(*args[:-2], *factors, **kwargs)


def _must_wait(op, tensors, args, kwargs):
    if op.overloadpacket is aten.index:
        return any(tensor.dtype is torch.bool for tensor in tensors[1:])
    if op.overloadpacket in (aten._to_copy, aten.copy_):
        places = {tensor.device.type for tensor in tensors} | {(kwargs.get("device") or tensors[0].device).type}
        return len(places) > 1 and not (kwargs.get("non_blocking") or args[2:] == (True,))
    return not _NEEDS_VALUES.isdisjoint(op.tags)


def _unwritten_results(kernel, args, kwargs):
    """Tensors of the results' shapes. They hold NaN, so that reading one too early shows."""

    def like(tensor, device):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    def unwritten(tensor):
        result = like(tensor, "cpu")
        with contextlib.suppress(RuntimeError):  # integers
            result.fill_(torch.nan)
        return result

    key = kernel, repr(_map(lambda tensor: (tensor.shape, tensor.stride(), tensor.dtype), (args, kwargs)))
    if key not in _shapes:
        args, kwargs = _map(partial(like, device="meta"), (args, kwargs))
        _shapes[key] = kernel(*args, **({**kwargs, "device": torch.device("meta")} if kwargs.get("device") else kwargs))
    return _map(unwritten, _shapes[key])


def _map(function, value):
    """Torch's pytree would take most of the simulator's time."""
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_map(function, item) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def _listed(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


def _tensors(value):
    found = []
    _map(found.append, value)
    return found


def _past_python(op, args, kwargs):
    """A CUDA tensor is no subclass, so its collectives go on through the dispatcher's remaining keys."""
    keys = DispatchKeySet(DispatchKey.PrivateUse1)
    if op.has_kernel_for_dispatch_key(DispatchKey.BackendSelect):
        keys = keys.add(DispatchKey.BackendSelect)
    return op.redispatch(keys, *args, **kwargs)
