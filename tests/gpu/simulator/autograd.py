"""Backward as on CUDA: it runs on the engine's thread for the device, and each leaf accumulates on its node's stream.

Torch gives a device that is written in Python one such thread, that of `sim:0`. So a graph of one node on `sim:0` takes
each backward there, with all of the caller's thread-local state, while the caller waits in native code.
"""

import threading
from functools import partial, partialmethod

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import _engine_run_backward, get_gradient_edge
from torch.utils._pytree import tree_leaves

from lightning_lockstep.experiments.simulated.tensor import DEVICE_TYPE, SimulatedTensor

# These functions stand for torch's native code, so whoever reads a stack must not take them for the user's.
__name__ = "torch.autograd"


class _Thread(threading.local):
    is_the_engines = False
    looks_up_a_node = False
    error = None


_thread = _Thread()


def install(runtime):
    torch.autograd._engine_run_backward = partial(_run_backward, runtime)
    for name in ("register_hook", "register_post_accumulate_grad_hook"):
        setattr(SimulatedTensor, name, partialmethod(_register, getattr(torch.Tensor, name)))
    BackwardCFunction.apply = partialmethod(_apply, BackwardCFunction.apply)


def _register(tensor, register, hook):
    return register(tensor, partial(_holding_errors, hook))


def _apply(context, apply, *gradients):
    results = _holding_errors(apply, context, *gradients)
    return results if _thread.error is None else (None,) * len(context.needs_input_grad)


def _holding_errors(function, *arguments):
    """An error that left a node would abort the process, in torch's guard for a device that is written in Python.

    So it is held until backward ends, and no further hook or custom function runs.
    """
    if not _thread.is_the_engines:
        return function(*arguments)
    if _thread.error is None:
        try:
            return function(*arguments)
        except BaseException as error:
            _thread.error = error
    return None


def note_leaves(runtime, tensors):
    """Call this in each operator. A leaf's node belongs to the stream on which it was made, for as long as it lives."""
    if _thread.looks_up_a_node or not torch.is_grad_enabled():
        return
    for tensor in tensors:
        if tensor.requires_grad and tensor.is_leaf and isinstance(tensor, SimulatedTensor):
            _node_of(tensor).metadata.setdefault("stream", runtime.queue)


def _node_of(leaf):
    """Inside an operator, autograd is switched off."""
    _thread.looks_up_a_node = True
    try:
        excluded = DispatchKeySet(DispatchKey.AutocastPrivateUse1)
        with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded):
            return get_gradient_edge(leaf).node
    finally:
        _thread.looks_up_a_node = False


class _Carrier(torch.autograd.Function):
    @staticmethod
    def forward(context, leaf, work):
        context.work = work
        return torch.empty(0, device=f"{DEVICE_TYPE}:0")

    @staticmethod
    def backward(context, _):
        context.work()
        return None, None


def _run_backward(runtime, roots, *arguments, **options):
    if not any(isinstance(root, SimulatedTensor) for root in tree_leaves(roots)):
        return _engine_run_backward(roots, *arguments, **options)
    backward = partial(_on_streams, runtime, runtime.queue, roots, *arguments, **options)
    if _thread.is_the_engines:
        return backward()
    results, errors = [], []

    def work():
        _thread.is_the_engines = True
        try:
            with torch.autograd.set_multithreading_enabled(False):
                results.append(backward())
        except BaseException as error:
            errors.append(error)

    with torch._C.DisableTorchFunction(), torch.enable_grad():
        carrier = _Carrier.apply(torch.empty(0, device="cpu", requires_grad=True), work)
    with torch.autograd.set_multithreading_enabled(True):
        _engine_run_backward(
            (carrier,), (carrier.detach(),), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
    if errors:
        raise errors.pop()
    return results.pop()


def _on_streams(runtime, callers, roots, *arguments, **options):
    """All nodes but the leaves' run on the caller's stream, which at the end waits for the others."""
    elsewhere = {node: own for node in _nodes(roots) if (own := node.metadata.get("stream", callers)) is not callers}
    if callers.is_capturing and runtime.default_stream in elsewhere.values():
        raise RuntimeError("CUDA error: operation would make the legacy stream depend on a capturing blocking stream")

    def enter(stream, _):
        stream.wait_stream(callers)
        runtime.set_stream(stream)

    handles = [node.register_prehook(partial(enter, stream)) for node, stream in elsewhere.items()]
    handles += [node.register_hook(lambda *_: runtime.set_stream(callers)) for node in elsewhere]
    try:
        with runtime.stream(callers):
            gradients = _engine_run_backward(roots, *arguments, **options)
        if _thread.error is not None:
            raise _thread.error
        return gradients
    finally:
        _thread.error = None
        for handle in handles:
            handle.remove()
        for stream in set(elsewhere.values()):
            callers.wait_stream(stream)


def _nodes(roots):
    found, waiting = set(), [getattr(root, "grad_fn", None) for root in roots]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [following for following, _ in node.next_functions]
    return found
