"""How long each device computes."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from lightning_lockstep.data.structures import tensors_in
from lightning_lockstep.devices import Marker, has_queue

_MARK = "lockstep_busy"


class BusyMeter:
    """Adds up spans of work by device: on the host's clock, or between events on a CUDA device's stream.

    Backward interleaves the replicas, so there every node of the graph is a span, for the device that made the node.
    """

    def __init__(self, devices: Sequence[torch.device], root_index: int, *, enabled: bool) -> None:
        self._devices = devices
        self._root_index = root_index
        self._enabled = enabled
        self._root_since: Any = None
        self.reset()

    def seconds(self) -> list[float]:
        """The totals so far. Waits for CUDA devices to finish what they were given."""
        for index, pending in enumerate(self._pending):
            if pending:
                pending[-1][1].wait()
                self._collect(index)
        return list(self._seconds)

    def reset(self) -> None:
        self._seconds = [0.0] * len(self._devices)
        self._pending: list[deque] = [deque() for _ in self._devices]

    @contextmanager
    def span(self, index: int) -> Iterator[None]:
        start = self._now(index) if self._enabled else None
        try:
            yield
        finally:
            if start is not None:
                self._add(index, start)

    @contextmanager
    def root(self, *, working: bool) -> Iterator[None]:
        """Count this block for the root device, or leave it out of an enclosing block that is counted."""
        before = self._root_since is not None
        self._switch_root(working and self._enabled)
        try:
            yield
        finally:
            self._switch_root(before)

    def claim_graph(self, value: Any, index: int | None = None) -> None:
        """Count the backward of the tensors in `value` for a device, by default the root.

        Each node of the graph counts for the first device that claims it.
        """
        if not self._enabled:
            return
        nodes: list[Any] = [tensor.grad_fn for tensor in tensors_in(value)]
        while nodes:
            node = nodes.pop()
            # A node with no inputs accumulates into a parameter, and may outlive this graph.
            if node is not None and node.next_functions and _MARK not in node.metadata:
                node.metadata[_MARK] = True
                self._time_node(node, self._root_index if index is None else index)
                nodes.extend(following for following, _ in node.next_functions)

    def _time_node(self, node: Any, index: int) -> None:
        starts: list = []
        node.register_prehook(lambda _: starts.append(self._now(index)))
        node.register_hook(lambda *_: self._add(index, starts.pop()))

    def _switch_root(self, working: bool) -> None:
        if self._root_since is not None:
            self._add(self._root_index, self._root_since)
        self._root_since = self._now(self._root_index) if working else None

    def _now(self, index: int) -> Any:
        device = self._devices[index]
        return Marker(device, is_timed=True) if has_queue(device) else time.perf_counter()

    def _add(self, index: int, start: Any) -> None:
        if isinstance(start, float):
            self._seconds[index] += time.perf_counter() - start
        else:
            self._pending[index].append((start, self._now(index)))
            if len(self._pending[index]) > 4096:
                self._collect(index)

    def _collect(self, index: int) -> None:
        pending = self._pending[index]
        while pending and pending[0][1].is_reached():
            start, end = pending.popleft()
            self._seconds[index] += end.seconds_since(start)
