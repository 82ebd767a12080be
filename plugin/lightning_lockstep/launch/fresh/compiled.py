"""Sending what `torch.compile` has wrapped. A rank gets the original and the settings, and compiles for itself.

Torch's own pickling fails for a compiled function, and drops `fullgraph`, `dynamic` and all of `module.compile()`.
"""

import importlib
import inspect
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

_CONFIGS = ("torch._dynamo.config", "torch._functorch.config", "torch._inductor.config")
_EVAL_FRAME = "torch._dynamo.eval_frame"


def reduce(obj: Any) -> tuple[Any, ...] | None:
    """How to pickle `obj`, in the form of `__reduce__`. It is None unless `obj` is one of Dynamo's objects."""
    dynamo = sys.modules.get(_EVAL_FRAME)
    kind = type(obj)
    if dynamo is None:
        return None
    if kind is types.FunctionType and obj.__code__.co_filename == dynamo.__file__:
        context = inspect.getclosurevars(obj).nonlocals.get("self")
        if context is not None and hasattr(obj, "_torchdynamo_orig_callable"):
            return context, (_unwrapped(obj._torchdynamo_orig_callable),)
    elif kind is dynamo.OptimizeContext:
        return _context, (_backend(obj.callback), obj.fullgraph, obj._dynamic)
    elif kind is dynamo.OptimizedModule:
        hooks = {name: value for name, value in vars(obj).items() if "_hook" in name}
        return kind, (obj._orig_mod, obj.dynamo_ctx), hooks, None, None, _set_attributes
    return None


def with_compiled_call(module: torch.nn.Module, reduced: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
    """Add what `module.compile()` has made to `reduced`, which says how to pickle the module.

    Both `reduced` and the result are in the form of `__reduce__`, or None for the module's usual way.
    """
    call = vars(module).get("_compiled_call_impl")
    if call is None:
        return reduced
    parts = (*(reduced or module.__reduce_ex__(pickle.HIGHEST_PROTOCOL)), None)  # the third, the state, is optional
    return *parts[:2], (parts[2], call), None, None, _set_state_and_call


def changed_settings() -> dict[str, dict[str, Any]]:
    """What the caller has set in `torch._dynamo.config` and its like."""
    changed = {name: sys.modules[name]._get_dict(skip_default=True) for name in _CONFIGS if name in sys.modules}
    return {name: settings for name, settings in changed.items() if settings}


def restore_settings(changed: dict[str, dict[str, Any]]) -> None:
    for name, settings in changed.items():
        importlib.import_module(name).load_config(settings)


def _unwrapped(function: Any) -> Any:
    """Dynamo puts a frame of its own around some functions, and will do so again."""
    is_dynamos = getattr(function, "__globals__", {}).get("__name__") == "torch._dynamo.external_utils"
    return getattr(function, "__wrapped__", function) if is_dynamos else function


def _backend(callback: Any) -> Any:
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return callback


def _context(backend: Callable[..., Any], fullgraph: bool, dynamic: bool | None) -> Any:
    return torch._dynamo.optimize(backend, nopython=fullgraph, dynamic=dynamic)


def _set_state_and_call(module: torch.nn.Module, state_and_call: tuple[Any, Any]) -> None:
    state, call = state_and_call
    if state is not None:
        module.__setstate__(state)
    module._compiled_call_impl = call


def _set_attributes(obj: object, attributes: dict[str, Any]) -> None:
    vars(obj).update(attributes)
