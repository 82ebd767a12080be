"""Validation, test and prediction batches, which a rank without samples skips along with their hooks."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_lockstep.adapters.trainer.combined import Step
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.control import Control
from lightning_lockstep.adapters.trainer.logs import Logs
from lightning_lockstep.adapters.trainer.ragged import RaggedSteps
from lightning_lockstep.data.loaders import shard_of
from lightning_lockstep.data.rows import take_rows
from lightning_lockstep.metrics.predictions import Prediction, in_dealt_order, in_index_order


def _run_batch(kind: str, loop: Any, ragged: RaggedSteps, step: Step, batch: Any, work: Callable[[Any], None]) -> None:
    """The batch counts once in the loop's progress, whether this rank runs it once, twice or not at all."""
    progress = loop.batch_progress
    before = progress.state_dict() if step.is_ragged else None
    ragged.run(kind, step, batch, work)
    if before is not None:
        progress.load_state_dict(before)
        progress.total.increment_by(1)
        progress.current.increment_by(1)


def _current_step(loop: Any, context: Context, fetches_itself: bool) -> Step:
    steps = loop._combined_loader.take(loop._data_fetcher)
    return Step([1] * context.agreement.size, context.agreement.rank, []) if fetches_itself else steps[-1]


class Evaluation:
    def __init__(self, context: Context, logs: Logs, control: Control, ragged: RaggedSteps) -> None:
        self._context, self._logs, self._control, self._ragged = context, logs, control, ragged
        trainer = context.trainer
        self._write_step_metrics = trainer._logger_connector.update_eval_step_metrics
        # Lightning would write them before they are merged.
        context.patches.set(trainer._logger_connector, "update_eval_step_metrics", lambda step: None)
        for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            context.patches.wrap(loop, "_evaluation_step", partial(self._step, loop))

    def _step(self, loop: Any, run: Callable[..., None], batch: Any, index: int, loader: int, iterator: Any) -> None:
        trainer = self._context.trainer
        connector, kind = trainer._logger_connector, "test_step" if trainer.testing else "validation_step"
        if trainer.received_sigterm:
            raise SIGTERMException
        step = _current_step(loop, self._context, iterator is not None)
        self._logs.enter_batch(step.counts)
        seen, first_iteration = loop._seen_batches_per_dataloader[loader], connector._first_loop_iter

        def work(batch: Any) -> None:
            connector._first_loop_iter = first_iteration
            run(batch, index, loader, iterator)

        if not step.count:
            connector.on_batch_start(None, loader if loop._is_sequential and loop.num_dataloaders > 1 else None)
        if any(step.counts):
            _run_batch(kind, loop, self._ragged, step, batch, work)
        self._control.end_batch(kind)
        if not trainer.sanity_checking:
            loop._has_run, loop._seen_batches_per_dataloader[loader] = True, seen + 1
            self._write_step_metrics(seen)


class Predicting:
    def __init__(self, context: Context, control: Control, ragged: RaggedSteps) -> None:
        self._context, self._control, self._ragged = context, control, ragged
        self._loop = loop = context.trainer.predict_loop
        self._indices: dict[int, Any] = {}
        self._places: dict[int, list[tuple[int, Any]]] = {}
        context.patches.wrap(loop, "_predict_step", self._step)
        context.patches.wrap(loop, "_get_batch_indices", self._batch_indices)
        context.patches.wrap(loop, "_on_predict_epoch_end", self._gather)
        context.patches.wrap(context.trainer.strategy, "predict_step", self._without_padding)
        self._step_now: Step | None = None

    def _step(self, run: Callable[..., None], batch: Any, index: int, loader: int, iterator: Any) -> None:
        loop = self._loop
        step = self._step_now = _current_step(loop, self._context, iterator is not None)
        indices = step.items[0].indices if step.items and step.items[0] else None
        self._indices = {index: indices if step.count else []}
        kept = len(loop._predictions[loader]), len(loop.epoch_batch_indices[loader])

        def forget() -> None:
            del loop._predictions[loader][kept[0] :], loop.epoch_batch_indices[loader][kept[1] :]

        def work(batch: Any) -> None:
            forget()
            run(batch, index, loader, iterator)

        if any(step.counts):
            _run_batch("predict_step", loop, self._ragged, step, batch, work)
        if not step.count:
            forget()
        elif len(loop._predictions[loader]) > kept[0]:
            self._places.setdefault(loader, []).append((index, indices))
        self._control.end_batch("predict_step")

    def _without_padding(self, predict_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        predictions, step = predict_step(*args, **kwargs), self._step_now
        if step is not None and step.count < max(step.counts) and (self._ragged.was_padded or not step.count):
            return take_rows(predictions, max(step.counts), range(step.count))
        return predictions

    def _batch_indices(self, original: Callable[[Any], Any], loader: Any) -> Any:
        return self._indices if shard_of(loader) is not None else original(loader)

    def _gather(self, end_epoch: Callable[[], Any]) -> Any:
        """After the hooks, so that a BasePredictionWriter writes each sample once, on the rank that made it."""
        loop, result = self._loop, end_epoch()
        if result is None or not self._context.options.gather_predictions or self._context.agreement.size == 1:
            return result
        mine = [
            [Prediction(*place, value) for place, value in zip(self._places.get(loader, []), values, strict=True)]
            for loader, values in enumerate(loop._predictions)
        ]
        everyone = self._context.agreement.gather_objects("gathering predictions", mine)
        loaders: Any = loop._combined_loader
        loop._predictions = [
            self._ordered(in_dealt_order(by_rank), loader)
            for by_rank, loader in zip(zip(*everyone, strict=True), loaders.flattened, strict=True)
        ]
        return loop.predictions

    def _ordered(self, predictions: list[Prediction], loader: Any) -> list[Any]:
        shard = shard_of(loader)
        if shard is not None and shard.has_distributed_sampler:
            try:
                return in_index_order(predictions)
            except (TypeError, ValueError, RuntimeError) as error:
                self._context.notices.once(
                    "prediction order",
                    f"The predictions cannot be put in the data set's order ({error}), so they come in the order of "
                    "your DistributedSampler, with its repeats. Leave the sampler out to get each sample once.",
                )
        return [prediction.value for prediction in predictions]
