"""A stand-in's batch counts for nothing. Metrics work as always while it runs, and are then put back."""

from collections.abc import Callable
from typing import Any

import torch
from torchmetrics import Metric

from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.metrics.metric_states import MetricState, SavedMetric, contribution


class SetAside:
    """Saves the state of each metric that it is given by `add`, and restores it in `put_back`."""

    def __init__(self) -> None:
        self._by_id: dict[int, _Aside] = {}
        self._patches = Patches()

    def add(self, metric: Metric) -> None:
        if id(metric) not in self._by_id:
            self._by_id[id(metric)] = aside = _Aside(metric)
            self._patches.wrap(metric, "forward", aside.forward)
            self._patches.wrap(metric, "reset", aside.reset)

    def contribution(self, metric: Metric) -> MetricState | None:
        """What this rank adds to a `compute()`, whether or not the metric is set aside."""
        aside = self._by_id.get(id(metric))
        if aside is None:
            return contribution(metric)
        return None if aside.is_in_forward else aside.saved.contribution

    def saved(self, metric: Metric) -> SavedMetric:
        aside = self._by_id.get(id(metric))
        return SavedMetric(metric) if aside is None else aside.saved

    def counted_state(self, metric: Metric) -> MetricState:
        """The metric's states that will outlast the batch, for the caller to change in place."""
        aside = self._by_id.get(id(metric))
        return vars(metric) if aside is None else aside.saved.state

    def put_back(self) -> None:
        self._patches.undo()
        while self._by_id:
            self._by_id.popitem()[1].put_back()


class _Aside:
    """A metric's state from before the batch. If the user resets the metric in that batch, this is reset too."""

    def __init__(self, metric: Metric) -> None:
        self.saved = SavedMetric(metric)
        self.is_in_forward = False
        self._metric = metric

    @torch.compiler.disable
    def forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.is_in_forward = True
        try:
            return forward(*args, **kwargs)
        finally:
            self.is_in_forward = False

    @torch.compiler.disable
    def reset(self, reset: Callable[[], None]) -> None:
        reset()
        if not self.is_in_forward:  # `forward` resets the metric for a moment, to compute the batch's own value.
            self.saved = SavedMetric(self._metric)

    def put_back(self) -> None:
        self.saved.restore()
        # The cached value of a metric that syncs is that of all ranks. All have cached it, so all must keep it.
        if not self._metric.sync_on_compute:
            self._metric._computed = None
