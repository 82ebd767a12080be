"""The metrics of ranks that begin as copies of the caller and end with the call."""

import gc
import weakref
from collections.abc import Callable, Collection

from torchmetrics import Metric

from lightning_lockstep.adapters.metrics.registry import MetricRegistry, syncs_with_all_ranks
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.metrics.metric_paths import metric_paths
from lightning_lockstep.metrics.metric_states import MetricState, absorb, contribution, metrics_in


class InheritedMetrics:
    def __init__(self, context: Context, registry: MetricRegistry) -> None:
        self._context = context
        self._registry = registry
        self._copies: list[weakref.ref[Metric]] = []

    def drop(self) -> None:
        """Reset the copied metrics on all ranks but the caller, so that what they had seen counts only once."""
        if self._context.agreement.rank:
            for metric in filter(syncs_with_all_ranks, self._registry.all()):
                self._copies.append(weakref.ref(metric))
                metric.reset()

    def hand_to_first_rank(self) -> None:
        """All ranks call this, and the caller's metrics then hold what all have seen."""
        agreement = self._context.agreement
        others = agreement.gather_objects("collecting metrics", self._offer() if agreement.rank else ({}, []))
        if agreement.rank:
            return
        paths = {path for states, _ in others for path in states}
        own = self._find(paths, lambda path, _: path)
        for path, metric in own.items():
            absorb(metric, [contribution(metric), *(states.get(path) for states, _ in others[1:])])
        if lost := {name for _, names in others for name in names} | (paths - own.keys()):
            self._context.notices.once(
                "lost metrics",
                f"The other ranks end with this call, and so does what they gave to {', '.join(sorted(lost))}. "
                "Call compute() in a hook, or make the metric an attribute of the module on every rank.",
            )

    def _offer(self) -> tuple[dict[str, MetricState | None], list[str]]:
        """This rank's states by their paths, and the names of those that came from the caller and have no path."""
        if self._copies:
            gc.collect()  # a metric that the module has replaced is not worth a notice
        used = {id(metric): metric for metric in self._registry.all() if _has_states_to_offer(metric)}
        named = self._find(used, lambda _, metric: id(metric))
        unnamed = (used.keys() & {id(copy()) for copy in self._copies}) - set(map(id, named.values()))
        states = {path: contribution(metric) for path, metric in named.items()}
        return states, [f"a global {type(used[key]).__name__}" for key in unnamed]

    def _find(self, wanted: Collection[object], key: Callable[[str, Metric], object]) -> dict[str, Metric]:
        trainer, found = self._context.trainer, {}
        roots = {"model": self._context.module, "callbacks": trainer.callbacks, "datamodule": trainer.datamodule}
        for path, metric in metric_paths(roots, trainer) if wanted else ():
            if key(path, metric) in wanted:
                found[path] = metric
                if len(found) == len(wanted):
                    break
        return found


def _has_states_to_offer(metric: Metric) -> bool:
    syncs = all(part.sync_on_compute and syncs_with_all_ranks(part) for part in metrics_in(metric))
    return syncs and contribution(metric) is not None
