"""A `MeanMetric` that is given a batch's loss gets one process's loss, once for all ranks.

The update is made at once, so that the step can read its own value. The next exchange joins the ranks' values, and each
rank then puts its share of the result in the place of what it had added.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import MeanMetric, Metric, MetricCollection

from lightning_lockstep.adapters.patches import Wrapped
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.comm.records import Field, Fields, Parts
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.losses.replay.pairs import as_number
from lightning_lockstep.losses.replay.values import LocalValue
from lightning_lockstep.losses.sites import calling_site
from lightning_lockstep.losses.step_loss import like
from lightning_lockstep.losses.tags import Node, Opaque, Shared, Tag
from lightning_lockstep.metrics.metric_paths import metric_paths


class _UpdateName(NamedTuple):
    """The ranks' updates are joined by their metric, and the first of one with the others' first.

    A metric goes by its path from the module or a callback, or else by the line that updates it.
    """

    metric: str
    repeat: int


class HeldUpdate(NamedTuple):
    """`weight` is the user's. The last two are what the update has added to the metric's states."""

    metric: Any
    name: _UpdateName
    plan: BatchPlan
    value: LocalValue
    weight: Any
    added_value: torch.Tensor
    added_weight: torch.Tensor


class MeanMetrics:
    """`held` has the updates since the last exchange. `on_joined` gets a metric whose batch value has changed."""

    def __init__(self, context: Context, on_joined: Callable[[Metric], None]) -> None:
        self.held: list[HeldUpdate] = []
        self._context = context
        self._engine = context.engine
        self._losses = context.engine.losses
        self._on_joined = on_joined
        self._watched: Any = WeakIdKeyDictionary()
        self._paths: Any = WeakIdKeyDictionary()
        self._collections: list[MetricCollection] = []
        self._sent: list[HeldUpdate] = []
        context.patches.defer(self._undo)

    def watch(self, metric: Metric) -> None:
        """A metric gives itself an `update` as it is made, so a patch on its class would not be seen."""
        if not self._losses.recorder.is_enabled or metric in self._watched:
            return
        self._watched[metric] = None
        if type(metric).update is MeanMetric.update:  # type: ignore[comparison-overlap]
            vars(metric)["update"] = Wrapped(metric.update, partial(self._update, metric))
            vars(metric)["forward"] = Wrapped(metric.forward, self._forward)
        else:
            vars(metric)["update"] = Wrapped(metric.update, partial(self._update_unrecorded, metric))

    def latest(self, metric: Metric) -> list[LocalValue]:
        """What the metric was last given, for each part of the batch, if that has yet to be joined."""
        updates = [update for update in self.held if update.metric is metric]
        return [update.value for update in updates if update.name == updates[-1].name]

    def outgoing(self) -> Fields:
        self._sent = self.held
        self.held = []
        fields: dict[Field, Any] = {}
        if self._sent:
            parts = Counter[_UpdateName]()
            for update in self._sent:
                fields |= update.value.fields(update.name, part=parts[update.name])
                parts[update.name] += 1
        return fields

    def incoming(self, parts: Parts) -> None:
        joined = {name: self._losses.joined(name, parts[name], parts) for name in parts if type(name) is _UpdateName}
        for whole in joined.values():
            self._losses.mention(whole, "the value in a MeanMetric")
        for update in self._sent:
            if update.metric._update_count > 0:  # Otherwise it has been reset since.
                whole = joined[update.name]
                self._correct(update, whole.value, update.value.weight / whole.divisor)
        for collection in self._collections if self._sent else ():
            # A collection updates only the first of its metrics that are alike, and gives the others its states.
            collection._state_is_copy = False
            collection._compute_groups_create_state_ref(copy=False)
        self._sent = []

    def _correct(self, update: HeldUpdate, whole: Scalar, share: Scalar) -> None:
        """This adds to the states itself, since the metric's own `update` would make the host wait for a device."""
        metric = update.metric
        shown = value = like(metric.mean_value, whole)
        weight = share if update.weight is None or metric.nan_strategy == "disable" else update.weight
        if isinstance(metric.nan_strategy, float):
            value = value.nan_to_num(metric.nan_strategy)
        elif metric.nan_strategy != "disable":
            weight = weight * (value == value)
            value = value.nan_to_num()
        metric.mean_value = (metric.mean_value - update.added_value + value * weight).detach().reshape(())
        metric.weight = (metric.weight - update.added_weight + weight).detach().reshape(())
        metric._computed = None
        if metric._forward_cache is not None:
            metric._forward_cache = shown
            self._on_joined(metric)

    def _update_unrecorded(self, metric: Metric, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Any other metric's update need not be recorded, unless it is part of a call that returns a value."""
        if torch.compiler.is_dynamo_compiling() or metric._enable_grad:
            return update(*args, **kwargs)
        with self._losses.recorder.paused():
            return update(*args, **kwargs)

    @torch.compiler.disable
    def _forward(self, forward: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
        """It returns what it is given, if that is one number."""
        recorder = self._losses.recorder
        with recorder.paused():
            result = forward(value, *args, **kwargs)
            if recorder.tape is not None and isinstance(result, torch.Tensor):
                recorder.tape.put(result, self._source_of(value))
        return result

    @torch.compiler.disable
    def _update(self, metric: Any, update: Callable[..., None], value: Any, weight: Any = None) -> None:
        losses = self._losses
        with losses.recorder.paused():
            if (source := self._source_of(value)) is None:
                return update(value, weight)
            value_before, weight_before = metric.mean_value.clone(), metric.weight.clone()
            update(value, weight)
            path, plan = self._path_of(metric) or calling_site().place, self._engine.running_plan
            earlier = [each for each in self.held if each.name.metric == path and each.plan is plan]
            held = HeldUpdate(
                metric=metric,
                name=_UpdateName(path, len(earlier)),
                plan=plan,
                value=losses.local_value(as_number(value, losses.stay_on_device), source, plan.count),
                weight=plan.without_padding(weight),
                added_value=(metric.mean_value - value_before).detach(),
                added_weight=(metric.weight - weight_before).detach(),
            )
            self.held.append(held)

    def _source_of(self, value: Any) -> Tag:
        """None unless the value is known to be the whole batch's. Any other counts as a sample does."""
        is_one_number = not isinstance(value, torch.Tensor) or value.numel() == 1
        source = self._losses.source_of(value) if is_one_number and not self._engine.is_standing_in else None
        return source if isinstance(source, Node | Opaque | Shared) else None

    def _path_of(self, metric: Metric) -> str | None:
        if metric not in self._paths:
            trainer, module = self._context.trainer, self._context.module
            self._paths[metric] = None
            for path, found in metric_paths({"module": module, "callbacks": trainer.callbacks}, barrier=trainer):
                self._paths[found] = path
            self._collections = [each for each in module.modules() if isinstance(each, MetricCollection)]
        return self._paths[metric]

    def _undo(self) -> None:
        for metric in list(self._watched):
            if isinstance(update := vars(metric).get("update"), Wrapped):
                vars(metric)["update"] = update.original
            if isinstance(vars(metric).get("forward"), Wrapped):
                del vars(metric)["forward"]
