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
from torchmetrics import MeanMetric, Metric

from lightning_lockstep.adapters.patches import Wrapped
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.comm.records import Field, Fields, Parts
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.losses.replay.pairs import as_number
from lightning_lockstep.losses.replay.values import LocalValue
from lightning_lockstep.losses.sites import calling_site
from lightning_lockstep.losses.tags import Node, Opaque, Shared


class _UpdateName(NamedTuple):
    """The ranks' updates are joined by the line that made them, and the first from a line with the others' first."""

    place: str
    repeat: int


class HeldUpdate(NamedTuple):
    """`weight` is the user's. The last two are what the update has added to the metric's states."""

    metric: Any
    name: _UpdateName
    part: BatchPlan | None
    value: LocalValue
    weight: Any
    added_value: torch.Tensor
    added_weight: torch.Tensor


class MeanMetrics:
    """`held` has the updates since the last exchange. While a batch runs in parts, `part` is the present one's plan."""

    def __init__(self, context: Context, on_joined: Callable[[Metric], None]) -> None:
        self.held: list[HeldUpdate] = []
        self.part: BatchPlan | None = None
        self._engine = context.engine
        self._losses = context.engine.losses
        self._on_joined = on_joined
        self._watched: Any = WeakIdKeyDictionary()
        self._sent: list[HeldUpdate] = []
        context.patches.defer(self._undo)

    def watch(self, metric: Metric) -> None:
        """A metric gives itself an `update` as it is made, so a patch on its class would not be seen."""
        if self._losses.recorder.is_enabled and metric not in self._watched:
            self._watched[metric] = None
            is_mean = type(metric).update is MeanMetric.update  # type: ignore[comparison-overlap]
            vars(metric)["update"] = Wrapped(metric.update, partial(self._update if is_mean else self._skip, metric))

    def latest(self, metric: Metric) -> list[LocalValue]:
        """What the metric was last given, for each part of the batch, if that has yet to be joined."""
        updates = [update for update in self.held if update.metric is metric]
        return [update.value for update in updates if update.name == updates[-1].name]

    def outgoing(self) -> Fields:
        self._sent = self.held
        self.held = []
        fields: dict[Field, Any] = {}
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
            metric, whole = update.metric, joined[update.name]
            if metric._update_count == 0:  # It has been reset since.
                continue
            value = torch.as_tensor(whole.value, dtype=metric.mean_value.dtype, device=metric.device)
            weight = update.value.weight / whole.divisor if update.weight is None else update.weight
            metric.mean_value = metric.mean_value - update.added_value
            metric.weight = metric.weight - update.added_weight
            MeanMetric.update(metric, value, weight)
            metric._computed = None
            if metric._forward_cache is not None:
                metric._forward_cache = value
                self._on_joined(metric)
        self._sent = []

    def _skip(self, metric: Metric, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Any other metric's update need not be recorded, unless it is part of a call that returns a value."""
        if torch.compiler.is_dynamo_compiling() or metric._enable_grad:
            return update(*args, **kwargs)
        with self._losses.recorder.paused():
            return update(*args, **kwargs)

    @torch.compiler.disable
    def _update(self, metric: Any, update: Callable[..., None], value: Any, weight: Any = None) -> None:
        """Any value that is not known to be the whole batch's counts as a sample does, and is left alone."""
        engine, losses = self._engine, self._losses
        with losses.recorder.paused():
            is_one_number = not isinstance(value, torch.Tensor) or value.numel() == 1
            source = losses.source_of(value) if is_one_number and not engine.is_standing_in else None
            if not isinstance(source, Node | Opaque | Shared):
                return update(value, weight)
            value_before, weight_before = metric.mean_value.clone(), metric.weight.clone()
            update(value, weight)
            place = calling_site().place
            earlier = [each for each in self.held if each.name.place == place and each.part is self.part]
            plan = self.part or engine.batch.plan
            held = HeldUpdate(
                metric=metric,
                name=_UpdateName(place, len(earlier)),
                part=self.part,
                value=losses.local_value(as_number(value, losses.stay_on_device), source, plan.count),
                weight=plan.without_padding(weight),
                added_value=(metric.mean_value - value_before).detach(),
                added_weight=(metric.weight - weight_before).detach(),
            )
            self.held.append(held)

    def _undo(self) -> None:
        for metric in list(self._watched):
            if isinstance(update := vars(metric).get("update"), Wrapped):
                vars(metric)["update"] = update.original
