"""torchmetrics' sync, replaced by one that copes with empty ranks and goes through the agreement."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import MeanMetric, Metric

from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.mean_metrics import MeanMetrics
from lightning_lockstep.adapters.trainer.metric_copies import MetricCopies
from lightning_lockstep.adapters.trainer.metric_registry import COMPUTE, MetricRegistry
from lightning_lockstep.metrics.metric_states import (
    MetricState,
    SavedMetric,
    absorb,
    can_pool,
    contribution,
    merged,
    pooled_state,
    snapshot,
)

States = list[MetricState | None]


class Metrics:
    """The Metric objects during one Trainer call, wherever they are kept."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._registry = MetricRegistry.of(context.agreement)
        self._batch_states: Any = WeakIdKeyDictionary()
        self._fetched: dict[int, States] = {}
        self._copies = MetricCopies(context, self._registry)
        self.means = MeanMetrics(context, on_joined=lambda metric: self._batch_states.pop(metric, None))
        self._set_aside: dict[int, _SetAside] | None = None
        self._while_set_aside = Patches()
        context.patches.set(self._registry, "listener", self)

    def discover(self) -> None:
        """Register the module's metrics, since the registry's own search misses what `gc.freeze()` has hidden."""
        for metric in _metrics_in(self._context.module):
            self._registry.add(metric)
        self._registry.search(MeanMetric)
        for metric in self._registry.known():
            self.means.watch(metric)

    def states(self, metric: Metric) -> States:
        """This rank's state of a metric, and of those that it wraps."""
        return [self._contribution(part) for part in _metrics_in(metric)]

    def batch_state(self, metric: Metric) -> MetricState | None:
        """The state of the last `metric(...)` call alone, if that is all that its value depends on."""
        return self._batch_states.get(metric) if not metric._modules or len(_metrics_in(metric)) == 1 else None

    def compute_batch(self, metric: Metric, states: Sequence[MetricState]) -> Any:
        """The metric's value for these ranks' `batch_state`s. It runs on every step, so it skips torchmetrics' sync."""
        own = {name: getattr(metric, name) for name in metric._defaults}
        vars(metric).update(merged(metric, states))
        try:
            value = type(metric).compute(metric)
        finally:
            vars(metric).update(own)
        return value.squeeze() if isinstance(value, torch.Tensor) and value.numel() == 1 else value

    @contextmanager
    def computing_from(self, given: Sequence[tuple[Metric, Sequence[States]]]) -> Iterator[None]:
        """In here each metric's `compute()` is its value for the `states` of some ranks, and does not communicate."""
        counts: dict[int, tuple[Metric, int]] = {}
        for metric, everyone in given:
            for position, part in enumerate(_metrics_in(metric)):
                self._fetched[id(part)] = [states[position] for states in everyone]
                counts.setdefault(id(part), (part, part._update_count))
                part._computed = None
                part._update_count = max(1, part._update_count)  # Another rank may have had all the updates.
        try:
            yield
        finally:
            self._fetched.clear()
            for part, count in counts.values():
                part._computed = None
                part._update_count = count

    def forget_computed(self) -> None:
        """A rank that skips an update would answer the next `compute()` from its cache, leaving others waiting."""
        for metric in self._registry.known():
            metric._computed = None

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """For a stand-in's batch. In here metrics work as always, but what they are given counts for nothing."""
        self._set_aside = set_aside = dict[int, _SetAside]()
        try:
            for metric in self._registry.all():
                self.on_new_metric(metric)
            yield
        finally:
            self._set_aside = None
            self._while_set_aside.undo()
            for aside in set_aside.values():
                aside.put_back()

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that takes all metrics back to this moment."""
        saved = [
            (metric, SavedMetric(metric), metric._forward_cache, self._batch_states.get(metric))
            for metric in self._registry.all()
        ]

        held = self.means.held.copy()

        def restore() -> None:
            self.means.held = held.copy()
            for metric, state, value, batch_state in saved:
                state.restore()
                metric._forward_cache = value
                metric._computed = None
                self._batch_states[metric] = batch_state

        return restore

    @contextmanager
    def in_parts(self) -> Iterator[Callable[[], None]]:
        """For a batch that runs in parts, with a function to call after each. A metric's last value is then of all."""
        by_part: Any = WeakIdKeyDictionary()

        def end_part() -> None:
            for metric, state in self._batch_states.items():
                if state is not None:
                    by_part.setdefault(metric, []).append(state)
            self._batch_states.clear()

        self._batch_states.clear()
        yield end_part
        for metric, states in by_part.items():
            if len(_metrics_in(metric)) == 1:
                metric._forward_cache = self.compute_batch(metric, states)
                self._batch_states[metric] = pooled_state(metric, states) if can_pool(metric) else None

    def drop_copies(self) -> None:
        self._copies.drop()

    def hand_to_first_rank(self) -> None:
        self._copies.hand_to_first_rank()

    def absorb(self, metric: Metric, everyone: Sequence[States]) -> None:
        """Make these ranks' `states` this rank's own, to go on updating."""
        for part, states in zip(_metrics_in(metric), zip(*everyone, strict=True), strict=True):
            if len(states) > 1 and not can_pool(part):
                self._context.notices.once(
                    "pooling",
                    f"{type(part).__name__} cannot pool the states of more ranks than are running now, so its value "
                    "for this epoch leaves some samples out.",
                )
            absorb(part, states if can_pool(part) else states[:1])

    def on_new_metric(self, metric: Metric) -> None:
        self.means.watch(metric)
        if self._set_aside is not None and id(metric) not in self._set_aside:
            self._set_aside[id(metric)] = aside = _SetAside(metric)
            self._while_set_aside.wrap(metric, "forward", aside.forward)
            self._while_set_aside.wrap(metric, "reset", aside.reset)

    def on_batch_state(self, metric: Metric) -> None:
        self._batch_states[metric] = snapshot(metric)

    def gather_states(self, metric: Metric) -> States:
        if id(metric) in self._fetched:
            return self._fetched[id(metric)]
        self._context.engine.collectives.announce()
        return self._context.agreement.gather_objects(COMPUTE, self._contribution(metric))

    def _contribution(self, metric: Metric) -> MetricState | None:
        aside = self._set_aside.get(id(metric)) if self._set_aside else None
        return contribution(metric) if aside is None else aside.contribution


class _SetAside:
    """A metric's state from before a batch that does not count. It follows a `reset()` in that batch."""

    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        self._saved = SavedMetric(metric)
        self._in_forward = False

    @property
    def contribution(self) -> MetricState | None:
        return None if self._in_forward else self._saved.contribution

    @torch.compiler.disable
    def forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._in_forward = True
        try:
            return forward(*args, **kwargs)
        finally:
            self._in_forward = False

    @torch.compiler.disable
    def reset(self, reset: Callable[[], None]) -> None:
        reset()
        if not self._in_forward:  # `forward` resets the metric for a moment, to compute the batch's own value.
            self._saved = SavedMetric(self._metric)

    def put_back(self) -> None:
        self._saved.restore()
        # The cached value of a metric that syncs is that of all ranks. All have cached it, so all must keep it.
        if not self._metric.sync_on_compute:
            self._metric._computed = None


def _metrics_in(owner: nn.Module) -> list[Metric]:
    return [module for module in owner.modules() if isinstance(module, Metric)]
