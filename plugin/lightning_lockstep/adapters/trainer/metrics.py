"""torchmetrics' sync, replaced by one that copes with empty ranks and goes through the agreement."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.metrics.metric_states import (
    MetricState,
    absorb,
    can_pool,
    contribution,
    merge_into,
    merged,
    snapshot,
)

_NAME = "a metric's compute()"
_MOST_ITEMS = 256  # a longer list or dict holds data
States = list[MetricState | None]


class Metrics:
    """The Metric objects of the module and its callbacks."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._known: dict[int, Metric] = {}
        self._batch_states: dict[int, MetricState] = {}
        self._fetched: dict[int, States] = {}
        self._set_aside: dict[int, _SetAside] = {}
        self._while_set_aside = Patches()

    def discover(self) -> None:
        for metric in self._find():
            self.adopt(metric)

    def adopt(self, owner: nn.Module) -> None:
        for metric in _metrics_in(owner):
            # A metric with its own group or gather function keeps them.
            if id(metric) not in self._known and metric.process_group is None and metric.dist_sync_fn is None:
                self._known[id(metric)] = metric
                self._context.patches.wrap(metric, "_sync_dist", partial(self._sync, metric))
                self._context.patches.wrap(metric, "sync", partial(self._note_batch_state, metric))

    def states(self, metric: Metric) -> States:
        """This rank's state of a metric, and of those that it wraps."""
        self.adopt(metric)
        return [self._contribution(part) for part in _metrics_in(metric)]

    def batch_state(self, metric: Metric) -> MetricState | None:
        """The state of the last `metric(...)` call alone, if that is all that its value depends on."""
        return self._batch_states.get(id(metric)) if not metric._modules or len(_metrics_in(metric)) == 1 else None

    def compute_batch(self, metric: Metric, states: Sequence[MetricState]) -> Any:
        """The metric's value for these ranks' `batch_state`s. It runs on every step, so it skips torchmetrics' sync."""
        own = {name: getattr(metric, name) for name in metric._defaults}
        vars(metric).update(merged(metric, states))
        try:
            value = type(metric).compute(metric)
        finally:
            vars(metric).update(own)
        return value.squeeze() if isinstance(value, torch.Tensor) and value.numel() == 1 else value

    def compute(self, metric: Metric, everyone: Sequence[States]) -> Any:
        """The metric's value for these ranks' `states`, without communicating."""
        parts = _metrics_in(metric)
        self.adopt(metric)
        counts = [part._update_count for part in parts]
        for position, part in enumerate(parts):
            self._fetched[id(part)] = [states[position] for states in everyone]
            part._computed, part._update_count = None, max(1, part._update_count)
        try:
            return metric.compute()
        finally:
            self._fetched.clear()
            for part, count in zip(parts, counts, strict=True):
                part._computed, part._update_count = None, count

    def forget_computed(self) -> None:
        """A rank that skips an update would answer the next `compute()` from its cache, leaving others waiting."""
        for metric in self._known.values():
            metric._computed = None

    def set_aside(self) -> None:
        """Until `put_back`, metrics work as always, but what they are given counts for nothing."""
        for metric in [*self._known.values(), *self._find()] if not self._set_aside else ():
            if id(metric) not in self._set_aside:
                self._set_aside[id(metric)] = aside = _SetAside(metric)
                self._while_set_aside.wrap(metric, "forward", aside.forward)
                self._while_set_aside.wrap(metric, "reset", aside.reset)

    def put_back(self) -> None:
        if self._set_aside:
            self._while_set_aside.undo()
        while self._set_aside:
            self._set_aside.popitem()[1].put_back()

    def drop_copies(self) -> None:
        """For ranks that began as copies of the caller: what its metrics had seen must count once, not once a rank."""
        if self._context.agreement.rank:
            for metric in self._known.values():
                metric.reset()

    def hand_to_first_rank(self) -> None:
        """For ranks that end with the call: all call this, and the caller's metrics then hold what all have seen."""
        metrics = [metric for metric in _metrics_in(self._context.module) if id(metric) in self._known]
        everyone = self._context.agreement.gather_objects("collecting metrics", [contribution(m) for m in metrics])
        for metric, states in zip(metrics, zip(*everyone, strict=False), strict=False):
            if any(state is not None for state in states[1:]) and metric.sync_on_compute:
                absorb(metric, states)

    def absorb(self, metric: Metric, everyone: Sequence[States]) -> None:
        """Make these ranks' `states` this rank's own, to go on updating."""
        for part, states in zip(_metrics_in(metric), zip(*everyone, strict=True), strict=True):
            if len(states) > 1 and not can_pool(part):
                self._context.notices.once(
                    "pooling",
                    f"{type(part).__name__} cannot pool the states of more ranks than are running now, so its value "
                    "for this epoch leaves some samples out.",
                )
            absorb(part, states if can_pool(part) else states[:1])

    @torch.compiler.disable
    def _sync(self, metric: Metric, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        states = self._fetched.get(id(metric))
        if states is None:
            if kwargs.get("process_group") is not None:
                return original(*args, **kwargs)
            self._context.engine.collectives.announce()
            mine = self._contribution(metric)
            states = self._context.agreement.gather_objects(_NAME, mine)
        return merge_into(metric, states)

    @torch.compiler.disable
    def _note_batch_state(self, metric: Metric, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not metric._should_unsync:  # only within `forward`, while the state is that of the batch alone
            self._batch_states[id(metric)] = snapshot(metric)
        original(*args, **kwargs)

    def _contribution(self, metric: Metric) -> MetricState | None:
        aside = self._set_aside.get(id(metric))
        return contribution(metric) if aside is None else aside.contribution

    def _find(self) -> Iterator[Metric]:
        """Those in the module and in the callbacks' attributes, also where a plain list or dict holds them."""
        module = self._context.module
        yield from _metrics_in(module)
        for owner in (*module.modules(), *self._context.trainer.callbacks):
            for name, value in vars(owner).items():
                if name != "_modules" and (isinstance(value, nn.Module) or type(value) in (dict, list, tuple)):
                    yield from _metrics_among(value, depth=2)


class _SetAside:
    """A metric's state from before a batch that does not count. It follows a `reset()` in that batch."""

    def __init__(self, metric: Metric) -> None:
        self._metric, self._in_forward = metric, False
        self._remember()

    @property
    def contribution(self) -> MetricState | None:
        return self._state if self._has_seen_any and not self._in_forward else None

    @torch.compiler.disable
    def forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._in_forward = True
        try:
            return forward(*args, **kwargs)
        finally:
            self._in_forward = False

    @torch.compiler.disable
    def reset(self, reset: Callable[[], None]) -> None:
        reset()
        if not self._in_forward:  # which resets the metric for a moment
            self._remember()

    def put_back(self) -> None:
        for name, value in self._state.items():
            setattr(self._metric, name, value)
        self._metric._update_count = self._update_count
        if not self._metric.sync_on_compute:  # any other's cached value is that of all ranks, which all have cached
            self._metric._computed = None

    def _remember(self) -> None:
        self._state, self._update_count = snapshot(self._metric), self._metric._update_count
        self._has_seen_any = contribution(self._metric) is not None


def _metrics_in(owner: nn.Module) -> list[Metric]:
    return [module for module in owner.modules() if isinstance(module, Metric)]


def _metrics_among(value: Any, depth: int) -> Iterator[Metric]:
    if isinstance(value, nn.Module):
        yield from _metrics_in(value)
    elif depth and type(value) in (dict, list, tuple):
        for item in islice(value.values() if type(value) is dict else value, _MOST_ITEMS):
            yield from _metrics_among(item, depth - 1)
