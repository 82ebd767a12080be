"""LockstepStrategy's options, and what becomes of DistributedDataParallel's."""

import difflib
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState

from lightning_lockstep.adapters.namespaces import namespace_of
from lightning_lockstep.engine.settings import Settings
from lightning_lockstep.errors import ConfigurationError, LockstepWarning
from lightning_lockstep.gradients.buckets import DEFAULT_CAPS_BYTES

_CHOICES: dict[str, tuple[object, ...]] = {
    "transport": ("auto", "shared_memory", "distributed"),
    "last_batch": ("auto", "pad"),
    "unused_parameters": ("report", "ignore", "raise"),
    "split_batches": (False, True),
    "shard_iterables": (False, True),
    "gather_predictions": (True, False),
    "on_nonfinite": ("raise", "skip", "ignore"),
    "on_drift": ("raise", "warn", "resync"),
    "on_oom": ("raise", "split"),
    "shard_optimizer": ("auto", True, False),
    "batch_cost": ("padded", "sum"),
    "print_step_times": (False, True),
}
_HONOURED = ("bucket_cap_mb", "bucket_cap_mb_list", "broadcast_buffers", "forward_sync_buffers", "init_sync")
# These ask DistributedDataParallel for speed or leniency that the reducer has anyway.
_NEEDLESS = (
    *("find_unused_parameters", "static_graph", "gradient_as_bucket_view", "check_reduction"),
    *("skip_all_reduce_unused_params", "batched_grad_copy"),
)
_DEVICES = "each rank computes on the one device that the Trainer gives it, so choose devices with Trainer(devices=...)"
_DELAY = "buckets are launched in the order in which gradients arrive, so use bucket_cap_mb to group them"
_SUBGROUP = "gradients are always averaged over all ranks of the Trainer"
_REFUSED = {
    "module": "the model is the one passed to the Trainer",
    "device_ids": _DEVICES,
    "output_device": _DEVICES,
    "dim": "a rank does not scatter its batch",
    "process_group": _SUBGROUP,
    "device_mesh": _SUBGROUP,
    "delay_all_reduce_named_params": _DELAY,
    "param_to_hook_all_reduce": _DELAY,
    "mixed_precision": "it needs a wrapper around the model, so use Trainer(precision=...) and ddp_comm_hook",
}


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    init_method: str | None
    split_batches: bool
    shard_iterables: bool
    gather_predictions: bool = True
    loss_weight: Callable[[Any], Any] | None = None
    rescue_dir: str | None = None
    print_step_times: bool = False

    @classmethod
    def checked(cls, ddp: Mapping[str, Any], **own: Any) -> "Options":
        """Refuse what is not valid. `own` has Lockstep's options, and `ddp` all other keyword arguments."""
        for name, choices in _CHOICES.items():
            if name in own and not any(type(own[name]) is type(choice) and own[name] == choice for choice in choices):
                listed = ", ".join(map(repr, choices))
                raise ConfigurationError(f"{name}={own[name]!r} is not valid: use one of {listed}.")
        if not ((loss_weight := own.get("loss_weight")) is None or callable(loss_weight)):
            raise ConfigurationError(
                f"loss_weight={loss_weight!r} is not valid: use a function that takes the batch and returns a number."
            )
        if not ((balance_by := own.get("balance_by")) is None or isinstance(balance_by, str) or callable(balance_by)):
            raise ConfigurationError(
                f"balance_by cannot be of type {type(balance_by).__name__}, since each data set has its own lengths. "
                "Use the name of their attribute or column, or a function that takes the data set and returns them."
            )
        if own.get("rescue_dir") is not None:
            own |= _for_rescue(own["rescue_dir"], own["shard_optimizer"])
        method = own["init_method"]
        if method is not None and not (isinstance(method, str) and method.startswith(("env://", "tcp://", "file://"))):
            raise ConfigurationError(
                f"init_method={method!r} is not valid: use 'env://', 'tcp://host:port' or 'file://path'."
            )
        _check_ddp_options(ddp, own)
        # As in DistributedDataParallel, `forward_sync_buffers` overrides `broadcast_buffers` if it is given. Buffers
        # are then synced at the start whatever it says.
        broadcast_buffers = ddp.get("broadcast_buffers") in (None, True)
        forward_sync_buffers = ddp.get("forward_sync_buffers")
        return cls(
            **own,
            caps_bytes=_caps_bytes(ddp),
            sync_at_start=bool(ddp.get("init_sync", True)),
            sync_buffers_at_start=broadcast_buffers or forward_sync_buffers is not None,
            sync_buffers=broadcast_buffers if forward_sync_buffers is None else bool(forward_sync_buffers),
        )


def _check_ddp_options(ddp: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    known = (*_HONOURED, *_NEEDLESS, *_REFUSED, *own)
    for name, value in ddp.items():
        if name in _REFUSED and value is not None and (name, value) != ("dim", 0):
            raise ConfigurationError(f"LockstepStrategy cannot honour `{name}`: {_REFUSED[name]}.")
        if name not in known:
            guess = "".join(f"; did you mean `{close}`?" for close in difflib.get_close_matches(name, known, 1))
            raise ConfigurationError(f"LockstepStrategy has no option `{name}`{guess or '.'}")


def check_ddp_strategy_arguments(
    state: object, hook: object, wrapper: object, averaging_period: int | None, timeout: object
) -> None:
    if hook is None and (state is not None or wrapper is not None):
        raise ConfigurationError("ddp_comm_state and ddp_comm_wrapper have no effect without a ddp_comm_hook.")
    if timeout is not None and not (isinstance(timeout, timedelta) and timeout > timedelta(0)):
        raise ConfigurationError(f"timeout={timeout!r} is not valid: use a positive datetime.timedelta.")
    if averaging_period is not None and not isinstance(state, PostLocalSGDState):
        warnings.warn(
            f"model_averaging_period={averaging_period} has no effect unless ddp_comm_state is a PostLocalSGDState.",
            LockstepWarning,
            stacklevel=3,
        )


def refuse_mps(strategy: Any) -> None:
    """Lightning refuses MPS by itself only for a Strategy object, and for names with "ddp" in them."""
    if isinstance(strategy.accelerator, namespace_of(strategy).pl.accelerators.MPSAccelerator):
        raise ConfigurationError(
            "Lockstep cannot run on Apple's MPS, which is one device and has no collectives. Pass accelerator='cpu' "
            "for ranks on the CPU, or strategy='auto' for that one device."
        )


def _for_rescue(folder: object, shard_optimizer: object) -> dict[str, Any]:
    if not isinstance(folder, str | os.PathLike) or not str(folder):
        raise ConfigurationError(f"rescue_dir={folder!r} is not valid: use a folder or a URL that all ranks share.")
    if shard_optimizer is True:
        raise ConfigurationError(
            "rescue_dir cannot be combined with shard_optimizer=True, since a lost rank would take its part of the "
            "optimizer's state along. Leave one of them out."
        )
    place = str(folder) if "://" in str(folder) else str(Path(folder).expanduser().absolute())
    return {"rescue_dir": place, "shard_optimizer": False, "awaits_sums": True}


def _caps_bytes(ddp: Mapping[str, Any]) -> tuple[int, ...]:
    caps = ddp.get("bucket_cap_mb_list") or [ddp.get("bucket_cap_mb")]
    if list(caps) == [None]:
        return DEFAULT_CAPS_BYTES
    if not all(isinstance(cap, int | float) and cap >= 0 for cap in caps):
        shown = ", ".join(map(repr, caps))
        raise ConfigurationError(f"bucket_cap_mb={shown} is not valid: use a number of MiB from 0 up.")
    return tuple(int(cap * 2**20) for cap in caps)
