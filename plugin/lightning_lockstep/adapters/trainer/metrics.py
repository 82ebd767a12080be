"""torchmetrics' sync, replaced by one that copes with empty ranks and goes through the agreement."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from lightning_lockstep.adapters.trainer.collectives import Collectives
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.metrics.metric_states import MetricState, absorb, can_pool, contribution, merge_into, snapshot

_NAME = "a metric's compute()"
States = list[MetricState | None]


class Metrics:
    """The Metric objects of the module and its callbacks."""

    def __init__(self, context: Context, collectives: Collectives) -> None:
        self._context, self._collectives = context, collectives
        self._known: dict[int, Metric] = {}
        self._batch_states: dict[int, MetricState] = {}
        self._fetched: dict[int, States] = {}

    def discover(self) -> None:
        owners: list[nn.Module] = [self._context.module]
        for callback in self._context.trainer.callbacks:
            owners += [value for value in vars(callback).values() if isinstance(value, nn.Module)]
        for owner in owners:
            self.adopt(owner)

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
        return [contribution(part) for part in _metrics_in(metric)]

    def batch_state(self, metric: Metric) -> MetricState | None:
        """The state of the last `metric(...)` call alone, if that is all that its value depends on."""
        return self._batch_states.get(id(metric)) if len(_metrics_in(metric)) == 1 else None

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

    def undoer(self) -> Callable[[], None]:
        saved = [(metric, snapshot(metric), metric._update_count) for metric in self._known.values()]

        def undo() -> None:
            for metric, state, count in saved:
                for name, value in state.items():
                    setattr(metric, name, value)
                metric._computed, metric._update_count = None, count

        return undo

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
            self._collectives.announce(_NAME)
            mine = None if self._collectives.standing_in and metric.dist_sync_on_step else contribution(metric)
            states = self._context.agreement.gather_objects(_NAME, mine)
        return merge_into(metric, states)

    @torch.compiler.disable
    def _note_batch_state(self, metric: Metric, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not metric._should_unsync:  # only within `forward`, while the state is that of the batch alone
            self._batch_states[id(metric)] = snapshot(metric)
        original(*args, **kwargs)


def _metrics_in(owner: nn.Module) -> list[Metric]:
    return [module for module in owner.modules() if isinstance(module, Metric)]
