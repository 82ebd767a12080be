"""Lightning's collection of logged values, and the connector that tells it where a loop is."""

from typing import TYPE_CHECKING, Any

import torch
from torchmetrics import Metric
from typing_extensions import override

from lightning_lockstep.adapters.metrics.run import States
from lightning_lockstep.adapters.patches import Subclass
from lightning_lockstep.adapters.trainer.log_calls import Settings
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.timing.clock import Part

if TYPE_CHECKING:
    from lightning.pytorch.trainer.connectors.logger_connector import _LoggerConnector
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection, _ResultMetric

    from lightning_lockstep.adapters.trainer.run import TrainerRun
else:
    _LoggerConnector = _ResultCollection = _ResultMetric = object

_REDUCTIONS: dict[Any, str] = {
    "mean": "mean",
    "avg": "mean",
    torch.mean: "mean",
    "sum": "sum",
    torch.sum: "sum",
    sum: "sum",
    "max": "max",
    torch.max: "max",
    max: "max",
    "min": "min",
    torch.min: "min",
    min: "min",
}


class Results(Subclass, _ResultCollection):
    """One loop's logged values. `own_samples` and `all_ranks_samples` count the samples of its epoch so far."""

    @override
    def attach(self, run: "TrainerRun") -> None:
        self.own_samples = 0
        self.all_ranks_samples = 0
        self._run = run

    @override
    @torch.compiler.disable
    def log(self, fx: str, name: str, value: Any, **how: Any) -> None:  # type: ignore[override]
        """`LightningModule.log` has checked the call and filled in its defaults."""
        reduce_fx = how["reduce_fx"]
        reduction = _REDUCTIONS.get(reduce_fx.lower() if isinstance(reduce_fx, str) else reduce_fx)
        if reduction is None or not (how["on_step"] or how["on_epoch"]):
            return super().log(fx, name, value, **how)  # It raises.
        settings = Settings(
            fx=fx,
            name=name,
            prog_bar=how["prog_bar"],
            logger=how["logger"],
            on_step=how["on_step"],
            on_epoch=how["on_epoch"],
            enable_graph=how["enable_graph"],
            add_dataloader_idx=how["add_dataloader_idx"],
            reduce_fx=reduction,
            metric_attribute=how["metric_attribute"] if isinstance(value, Metric) else None,
            rank_zero_only=how["rank_zero_only"],
        )
        self._run.logs.hold(self, settings, value, how["batch_size"], how["sync_dist_group"], how["sync_dist"])

    def replay(self, settings: Settings, value: Any, batch_size: Any) -> None:
        """Give Lightning a value that needs no more syncing."""
        count = len(self)
        super().log(value=value, **self._arguments(settings, value, batch_size))
        if len(self) > count:
            self._run.context.patches.subclass(next(reversed(self.values())), _Entry)

    def guess_batch_size(self) -> int:
        """What Lightning would take for this rank's batch size."""
        if self.batch_size is None and self.batch is not None:
            self.batch_size = self._run.context.lightning.extract_batch_size(self.batch)
        return self.batch_size or 1

    @property
    def has_only_stood_in(self) -> bool:
        """Whether all that this rank has kept from the epoch's batches is of other ranks' samples."""
        return self.own_samples == 0 < self.all_ranks_samples

    def start_epoch(self) -> None:
        self.own_samples = 0
        self.all_ranks_samples = 0

    def count_samples(self, plan: BatchPlan) -> None:
        self.own_samples += plan.count
        self.all_ranks_samples += sum(plan.counts)

    @override
    def metrics(self, on_step: bool) -> Any:
        """Reading never communicates. Until the next exchange, what this rank has logged since reads as its own."""
        if on_step:
            return self._with_held_values(super().metrics(on_step), on_step)
        held = [call.logged for call in self._run.logs.held if isinstance(call.logged, Metric)]
        metrics = self._run.metrics
        with metrics.computing_from([(each, [metrics.states(each)]) for each in (*self._uncomputed().values(), *held)]):
            return self._with_held_values(super().metrics(on_step), on_step)

    def compute_metrics_together(self) -> None:
        """All ranks call this outside a batch. Lightning computes the logged Metrics from all ranks' states."""
        metrics, uncomputed = self._run.metrics, self._uncomputed()
        own = {name: metrics.states(metric) for name, metric in uncomputed.items()}
        is_shared = {name: not self[name].meta.sync.rank_zero_only for name in own}
        sent = {name: own[name] for name, metric in uncomputed.items() if is_shared[name] and metric.sync_on_compute}
        everyone: list[dict[str, States]] = self._run.context.agreement.gather_objects(Phase.LOGS, sent)
        by_metric = [
            (metric, [theirs[name] for theirs in everyone if name in theirs] if name in sent else [own[name]])
            for name, metric in uncomputed.items()
        ]
        if by_metric:
            with metrics.computing_from(by_metric):
                super().metrics(on_step=False)

    def __bool__(self) -> bool:
        """The Trainer reads only a collection that has entries, and this one may have calls that are being held."""
        return len(self) > 0 or bool(self._run.logs.held)

    def _uncomputed(self) -> dict[str, Any]:
        """The logged Metrics that Lightning will compute when it next reads the epoch's values."""
        return {
            name: entry.value
            for name, entry in self.valid_items()
            if not entry.is_tensor and entry.meta.on_epoch and entry._computed is None
        }

    def _with_held_values(self, merged: Any, on_step: bool) -> Any:
        if held := self._run.logs.held:
            own = self._plain_class(self.training)
            own.dataloader_idx = self.dataloader_idx
            for call in held:
                own.log(value=call.logged, **self._arguments(call.key.settings, call.logged, call.size))
            for kind, values in own.metrics(on_step).items():
                merged[kind].update(values)
        return merged

    def _arguments(self, settings: Settings, value: Any, batch_size: Any) -> dict[str, Any]:
        if isinstance(batch_size, torch.Tensor):
            batch_size = batch_size.to(value.device, value.dtype)
        elif batch_size is None or batch_size == int(batch_size):
            batch_size = 1 if batch_size is None else int(batch_size)
        # Lightning warns of a value that it does not sync, so it gets a sync that does nothing.
        no_sync = self._run.context.lightning.result._Sync.no_op
        return {**settings._asdict(), "batch_size": batch_size, "sync_dist": True, "sync_dist_fn": no_sync}


class _Entry(Subclass, _ResultMetric):
    @override
    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Lightning moves an entry at every `log`, by a walk over its attributes that is most of that call's time."""
        is_there = not kwargs and len(args) == 1 and self.value.device == args[0]
        return self if is_there else super().to(*args, **kwargs)


class LoggerConnector(Subclass, _LoggerConnector):
    """Lightning's training and evaluation loops both call it around the hooks of a batch and of an epoch's end."""

    @override
    def attach(self, run: "TrainerRun") -> None:
        self._run = run

    @override
    def on_batch_start(self, batch: Any, dataloader_idx: int | None = None) -> None:
        """The batch is on its device, and its hooks come next."""
        super().on_batch_start(batch, dataloader_idx)
        self._run.engine.random.use(own=False)
        self._run.engine.clock.switch(Part.OTHER)
        if self.trainer.training:
            self._run.marks.after_fetch()

    @override
    def on_batch_end(self) -> None:
        """The batch's hooks have run, and Lightning reads its logged values next."""
        trainer: Any = self.trainer
        loop = trainer.fit_loop.epoch_loop if trainer.training else trainer._evaluation_loop
        loop.end_batch()
        super().on_batch_end()

    @override
    def epoch_end_reached(self) -> None:
        super().epoch_end_reached()
        self._run.logs.merge()

    @override
    def on_epoch_end(self) -> None:
        trainer: Any = self.trainer
        if trainer.evaluating or trainer.sanity_checking:
            trainer._evaluation_loop.duplicates.after_epoch_hooks()
        self._run.logs.merge()
        super().on_epoch_end()
