"""A rank's side of a race: work when told to, report the time, and otherwise sleep."""

import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

WARM_UP_STEPS = 3  # DistributedDataParallel rebuilds its buckets in the second


class Turns:
    """Call `step_done` after every step of one series. It blocks between turns.

    `facts` returns what else is to be reported. It is called once, at the end.
    """

    def __init__(
        self,
        controller: Connection,
        device: torch.device,
        facts: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        self._controller = controller
        self._device = device
        self._facts = facts
        # The first turn is the warm-up and then one timed step, from which the controller sizes the later turns.
        self._timed_steps = 1
        self._done = 1 - WARM_UP_STEPS
        self._started = 0.0

    def step_done(self) -> bool:
        """Returns whether to go on."""
        self._done += 1
        if self._done == 1:  # a turn's first step is not timed: caches are cold, and the ranks wake at different times
            self._synchronize()
            self._started = time.perf_counter()
        elif self._done > self._timed_steps:
            self._synchronize()
            self._controller.send((time.perf_counter() - self._started) / self._timed_steps)
            self._timed_steps = self._controller.recv()
            self._done = 0
            if not self._timed_steps:
                self._controller.send(self._facts())
                return False
        return True

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
