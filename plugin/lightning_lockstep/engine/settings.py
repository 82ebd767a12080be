"""The engine's settings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_lockstep.gradients.buckets import DEFAULT_CAPS_BYTES


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The strategy's options, as the engine needs them. docs/options.md describes those."""

    transport: str = "auto"
    last_batch: str = "auto"
    unused_parameters: str = "report"
    on_nonfinite: str = "raise"
    on_drift: str = "raise"
    on_oom: str = "raise"
    shard_optimizer: bool | str = "auto"
    balance_by: str | Callable[[Any], Any] | None = None
    batch_cost: str = "padded"
    caps_bytes: tuple[int, ...] = DEFAULT_CAPS_BYTES
    sync_at_start: bool = True
    sync_buffers_at_start: bool = True
    sync_buffers: bool = True
    # Wait for the device before each update, so that an aborted all-reduce never reaches the weights.
    awaits_sums: bool = False


@dataclass(frozen=True, kw_only=True)
class Training:
    """What the engine needs to know of the loop that trains."""

    comm_hook: Callable[..., Any] | None = None
    comm_wrapper: Callable[..., Any] | None = None
    comm_state: object = None
    # The user's step calls backward and the optimizers itself.
    is_manual: bool = False
    # The engine hears of a step only after its forward, as under Fabric.
    begins_at_backward: bool = False
    # Makes all BatchNorm layers normalise by all ranks' samples. It is called again when layers may have been added.
    sync_batch_norm: Callable[[], None] | None = None
    # A loss scaler finds its own overflows, and leaves those steps out.
    has_scaler: bool = False
    # The loop may change `.grad` between backward and the update.
    edits_gradients: bool = True
    # The loop may read `.grad` before the update, and so needs whole gradients and not only this rank's shard.
    reads_gradients: bool = True
    # A callback such as SpikeDetection must see a loss that is not finite, so our error waits until the batch's end.
    watches_loss: bool = False
    # The module overrides `backward`, and so may look at `.grad` before the all-reduce has finished.
    wraps_backward: bool = False
