"""The Metrics of one run. Each sample counts once in them, and their sync copes with ranks that have seen nothing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from torch import nn
from torchmetrics import MeanMetric, Metric
from torchmetrics.wrappers import Running

from lightning_lockstep.adapters.metrics.means import MeanMetrics
from lightning_lockstep.adapters.metrics.padding import WithoutPadding, own_rows
from lightning_lockstep.adapters.metrics.registry import COMPUTE, MetricRegistry
from lightning_lockstep.adapters.metrics.stand_ins import SetAside
from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.comm.records import Fields, Parts
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.engine.step import Engine
from lightning_lockstep.metrics import windows
from lightning_lockstep.metrics.metric_states import MetricState, metrics_in

States = list[MetricState | None]


class RunMetrics(ABC):
    """The Trainer's adapter and Fabric's each have a subclass, which must be among the engine's contributors."""

    def __init__(self, engine: Engine, patches: Patches) -> None:
        self._engine = engine
        self._registry = MetricRegistry.of(engine.agreement)
        self._set_aside = SetAside()
        self._without_padding = WithoutPadding(engine.losses.recorder, self.running_plan, self.on_batch_state)
        # During a batch with padding or a stand-in, each metric is passed to this, which keeps those samples out of it.
        self._guard: Callable[[Metric], None] | None = None
        self.means = MeanMetrics(engine, self, self._set_aside)
        patches.set(self._registry, "listener", self)
        patches.defer(self.means.close)
        patches.defer(self.end_batch)

    @abstractmethod
    def running_plan(self) -> BatchPlan:
        """The plan of the batch, or the part of it, whose samples the metrics are being given now."""

    @abstractmethod
    def paths(self) -> Iterator[tuple[str, Metric]]:
        """The metrics that can be found under the same path on all ranks, with those paths."""

    def discover(self, *modules: nn.Module) -> None:
        """Register the metrics that were made before the run.

        The modules are searched too, since the garbage collector does not show what `gc.freeze()` has hidden.
        """
        for module in modules:
            for metric in metrics_in(module):
                self._registry.add(metric)
        self._registry.search(MeanMetric, Running)
        self.means.watch_older(self._registry.known())

    def begin_batch(self, plan: BatchPlan, runs: bool = True) -> None:
        """All ranks call this, also one that sits the batch out."""
        if 0 in plan.counts or not runs:
            self.forget_computed()
        if runs:
            self.count_own_samples(plan)

    def count_own_samples(self, plan: BatchPlan) -> None:
        """Until the batch ends, no metric counts what this rank has borrowed or repeated."""
        self.end_batch()
        if plan.count == 0 or own_rows(plan):
            metrics = self._registry.all()
            self.means.watch_older(metrics)
            self._guard = self._without_padding.add if plan.count else self._set_aside.add
            for metric in metrics:
                self._guard(metric)

    def end_batch(self) -> None:
        if self._guard is not None:
            self._guard = None
            with self._engine.losses.recorder.paused():
                self._without_padding.release()
                self._set_aside.put_back()

    def forget_computed(self) -> None:
        """Drop cached values. A rank that skips an update would `compute()` from its cache and leave others waiting."""
        for metric in self._registry.known():
            metric._computed = None

    # What the engine's exchanges call

    def outgoing(self) -> Fields:
        return self.means.outgoing()

    def incoming(self, parts: Parts) -> None:
        windows.advance_time()
        self.means.incoming(parts)

    # What the registry and `means` call

    def on_new_metric(self, metric: Metric) -> None:
        self.means.watch_new(metric)
        if self._guard is not None:
            self._guard(metric)

    def on_batch_state(self, metric: Metric) -> None:  # noqa: B027
        """Called while the metric's state is that of the batch alone. The Trainer needs that to log it on step."""

    def on_batch_value_joined(self, metric: Metric) -> None:  # noqa: B027
        """The metric's value for the batch is now that of all ranks, and no longer that of its batch state."""

    def gather_states(self, metric: Metric) -> States:
        with self._engine.losses.recorder.paused():
            self._engine.collectives.announce()
            own = self._set_aside.contribution(metric), self.means.unjoined(metric)
            return self.means.as_if_joined(self._engine.agreement.gather_objects(COMPUTE, own))
