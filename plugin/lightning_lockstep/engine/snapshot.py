"""What an attempt at a batch changes, so that it can count for nothing."""

import copy

import torch
from torch import nn

from lightning_lockstep.data import randomness
from lightning_lockstep.gradients import replication
from lightning_lockstep.gradients.arrivals import Arrivals
from lightning_lockstep.gradients.weighting import Window


class Snapshot:
    """It copies the buffers, and in the middle of an accumulation window the gradients too."""

    def __init__(self, module: nn.Module, arrivals: Arrivals, window: Window, device: torch.device) -> None:
        self.window = copy.copy(window)
        self._arrivals, self._device = arrivals, device
        self._random_state = randomness.capture(device)
        self._buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
        self._unreduced = arrivals.unreduced.copy()
        self._gradients = [
            parameter.grad.clone() if is_new and parameter.grad is not None else None
            for parameter, is_new in zip(arrivals.parameters, self._unreduced, strict=True)
        ]

    def restore(self) -> None:
        randomness.restore(self._random_state, self._device)
        self._arrivals.replace_gradients(self._gradients, self._unreduced)
        for buffer, before in self._buffers:
            if buffer.shape == before.shape:
                replication.overwrite(buffer, before)
