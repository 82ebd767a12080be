"""Prediction batches, and putting all ranks' predictions together."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from typing_extensions import override

from lightning_lockstep.adapters.patches import Subclass
from lightning_lockstep.adapters.trainer.batches import count_as_run, reader_to_read_ahead
from lightning_lockstep.adapters.trainer.combined_reader import Fetched
from lightning_lockstep.collectives.batch import Stage
from lightning_lockstep.comm.bulk import gather_lists
from lightning_lockstep.data.division import Division
from lightning_lockstep.data.loaders import shard_of
from lightning_lockstep.data.row_readings import OrderError
from lightning_lockstep.data.same_data import BatchComparison
from lightning_lockstep.data.sampler_reader import SamplerReader
from lightning_lockstep.metrics.empty_batches import empty_batch
from lightning_lockstep.metrics.predictions import Prediction, compact, in_data_order, in_index_order, in_step_order

if TYPE_CHECKING:
    from lightning.pytorch.loops import _PredictionLoop

    from lightning_lockstep.adapters.trainer.run import TrainerRun
else:
    _PredictionLoop = object

log = logging.getLogger("lightning.pytorch.lockstep")

_NAME = "gathering predictions"


class PredictionLoop(Subclass, _PredictionLoop):
    _combined_loader: Any

    @override
    def attach(self, run: "TrainerRun") -> None:
        self._run = run
        self._indices: dict[int, Any] = {}  # of the batch in hand, under its number
        # By loader: the number, the count of samples and the indices of each batch that this rank has kept.
        self._places: dict[int, list[tuple[int, int, Any]]] = {}
        self._divisions = defaultdict[int, dict[int, Division]](dict)  # by loader and batch, of the balanced ones
        self._comparisons = defaultdict[int, BatchComparison](partial(BatchComparison, run.context.agreement))

    @property
    def _gathers(self) -> bool:
        return self.return_predictions and self._run.context.options.gather_predictions

    @override
    def _predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        run, reader = self._run, self._combined_loader
        predictions, batch_indices = self._predictions[dataloader_idx], self.epoch_batch_indices[dataloader_idx]
        kept_predictions, kept_indices = len(predictions), len(batch_indices)
        try:
            if dataloader_iter is not None:
                with run.batches.fetched_by_step(Stage.PREDICTION, reader, dataloader_idx):
                    super()._predict_step(batch, batch_idx, dataloader_idx, dataloader_iter)
                run.batches.mention_borrowed_batch()
            else:
                run.unbalanced_retry.run(reader, partial(self._run_batch, batch_idx, dataloader_idx))

            plan = run.engine.batch.plan
            if self._gathers and plan.division is not None:
                self._divisions[dataloader_idx][batch_idx] = plan.division
            if run.engine.is_standing_in:
                del predictions[kept_predictions:], batch_indices[kept_indices:]
            elif len(predictions) > kept_predictions:
                self._places.setdefault(dataloader_idx, []).append((batch_idx, plan.count, plan.indices))
            run.batches.end(reader_to_read_ahead(self))
        finally:
            run.batches.leave()

    def _run_batch(self, batch_idx: int, dataloader_idx: int) -> None:
        run, step = self._run, self._combined_loader.take()
        self._compare(dataloader_idx, step)
        self._indices = {batch_idx: step.items[0].indices if step.plan.count else []}
        if run.batches.begin(Stage.PREDICTION, step.plan, dataloader_idx):
            run.unbalanced_retry.prepare(step, self.batch_progress)
            run.engine.random.use(own=True)  # for the batch-transfer hooks
            super()._predict_step(step.batch, batch_idx, dataloader_idx, None)
        else:
            count_as_run(self.batch_progress)

    @override
    def _store_data_for_prediction_writer(self, batch_idx: int, dataloader_idx: int) -> bool:
        """The batch is on its device, and its hooks come next."""
        self._run.engine.random.use(own=False)
        return super()._store_data_for_prediction_writer(batch_idx, dataloader_idx)

    @override
    def _get_batch_indices(self, dataloader: Any) -> Any:
        return self._indices if shard_of(dataloader) is not None else super()._get_batch_indices(dataloader)

    @override
    def _on_predict_epoch_end(self) -> Any:
        """Gather after the hooks, so that a BasePredictionWriter writes each sample once, on the rank that made it."""
        agreement = self._run.context.agreement
        if agreement.size == 1:
            return super()._on_predict_epoch_end()
        with self._empty_batches():
            super()._on_predict_epoch_end()
        for index, loader in enumerate(self._combined_loader.flattened) if self._gathers else ():
            by_index = (shard := shard_of(loader)) is not None and shard.has_distributed_sampler
            by_rank = gather_lists(agreement, _NAME, self._take_own(index, by_index))
            if self._comparisons[index].are_equal:
                by_rank = by_rank[:1]
                if agreement.rank == 0:
                    log.info("Lockstep: all ranks loaded the same batches, so `predict` returns only rank 0's results.")
            self._predictions[index] = self._ordered(in_step_order(by_rank), by_index, self._divisions.pop(index, {}))
        return self.predictions if self.return_predictions else None

    def _compare(self, loader: int, step: Fetched) -> None:
        """With `use_distributed_sampler=False`, every rank may get all batches. This goes on until two differ."""
        reader, comparison = step.readers[0], self._comparisons[loader]
        if not (self._gathers and isinstance(reader, SamplerReader) and reader.may_be_whole):
            return
        if comparison.batches == 0 or comparison.are_equal:
            comparison.add((step.plan.count, step.batch))

    def _take_own(self, loader: int, with_indices: bool) -> list[Prediction]:
        values, self._predictions[loader] = self._predictions[loader], []
        return [
            Prediction(step, samples, compact(indices) if with_indices else None, value)
            for (step, samples, indices), value in zip(self._places.pop(loader, []), values, strict=True)
        ]

    @contextmanager
    def _empty_batches(self) -> Iterator[None]:
        """All ranks enter this. Within it, a rank that had no samples of a loader has one batch without any.

        Under ddp every rank has a batch of every loader, so writers call `torch.cat` on their list.
        """
        agreement = self._run.context.agreement
        lent = []
        has_some = agreement.exchange(_NAME, [bool(values) for values in self._predictions])
        for index, by_rank in enumerate(zip(*has_some, strict=True)):
            if any(by_rank) and not all(by_rank):
                own = self._empty_batch(index) if by_rank[agreement.rank] else None
                empty = agreement.broadcast_object(_NAME, own, by_rank.index(True))
                if empty is not None and not by_rank[agreement.rank]:
                    self._predictions[index].append(empty)
                    self.epoch_batch_indices[index].append([])
                    lent.append(index)
        yield
        for index in lent:
            self._predictions[index], self.epoch_batch_indices[index] = [], []

    def _empty_batch(self, index: int) -> Any:
        loader = self._combined_loader.flattened[index]
        is_unbatched = getattr(loader, "batch_sampler", True) is None
        has_one_sample = is_unbatched or getattr(loader, "batch_size", None) == 1
        _, count, _ = self._places[index][-1]
        return empty_batch(self._predictions[index][-1], count, has_one_sample)

    def _mention_lost_order(self, error: OrderError) -> None:
        self._run.context.notices.once(
            "prediction order",
            "The predictions of some balanced batches come rank after rank. They cannot be put in the data's order, "
            f"since {error}.",
        )

    def _ordered(self, predictions: list[Prediction], by_index: bool, divisions: dict[int, Division]) -> list[Any]:
        if divisions:
            return in_data_order(predictions, divisions, self._mention_lost_order)
        if by_index:
            try:
                return in_index_order(predictions)
            except (TypeError, ValueError, RuntimeError) as error:
                self._run.context.notices.once(
                    "prediction order",
                    f"The predictions cannot be put in the data set's order ({error}), so they come in the order of "
                    "your DistributedSampler, with its repeats. Leave the sampler out to get each sample once.",
                )
        return [prediction.value for prediction in predictions]
