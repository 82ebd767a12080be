"""A training batch on one rank: its arrival, the step's run on it, and the agreement at its end."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_lockstep.adapters.trainer.combined import Step
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.control import Control
from lightning_lockstep.adapters.trainer.logs import Logs
from lightning_lockstep.adapters.trainer.ragged import RaggedSteps, emptied
from lightning_lockstep.gradients.replication import BufferSync

KIND = "training_step"


class Batches:
    """Tells which step the loop is on, and prepares each rank for it."""

    def __init__(self, context: Context, logs: Logs, control: Control, ragged: RaggedSteps) -> None:
        self._context, self.logs, self._control, self._ragged = context, logs, control, ragged
        agreement = context.agreement
        syncs_buffers = context.options.sync_buffers and agreement.size > 1
        self._buffers = BufferSync(agreement, context.module) if syncs_buffers else None
        self.step = Step([1] * agreement.size, agreement.rank, [])
        self.number = -1
        self._borrowed: Any = None
        self._awaiting_batch = False
        self._buffer_source = 0
        self._fit = context.trainer.fit_loop
        context.patches.wrap(self._fit.epoch_loop, "advance", self._advance)
        context.patches.wrap(context.trainer.strategy, "batch_to_device", self._to_device)
        context.patches.wrap(context.trainer._logger_connector, "on_batch_end", self._end)

    def run_step(self, kwargs: dict[str, Any], work: Callable[[dict[str, Any]], Any], must_run: bool) -> Any:
        """Call `work(kwargs)` with the batch that this rank should use, unless the rank can sit the step out."""
        if self._buffers is not None:
            self._buffers.before_step(self._buffer_source)
        if "batch" not in kwargs:  # the step takes `dataloader_iter`, and fetches for itself
            result = self._ragged.run(KIND, Step(self.step.counts, self.step.rank, []), None, lambda _: work(kwargs))
            self.take()
            return result
        self._buffer_source = next((rank for rank, count in enumerate(self.step.counts) if count), 0)
        batch = kwargs["batch"] if self.step.count else self._borrowed
        return self._ragged.run(KIND, self.step, batch, lambda batch: work({**kwargs, "batch": batch}), must_run)

    @property
    def sat_out(self) -> bool:
        return self._ragged.sat_out

    def forget_computed_metrics(self) -> None:
        self._ragged.metrics.forget_computed()

    def sync_buffers(self) -> None:
        """From rank 0, as under DDP, unless it had no samples in the last step."""
        if self._buffers is not None:
            self._buffers.between_steps(self._buffer_source)

    def take(self) -> None:
        loader: Any = self._fit._combined_loader
        if steps := loader.take(self._fit._data_fetcher):
            counts = [sum(column) for column in zip(*(step.counts for step in steps), strict=True)]
            self.step = Step(counts, steps[-1].rank, steps[-1].items)
            self.number = self._fit.epoch_loop.batch_progress.current.processed
            self.logs.enter_batch(counts)

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        self._awaiting_batch = not isinstance(fetcher, _DataLoaderIterDataFetcher)
        try:
            advance(fetcher)
        finally:
            self._awaiting_batch, self._borrowed = False, None

    def _to_device(self, to_device: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batch = to_device(*args, **kwargs)
        if self._awaiting_batch:
            self._awaiting_batch = False
            self.take()
            if not self.step.count:
                self._borrowed = batch
                if not self._start_hook_prepares_batch():
                    batch = emptied(batch, self.step)
        return batch

    def _start_hook_prepares_batch(self) -> bool:
        """Whether the step is sure to run on the borrowed batch, and may need what that hook adds to it."""
        module = self._context.module
        runs = not module.automatic_optimization or self._ragged.communicates(KIND)
        return runs and is_overridden("on_train_batch_start", module)

    def _end(self, on_batch_end: Callable[[], None]) -> None:
        if self._context.trainer.training:
            # A signal waits for the end of the accumulation window, so that the step is finished.
            self._control.end_batch(KIND, can_stop=not self._fit._should_accumulate(), buffers=self._buffers)
        on_batch_end()
