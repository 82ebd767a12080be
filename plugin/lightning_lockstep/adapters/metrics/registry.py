"""Keeping track of every torchmetrics Metric in this process, and replacing its sync with ours.

A script may keep a Metric anywhere and make it at any time, so no search of the module finds them all. This is why the
patches are on the class. They last as long as the process group, since a script may `compute()` after a Trainer call.
"""

import gc
import threading
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any, Protocol

import torch
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import Running

from lightning_lockstep.adapters.namespaces import is_lightnings
from lightning_lockstep.adapters.patches import Wrapped
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.metrics import windows
from lightning_lockstep.metrics.compute_groups import update_alike
from lightning_lockstep.metrics.metric_states import MetricState, SavedMetric, absorb, contribution, merge_into

COMPUTE = "a metric's compute()"
_RESOURCE = "metrics"


class Listener(Protocol):
    def on_new_metric(self, metric: Metric) -> None: ...

    def on_batch_state(self, metric: Metric) -> None:
        """Called within `metric(...)`, while its state is that of the batch alone."""

    def gather_states(self, metric: Metric) -> list[MetricState | None]:
        """Every rank's state, for a `compute()`."""


class MetricRegistry:
    """One for each world. `listener` is set during a Trainer call, and for as long as a Fabric runs."""

    def __init__(self, agreement: Agreement) -> None:
        self.listener: Listener | None = None
        self._agreement = agreement
        self._thread = threading.get_ident()
        # It goes by id, since a Metric's hash changes and its `==` builds another Metric.
        self._metrics: Any = WeakIdKeyDictionary()
        self._has_searched = False
        self._kinds_searched: set[type[Metric]] = set()
        self._wrap("__init__", self._make)
        self._wrap("__setstate__", self._make)
        self._wrap("sync", self._sync)
        self._group_only_alike_metrics()
        agreement.world.on_close(self._release_windows)

    @classmethod
    def of(cls, agreement: Agreement) -> "MetricRegistry":
        resources = agreement.world.resources
        if _RESOURCE not in resources:
            resources[_RESOURCE] = cls(agreement)
        registry = resources[_RESOURCE]
        assert isinstance(registry, cls)
        registry._agreement = agreement
        registry._thread = threading.get_ident()
        return registry

    def add(self, metric: Metric) -> None:
        if isinstance(metric, Running) and metric not in self._metrics:
            wrap_method(metric, "update", partial(_stamped, metric))
            wrap_method(metric, "forward", partial(_stamped, metric))
            wrap_method(metric, "compute", partial(self._compute_window, metric))
        self._metrics[metric] = None

    def known(self) -> list[Metric]:
        """The metrics that were added, made or computed since the world began."""
        return list(self._metrics)

    def all(self) -> list[Metric]:
        """All metrics, even older ones. The first call asks the garbage collector for them, which takes about 0.1 s."""
        if not self._has_searched:
            self._has_searched = True
            kinds = {id(kind) for kind in _subclasses(Metric) if not is_lightnings(kind.__module__)}
            for found in gc.get_objects():
                if id(type(found)) in kinds and "_defaults" in vars(found):
                    self.add(found)
        return self.known()

    def search(self, *kinds: type[Metric]) -> None:
        """Add the older metrics of some classes and their subclasses. That is several times quicker than `all`."""
        if not self._kinds_searched.issuperset(kinds):
            self._kinds_searched.update(kinds)
            for found in gc.get_referrers(*kinds, *(each for kind in kinds for each in _subclasses(kind))):
                if issubclass(type(found), kinds) and "_defaults" in vars(found):
                    self.add(found)

    def _group_only_alike_metrics(self) -> None:
        original = vars(MetricCollection)["_equal_metric_states"]

        def are_equal(first: Metric, second: Metric) -> bool:
            return update_alike(first, second) and original(first, second)

        MetricCollection._equal_metric_states = staticmethod(are_equal)  # type: ignore[method-assign, assignment]
        self._agreement.world.on_close(partial(setattr, MetricCollection, "_equal_metric_states", original))

    def _wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(Metric, name)

        @wraps(original)
        def method(metric: Metric, *args: Any, **kwargs: Any) -> Any:
            return wrapper(original, metric, *args, **kwargs)

        setattr(Metric, name, method)
        self._agreement.world.on_close(partial(setattr, Metric, name, original))

    @torch.compiler.disable
    def _make(self, original: Callable[..., None], metric: Metric, *args: Any, **kwargs: Any) -> None:
        original(metric, *args, **kwargs)
        if not is_lightnings(type(metric).__module__):  # Lightning keeps each logged value in a Metric
            self.add(metric)
            if self.listener is not None:
                self.listener.on_new_metric(metric)

    @torch.compiler.disable
    def _sync(self, original: Callable[..., None], metric: Metric, *args: Any, **kwargs: Any) -> None:
        if not syncs_with_all_ranks(metric) or threading.get_ident() != self._thread:
            return original(metric, *args, **kwargs)
        # torchmetrics turns this off only within `forward`, while the state is that of one batch.
        if metric._should_unsync:
            self.add(metric)
        elif self.listener is not None:
            self.listener.on_batch_state(metric)
        vars(metric)["_sync_dist"] = partial(self._sync_dist, metric)  # on the instance, as subclasses override it
        try:
            return original(metric, *args, **kwargs)
        finally:
            del vars(metric)["_sync_dist"]

    def _sync_dist(self, metric: Metric, gather: Callable[..., Any], process_group: Any = None) -> None:
        if process_group is not None:
            type(metric)._sync_dist(metric, gather, process_group=process_group)
        else:
            merge_into(metric, self._gather_states(metric))

    @torch.compiler.disable
    def _compute_window(self, metric: Running, compute: Callable[[], Any]) -> Any:
        """Compute a Running over the latest updates of all ranks.

        By itself it would add up its own slots and sync the sum. On a rank that has missed updates, that sum holds some
        that have left the window.
        """
        base = metric.base_metric
        is_distributed = base._to_sync and base.distributed_available_fn()
        if not (is_distributed and syncs_with_all_ranks(base)) or threading.get_ident() != self._thread:
            return compute()
        states = self._gather_states(metric)
        own = SavedMetric(metric)
        base._to_sync = False
        try:
            absorb(metric, states)
            return compute()
        finally:
            base._to_sync = True
            own.restore()

    def _gather_states(self, metric: Metric) -> list[MetricState | None]:
        if self.listener is not None:
            return self.listener.gather_states(metric)
        return self._agreement.gather_objects(COMPUTE, contribution(metric))

    def _release_windows(self) -> None:
        for metric in self.known():
            if isinstance(metric, Running):
                unwrap_methods(metric, "update", "forward", "compute")
        windows.forget_stamps()


def wrap_method(metric: Metric, name: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a method on the instance. Unlike `Patches.wrap`, this does not keep the metric alive.

    A metric gives itself an `update` and a `compute` as it is made, so a patch on its class would not be seen.
    """
    vars(metric)[name] = Wrapped(getattr(metric, name), wrapper)


def unwrap_methods(metric: Metric, *names: str) -> None:
    own = vars(metric)
    for name in names:
        if isinstance(own.get(name), Wrapped):
            own[name] = own[name].original
            if name not in ("update", "compute") and own[name] == getattr(type(metric), name).__get__(metric):
                del own[name]


def syncs_with_all_ranks(metric: Metric) -> bool:
    """A metric with its own group or gather function keeps them."""
    return metric.process_group is None and metric.dist_sync_fn is None


@torch.compiler.disable
def _stamped(metric: Running, update: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    windows.stamp_next_update(metric)
    return update(*args, **kwargs)


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
