"""Process-wide settings that change what a rank computes, and that a script would have set again by itself."""

import importlib
import inspect
import multiprocessing
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn, Self

import cloudpickle
import numpy as np
import torch

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.launch.fresh import compiled

# Attributes under `torch`. Their order matters, since setting a coarse precision switch overwrites the finer ones.
_FLAGS = (
    "backends.cudnn.enabled",
    "backends.cudnn.benchmark",
    "backends.cudnn.deterministic",
    "backends.cudnn.allow_tf32",
    "backends.mkldnn.enabled",
    "backends.mkldnn.deterministic",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_fp16_accumulation",
    "backends.fp32_precision",
    "backends.cuda.matmul.fp32_precision",
    "backends.cudnn.fp32_precision",
    "backends.cudnn.conv.fp32_precision",
    "backends.cudnn.rnn.fp32_precision",
    "backends.mkldnn.matmul.fp32_precision",
    "backends.mkldnn.conv.fp32_precision",
    "backends.mkldnn.rnn.fp32_precision",
    "utils.deterministic.fill_uninitialized_memory",
)
# Getters under `torch`, with their setters.
_SETTERS = {
    "get_float32_matmul_precision": "set_float32_matmul_precision",
    "get_default_dtype": "set_default_dtype",
    "get_default_device": "set_default_device",
    "is_grad_enabled": "set_grad_enabled",
    "is_anomaly_enabled": "set_anomaly_enabled",
    "is_warn_always_enabled": "set_warn_always",
    "multiprocessing.get_sharing_strategy": "multiprocessing.set_sharing_strategy",
    "backends.mha.get_fastpath_enabled": "backends.mha.set_fastpath_enabled",
    "backends.cuda.flash_sdp_enabled": "backends.cuda.enable_flash_sdp",
    "backends.cuda.mem_efficient_sdp_enabled": "backends.cuda.enable_mem_efficient_sdp",
    "backends.cuda.math_sdp_enabled": "backends.cuda.enable_math_sdp",
    "backends.cuda.cudnn_sdp_enabled": "backends.cuda.enable_cudnn_sdp",
}


@dataclass
class ProcessState:
    torch_settings: dict[str, Any]
    compiler_settings: dict[str, dict[str, Any]]
    deterministic: tuple[bool, bool]
    flushes_denormals: bool
    generators: tuple[Any, ...]
    recursion_limit: int
    worker_start_method: str | None
    resolvers: dict[str, Callable[..., Any]]
    resolver_modules: list[str]
    hydra_config: Any

    @classmethod
    def capture(cls) -> Self:
        resolvers = _resolvers()
        return cls(
            torch_settings={name: _read(name) for name in (*_SETTERS, *_FLAGS)},
            compiler_settings=compiled.changed_settings(),
            deterministic=_determinism(),
            flushes_denormals=sys.float_info.min / 2 == 0,
            generators=(
                random.getstate(),
                np.random.get_state(),
                torch.initial_seed(),
                torch.get_rng_state(),
                torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
            ),
            recursion_limit=sys.getrecursionlimit(),
            worker_start_method=multiprocessing.get_start_method(allow_none=True),
            resolvers={name: _picklable_resolver(name, resolver) for name, resolver in resolvers.items()},
            resolver_modules=[module for resolver in resolvers.values() if (module := _defining_module(resolver))],
            hydra_config=_hydra_config(),
        )

    def restore(self) -> None:
        self._restore_configs()
        sys.setrecursionlimit(self.recursion_limit)
        multiprocessing.set_start_method(self.worker_start_method, force=True)
        # Only what differs is set: torch raises once its old and new precision switches have been mixed.
        for name, value in self.torch_settings.items():
            if value not in (None, _read(name)):
                _write(name, value)
        compiled.restore_settings(self.compiler_settings)
        if self.deterministic != _determinism():
            torch.use_deterministic_algorithms(self.deterministic[0], warn_only=self.deterministic[1])
        if self.flushes_denormals:
            torch.set_flush_denormal(True)
        python, numpy, seed, cpu, cuda = self.generators
        random.setstate(python)
        np.random.set_state(numpy)
        torch.manual_seed(seed)  # for devices that the caller has seeded and not yet used
        torch.set_rng_state(cpu)
        if cuda:
            torch.cuda.init()  # or the seed above, which is applied lazily and last, would win
            torch.cuda.set_rng_state_all(cuda[: torch.cuda.device_count()])

    def _restore_configs(self) -> None:
        # A module that registers a resolver when imported would raise if it found ours there first.
        for module in self.resolver_modules:
            importlib.import_module(module)
        if self.resolvers:
            from omegaconf.basecontainer import BaseContainer

            BaseContainer._resolvers.update(self.resolvers)
        if self.hydra_config is not None:
            from hydra.core.hydra_config import HydraConfig

            HydraConfig.instance().cfg = self.hydra_config


def _read(name: str) -> Any:
    """Read a setting. It is None if this torch lacks it, or refuses to give it because finer settings disagree."""
    try:
        found = attrgetter(name)(torch)
        return found() if name in _SETTERS else found
    except (AttributeError, RuntimeError):
        return None


def _write(name: str, value: Any) -> None:
    if name in _SETTERS:
        attrgetter(_SETTERS[name])(torch)(value)
    else:
        holder, _, attribute = name.rpartition(".")
        setattr(attrgetter(holder)(torch), attribute, value)


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _resolvers() -> dict[str, Callable[..., Any]]:
    """List the user's resolvers, which OmegaConf has no public way to do."""
    module = sys.modules.get("omegaconf.basecontainer")
    registered = module.BaseContainer._resolvers if module else {}
    return {name: resolver for name, resolver in registered.items() if not name.startswith("oc.")}


def _defining_module(resolver: Callable[..., Any]) -> str | None:
    """The importable module that defines the function inside OmegaConf's wrapper."""
    function = inspect.getclosurevars(resolver).nonlocals.get("resolver") if inspect.isfunction(resolver) else None
    module = getattr(function, "__module__", None)
    return module if module != "__main__" and getattr(sys.modules.get(module or ""), "__file__", None) else None


def _picklable_resolver(name: str, resolver: Callable[..., Any]) -> Callable[..., Any]:
    """The resolver, or if it cannot be pickled, a function that raises when a rank uses it."""
    try:
        cloudpickle.dumps(resolver)
    except Exception as error:
        return partial(_refuse, name, str(error))
    return resolver


def _refuse(name: str, reason: str, *_: Any) -> NoReturn:
    raise ConfigurationError(
        f"The OmegaConf resolver {name!r} could not be sent to this rank ({reason}). "
        "Call OmegaConf.resolve(config) before the Trainer, or register a function that can be pickled."
    )


def _hydra_config() -> Any:
    module = sys.modules.get("hydra.core.hydra_config")
    return module.HydraConfig.instance().cfg if module else None
