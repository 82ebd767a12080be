"""Evaluations in which every rank goes through the whole data set, whose results must count once.

Equal batches do not prove that, since the step may pick this rank's part of each. So results count once only where the
batches and the results are both the same on all ranks. The comparing ends at a loader's first difference.
"""

from collections import defaultdict
from functools import partial

from torchmetrics import Metric

from lightning_lockstep.adapters.trainer.combined_reader import Fetched
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.logs import Logs
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.data.readers import Reader
from lightning_lockstep.data.same_data import BatchComparison, batch_checksums
from lightning_lockstep.data.sampler_reader import SamplerReader
from lightning_lockstep.metrics.metric_states import SavedMetric


class Copies:
    """One run of an evaluation loop. All ranks make the same calls."""

    def __init__(self, context: Context, logs: Logs) -> None:
        self._context = context
        self._agreement = context.agreement
        self._logs = logs
        self._comparisons = defaultdict[int, BatchComparison](partial(BatchComparison, context.agreement))
        self._differing: set[int] = set()
        self._metrics: dict[str, tuple[Metric, SavedMetric]] | None = None  # each with its state before the first copy

    def compare(self, loader: int, step: Fetched) -> None:
        """Call this before each batch."""
        if loader in self._differing or not all(map(may_be_whole, step.readers)):
            self._differing.add(loader)
            return
        self._comparisons[loader].add((step.plan.count, step.batch))
        if not self._comparisons[loader].are_equal:
            self._differing.add(loader)
        elif self._metrics is None:
            found = ((name, each) for name, each in self._context.module.named_modules() if isinstance(each, Metric))
            self._metrics = {name: (metric, SavedMetric(metric)) for name, metric in found if metric.sync_on_compute}

    def count_logs_once(self, loader: int | None = None) -> None:
        """Call this before the merge that follows one of this loader's batches, or without one the epoch's hooks."""
        loaders = self._comparisons.keys() | self._differing if loader is None else {loader} & self._comparisons.keys()
        if not loaders or loaders & self._differing:
            return
        calls = [call for call in self._logs.held if not call.is_local]
        values = [call.logged._forward_cache if isinstance(call.logged, Metric) else call.logged for call in calls]
        own = batch_checksums([[call.key.settings.name for call in calls], values])
        if any(theirs != own for theirs in self._agreement.exchange(Phase.LOGS, own)):
            self._differing |= loaders
        elif self._agreement.rank > 0:
            for call in calls:
                call.counts = False

    def count_metrics_once(self) -> None:
        """Call this after each loader's last batch."""
        if self._metrics is None:
            return
        states = {name: batch_checksums(metric.metric_state) for name, (metric, _) in self._metrics.items()}
        everyone = self._agreement.exchange(Phase.LOGS, states)
        for name, (_, before) in self._metrics.items():
            if self._agreement.rank > 0 and all(theirs.get(name) == states[name] for theirs in everyone):
                before.restore()
        self._metrics = None


def may_be_whole(reader: Reader) -> bool:
    """Whether nobody is known to have sharded this loader."""
    is_sharded = isinstance(reader, SamplerReader) and reader.shard.has_distributed_sampler
    return reader.rule.kind == "own" and reader.rule.size > 1 and not is_sharded
