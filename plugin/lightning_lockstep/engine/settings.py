"""What the engine can be told. docs/options.md describes each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_lockstep.gradients.buckets import DEFAULT_CAPS_BYTES


@dataclass(frozen=True, kw_only=True)
class Settings:
    transport: str = "auto"
    last_batch: str = "auto"
    unused_parameters: str = "report"
    on_nonfinite: str = "raise"
    on_drift: str = "raise"
    on_oom: str = "raise"
    shard_optimizer: bool | str = "auto"
    caps_bytes: tuple[int, ...] = DEFAULT_CAPS_BYTES
    sync_at_start: bool = True
    sync_buffers_at_start: bool = True
    sync_buffers: bool = True
    awaits_sums: bool = False  # before each update, so that an aborted one never reaches the weights


@dataclass(frozen=True, kw_only=True)
class Training:
    """What the engine needs to know of the loop that trains."""

    comm_hook: Callable[..., Any] | None = None
    comm_wrapper: Callable[..., Any] | None = None
    comm_state: object = None
    has_scaler: bool = False  # which finds its own overflows, and leaves those steps out
    edits_gradients: bool = True  # between backward and the update
    reads_gradients: bool = True  # the same, so that it needs all of each and not only this rank's shard
    adds_gradients: bool = False  # other than the loss's, or keeps them from one update to the next
    watches_loss: bool = False  # in a hook at the batch's end, which must get to see one that is not finite
    wraps_backward: bool = False  # and so may look at `.grad` before the sums are in it
