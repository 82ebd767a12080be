"""Carrying the totals of what an epoch has logged so far through a checkpoint."""

from typing import Any

import torch

from lightning_lockstep.adapters.trainer.log_calls import Key, Settings, reduce_values
from lightning_lockstep.adapters.trainer.logs import Logs
from lightning_lockstep.adapters.trainer.metrics import Metrics
from lightning_lockstep.data.structures import leaves


def take_totals(results: Any, metrics: Metrics) -> dict[str, Any]:
    """By name, the arguments that it was logged with and its total, as tensors and plain containers.

    A number's total is a weighted sum and a count, which are one process's. A Metric's is this rank's own states.
    """
    totals = {}
    for name, entry in results.items():
        meta = entry.meta
        if entry.has_reset or not meta.on_epoch or (meta.sync.rank_zero_only and not entry.is_tensor):
            continue
        arguments = {field: getattr(meta, field) for field in Settings._fields if hasattr(meta, field)}
        arguments.update(reduce_fx=meta.reduce_fx.__name__, rank_zero_only=meta.sync.rank_zero_only)
        if entry.is_tensor:
            total: Any = float(entry.value), float(getattr(entry, "cumulated_batch_size", 1))
        else:
            total = metrics.states(entry.value)
        if all(isinstance(leaf, torch.Tensor | float | int | None) for leaf in leaves(total)):
            is_double = entry.is_tensor and entry.value.dtype == torch.float64
            totals[name] = {"arguments": arguments, "is_double": is_double, "total": total}
    return totals


def restore_totals(results: Any, logs: Logs, metrics: Metrics, everyone: list[dict[str, Any]], own: range) -> None:
    """`everyone` has each saved rank's totals. This rank takes over the Metric states of the ranks in `own`."""
    # The ranks' numbers are equal, except for those that were logged with `rank_zero_only` or in a smaller group.
    by_name = {name: saved for totals in reversed(everyone) for name, saved in totals.items()}
    for name, saved in {**by_name, **(everyone[own[0]] if own else {})}.items():
        settings = Settings(**saved["arguments"])
        if settings.metric_attribute is not None:
            metric = logs.metric_named(settings.metric_attribute)
            results.replay(settings, metric, None)
            if states := [everyone[rank][name]["total"] for rank in own if name in everyone[rank]]:
                metrics.absorb(metric, states)
            continue
        total, count = saved["total"]
        value = logs.as_tensor(Key(settings, saved["is_double"], is_on_cpu=False), total)
        results.replay(settings, value / (count or 1) if settings.reduce_fx == "mean" else value, count)
        results[name].value = value  # Dividing and multiplying again has rounded the total.


def from_format_2(everyone: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """There each rank held only its own part of a number's total."""
    migrated: list[dict[str, Any]] = [{} for _ in everyone]
    keys = {name: key for totals in everyone for name, (key, _) in totals.items()}
    for name, (values, _, reduction, metric_attribute, is_double, group, *_) in keys.items():
        arguments = dict(zip(Settings._fields, (*values, reduction, metric_attribute, False), strict=True))
        for rank, totals in enumerate(everyone):
            if metric_attribute is not None:
                if name not in totals:
                    continue
                total = totals[name][1]
            else:
                its_group = totals[name][0][5] if name in totals else group
                parts = [theirs[name][1] for theirs in everyone if name in theirs and theirs[name][0][5] == its_group]
                total = float(reduce_values(reduction, [value for value, _ in parts])), sum(count for _, count in parts)
            migrated[rank][name] = {"arguments": arguments, "is_double": is_double, "total": total}
    return migrated
