"""Launching buckets between the collectives that sync BatchNorm makes during backward, on the same communicator.

A rank on which a parameter is unused would launch that bucket later than the others, and so pair it with another call.
Therefore no bucket leaves of its own accord while such a call is still to come. Instead, each layer's last call first
launches all buckets that come before the one with the layer's weight, ready or not, which is the same on every rank.
"""

from collections import Counter
from functools import partial

import torch
from torch import nn

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.gradients.reducer import Reducer


class BackwardCalls:
    """Holds the reducer's buckets back until the collectives of sync BatchNorm's backward have been made.

    Attributes:
        expected: The number of such calls that this step's forward has announced.
        surprises: The number of calls beyond those, as when backward runs through a layer for a second time.
    """

    def __init__(self, agreement: Agreement, reducer: Reducer) -> None:
        self.expected = 0
        self.surprises = 0
        self._agreement = agreement
        self._reducer = reducer
        self._to_come = Counter[nn.Module]()

    def reset(self) -> None:
        """Call this before each step."""
        self.expected = 0
        self.surprises = 0
        self._to_come.clear()
        self._reducer.is_held = False

    def expect(self, layer: nn.Module, node: torch.autograd.graph.Node) -> None:
        """All ranks call this in forward, with the layer's node that will communicate."""
        self._to_come[layer] += 1
        self.expected += 1
        self._reducer.is_held = True
        node.register_prehook(partial(self._before, layer))
        node.register_hook(self._after)

    def _before(self, layer: nn.Module, _: object) -> None:
        if self._reducer.in_backward:
            self._to_come[layer] -= 1
            if self._to_come[layer] < 0:
                self.surprises += 1
            elif self._to_come[layer] == 0:
                del self._to_come[layer]
                self._reducer.launch_before(layer.weight)
        self._agreement.mark_own_calls(True)

    def _after(self, *_: object) -> None:
        self._agreement.mark_own_calls(False)
        self._reducer.is_held = bool(self._to_come)
