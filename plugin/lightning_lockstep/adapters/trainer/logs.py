"""Making `self.log` global.

Lightning keeps each rank's values as always, with its own sync turned off: that pairs ranks' keys by order, and runs
whenever someone reads. At fixed points the ranks exchange what they have logged since, by name, and the merged values
are written over Lightning's caches.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.epoch_logs import EpochLogs
from lightning_lockstep.adapters.trainer.log_entries import SETTINGS, Entries, Key, same_key
from lightning_lockstep.adapters.trainer.loss_logs import LossLogs
from lightning_lockstep.adapters.trainer.metrics import Metrics
from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.records import Field, Fields, Parts
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.engine.records import Stage
from lightning_lockstep.metrics.batch_sizes import BatchSizes
from lightning_lockstep.metrics.means import Means
from lightning_lockstep.metrics.metric_states import read_state, state_field
from lightning_lockstep.metrics.values import merged_value, value_field, weighted_sums

_OUTSIDE_BATCHES = BatchPlan.even(1)


class _Logged(NamedTuple):
    """The name of a record's field that holds a logged value."""

    name: str


class Logs:
    """Takes down what is logged, and has a step's values ride in the engine's records. A stand-in's do not count."""

    def __init__(self, context: Context, metrics: Metrics) -> None:
        self._context, self._metrics, self._agreement = context, metrics, context.agreement
        self._engine, self._entries = context.engine, Entries(context)
        self._for_step: dict[str, tuple[Key, Scalar]] = {}
        # Each mean that this step has logged: its name, its entry, its value, and the epoch's totals before it.
        self._means: list[tuple[str, Any, torch.Tensor, tuple[Any, Any]]] = []
        self.losses = LossLogs(context)
        trainer = context.trainer
        loops = (
            trainer.fit_loop.epoch_loop,
            trainer.fit_loop.epoch_loop.val_loop,
            trainer.validate_loop,
            trainer.test_loop,
        )
        self._epochs = {id(loop._results): EpochLogs(context, metrics, loop._results) for loop in loops}

    def patch(self) -> None:
        patches, connector = self._context.patches, self._context.trainer._logger_connector
        for epoch in self._epochs.values():
            patches.wrap(epoch.results, "log", partial(self._log, epoch.results))
            patches.wrap(epoch.results, "_get_cache", self._read)
        patches.wrap(connector, "epoch_end_reached", self._merge_after)
        patches.wrap(connector, "on_epoch_end", self._merge_before)
        self.losses.patch()

    def epoch_of(self, results: Any) -> EpochLogs:
        return self._epochs[id(results)]

    def start_epoch(self) -> None:
        self.epoch_of(self._context.trainer._results).samples = 0

    def drop_empty_means(self) -> None:
        """For a step whose `"weight"` is 0. What it logged as a mean over nothing is NaN, and must not count."""
        for name, result, value, (total, count) in reversed(self._means):
            mean = self.losses.unsent.get(name)
            if value.isnan() and (mean is None or mean.means is None):  # a cross-entropy's NaN does no harm
                self._for_step.pop(name, None)
                self.losses.unsent.pop(name, None)
                if result.meta.on_epoch:
                    result.value, result.cumulated_batch_size = torch.as_tensor(total), torch.as_tensor(count)

    def count_samples(self, count: int) -> None:
        self._means.clear()
        if (results := self._context.trainer._results) is not None:
            self.epoch_of(results).samples += count

    def merge(self) -> None:
        """All ranks call this. Within the batch loop it merges the step's values, and outside it the epoch's."""
        if (results := self._context.trainer._results) is None:
            return
        if self._context.trainer._logger_connector._first_loop_iter is None:
            self.epoch_of(results).merge()
        else:
            self._engine.vote(Phase.LOGS)

    def outgoing(self) -> Fields:
        """What has been logged for this step since the last merge."""
        losses = self.losses.send()
        if not (self._for_step or losses):
            return {}
        logged, self._for_step = self._for_step, {}
        fields: list[tuple[Field, Any]] = []
        trainer, agreement = self._context.trainer, self._agreement
        # Fetching a Metric's state from a GPU makes the host wait, which only a step for the loggers is worth.
        with_states = not agreement.world.defers_collectives or trainer._logger_connector.should_update_logs
        results = trainer._results
        for name, mean in losses.items():
            logged.pop(name, None)
            fields.extend(mean.fields(_Logged(name), agreement.world).items())
        for name, (key, weight) in logged.items():
            result = results.get(name)
            if result is None or not isinstance(value := result._forward_cache, torch.Tensor):
                continue
            state = self._metrics.batch_state(result.value) if with_states and not result.is_tensor else None
            if state is not None:
                fields.append(state_field(_Logged(name), key, result.value, state, agreement.size))
            elif value.numel() == 1:
                on_device = agreement.world.defers_collectives and value.device == agreement.world.device
                fields.append(value_field(_Logged(name), (key, None), key.reduction, value, weight, on_device))
        return dict(fields)

    def incoming(self, parts: Parts) -> None:
        """Write the ranks' merged values over this rank's own."""
        for field_name, found in parts.items():
            if type(field_name) is not _Logged:
                continue
            specs: list[Any] = [part.field.spec for part in found]
            keyed = [(part, key, shapes) for part, (key, shapes) in zip(found, specs, strict=True)]
            keyed = [entry for entry in keyed if entry[1].includes(self._agreement.rank)]
            if not keyed:
                continue
            key = same_key([(part.rank, key) for part, key, _ in keyed])
            result = self._entries.get(field_name.name, key)
            if values := [part for part, _, shapes in keyed if shapes is None]:
                if (means := Means.summed(field_name, parts)) is None:
                    merged = merged_value(key.reduction, values)
                else:
                    merged = means.merged(*weighted_sums(values))
                    self.losses.replace_in_epoch(field_name.name, result, merged)
                result._forward_cache = self._entries.tensor(merged, key, result._forward_cache)
            else:
                result._forward_cache = self._metrics.compute_batch(result.value, [read_state(p) for p, _, _ in keyed])

    def _merge_after(self, original: Callable[[], None]) -> None:
        original()
        self.merge()

    def _merge_before(self, original: Callable[[], None]) -> None:
        self.merge()
        original()

    @torch.compiler.disable
    def _log(self, results: Any, log: Callable[..., None], fx: str, name: str, value: Any, **how: Any) -> None:
        plan = self._engine.batch.plan if self._engine.in_batch else _OUTSIDE_BATCHES
        if plan.is_padded and how.get("batch_size") is None:
            how["batch_size"] = plan.count  # Lightning would count the padding
        synced, group = how.pop("sync_dist", False), how.pop("sync_dist_group", None)
        how.pop("sync_dist_fn", None)
        # Another rank's logging may have made the entry here, with torch's function, which a name also gives.
        if how.get("reduce_fx") in (sum, max, min):
            how["reduce_fx"] = how["reduce_fx"].__name__
        if how.get("reduce_fx", "mean") in ("mean", torch.mean) and isinstance(value, torch.Tensor):
            value = _finite_if_weightless(value, how.get("batch_size"))
        log, name = partial(log, fx, name, value, **how), f"{fx}.{name}"
        if how.get("add_dataloader_idx", True) and results.dataloader_idx is not None:
            name += f".{results.dataloader_idx}"
        if self._engine.is_standing_in:
            if name not in results and isinstance(value, torch.Tensor):  # so that the step can read what it has logged
                log()
                own = results[name]._forward_cache
                results[name].reset()
                results[name]._forward_cache, results[name].has_reset = own, False
            return
        before = results.get(name)
        totals = (before.value, getattr(before, "cumulated_batch_size", 0)) if before is not None else (0.0, 0)
        log()
        result = results[name]
        if fx == Stage.TRAINING and result.is_tensor and result.meta.is_mean_reduction and value.is_cpu:
            self._means.append((name, result, value, totals))
        if "to" not in vars(result):
            self._context.patches.wrap(result, "to", partial(_move_unless_there, result))
        meta = result.meta
        reduction = meta.reduce_fx.__name__
        sums_up_epoch = result.is_tensor and fx.endswith("epoch_end")
        may_be_reduced_already = sums_up_epoch and reduction == "sum" and not synced
        if meta.sync.rank_zero_only or may_be_reduced_already:
            return
        if not result.is_tensor and not value.sync_on_compute:
            return
        key = Key(
            tuple([getattr(meta, setting) for setting in SETTINGS]),
            meta.dataloader_idx,
            reduction,
            None if result.is_tensor else meta.metric_attribute,
            result.is_tensor and value.dtype == torch.float64,
            None if group is None or not synced else tuple(dist.get_process_group_ranks(group)),
            sums_up_epoch and reduction == "mean" and how.get("batch_size") is None,
        )
        if meta.on_epoch:
            self.epoch_of(results).keys[name] = key
        if self._agreement.size == 1:
            return
        size = how.get("batch_size")
        if meta.on_step:
            self._for_step[name] = (key, plan.count if size is None else size)
        if reduction == "mean" and result.is_tensor:
            in_epoch = results.batch_size if size is None and meta.on_epoch else size
            self._note_size(results, name, plan, in_epoch)
            if fx == Stage.TRAINING and key.ranks is None:
                self.losses.note(name, key, value, plan.count if size is None else size, totals[0], in_epoch)

    def _note_size(self, results: Any, name: str, plan: BatchPlan, size: Any) -> None:
        """`size` is the user's, or for a value of the epoch Lightning's guess from the batch."""
        if isinstance(size, int):
            sizes = self.epoch_of(results).batch_sizes
            if name not in sizes:
                sizes[name] = BatchSizes(size)
            sizes[name].note(size, plan.count, plan.is_ragged and not plan.is_padded)

    def _read(self, read: Callable[..., Any], result: Any, on_step: bool) -> Any:
        """Until the next merge, a value of the epoch reads as this rank's own."""
        if not on_step and result.meta.on_epoch and result._computed is None:
            if result.is_tensor:
                result.compute()
            else:
                metric: Any = result.value
                result._computed = self._metrics.compute(metric, [self._metrics.states(metric)])
        return read(result, on_step)


def _finite_if_weightless(value: torch.Tensor, batch_size: Any) -> torch.Tensor:
    """A mean over no samples is NaN, which Lightning would multiply by 0 and add to the epoch's total."""
    if isinstance(batch_size, torch.Tensor) and batch_size.device == value.device:
        return value.where(batch_size.reshape(()) != 0, 0)
    return torch.zeros_like(value) if batch_size is not None and batch_size == 0 else value


def _move_unless_there(result: Any, move: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Lightning moves an entry at every `self.log`, by a walk over its attributes that is most of that call's time."""
    is_there = not kwargs and len(args) == 1 and result.value.device == args[0]
    return result if is_there else move(*args, **kwargs)
