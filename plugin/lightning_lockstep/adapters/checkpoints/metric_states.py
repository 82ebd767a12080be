"""The states of all Metrics in a checkpoint, whether they are logged or computed by hand."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torchmetrics import Metric
from torchmetrics.wrappers import MinMaxMetric

from lightning_lockstep.adapters.checkpoints.points import named_receivers
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.metrics import Metrics
from lightning_lockstep.comm.records import Field, Fields, Part, Parts
from lightning_lockstep.metrics.metric_paths import metric_paths
from lightning_lockstep.metrics.metric_states import MetricState, SavedMetric, clear, read_state, state_field

ByRank = dict[str, dict[int, MetricState]]  # by the Metric's path, and then by the rank


def layer_path(name: str) -> str:
    """The path of the Metric that has this name among the module's layers."""
    return f"self.{name}"


class NamedMetrics:
    """The Metrics that can be reached from the module, the callbacks or the data module, by their paths."""

    def __init__(self, context: Context, metrics: Metrics) -> None:
        self._context = context
        self._metrics = metrics
        self._found: dict[str, Metric] = {}
        self._metrics_made_at_search: int | None = None

    def all(self, searches: bool = True) -> dict[str, Metric]:
        """A search is slow, so it is repeated only if Metrics have been made since."""
        if self._metrics_made_at_search is None or (searches and self._metrics_made_at_search != self._metrics.made):
            context = self._context
            layers = context.module.named_modules()
            self._found = {layer_path(path): layer for path, layer in layers if isinstance(layer, Metric)}
            known = set(map(id, self._found.values()))
            roots = {**named_receivers(context), "the data module": context.trainer.datamodule}
            self._found.update(each for each in metric_paths(roots, context.trainer) if id(each[1]) not in known)
            self._metrics_made_at_search = self._metrics.made
        return self._found

    def save(self, searches: bool = True) -> dict[str, SavedMetric]:
        return {path: self._metrics.saved(metric) for path, metric in self.all(searches).items()}

    def extremes(self) -> dict[str, dict[str, torch.Tensor]]:
        """A MinMaxMetric keeps the least and greatest value that it has computed outside its states."""
        found = ((path, metric) for path, metric in self.all().items() if isinstance(metric, MinMaxMetric))
        return {path: {"min_val": metric.min_val.cpu(), "max_val": metric.max_val.cpu()} for path, metric in found}

    def restore(self, everyone: list[dict[str, MetricState]], extremes: dict[str, dict[str, torch.Tensor]]) -> None:
        """`everyone` has each saved rank's states. They are dealt out, so each counts once on any number of ranks.

        The state of a Metric that had seen nothing is empty.
        """
        agreement = self._context.agreement
        for path, metric in self.all().items():
            if any(path in states for states in everyone):
                clear(metric)  # It may hold rank 0's `state_dict`, or what an earlier fit in this process has left.
                own = everyone[agreement.rank :: agreement.size]
                self._metrics.absorb(metric, [states[path] for states in own if states.get(path)])
            for name, value in extremes.get(path, {}).items():
                setattr(metric, name, value.to(metric.device))


class _Name(NamedTuple):
    path: str


class MirroredMetrics:
    """For `rescue_dir`: every rank's states on every rank. Changes ride in the exchanges around each update.

    `states` is replaced and never changed, so a mark can keep it.
    """

    def __init__(self, context: Context, metrics: Metrics, named: NamedMetrics) -> None:
        self.states: ByRank = {}
        self._context = context
        self._metrics = metrics
        self._named = named
        self._sent: dict[str, list[Any]] = {}

    def outgoing(self) -> Fields:
        engine, trainer = self._context.engine, self._context.trainer
        if not engine.trains or (engine.in_batch and (not trainer.training or trainer.fit_loop._should_accumulate())):
            return {}  # A rescue goes back to before these batches.
        fields = {}
        for path, metric in self._named.all(searches=not engine.in_batch).items():
            stamps = _stamps(metric)
            if not _are_same(stamps, self._sent.get(path)):
                self._sent[path] = stamps
                field, value = self._field(path, metric, self._metrics.own_state(metric))
                fields[field] = value
        return fields

    def incoming(self, parts: Parts) -> None:
        for name in (name for name in parts if type(name) is _Name):
            by_rank = dict(self.states.get(name.path, {}))
            for part in parts[name]:
                assert part.rank is not None
                earlier = by_rank.pop(part.rank, {})
                if part.field.size != 0:
                    by_rank[part.rank] = _joined(earlier, part)
            self.states = {**self.states, name.path: by_rank}

    def _field(self, path: str, metric: Metric, state: MetricState | None) -> tuple[Field, Any]:
        """Of a list only the new entries travel, after the number of those that the ranks have."""
        name: Hashable = _Name(path)
        if state is None:
            return Field(name, 0, per_rank=True), ()
        known = self.states.get(path, {}).get(self._context.agreement.rank, {})
        news = {}
        for entry, value in state.items():
            start = _common_length(known.get(entry, []), value) if isinstance(value, list) else None
            news[entry] = value if start is None else [torch.tensor(start), *value[start:]]
        field, numbers = state_field(name, None, metric, news)
        return field._replace(per_rank=True), numbers


def _joined(earlier: MetricState, part: Part) -> MetricState:
    return {
        entry: [*earlier.get(entry, [])[: int(value[0])], *value[1:]] if isinstance(value, list) else value
        for entry, value in read_state(part).items()
    }


def _common_length(known: list[Any], items: list[Any]) -> int:
    """A list only grows until it is reset, so its last known entry shows whether it is still the same list."""
    if not 0 < len(known) <= len(items) or not isinstance(last := items[len(known) - 1], torch.Tensor):
        return 0
    return len(known) if torch.equal(known[-1], last.cpu()) else 0


def _stamps(metric: Metric) -> list[Any]:
    """Each state, and a number that changes when it is written to."""
    values = [getattr(metric, name) for name in metric._defaults]
    # Inference tensors have no version counter, so only `_update_count` shows their changes.
    versions = [len(value) if isinstance(value, list) else value.is_inference() or value._version for value in values]
    return [values, [metric._update_count, *versions]]


def _are_same(stamps: list[Any], earlier: list[Any] | None) -> bool:
    if earlier is None or stamps[1] != earlier[1]:
        return False
    return all(now is then for now, then in zip(stamps[0], earlier[0], strict=True))
