"""Evaluations in which every rank goes through the whole data set, whose results must count once.

Equal batches do not prove that, since the step may pick this rank's part of each. Such a step has to sync its results
under ddp. So Metrics, and values that are logged with `sync_dist`, count once only if they are the same on all ranks.
"""

from collections import defaultdict
from dataclasses import replace
from functools import partial

from torchmetrics import Metric

from lightning_lockstep.adapters.trainer.combined_reader import Fetched
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.log_calls import LogCall
from lightning_lockstep.adapters.trainer.logs import Logs
from lightning_lockstep.adapters.trainer.metrics import Metrics
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.data.same_data import BatchComparison, batch_checksums
from lightning_lockstep.metrics.metric_states import SavedMetric


class DuplicateEvaluation:
    """One run of an evaluation loop. All ranks make the same calls."""

    def __init__(self, context: Context, logs: Logs, metrics: Metrics) -> None:
        self._agreement = context.agreement
        self._logs = logs
        self._paths = metrics.paths
        self._comparisons = defaultdict[int, BatchComparison](partial(BatchComparison, context.agreement))
        self._sharded: set[int] = set()  # the loaders whose batches differ by rank
        self._results_differ = False
        self._left_out: list[LogCall] = []  # They count after all if a later result differs.
        self._metrics: dict[str, tuple[Metric, SavedMetric]] | None = None  # each with its state before the first copy

    def compare(self, loader: int, step: Fetched) -> None:
        """Call this before each batch. It costs an exchange until the loader's batches have differed."""
        comparison = self._comparisons[loader]
        if loader not in self._sharded and all(reader.may_be_whole for reader in step.readers):
            comparison.add((step.plan.count, step.batch))
        if not comparison.are_equal:
            self._sharded.add(loader)
        elif self._metrics is None:
            self._metrics = {path: (each, SavedMetric(each)) for path, each in self._paths() if each.sync_on_compute}

    def after_batch(self, loader: int) -> None:
        if loader in self._comparisons and loader not in self._sharded:
            self._count_logs_once()

    def after_epoch_hooks(self) -> None:
        if self._comparisons and not self._sharded:
            self._count_logs_once()

    def _count_logs_once(self) -> None:
        calls = [call for call in self._logs.held if not call.is_local]
        if not self._results_differ:
            values = [call.logged._forward_cache if isinstance(call.logged, Metric) else call.logged for call in calls]
            own = batch_checksums([[call.key.settings.name for call in calls], values])
            self._results_differ = any(theirs != own for theirs in self._agreement.exchange(Phase.LOGS, own))
        if self._agreement.rank == 0:
            return
        for call in calls:
            is_plain_sum = call.key.settings.reduce_fx == "sum" and not call.is_synced
            if call.counts and not (is_plain_sum or self._results_differ):
                self._left_out.append(replace(call, given=None))
            call.counts &= self._results_differ and not is_plain_sum
        if self._results_differ:
            self._logs.held += self._left_out
            self._left_out = []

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
        self._left_out = []
