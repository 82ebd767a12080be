"""Ending the work that is queued on an accelerator when the world fails, and knowing what that did to the model."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import torch

from lightning_lockstep import devices
from lightning_lockstep.job.causes import Cause

_DRAIN_S = 1.5  # for a device that is merely behind its host
_ABORT_S = 3.0
_BETTER_CAUSE_S = 2.0  # NCCL also fails when a peer has, and then that peer's own cause says more


class DeviceQueue:
    """The device of a world whose collectives are deferred. An abort lets pending ones end with only some terms.

    `is_stuck` says that the communicators could not be ended, so that only the process's exit frees the device.
    """

    def __init__(self, device: torch.device) -> None:
        self.is_stuck = False
        self._device = device
        self._last_input: devices.Marker | None = None
        self._is_aborting = self._is_spoiled = False
        self._abort = threading.Thread(target=self._drain_and_abort, name="lockstep-abort", daemon=True)
        self._start_once = threading.Lock()
        self._error_seen_at: float | None = None

    def note_input(self) -> None:
        """Say that the collectives queued so far may flow into weights or buffers."""
        self._last_input = devices.Marker(self._device)
        if self._is_aborting:
            self._is_spoiled = True

    def failure(self, rank: int) -> Cause | None:
        """For the watchdog: the cause, if NCCL has failed or timed out. Torch's own watchdog only notes that."""
        if (error := devices.communicator_error(self._device)) is None:
            self._error_seen_at = None
            return None
        self._error_seen_at = self._error_seen_at or time.monotonic()
        if time.monotonic() - self._error_seen_at < _BETTER_CAUSE_S:
            return None
        if error == "TIMEOUT":
            summary = (
                f"A collective has timed out on rank {rank}'s device. If the other ranks are meant to take so long, "
                "pass a longer `timeout` to the strategy, or to a group of your own."
            )
            return Cause("timeout", None, summary)
        summary = (
            f"NCCL has failed on rank {rank}, though no rank has ended. Check the devices and the network between "
            "them. With NCCL_DEBUG=WARN, NCCL prints what it saw."
        )
        return Cause("raised", rank, summary)

    def abort(self) -> None:
        """Any thread may call this, any number of times. It returns at once."""
        with self._start_once:
            if self._abort.ident is None:
                self._abort.start()

    def has_ended_well(self) -> bool:
        """After a failure: whether the device has come to rest, with nothing in the model from an aborted sum."""
        return self.comes_to_rest() and not self._is_spoiled

    def comes_to_rest(self) -> bool:
        with suppress(RuntimeError):
            return devices.Marker(self._device).is_reached(_DRAIN_S + _ABORT_S)
        return False

    def close(self, destroy_groups: Callable[[], None]) -> None:
        """After `abort`. Destroying a group can block too, so it is done in a thread that may be left behind."""

        def finish() -> None:
            self._abort.join()
            destroy_groups()

        finisher = threading.Thread(target=finish, name="lockstep-abort", daemon=True)
        finisher.start()
        finisher.join(_DRAIN_S + _ABORT_S)
        self.is_stuck = finisher.is_alive()

    def _drain_and_abort(self) -> None:
        self._is_drained(_DRAIN_S)
        self._is_aborting = True  # first, so that an input that is noted from here on counts as spoiled
        if not self._is_drained(0):
            self._is_spoiled = True
        devices.abort_communicators(self._device)

    def _is_drained(self, within_s: float) -> bool:
        with suppress(RuntimeError):  # after a fault in a kernel, every question to the device raises
            return self._last_input is None or self._last_input.is_reached(within_s)
        return False
