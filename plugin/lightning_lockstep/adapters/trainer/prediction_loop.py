"""Prediction batches, and putting all ranks' predictions together."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning_lockstep.adapters.trainer.batches import Batches, next_reader
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.evaluation_loop import count_as_run, mention_borrowed_batch
from lightning_lockstep.adapters.trainer.kept_predictions import list_lengths, mention_kept_predictions
from lightning_lockstep.comm.bulk import gather_lists
from lightning_lockstep.data.duplicates import DuplicateLoaders
from lightning_lockstep.data.loaders import shard_of
from lightning_lockstep.data.rows import take_rows
from lightning_lockstep.engine.records import Stage
from lightning_lockstep.metrics.empty_batches import empty_batch
from lightning_lockstep.metrics.predictions import Prediction, compact, in_index_order, in_step_order

log = logging.getLogger("lightning.pytorch.lockstep")

_NAME = "gathering predictions"


class PredictionLoop:
    def __init__(self, context: Context, batches: Batches) -> None:
        self._context, self._batches, self._loop = context, batches, context.trainer.predict_loop
        self._indices: dict[int, Any] = {}
        self._places: dict[int, list[tuple[int, Any]]] = {}
        self._last_count: dict[int, int] = {}
        self._duplicates = DuplicateLoaders(context.agreement)
        self._lengths_at_start: dict[tuple[int, str], int] | None = None

    def patch(self) -> None:
        self._context.patches.wrap(self._context.trainer.strategy, "predict_step", self._without_padding)
        self._context.patches.wrap(self._loop, "_predict_step", self._run_batch)
        self._context.patches.wrap(self._loop, "_get_batch_indices", self._batch_indices)
        self._context.patches.wrap(self._loop, "_on_predict_epoch_end", self._gather)

    @property
    def _gathers(self) -> bool:
        return self._loop.return_predictions and self._context.options.gather_predictions

    def _run_batch(self, run: Callable[..., None], batch: Any, index: int, loader: int, iterator: Any) -> None:
        loop, reader, indices = self._loop, self._loop._combined_loader, None
        predictions, batch_indices = loop._predictions[loader], loop.epoch_batch_indices[loader]
        kept = len(predictions), len(batch_indices)
        if self._lengths_at_start is None:
            self._lengths_at_start = list_lengths(self._context.trainer.callbacks)
        if iterator is not None:
            with self._batches.fetched_by_step(Stage.PREDICTION, reader, loader):
                run(batch, index, loader, iterator)
            mention_borrowed_batch(self._context)
        else:
            step = reader.take()
            if self._gathers:
                self._duplicates.compare(loader, reader.flattened[loader], step.batch, step.plan)
            indices = step.items[0].indices
            self._indices = {index: indices if step.plan.count else []}
            if self._batches.begin(Stage.PREDICTION, step.plan, loader):
                run(step.batch, index, loader, iterator)
            else:
                count_as_run(loop.batch_progress)
        if self._context.engine.is_standing_in:
            del predictions[kept[0] :], batch_indices[kept[1] :]
        elif len(predictions) > kept[0]:
            self._places.setdefault(loader, []).append((index, indices))
            self._last_count[loader] = self._context.engine.batch.plan.count
        self._batches.end(next_reader(loop))

    def _without_padding(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        predictions, plan = step(*args, **kwargs), self._context.engine.batch.plan
        return take_rows(predictions, plan.rows, range(plan.count)) if plan.count < plan.rows else predictions

    def _batch_indices(self, original: Callable[[Any], Any], loader: Any) -> Any:
        return self._indices if shard_of(loader) is not None else original(loader)

    def _gather(self, end_epoch: Callable[[], Any]) -> Any:
        """Gather after the hooks, so that a BasePredictionWriter writes each sample once, on the rank that made it."""
        loop, agreement = self._loop, self._context.agreement
        if agreement.size == 1:
            return end_epoch()
        if self._gathers and self._lengths_at_start is not None:
            mention_kept_predictions(self._context, self._lengths_at_start, sum(map(len, loop._predictions)))
        with self._empty_batches():
            end_epoch()
        for index, loader in enumerate(loop._combined_loader.flattened) if self._gathers else ():
            by_index = (shard := shard_of(loader)) is not None and shard.has_distributed_sampler
            by_rank = gather_lists(agreement, _NAME, self._take_own(index, by_index))
            if index in self._duplicates:
                by_rank = by_rank[:1]
                if agreement.rank == 0:
                    log.info("Lockstep: all ranks loaded the same batches, so `predict` returns only rank 0's results.")
            loop._predictions[index] = self._ordered(in_step_order(by_rank), by_index)
        return loop.predictions if loop.return_predictions else None

    def _take_own(self, loader: int, with_indices: bool) -> list[Prediction]:
        values, self._loop._predictions[loader] = self._loop._predictions[loader], []
        return [
            Prediction(step, compact(indices) if with_indices else None, value)
            for (step, indices), value in zip(self._places.pop(loader, []), values, strict=True)
        ]

    @contextmanager
    def _empty_batches(self) -> Iterator[None]:
        """All ranks enter this. Within it, a rank that had no samples of a loader has one batch without any.

        Under ddp every rank has a batch of every loader, so writers call `torch.cat` on their list.
        """
        loop, agreement, lent = self._loop, self._context.agreement, []
        has_some = agreement.exchange(_NAME, [bool(values) for values in loop._predictions])
        for index, by_rank in enumerate(zip(*has_some, strict=True)):
            if any(by_rank) and not all(by_rank):
                own = self._empty_batch(index) if by_rank[agreement.rank] else None
                empty = agreement.broadcast_object(_NAME, own, by_rank.index(True))
                if empty is not None and not by_rank[agreement.rank]:
                    loop._predictions[index].append(empty)
                    loop.epoch_batch_indices[index].append([])
                    lent.append(index)
        yield
        for index in lent:
            loop._predictions[index], loop.epoch_batch_indices[index] = [], []

    def _empty_batch(self, index: int) -> Any:
        loader = self._loop._combined_loader.flattened[index]
        is_unbatched = getattr(loader, "batch_sampler", True) is None
        has_one_sample = is_unbatched or getattr(loader, "batch_size", None) == 1
        return empty_batch(self._loop._predictions[index][-1], self._last_count[index], has_one_sample)

    def _ordered(self, predictions: list[Prediction], by_index: bool) -> list[Any]:
        if by_index:
            try:
                return in_index_order(predictions)
            except (TypeError, ValueError, RuntimeError) as error:
                self._context.notices.once(
                    "prediction order",
                    f"The predictions cannot be put in the data set's order ({error}), so they come in the order of "
                    "your DistributedSampler, with its repeats. Leave the sampler out to get each sample once.",
                )
        return [prediction.value for prediction in predictions]
