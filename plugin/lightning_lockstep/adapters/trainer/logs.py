"""Making `self.log` global: each call is held back, merged by name in the next exchange, and then given to Lightning.

So Lightning only ever adds up one process's values. Its own sync stays off, since that pairs the ranks' names by their
order, and runs whenever someone reads.
"""

import math
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torchmetrics import Metric

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.log_calls import CallName, Key, LogCall, Merged, Settings, merged_call
from lightning_lockstep.adapters.trainer.metrics import Metrics
from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.records import Field, Fields, Parts
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.losses.replay.pairs import as_number
from lightning_lockstep.losses.replay.values import LocalValue
from lightning_lockstep.losses.step_loss import LocalLoss
from lightning_lockstep.losses.tags import Join, Reduction
from lightning_lockstep.metrics.metric_states import read_state

_OUTSIDE_BATCHES = BatchPlan.even(1)


class Logs:
    """`held` has the calls since the last exchange."""

    def __init__(self, context: Context, metrics: Metrics) -> None:
        self.held: list[LogCall] = []
        self._context = context
        self._engine = context.engine
        self._losses = context.engine.losses
        self._metrics = metrics
        self._on_device = context.agreement.world.defers_collectives
        self._given: Any = None
        self._sent: list[LogCall] = []

    def watch_values(self) -> None:
        """See what the user passes to `log`, since Lightning makes a copy of it before `hold` is called."""
        if self._losses.recorder.is_enabled:
            self._context.patches.wrap(self._context.module, "log", self._log_unrecorded)

    # Hold

    def hold(self, results: Any, settings: Settings, value: Any, batch_size: Any, group: Any, is_synced: bool) -> None:
        engine = self._engine
        plan = engine.running_plan if engine.in_batch else _OUTSIDE_BATCHES
        if isinstance(value, Metric):
            call = self.metric_call(settings, value, plan.count)
        else:
            ranks = tuple(dist.get_process_group_ranks(group)) if is_synced and group is not None else None
            key = Key(settings, value.dtype == torch.float64, value.is_cpu, ranks)
            call = LogCall(key, value, [], is_synced=is_synced, given=self._given)
            # At an epoch's end, a sum without `sync_dist` may have been reduced by the user already.
            may_be_reduced = settings.fx.endswith("epoch_end") and settings.reduce_fx == "sum" and not is_synced
            call.is_local = settings.rank_zero_only or may_be_reduced
            weight = self._weigh(call, results, plan, batch_size) if settings.reduce_fx == "mean" else plan.count
            source = None if call.is_local or ranks is not None else self._losses.source_of(self._given)
            call.values.append(self._losses.local_value(as_number(value, self._on_device), source, weight))
        adds_up_epoch = settings.fx.endswith("epoch_end") and settings.reduce_fx == "sum" and not call.is_local
        call.counts = not (engine.is_standing_in or (adds_up_epoch and results.has_only_stood_in))
        self.held.append(call)

    def metric_call(self, settings: Settings, metric: Metric, weight: int) -> LogCall:
        """For a Metric as it is now. Its value for the step is exact if its state can travel, and a mean otherwise."""
        call = LogCall(Key(settings._replace(reduce_fx="mean")), metric, [])
        call.is_local = settings.rank_zero_only or not metric.sync_on_compute
        value = metric._forward_cache
        if settings.on_step and isinstance(value, torch.Tensor) and (latest := self._metrics.means.latest(metric)):
            call.values = latest
        elif settings.on_step and isinstance(value, torch.Tensor):
            # Fetching a state from a GPU makes the host wait, which only a step for the loggers is worth.
            if not self._on_device or self._context.trainer._logger_connector.should_update_logs:
                call.state = self._metrics.batch_state(metric)
            if call.state is None and value.numel() == 1:
                call.values = [LocalValue.plain(as_number(value, self._on_device), weight)]
        return call

    def _weigh(self, call: LogCall, results: Any, plan: BatchPlan, batch_size: Any) -> Scalar:
        """A value that the recorder could not trace is weighted by its `batch_size`, or else by this rank's samples."""
        settings = call.key.settings
        weight: Scalar = plan.count
        if batch_size is not None:
            is_tensor = isinstance(batch_size, torch.Tensor)
            weight = as_number(batch_size, self._on_device) if is_tensor else float(batch_size)
            weight = plan.without_padding(weight)
            call.given_size = batch_size
        elif settings.fx.endswith("epoch_end") and results.all_ranks_samples:
            weight = results.own_samples
        if settings.on_epoch and batch_size is not None:
            call.size = weight
        elif settings.on_epoch and self._engine.in_batch:
            whole = self._engine.batch.plan
            call.size = whole.count if whole.is_padded else results.guess_batch_size()
        return weight

    def weigh_loss(self, calls: Iterable[LogCall], loss: torch.Tensor, local: LocalLoss) -> None:
        """After a step that gave a weight. Where it has logged a loss that cannot be followed, that weight counts."""
        for call in calls:
            if call.given is None or call.key.settings.reduce_fx != "mean" or loss.numel() != 1:
                continue
            (own,) = call.values
            if own.terms and not own.remarks:
                continue
            if _is_the_loss(call.given, own.value, loss):
                mean = Reduction(value=loss.detach().reshape(()), join=Join.MEAN, place="", count=local.weight)
                call.values = [self._losses.local_value(own.value, mean, own.weight)]
            elif not local.is_differentiable:  # The weight is 0. A mean over nothing is NaN, and must not count.
                call.counts &= isinstance(own.value, torch.Tensor) or own.value == own.value

    @torch.compiler.disable
    def _log_unrecorded(self, log: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._given = args[1] if len(args) > 1 else kwargs.get("value")
        try:
            with self._losses.recorder.paused():
                return log(*args, **kwargs)
        finally:
            self._given = None

    # Merge

    def merge(self) -> None:
        """All ranks call this where no exchange is due, and all then read the same values."""
        if self._context.trainer._results is not None:
            if self._engine.collectives.balanced_stage is not None:
                self._look_for_means_of_means()
            self._engine.vote(Phase.LOGS)  # Every exchange calls `outgoing` and `incoming`, which merge the held calls.

    def _look_for_means_of_means(self) -> None:
        """At an epoch's end, a mean that differs by rank comes from the rank's own batches."""
        own = {
            call.key.settings.name: float(call.logged)
            for call in self.held
            if call.key.settings.fx.endswith("epoch_end") and call.key.settings.reduce_fx == "mean"
            if isinstance(call.logged, torch.Tensor) and not call.is_local
        }
        first, *others = self._context.agreement.exchange(Phase.LOGS, own)
        for name, value in first.items():
            if any(not math.isclose(theirs.get(name, value), value, rel_tol=1e-6) for theirs in others):
                self._engine.collectives.note_mean_after_batches(f"The value logged as {name!r}")

    def outgoing(self) -> Fields:
        self._sent = self.held
        self.held = []
        fields: dict[Field, Any] = {}
        for name, call in named(self._sent).items():
            call.given = None
            if call.counts and not call.is_local:
                fields.update(call.fields(name))
        return fields

    # Replay

    def incoming(self, parts: Parts) -> None:
        trainer = self._context.trainer
        sent = self._sent
        self._sent = []
        if (results := trainer._results) is None:
            return
        names = [name for name in parts if type(name) is CallName]
        names.sort(key=attrgetter("repeat"))  # The last call of a name gives the step's value.
        for name in names:
            if (merged := merged_call(name, parts, self._context.agreement.rank, self._losses)) is not None:
                self._replay(results, merged, sent)
        for call in sent:
            if call.counts and call.is_local:
                results.replay(call.key.settings, call.logged, call.size)
        if trainer._logger_connector._first_loop_iter is None:
            results.compute_metrics_together()

    def replay_own(self) -> list[str]:
        """After a failure: let this rank's calls that were never merged stand for all ranks'. Returns their names."""
        results, size = self._context.trainer._results, self._context.agreement.size
        calls = [call for call in (*self._sent, *self.held) if call.counts and results is not None]
        self._sent = []
        self.held = []
        for call in calls:
            results.replay(call.key.settings, call.logged, None if call.size is None else call.size * size)
        return [call.key.settings.name for call in calls if not (call.is_local or isinstance(call.logged, Metric))]

    def _replay(self, results: Any, merged: Merged, own: list[LogCall]) -> None:
        key, value = merged.key, merged.value
        if key.settings.metric_attribute is None:
            results.replay(key.settings, self.as_tensor(key, value), merged.size)
            return
        logged = (call.logged for call in own if call.key.settings == key.settings)
        metric = next(logged, None)
        if metric is None:
            metric = self.metric_named(key.settings.metric_attribute)
        # Lightning takes a Metric's value for the step from the Metric's latest call.
        latest = metric._forward_cache
        if merged.states:
            metric._forward_cache = self._metrics.compute_batch(metric, list(map(read_state, merged.states)))
        else:
            metric._forward_cache = None if value is None else self.as_tensor(key._replace(is_on_cpu=False), value)
        try:
            results.replay(key.settings, metric, None)
        finally:
            metric._forward_cache = latest

    def as_tensor(self, key: Key, value: Any) -> torch.Tensor:
        """A merged number as Lightning would hold it."""
        dtype = torch.float64 if key.is_double else self._context.lightning.result._get_default_dtype()
        return torch.as_tensor(
            value, dtype=dtype, device=None if key.is_on_cpu else self._context.agreement.world.device
        )

    def find_metric(self, attribute: str) -> Metric | None:
        metric = dict(self._context.module.named_modules()).get(attribute)
        return metric if isinstance(metric, Metric) else None

    def metric_named(self, attribute: str) -> Metric:
        metric = self.find_metric(attribute)
        if metric is None:
            raise ConfigurationError(
                f"Another rank logged the Metric '{attribute}', which is not a submodule on rank "
                f"{self._context.agreement.rank}. Make it an attribute of the LightningModule on every rank."
            )
        return metric


def named(calls: Iterable[LogCall]) -> dict[CallName, LogCall]:
    found: dict[CallName, LogCall] = {}
    repeats: dict[tuple[str, str], int] = {}
    for call in calls:
        fx, name = call.key.settings[:2]
        repeat = repeats[fx, name] = repeats.get((fx, name), -1) + 1
        found[CallName(fx, name, repeat)] = call
    return found


def _is_the_loss(given: Any, logged: Scalar, loss: torch.Tensor) -> bool:
    """A copy of the loss, as from `.detach()` or `.item()`, can be told only on the CPU."""
    if not loss.is_cpu:
        return given is loss
    number, value = given if isinstance(given, float) else logged, loss.item()  # Lightning has rounded a float.
    return bool(number == value or (number != number and value != value))
