"""Making `self.log` global.

Lightning keeps each rank's values as always, with its own sync turned off: that pairs ranks' keys by order, and runs
whenever someone reads. At fixed points the ranks exchange what they have logged since, by name, and the merged values
are written over Lightning's caches.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection, _ResultMetric

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.epoch_logs import MERGING, EpochLogs
from lightning_lockstep.adapters.trainer.log_entries import SETTINGS, Entries, Key
from lightning_lockstep.adapters.trainer.metrics import Metrics
from lightning_lockstep.comm import objects
from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.metrics.batch_sizes import BatchSizes
from lightning_lockstep.metrics.values import combine

# For each name: its description, its weight, and for a Metric the packed state of the batch.
StepRecord = dict[str, tuple[Key, float, bytes | None]]


class Logs:
    """Takes down what is logged, and merges the values of a step. While a rank has no samples, nothing counts."""

    def __init__(self, context: Context, metrics: Metrics) -> None:
        self._context, self._metrics, self._agreement = context, metrics, context.agreement
        self._entries = Entries(context)
        self._count, self._is_ragged = 1, False
        self._for_step: dict[str, tuple[Key, float]] = {}
        self._epochs: dict[int, EpochLogs] = {}
        trainer = context.trainer
        epoch_loop = trainer.fit_loop.epoch_loop
        for loop in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            self._epochs[id(loop._results)] = EpochLogs(context, metrics, loop._results)
            context.patches.wrap(loop._results, "log", partial(self._log, loop._results))
            context.patches.wrap(loop._results, "_get_cache", self._read)
            context.patches.wrap(loop, "on_run_start", partial(self._start_epoch, loop._results))

    def epoch_of(self, results: _ResultCollection) -> EpochLogs:
        return self._epochs[id(results)]

    def enter_batch(self, counts: list[int]) -> None:
        """`counts` has every rank's number of samples."""
        self._count, self._is_ragged = counts[self._agreement.rank], min(counts) != max(counts)

    def pad_batch(self) -> None:
        """From here on all ranks' batches have one size."""
        self._is_ragged = False

    def leave_batch(self) -> None:
        self._count, self._is_ragged = 1, False

    def end_batch(self) -> None:
        """Leave a batch that has been run, and so counts towards the epoch."""
        if (results := self._context.trainer._results) is not None:
            self.epoch_of(results).samples += self._count
        self.leave_batch()

    def merge(self) -> None:
        """All ranks call this. Within the batch loop it merges the step's values, and outside it the epoch's."""
        if (results := self._context.trainer._results) is None:
            return
        if self._context.trainer._logger_connector._first_loop_iter is None:
            self.epoch_of(results).merge()
        else:
            self.merge_step(*self._agreement.exchange_with_scalars(MERGING, *self.outgoing()))

    def outgoing(self) -> tuple[StepRecord, dict[str, Scalar]]:
        """What has been logged for this step since the last merge. It can ride along in any exchange."""
        if not self._for_step:
            return {}, {}
        logged, self._for_step = self._for_step, {}
        results: Any = self._context.trainer._results
        # Fetching a Metric's state from a GPU makes the host wait, which only a step for the loggers is worth.
        connector = self._context.trainer._logger_connector
        with_states = not self._agreement.scalars_stay_on_device or connector.should_update_logs
        record: StepRecord = {}
        scalars: dict[str, Scalar] = {}
        for name, (key, weight) in logged.items():
            result = results.get(name)
            if result is not None and isinstance(result._forward_cache, torch.Tensor):
                state = self._metrics.batch_state(result.value) if with_states and not result.is_tensor else None
                record[name] = (key, weight, None if state is None else objects.pack(state))
                if result._forward_cache.numel() == 1:
                    scalars[name] = result._forward_cache
        return record, scalars

    def merge_step(self, records: list[StepRecord], scalars: list[dict[str, Scalar]]) -> None:
        keys = [{name: key for name, (key, _, _) in record.items()} for record in records]
        for name, (key, ranks) in self._entries.by_name(keys).items():
            result, states = self._entries.get(name, key), [records[rank][name][2] for rank in ranks]
            if all(states):
                unpacked = [[objects.unpack(state)] for state in states if state]
                result._forward_cache = self._metrics.compute(result.value, unpacked)
            elif all(name in scalars[rank] for rank in ranks):
                values = [scalars[rank][name] for rank in ranks]
                merged = combine(key.reduction, values, [records[rank][name][1] for rank in ranks])
                result._forward_cache = self._entries.tensor(merged, key, result._forward_cache)

    def undoer(self) -> Callable[[], None]:
        results: Any = self._context.trainer._results
        if results is None:
            return lambda: None
        saved = {name: dict(vars(result)) for name, result in results.items()}
        for_step, for_epoch = dict(self._for_step), dict(self.epoch_of(results).keys)

        def undo() -> None:
            for name in list(results):
                if name in saved:
                    vars(results[name]).update(saved[name])
                else:
                    del results[name]
            self._for_step, self.epoch_of(results).keys = for_step, for_epoch

        return undo

    def _start_epoch(self, results: _ResultCollection, start: Callable[..., None], *args: Any) -> None:
        self.epoch_of(results).samples = 0
        start(*args)

    @torch.compiler.disable
    def _log(
        self, results: _ResultCollection, log: Callable[..., None], fx: str, name: str, value: Any, **how: Any
    ) -> None:
        if not self._count:
            return
        synced, group = how.pop("sync_dist", False), how.pop("sync_dist_group", None)
        how.pop("sync_dist_fn", None)
        if how.get("reduce_fx") in (sum, max, min):  # as in the entry that another rank's logging may have made here
            how["reduce_fx"] = how["reduce_fx"].__name__
        log(fx, name, value, **how)
        name = f"{fx}.{name}"
        if how.get("add_dataloader_idx", True) and results.dataloader_idx is not None:
            name += f".{results.dataloader_idx}"
        result = results[name]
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
            self._for_step[name] = (key, float(size or self._count))
        if reduction == "mean" and result.is_tensor:
            self._note_size(results, name, results.batch_size if size is None and meta.on_epoch else size)

    def _note_size(self, results: _ResultCollection, name: str, size: Any) -> None:
        """`size` is the user's, or for a value of the epoch Lightning's guess from the batch."""
        if isinstance(size, int):
            sizes = self.epoch_of(results).batch_sizes
            if name not in sizes:
                sizes[name] = BatchSizes(size)
            sizes[name].note(size, self._count, self._is_ragged)

    def _read(self, read: Callable[..., Any], result: _ResultMetric, on_step: bool) -> Any:
        """Until the next merge, a value of the epoch reads as this rank's own."""
        if not on_step and result.meta.on_epoch and result._computed is None:
            if result.is_tensor:
                result.compute()
            else:
                metric: Any = result.value
                result._computed = self._metrics.compute(metric, [self._metrics.states(metric)])
        return read(result, on_step)


def _move_unless_there(result: Any, move: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Lightning moves an entry at every `self.log`, by a walk over its attributes that is most of that call's time."""
    is_there = not kwargs and len(args) == 1 and result.is_tensor and result.value.device == args[0]
    return result if is_there else move(*args, **kwargs)
