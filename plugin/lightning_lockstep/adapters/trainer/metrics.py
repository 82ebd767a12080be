"""What the Trainer needs of Metrics beyond what Fabric does: their logged values, snapshots and checkpoints."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import Metric
from torchmetrics.metric import CompositionalMetric
from typing_extensions import override

from lightning_lockstep.adapters.metrics.run import RunMetrics, States
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.inherited_metrics import InheritedMetrics
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.metrics.metric_paths import metric_paths
from lightning_lockstep.metrics.metric_states import (
    MetricState,
    SavedMetric,
    absorb,
    can_pool,
    merged,
    metrics_in,
    pooled_state,
    snapshot,
)

_OPERANDS = ("metric_a", "metric_b")  # of a composition, such as `2 * precision * recall`


class Metrics(RunMetrics):
    """The Metric objects during one Trainer call, wherever they are kept."""

    def __init__(self, context: Context) -> None:
        super().__init__(context.engine, context.patches)
        self.made = 0  # the number of Metrics that were made during this call
        self._context = context
        self._batch_states: Any = WeakIdKeyDictionary()
        self._fetched: dict[int, States] = {}
        self._copies = InheritedMetrics(context, self._registry)

    @override
    def running_plan(self) -> BatchPlan:
        return self._engine.running_plan

    @override
    def paths(self) -> Iterator[tuple[str, Metric]]:
        trainer = self._context.trainer
        return metric_paths({"module": self._context.module, "callbacks": trainer.callbacks}, barrier=trainer)

    def states(self, metric: Metric) -> States:
        """This rank's state of a metric, and of those that it wraps."""
        return [self._set_aside.contribution(part) for part in metrics_in(metric)]

    def own_state(self, metric: Metric) -> MetricState | None:
        """As `states`, without the metrics that it wraps."""
        return self._set_aside.contribution(metric)

    def saved(self, metric: Metric) -> SavedMetric:
        """A copy of the state that counts, which lacks a stand-in's batch."""
        return self._set_aside.saved(metric)

    def batch_state(self, metric: Metric) -> MetricState | None:
        """The state of the last `metric(...)` call alone, if that is all that its value depends on."""
        if not isinstance(metric, CompositionalMetric):
            return self._batch_states.get(metric) if not metric._modules or len(metrics_in(metric)) == 1 else None
        whole = {}
        for operand, part in metric._modules.items():
            if not isinstance(part, Metric) or (state := self.batch_state(part)) is None:
                return None
            whole.update({f"{operand}.{name}": value for name, value in state.items()})
        return whole

    def compute_batch(self, metric: Metric, states: Sequence[MetricState]) -> Any:
        """The metric's value for these ranks' `batch_state`s. It runs on every step, so it skips torchmetrics' sync."""
        if isinstance(metric, CompositionalMetric):
            values = [self._compute_operand(metric, operand, states) for operand in _OPERANDS]
            return metric.op(*(value for value in values if value is not None))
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
            for position, part in enumerate(metrics_in(metric)):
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
            if len(metrics_in(metric)) == 1:
                metric._forward_cache = self.compute_batch(metric, states)
                self._batch_states[metric] = pooled_state(metric, states) if can_pool(metric) else None

    def drop_copies(self) -> None:
        self._copies.drop()

    def hand_to_first_rank(self) -> None:
        self._copies.hand_to_first_rank()

    def absorb(self, metric: Metric, states: Sequence[MetricState]) -> None:
        """Make these ranks' states this rank's own, to go on updating."""
        if len(states) > 1 and not can_pool(metric):
            self._context.notices.once(
                "pooling",
                f"{type(metric).__name__} cannot pool the states of more ranks than are running now, so its value "
                "for this epoch leaves some samples out.",
            )
        absorb(metric, states if can_pool(metric) else states[:1])

    @override
    def on_new_metric(self, metric: Metric) -> None:
        self.made += 1
        super().on_new_metric(metric)

    @override
    def on_batch_state(self, metric: Metric) -> None:
        self._batch_states[metric] = snapshot(metric)

    @override
    def on_batch_value_joined(self, metric: Metric) -> None:
        self._batch_states.pop(metric, None)

    @override
    def gather_states(self, metric: Metric) -> States:
        return self._fetched[id(metric)] if id(metric) in self._fetched else super().gather_states(metric)

    def _compute_operand(self, metric: Metric, operand: str, states: Sequence[MetricState]) -> Any:
        part, prefix = getattr(metric, operand), f"{operand}."
        if not isinstance(part, Metric):
            return part
        own = [{name.removeprefix(prefix): each[name] for name in each if name.startswith(prefix)} for each in states]
        return self.compute_batch(part, own)
