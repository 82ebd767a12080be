"""Which members of a MetricCollection may share their states.

torchmetrics groups those whose states are equal after the first update, and from then on updates only one of each
group. On one rank's few samples, the states of metrics with different thresholds can be equal by chance.
"""

from typing import Any

from torchmetrics import MeanMetric, Metric
from torchmetrics.wrappers import Running


def update_alike(first: Metric, second: Metric) -> bool:
    """Whether the two run the same update with the same settings, so that their states are equal for any samples."""
    if isinstance(first, MeanMetric | Running):  # Each of these must see its own updates, to be joined later.
        return False
    ours, theirs = _settings(first), _settings(second)
    has_same_settings = all(ours[name] == theirs[name] for name in ours.keys() & theirs.keys())
    return type(first).update is type(second).update and has_same_settings


def _settings(metric: Metric) -> dict[str, Any]:
    public = {name: value for name, value in vars(metric).items() if not name.startswith("_")}
    return {name: value for name, value in public.items() if isinstance(value, int | float | str | None)}
