"""Making `self.log` global.

Lightning keeps each rank's values as always, with its own sync turned off: that pairs ranks' keys by order, and runs
whenever someone reads. At fixed points the ranks exchange what they have logged since, by name, and the merged values
are written over Lightning's caches.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _get_default_dtype,
    _Metadata,
    _ResultCollection,
    _ResultMetric,
    _Sync,
)
from torchmetrics import Metric

from lightning_lockstep.bridge.context import Context
from lightning_lockstep.bridge.metrics import Metrics
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.group import objects
from lightning_lockstep.group.agreement import Scalar
from lightning_lockstep.results.values import combine
from lightning_lockstep.sharding.rows import leaves

_NAME = "merging logged values"
_COPIED = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")


class _Key(NamedTuple):
    """Enough about a logged name for a rank that has not logged it."""

    settings: tuple[Any, ...]
    dataloader_idx: int | None
    reduction: str
    metric_attribute: str | None
    is_double: bool
    ranks: tuple[int, ...] | None
    by_samples: bool = False


# For each key: its description, its weight, and for a Metric the packed state of the batch.
StepRecord = dict[str, tuple[_Key, float, bytes | None]]


class Logs:
    """`count` is this rank's number of samples in the current batch. While it is 0, nothing that is logged counts."""

    def __init__(self, context: Context, metrics: Metrics) -> None:
        self._context, self._metrics, self._agreement = context, metrics, context.agreement
        self.count = 1
        self._for_step: dict[str, tuple[_Key, float]] = {}
        self._for_epoch: dict[int, dict[str, _Key]] = {}
        self._samples: Counter[int] = Counter()
        trainer = context.trainer
        epoch_loop = trainer.fit_loop.epoch_loop
        for loop in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            self._for_epoch[id(loop._results)] = {}
            context.patches.wrap(loop._results, "log", partial(self._log, loop._results))
            context.patches.wrap(loop._results, "_get_cache", self._read)
            context.patches.wrap(loop, "on_run_start", partial(self._start_epoch, loop._results))

    def end_batch(self) -> None:
        self._samples[id(self._context.trainer._results)] += self.count
        self.count = 1

    def merge(self) -> None:
        """All ranks call this. Within the batch loop it merges the step's values, and outside it the epoch's."""
        if self._context.trainer._results is None:
            return
        if self._context.trainer._logger_connector._first_loop_iter is None:
            self._merge_epoch()
        else:
            self.merge_step(*self._agreement.exchange_with_scalars(_NAME, *self.outgoing()))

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
        for name, (key, ranks) in self._by_name([{n: entry[0] for n, entry in r.items()} for r in records]).items():
            result, states = self._result(name, key), [records[rank][name][2] for rank in ranks]
            if all(states):
                unpacked = [[objects.unpack(state)] for state in states if state]
                result._forward_cache = self._metrics.compute(result.value, unpacked)
            elif all(name in scalars[rank] for rank in ranks):
                values = [scalars[rank][name] for rank in ranks]
                merged = combine(key.reduction, values, [records[rank][name][1] for rank in ranks])
                result._forward_cache = self._tensor(merged, key, result._forward_cache)

    def totals(self, results: _ResultCollection) -> dict[str, Any]:
        """What this rank has accumulated towards the epoch's values, as tensors and plain containers."""
        totals = {}
        for name, key in self._for_epoch[id(results)].items():
            result = results[name]
            if not result.has_reset and (total := self._total(result)) is not None and _is_plain(total):
                totals[name] = (tuple(key), total)
        return totals

    def restore_totals(self, everyone: list[dict[str, Any]]) -> None:
        """Each rank takes back its own totals, and a share of those of any ranks that are no longer there."""
        everyone = everyone[self._agreement.rank :: self._agreement.size]
        trainer: Any = self._context.trainer
        trainer._logger_connector._first_loop_iter = False  # at an epoch's first batch Lightning resets all totals
        keys = {name: _Key(*key) for totals in everyone for name, (key, _) in totals.items()}
        for name, key in keys.items():
            result, parts = self._result(name, key), [totals[name][1] for totals in everyone if name in totals]
            if result.is_tensor:
                total, count = _pooled(key, parts)
                result.value, result._update_count = self._tensor(total, key, None), 1
                result.cumulated_batch_size = torch.tensor(int(count), device=result.value.device)
            else:
                self._metrics.absorb(result.value, parts)
            self._for_epoch[id(trainer._results)][name] = key

    def undoer(self) -> Callable[[], None]:
        results: Any = self._context.trainer._results
        if results is None:
            return lambda: None
        saved = {name: dict(vars(result)) for name, result in results.items()}
        for_step, for_epoch = dict(self._for_step), dict(self._for_epoch[id(results)])

        def undo() -> None:
            for name in list(results):
                if name in saved:
                    vars(results[name]).update(saved[name])
                else:
                    del results[name]
            self._for_step, self._for_epoch[id(results)] = for_step, for_epoch

        return undo

    def _start_epoch(self, results: _ResultCollection, start: Callable[..., None], *args: Any) -> None:
        self._samples[id(results)] = 0
        start(*args)

    @torch.compiler.disable
    def _log(
        self, results: _ResultCollection, log: Callable[..., None], fx: str, name: str, value: Any, **how: Any
    ) -> None:
        if not self.count:
            return
        synced, group = how.pop("sync_dist", False), how.pop("sync_dist_group", None)
        how.pop("sync_dist_fn", None)
        log(fx, name, value, **how)
        name = f"{fx}.{name}"
        if how.get("add_dataloader_idx", True) and results.dataloader_idx is not None:
            name += f".{results.dataloader_idx}"
        result = results[name]
        meta = result.meta
        reduction = meta.reduce_fx.__name__
        sums_up_epoch = result.is_tensor and fx.endswith("epoch_end")
        may_be_reduced_already = sums_up_epoch and reduction == "sum" and not synced
        if meta.sync.rank_zero_only or may_be_reduced_already:
            return
        if not result.is_tensor and not value.sync_on_compute:
            return
        key = _Key(
            tuple([getattr(meta, setting) for setting in _COPIED]),
            meta.dataloader_idx,
            reduction,
            None if result.is_tensor else meta.metric_attribute,
            result.is_tensor and value.dtype == torch.float64,
            None if group is None or not synced else tuple(dist.get_process_group_ranks(group)),
            sums_up_epoch and reduction == "mean" and how.get("batch_size") is None,
        )
        if meta.on_step and self._agreement.size > 1:
            self._for_step[name] = (key, float(how.get("batch_size") or self.count))
        if meta.on_epoch:
            self._for_epoch[id(results)][name] = key

    def _read(self, read: Callable[..., Any], result: _ResultMetric, on_step: bool) -> Any:
        """Until the next merge, a value of the epoch reads as this rank's own."""
        if not on_step and result.meta.on_epoch and result._computed is None:
            if result.is_tensor:
                result.compute()
            else:
                metric: Any = result.value
                result._computed = self._metrics.compute(metric, [self._metrics.states(metric)])
        return read(result, on_step)

    def _merge_epoch(self) -> None:
        results: Any = self._context.trainer._results
        fresh, self._for_epoch[id(results)] = self._for_epoch[id(results)], {}
        fresh = {name: key for name, key in fresh.items() if not results[name].has_reset}
        everyone = self._agreement.exchange(_NAME, fresh)
        if not any(everyone):
            return
        keys = {name: key for name, (key, _) in self._by_name(everyone).items()}
        mine = {n: total for n, key in keys.items() if (total := self._total(self._result(n, key))) is not None}
        contributions = self._agreement.gather_objects(_NAME, (mine, self._samples[id(results)]))
        for name, key in keys.items():
            result = results[name]
            given = [(t[name], n) for rank, (t, n) in enumerate(contributions) if name in t and _among(rank, key)]
            parts: list[Any] = _by_samples(given) if key.by_samples else [part for part, _ in given]
            if result.is_tensor:
                merged, count = _pooled(key, parts)
                if key.reduction == "mean":
                    merged = torch.tensor(merged, dtype=torch.float64) / count
                result._computed = self._tensor(merged, key, result.value)
            else:
                result._computed = self._metrics.compute(result.value, parts)

    def _total(self, result: Any) -> Any:
        if not result.is_tensor:
            return self._metrics.states(result.value)
        return (
            (float(result.value.detach()), float(getattr(result, "cumulated_batch_size", 1)))
            if result._update_count
            else None
        )

    def _by_name(self, everyone: list[dict[str, _Key]]) -> dict[str, tuple[_Key, list[int]]]:
        """Each name with the ranks that logged it, in an order that is the same on all ranks."""
        names: dict[str, tuple[_Key, list[int]]] = {}
        for rank, keys in enumerate(everyone):
            for name, key in keys.items():
                if _among(self._agreement.rank, key):
                    first, ranks = names.setdefault(name, (key, []))
                    if first[:4] != key[:4]:
                        raise ConfigurationError(
                            f"self.log({key.settings[1]!r}, ...) has other arguments on rank {rank} than on rank "
                            f"{ranks[0]}. Use the same on all ranks, or different names."
                        )
                    ranks.append(rank)
        return names

    def _result(self, name: str, key: _Key) -> Any:
        """Lightning's entry for this name, which is made if this rank has not logged it."""
        results: Any = self._context.trainer._results
        if name not in results:
            meta = _Metadata(
                **dict(zip(_COPIED, key.settings, strict=True)),
                reduce_fx=getattr(torch, key.reduction),
                dataloader_idx=key.dataloader_idx,
                metric_attribute=key.metric_attribute,
            )
            meta.sync = _Sync(fn=_Sync.no_op)
            results[name] = _ResultMetric(meta, key.metric_attribute is None).to(self._agreement.world.device)
            if key.metric_attribute is not None:
                results[name].value = self._metric_named(key.metric_attribute)
        results[name].has_reset = False
        return results[name]

    def _metric_named(self, attribute: str) -> Metric:
        metric = dict(self._context.module.named_modules()).get(attribute)
        if not isinstance(metric, Metric):
            raise ConfigurationError(
                f"Another rank logged the Metric '{attribute}', which is not a submodule on rank "
                f"{self._agreement.rank}. Make it an attribute of the LightningModule on every rank."
            )
        return metric

    def _tensor(self, value: Scalar, key: _Key, own: torch.Tensor | None) -> torch.Tensor:
        dtype = torch.float64 if key.is_double else _get_default_dtype()
        merged = torch.as_tensor(value, dtype=dtype, device=self._agreement.world.device)
        return merged + (own - own.detach()) if own is not None and own.requires_grad else merged


def _pooled(key: _Key, totals: list[tuple[float, float]]) -> tuple[Scalar, float]:
    """Lightning keeps a mean as a weighted sum and a count."""
    values, counts = zip(*totals, strict=True)
    return combine("sum" if key.reduction == "mean" else key.reduction, values, counts), sum(counts)


def _by_samples(given: list[tuple[tuple[float, float], int]]) -> list[tuple[float, float]]:
    """A mean that a rank worked out from the outputs that it collected stands for as many samples as the rank had."""
    if len({samples for _, samples in given}) == 1:
        return [total for total, _ in given]
    return [(value * samples, count * samples) for (value, count), samples in given if samples]


def _is_plain(value: Any) -> bool:
    return all(isinstance(leaf, torch.Tensor | float | int | None) for leaf in leaves(value))


def _among(rank: int, key: _Key) -> bool:
    return key.ranks is None or rank in key.ranks
