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
    """Matches one rank's update with the other ranks' updates of the same metric in the same batch.

    `batch` counts from the last exchange, and `repeat` counts the metric's earlier updates in that batch.
    """

    metric: str
    batch: int
    repeat: int


class Update(NamedTuple):
    """One call of a MeanMetric's `update` on one rank.

    Attributes:
        weight: The weight that it is to have. None stands for this rank's share of the samples, so that all ranks'
            weights add up to 1.
        added_value: What it has added to the state `mean_value`.
        added_weight: What it has added to the state `weight`.
        suffix: What the names of those states end in, if they are a slot of a `Running`.
    """

    name: UpdateName
    value: LocalValue
    weight: Any
    added_value: Any
    added_weight: Any
    nan_strategy: str | float
    suffix: str = ""

    def correct(self, state: MetricState, whole: GlobalValue) -> None:
        """Replace what this update has added to `state` with its share of `whole`, which is one process's value.

        It changes the states directly, since the metric's own `update` would make the host wait for the device.
        """
        total_name, weight_name = f"mean_value{self.suffix}", f"weight{self.suffix}"
        value: torch.Tensor = like(state[total_name], whole.value)
        weight = self.value.weight / whole.divisor if self.weight is None else self.weight
        if isinstance(self.nan_strategy, float):
            value = value.nan_to_num(self.nan_strategy)
        elif self.nan_strategy != "disable":
            weight = weight * (value == value).to(value.dtype)  # A NaN gets no weight.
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
