"""A rank's update of a `MeanMetric` with a batch's loss, and how it becomes that rank's share of one process's."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from lightning_lockstep.comm.records import Field
from lightning_lockstep.losses.replay.joining import GlobalValue
from lightning_lockstep.losses.replay.values import LocalValue
from lightning_lockstep.losses.step_loss import like
from lightning_lockstep.metrics.metric_states import MetricState


class UpdateName(NamedTuple):
    """The ranks' updates are joined by their metric and their batch, and the first of one with the others' first.

    `batch` counts from the last exchange.
    """

    metric: str
    batch: int
    repeat: int


class Update(NamedTuple):
    """A `weight` of None stands for the rank's share of 1. The next two are what the update has added to the states.

    In a `Running`, the names of those states end in the `suffix` of their slot.
    """

    name: UpdateName
    value: LocalValue
    weight: Any
    added_value: Any
    added_weight: Any
    nan_strategy: str | float
    suffix: str = ""

    def correct(self, state: MetricState, whole: GlobalValue) -> None:
        """This adds to the states itself, since the metric's own `update` would make the host wait for a device."""
        total_name, weight_name = f"mean_value{self.suffix}", f"weight{self.suffix}"
        value: torch.Tensor = like(state[total_name], whole.value)
        weight = self.value.weight / whole.divisor if self.weight is None else self.weight
        if isinstance(self.nan_strategy, float):
            value = value.nan_to_num(self.nan_strategy)
        elif self.nan_strategy != "disable":
            weight = weight * (value == value).to(value.dtype)
            value = value.nan_to_num()
        state[total_name] = (state[total_name] - self.added_value + value * weight).detach().reshape(())
        state[weight_name] = (state[weight_name] - self.added_weight + weight).detach().reshape(())


def fields_of(updates: Iterable[Update]) -> dict[Field, Any]:
    """One rank's updates for a record. Those of one name come from the parts of a split batch."""
    fields: dict[Field, Any] = {}
    parts = Counter[UpdateName]()
    for update in updates:
        fields |= update.value.fields(update.name, part=parts[update.name])
        parts[update.name] += 1
    return fields
