"""A `MeanMetric` that is given a batch's loss gets one process's loss, once for all ranks.

The update is made at once, so that the step can read its own value. The next exchange joins the ranks' values, and each
rank then replaces what it had added with its share of the result. A `compute()` before that exchange makes the same
correction to the states that it gathers.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import MeanMetric, Metric
from torchmetrics.wrappers import Running

from lightning_lockstep import callers
from lightning_lockstep.adapters.metrics.mean_updates import Update, UpdateName, fields_of
from lightning_lockstep.adapters.metrics.registry import unwrap_methods, wrap_method
from lightning_lockstep.adapters.metrics.stand_ins import SetAside
from lightning_lockstep.comm.records import Fields, Parts, by_name
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.data.structures import map_tensors
from lightning_lockstep.engine.step import Engine
from lightning_lockstep.losses.replay.joining import GlobalValue
from lightning_lockstep.losses.replay.pairs import as_number, as_numbers
from lightning_lockstep.losses.replay.values import LocalValue
from lightning_lockstep.losses.step_loss import like
from lightning_lockstep.losses.tags import Node, Opaque, Shared, Tag
from lightning_lockstep.metrics import windows
from lightning_lockstep.metrics.metric_states import MetricState

if TYPE_CHECKING:
    from lightning_lockstep.adapters.metrics.run import RunMetrics


class HeldUpdate(NamedTuple):
    """An update that has yet to be joined with the other ranks'.

    `holder` is the metric whose states have what it added: `metric` itself, a `Running` around it, or None if they have
    been reset since.
    """

    metric: Any
    holder: Metric | None
    part: BatchPlan | None  # of a split batch
    update: Update


class MeanMetrics:
    """Wraps the metrics' methods to see their updates. `held` has those that were made since the last exchange."""

    def __init__(self, engine: Engine, run: "RunMetrics", set_aside: SetAside) -> None:
        self.held: list[HeldUpdate] = []
        self._engine = engine
        self._losses = engine.losses
        self._run = run
        self._set_aside = set_aside
        self._wrapped: Any = WeakIdKeyDictionary()  # by metric, the names of its methods that we have wrapped
        self._origins: Any = WeakIdKeyDictionary()  # by MeanMetric, where in the user's code it was made, or ""
        self._paths: Any = WeakIdKeyDictionary()  # by metric, its name on all ranks, or None if it has none
        self._made_on_line = Counter[str]()
        self._batch = 0
        self._sent: list[HeldUpdate] = []

    @property
    def are_in_use(self) -> bool:
        return len(self._origins) > 0

    def watch_older(self, metrics: Iterable[Metric]) -> None:
        """Watch metrics whose construction was not seen, since they were made before the run."""
        for metric in metrics:
            self._watch(metric)

    def watch_new(self, metric: Metric) -> None:
        """Watch a metric that has just been made, and note where, so that the ranks can tell which one they mean.

        Metrics from one line are numbered in order. That is not done within a batch, where ranks may make different
        numbers of them.
        """
        self._watch(metric)
        if metric in self._origins and not self._losses.recorder.is_recording:
            line = _users_line()
            self._origins[metric] = f"number {self._made_on_line[line]} from {line}"
            self._made_on_line[line] += 1

    def next_batch(self) -> None:
        """For a loop in which a batch may begin without an exchange after the last one's updates."""
        self._batch += 1

    def latest(self, metric: Metric) -> list[LocalValue]:
        """What the metric was last given, for each part of the batch, if that has yet to be joined."""
        updates = [held.update for held in self.held if held.metric is metric]
        return [update.value for update in updates if update.name == updates[-1].name]

    def close(self) -> None:
        for metric, names in list(self._wrapped.items()):
            unwrap_methods(metric, *names)

    # Joining in an exchange

    def outgoing(self) -> Fields:
        self._sent = self.held
        self.held = []
        self._batch = 0
        self._made_on_line.clear()
        return fields_of(held.update for held in self._sent) if self._sent else {}

    def incoming(self, parts: Parts) -> None:
        joined = self._join(parts)
        for metric, holder, _, update in self._sent:
            if holder is not None:
                whole = joined[update.name]
                update.correct(self._set_aside.counted_state(holder), whole)
                # A metric that syncs keeps its cached value, which is `as_if_joined` already and is cached on all
                # ranks.
                if not holder.sync_on_compute:
                    holder._computed = None
                if metric._forward_cache is not None:
                    metric._forward_cache = like(metric.mean_value, whole.value)
                    self._run.on_batch_value_joined(metric)
        self._sent = []

    # Joining in a `compute()`

    def unjoined(self, metric: Metric) -> list[Update]:
        """The held updates that are in the metric's states, as numbers on the host."""
        on_host = partial(as_numbers, stays_on_device=False)
        return [map_tensors(on_host, held.update) for held in self.held if held.holder is metric]

    def as_if_joined(self, everyone: Sequence[tuple[MetricState | None, list[Update]]]) -> list[MetricState | None]:
        """Each rank's state as it will be after the next exchange, from its present one and its `unjoined` updates."""
        joined = self._join(by_name([fields_of(updates) for _, updates in everyone]))
        states = [None if state is None else dict(state) for state, _ in everyone]
        for state, (_, updates) in zip(states, everyone, strict=True):
            if state is not None:
                for update in updates:
                    update.correct(state, joined[update.name])
        return states

    def _join(self, parts: Parts) -> dict[UpdateName, GlobalValue]:
        joined = {name: self._losses.joined(name, parts[name], parts) for name in parts if type(name) is UpdateName}
        for whole in joined.values():
            self._losses.mention(whole, "the value in a MeanMetric")
        return joined

    # The metrics' methods

    def _watch(self, metric: Metric) -> None:
        if not self._losses.recorder.is_enabled or metric in self._wrapped:
            return
        wrappers: dict[str, Callable[..., Any]]
        if type(metric).update is MeanMetric.update:  # type: ignore[comparison-overlap]
            wrappers = {"update": self._update, "forward": self._forward, "reset": self._reset}
            self._origins[metric] = ""
        elif isinstance(metric, Running):
            wrappers = {"update": self._fill_slot, "forward": self._fill_slot, "reset": self._reset}
        else:
            wrappers = {"update": self._update_unrecorded}
        for name, wrapper in wrappers.items():
            wrap_method(metric, name, partial(wrapper, metric))
        self._wrapped[metric] = tuple(wrappers)

    def _update_unrecorded(self, metric: Metric, update: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Hide any other metric's update from the loss's recorder, unless it is part of a call that returns a value."""
        if torch.compiler.is_dynamo_compiling() or metric._enable_grad:
            return update(*args, **kwargs)
        with self._losses.recorder.paused():
            return update(*args, **kwargs)

    @torch.compiler.disable
    def _forward(self, metric: Metric, forward: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
        """A MeanMetric returns the number that it is given, so the result gets that number's tag.

        torchmetrics may call `update` twice on the way, of which only the last is held.
        """
        recorder = self._losses.recorder
        earlier = self.held.copy()
        with recorder.paused():
            result = forward(value, *args, **kwargs)
            if recorder.tape is not None and isinstance(result, torch.Tensor):
                recorder.tape.put(result, self._source_of(value))
        self.held = earlier + self.held[len(earlier) :][-1:]
        return result

    @torch.compiler.disable
    def _update(self, metric: Any, update: Callable[..., None], value: Any, weight: Any = None) -> None:
        losses = self._losses
        with losses.recorder.paused():
            if (source := self._source_of(value)) is None:
                return update(value, weight)
            value_before, weight_before = metric.mean_value.clone(), metric.weight.clone()
            update(value, weight)
            plan = self._run.running_plan()
            part = self._engine.part
            name = UpdateName(self._name_of(metric), self._batch, repeat=0)
            repeat = sum(held.update.name[:2] == name[:2] and held.part is part for held in self.held)
            made = Update(
                name=name._replace(repeat=repeat),
                value=losses.local_value(as_number(value, losses.stay_on_device), source, plan.count),
                weight=self._weight_of(metric, weight),
                added_value=(metric.mean_value - value_before).detach(),
                added_weight=(metric.weight - weight_before).detach(),
                nan_strategy=metric.nan_strategy,
            )
            self.held.append(HeldUpdate(metric=metric, holder=metric, part=part, update=made))

    @torch.compiler.disable
    def _reset(self, metric: Metric, reset: Callable[[], None]) -> None:
        reset()
        self._note_reset(metric)

    @torch.compiler.disable
    def _fill_slot(self, metric: Running, update: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A Running updates the metric that it wraps, moves the states to a slot of its own, and resets that metric."""
        suffix = f"_{windows.next_slot(metric)}"
        start = len(self.held)
        result = update(*args, **kwargs)
        if self._run.running_plan().count:
            self._note_reset(metric, suffix)
        for place, held in enumerate(self.held[start:], start):
            if held.metric is metric.base_metric:
                self.held[place] = held._replace(holder=metric, update=held.update._replace(suffix=suffix))
        return result

    def _note_reset(self, metric: Metric, suffix: str | None = None) -> None:
        """Note that the metric, or one slot of it, has been reset. Its updates stay held for the other ranks' sake."""
        for place, held in enumerate(self.held):
            if held.holder is metric and suffix in (None, held.update.suffix):
                self.held[place] = held._replace(holder=None)

    def _weight_of(self, metric: MeanMetric, given: Any) -> Any:
        if given is not None and metric.nan_strategy != "disable":  # With that, torchmetrics ignores weights.
            return self._run.running_plan().without_padding(given)
        # No other rank's share is added to a metric that does not sync, so the whole batch counts in it.
        return None if metric.sync_on_compute or self._engine.part is not None else 1.0

    def _source_of(self, value: Any) -> Tag:
        """The tag of a value that describes the whole batch, as a loss does. None for one that counts as a sample."""
        is_one_number = not isinstance(value, torch.Tensor) or value.numel() == 1
        source = self._losses.source_of(value) if is_one_number and self._run.running_plan().count else None
        return source if isinstance(source, Node | Opaque | Shared) else None

    def _name_of(self, metric: Metric) -> str:
        """A metric goes by its path, or else by where it was made and the line that updates it."""
        if metric not in self._paths:
            self._paths[metric] = None
            for path, found in self._run.paths():
                self._paths[found] = path
        return self._paths[metric] or f"{self._origins[metric]} at {_users_line()}"


def _users_line() -> str:
    frame = callers.nearest_caller("torchmetrics", "torch", "copy")
    return f"{callers.module_of(frame)}:{frame.f_lineno}"
