"""Automatic optimization: the closure that runs `training_step` and its backward."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.utilities import move_data_to_device

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.logs import Logs
from lightning_lockstep.adapters.trainer.metrics import Metrics
from lightning_lockstep.adapters.trainer.splitting import Splitting
from lightning_lockstep.adapters.trainer.step_output import loss_and_weight
from lightning_lockstep.data.structures import map_tensors
from lightning_lockstep.engine.extras import empty_extras
from lightning_lockstep.engine.records import Accumulation, Outcome, Stage
from lightning_lockstep.errors import ConfigurationError

if TYPE_CHECKING:
    from lightning.pytorch.loops.optimization.automatic import ClosureResult


class BatchCancelled(BaseException):
    """Leaves the optimizer's step. It is no Exception, so that the user's handlers let it pass."""


class AutomaticLoop:
    """`result` holds what the step returned, from the step's end until its backward."""

    def __init__(self, context: Context, metrics: Metrics, logs: Logs, splitting: Splitting) -> None:
        self._context, self._engine, self._trainer, self._metrics = context, context.engine, context.trainer, metrics
        self._logs, self._splitting = logs, splitting
        self.result: ClosureResult | None = None
        self.is_blocked = False

    def patch(self) -> None:
        # Lightning's `_training_step` refuses a step that returns None when there are several ranks.
        self._context.patches.set(
            self._trainer.fit_loop.epoch_loop.automatic_optimization, "_training_step", self._step
        )

    @contextmanager
    def blocking_sync(self) -> Iterator[None]:
        """A backward in here only accumulates this rank's gradients."""
        before, self.is_blocked = self.is_blocked, True
        try:
            yield
        finally:
            self.is_blocked = before

    def accumulation(self) -> Accumulation:
        loop, length = self._trainer.fit_loop.epoch_loop, self._trainer.accumulate_grad_batches
        return Accumulation(length, loop.batch_idx % length == 0, not (self.is_blocked or loop._should_accumulate()))

    def backward(self, loss: torch.Tensor, run: Callable[[torch.Tensor], None]) -> bool:
        """Returns whether any rank had a loss."""
        engine, result, self.result = self._engine, self.result, None
        assert result is not None
        split_backward = (
            partial(self._splitting.backward, (loss, result.closure_loss)) if self._splitting.is_on else None
        )
        outcome = engine.backward(loss, run, split_backward)
        if outcome is Outcome.CANCEL:
            raise BatchCancelled
        assert engine.attempt.totals is not None
        record, mean = engine.attempt.totals.record, engine.attempt.totals.mean_loss
        if record.without_result:
            self._metrics.forget_computed()
        if outcome is Outcome.SKIP:
            self._context.lightning.Closure.warning_cache.warn(
                "`training_step` returned `None`. If this was on purpose, ignore this warning..."
            )
            result.loss = None
            return False
        # The optimizer's closure returns this, so LBFGS takes the same path on all ranks. Hooks see it too.
        like = engine.replica.reducer.arrivals.parameters[0] if result.loss is None else result.loss
        shape = like.shape if like is result.loss and like.numel() == 1 else ()
        if (length := self._trainer.accumulate_grad_batches) > 1:
            mean = mean / length
        result.loss = torch.as_tensor(mean, dtype=like.dtype, device=loss.device).reshape(shape)
        if record.without_result and record.with_extras:
            # The hooks of a rank that returned None get the usual keys in `outputs`, with no samples in them.
            empty = empty_extras(engine, result.extra)
            result.extra = result.extra or move_data_to_device(empty, engine.agreement.world.device)
        return True

    def _step(self, kwargs: dict[str, Any]) -> "ClosureResult":
        trainer, engine, lightning = self._trainer, self._engine, self._context.lightning
        if self._context.options.loss_weight is not None and "batch" not in kwargs:
            raise ConfigurationError(
                "loss_weight is a function of the batch, but this training_step takes `dataloader_iter` and fetches "
                'its own. Return {"loss": loss, "weight": units} from the step instead.'
            )
        with engine.forward(self.accumulation()):
            output = lightning.call._call_strategy_hook(trainer, Stage.TRAINING.value, *kwargs.values())
        trainer.strategy.post_training_step()
        result = lightning.ClosureResult.from_training_step_output(output, trainer.accumulate_grad_batches)
        self.result = result
        # The engine reads the user's own loss, and backward gets Lightning's, which is divided for accumulation.
        loss, weight = loss_and_weight(self._context, output, kwargs.get("batch"))
        weighed = engine.weigh(loss, weight, bool(result.extra))
        if self._splitting.is_on:  # these must not keep the graph of a backward that fails
            result.extra = map_tensors(torch.Tensor.detach, result.extra)
        if self._splitting.loss is not None and loss is not None and weight is None:
            self._splitting.loss.stand_for_batch()
        if loss is not None and engine.attempt.uses_own_graph:
            self._logs.losses.recognise(loss)
        else:
            result.closure_loss = weighed
            if engine.attempt.is_by_weight:
                self._logs.drop_empty_means()
        return result
