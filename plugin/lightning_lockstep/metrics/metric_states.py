"""Merging the states of a torchmetrics Metric, whatever each rank has seen."""

from collections.abc import Hashable, Sequence
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import nn
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_sum
from torchmetrics.wrappers import ClasswiseWrapper, Running

from lightning_lockstep.comm.records import Field, Part
from lightning_lockstep.data.columns import in_turns
from lightning_lockstep.metrics import windows

MetricState = dict[str, Any]


class SavedMetric:
    """A copy of a metric's state, to which the metric can be taken back any number of times.

    Copies are made outside inference mode, or a metric that is restored in evaluation could not be updated in training.
    """

    def __init__(self, metric: Metric) -> None:
        with torch.inference_mode(False):
            self._metric = metric
            self.state = snapshot(metric)
            self._update_count = metric._update_count
            self._position = _position(metric)

    @property
    def contribution(self) -> MetricState | None:
        """What `contribution(metric)` was when the copy was made."""
        return _contribution(self._metric, self.state, self._update_count, self._position)

    def restore(self) -> None:
        """A state that was added after the copy, as by the metric's constructor, goes back to its default."""
        with torch.inference_mode(False):
            _assign(self._metric, _cloned({**self._metric._defaults, **self.state}))
        self._metric._update_count = self._update_count
        if isinstance(self._metric, Running):
            windows.move_to(self._metric, self._position)


def metrics_in(owner: nn.Module) -> list[Metric]:
    """For a Metric, that is itself and all that it wraps."""
    return [module for module in owner.modules() if isinstance(module, Metric)]


def snapshot(metric: Metric) -> MetricState:
    return _cloned(_values(metric))


def contribution(metric: Metric) -> MetricState | None:
    """This rank's state for a sync. None if it has seen nothing, since it must then not count in a mean or a stack."""
    return _contribution(metric, _values(metric), metric._update_count, _position(metric))


def merged(metric: Metric, states: Sequence[MetricState]) -> MetricState:
    """The state of all ranks, in the form that torchmetrics' own sync leaves it in.

    That sync needs equal dtypes, dimensions and list lengths on all ranks, which a rank without samples breaks.
    """
    whole = {}
    device = metric.device
    for name, reduce in metric._reductions.items():
        parts = [state[name] for state in states]
        items: Any
        if isinstance(parts[0], list):
            # One entry from each rank in turn is the order of the steps, and so of the data set.
            items = in_turns(parts)
            items = [item.to(device) if isinstance(item, torch.Tensor) else item for item in items]
        elif reduce is dim_zero_sum and len(parts) == 1:
            items = parts[0].to(device)
            reduce = None
        else:
            items = [part.to(device) for part in parts]
            if reduce is not dim_zero_cat:
                items = torch.stack(items)
        whole[name] = reduce(items) if callable(reduce) and len(items) else items
    return whole


def merge_into(metric: Metric, states: Sequence[MetricState | None]) -> None:
    """Give the metric the ranks' merged state. It can then be computed, but perhaps not updated."""
    if present := [state for state in states if state is not None]:
        _assign(metric, merged(metric, present))


def state_field(name: Hashable, key: Hashable, metric: Metric, state: MetricState) -> tuple[Field, Any]:
    """A state as a field of a record, and the value to send for it. The field's `spec` is `key` and the layout.

    The state's names may be paths to submetrics. A state that is only sums is added up in the record, any other gets a
    place for each rank, and one that is not made of plain tensors is pickled.
    """
    tensors = []
    layout = []
    is_summed = True
    for entry, value in state.items():
        is_list = isinstance(value, list)
        kinds = []
        for item in value if is_list else [value]:
            if not isinstance(item, torch.Tensor) or item.is_sparse or item.is_complex():
                return Field(name, None, (key, ())), state
            tensors.append((item.float() if item.dtype is torch.bfloat16 else item).numpy(force=True))
            kinds.append((item.shape, item.dtype))
        layout.append((entry, is_list, tuple(kinds)))
        is_summed &= not is_list and _reduction(metric, entry) is dim_zero_sum
    if not tensors:
        return Field(name, None, (key, ())), state
    numbers = np.concatenate(tensors, axis=None, dtype=np.float64)
    return Field(name, len(numbers), (key, tuple(layout)), per_rank=not is_summed), numbers


def read_state(part: Part) -> MetricState:
    """The state that `state_field` made these numbers from."""
    if part.field.size is None:
        return part.value
    state = {}
    start = 0
    for entry, is_list, kinds in part.field.spec[1]:  # type: ignore[index]
        tensors = []
        for shape, dtype in kinds:
            stop = start + shape.numel()
            tensors.append(torch.tensor(part.value[start:stop].reshape(shape), dtype=dtype))
            start = stop
        state[entry] = tensors if is_list else tensors[0]
    return state


def can_pool(metric: Metric) -> bool:
    """Whether several ranks' states can become one that takes further updates. PearsonCorrCoef's only stack."""
    return all(reduce or isinstance(metric._defaults[name], list) for name, reduce in metric._reductions.items())


def pooled_state(metric: Metric, states: Sequence[MetricState]) -> MetricState:
    """As `merged`, but in the form of one rank's state. Several states need a metric that `can_pool`."""
    whole = merged(metric, states)
    for name, value in whole.items():
        if isinstance(value, torch.Tensor) and isinstance(metric._defaults[name], list):
            whole[name] = [value]
        elif isinstance(value, torch.Tensor) and len(states) == 1 and metric._reductions[name] is None:
            whole[name] = value[0]
    return whole


def absorb(metric: Metric, states: Sequence[MetricState | None]) -> None:
    """As `merge_into`, but so that the metric can go on being updated."""
    if not (present := [state for state in states if state is not None]):
        return
    if isinstance(metric, Running):
        ring, position = windows.latest_updates(metric, present)
        for slot, parts in enumerate(ring):
            whole = pooled_state(metric.base_metric, parts)
            _assign(metric, {f"{name}_{slot}": value for name, value in whole.items()})
        windows.move_to(metric, position)
    else:
        _assign(metric, pooled_state(metric, present))
    metric._computed = None
    metric._update_count = max(1, metric._update_count)


def clear(metric: Metric) -> None:
    """Put the metric's own states back to their defaults.

    Unlike `reset`, this leaves alone the metrics that it wraps, and skips whatever a subclass does in that method.
    """
    _assign(metric, _cloned(metric._defaults))
    metric._update_count = 0
    metric._computed = None


def _assign(metric: Metric, state: MetricState) -> None:
    for name, value in state.items():
        setattr(metric, name, value)


def _cloned(state: MetricState) -> MetricState:
    return {name: value.clone() if isinstance(value, torch.Tensor) else copy(value) for name, value in state.items()}


def _values(metric: Metric) -> MetricState:
    return {name: getattr(metric, name) for name in metric._defaults}


def _position(metric: Metric) -> windows.Position:
    if isinstance(metric, Running) and metric._defaults:  # One that is still being made has no slots yet.
        return windows.position_of(metric)
    return windows.Position(0, {})


def _reduction(metric: Metric, path: str) -> Any:
    owner, _, name = path.rpartition(".")
    part: Any = metric.get_submodule(owner)
    return part._reductions[name]


def _contribution(metric: Metric, state: MetricState, updates: int, position: windows.Position) -> MetricState | None:
    if isinstance(metric, ClasswiseWrapper):  # It shows the states of the metric that it wraps as its own.
        return None
    # A MetricCollection shares states among its members without counting their updates.
    has_changed = (not _is_default(state[name], metric._defaults[name]) for name in state)
    if not (updates or position.updates or any(has_changed)):
        return None
    return {**state, windows.AGES: windows.ages(metric, position)} if isinstance(metric, Running) else state


def _is_default(value: Any, default: Any) -> bool:
    if isinstance(value, list):
        return not value
    return isinstance(default, torch.Tensor) and value.shape == default.shape and bool((value == default).all())
