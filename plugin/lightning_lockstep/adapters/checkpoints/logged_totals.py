"""Carrying the totals of what an epoch has logged so far through a checkpoint."""

from typing import Any, NamedTuple

import torch

from lightning_lockstep.adapters.trainer.log_calls import Key, Settings, reduce_values
from lightning_lockstep.adapters.trainer.logs import Logs


class Total(NamedTuple):
    """A number's total is a weighted sum and a count, which are one process's. A Metric has none, only its states.

    Lightning replaces these tensors and never writes to them, so they need no copy.
    """

    meta: Any
    value: torch.Tensor | None
    count: Any


def take_totals(results: Any) -> dict[str, Total]:
    """This is quick enough for every step."""
    return {
        name: Total(entry.meta, entry.value if entry.is_tensor else None, getattr(entry, "cumulated_batch_size", 1))
        for name, entry in results.items()
        if not entry.has_reset and (entry.meta.on_epoch or not entry.is_tensor)
    }


def as_plain(totals: dict[str, Total]) -> dict[str, Any]:
    """By name, the arguments that it was logged with, and its total."""
    saved = {}
    for name, (meta, value, count) in totals.items():
        arguments = {field: getattr(meta, field) for field in Settings._fields if hasattr(meta, field)}
        arguments.update(reduce_fx=meta.reduce_fx.__name__, rank_zero_only=meta.sync.rank_zero_only)
        is_double = value is not None and value.dtype == torch.float64
        total = None if value is None else (float(value), float(count))
        saved[name] = {"arguments": arguments, "is_double": is_double, "total": total}
    return saved


def restore_totals(results: Any, logs: Logs, everyone: list[dict[str, Any]], rank: int) -> None:
    """`everyone` has each saved rank's totals. Call this after the Metrics have got their states."""
    # The ranks' numbers are equal, except for those that were logged with `rank_zero_only` or in a smaller group.
    by_name = {name: saved for totals in reversed(everyone) for name, saved in totals.items()}
    for name, saved in {**by_name, **(everyone[rank] if rank < len(everyone) else {})}.items():
        settings = Settings(**saved["arguments"])
        if settings.metric_attribute is not None:
            if (metric := logs.find_metric(settings.metric_attribute)) is not None:
                results.replay(settings, metric, None)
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
