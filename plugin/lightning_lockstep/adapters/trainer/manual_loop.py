"""Manual optimization: the step, whose backwards and updates reach the engine through the strategy."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.metrics import Metrics
from lightning_lockstep.engine.manual import ManualStep
from lightning_lockstep.errors import ConfigurationError, RankFailedError


class ManualLoop:
    def __init__(self, context: Context, metrics: Metrics) -> None:
        self._context, self._metrics = context, metrics
        self._loop = context.trainer.fit_loop.epoch_loop.manual_optimization
        self.step = ManualStep(context.engine)

    def patch(self) -> None:
        self._context.patches.wrap(self._loop, "advance", self._advance)

    def update(self, optimizer: Any, closure: Callable[[], Any], step: Callable[[Callable[[], Any]], Any]) -> Any:
        """Call `step` with a closure that ends with all of `optimizer`'s gradients averaged, and returns one loss."""
        is_empty = closure is self._context.lightning.optimizer.do_nothing_closure
        result = step(lambda: self.step.before_update(optimizer, None if is_empty else closure()))
        self.step.after_update(optimizer)
        return result

    def _advance(self, advance: Callable[[dict[str, Any]], None], kwargs: dict[str, Any]) -> None:
        trainer = self._context.trainer
        if self._context.options.loss_weight is not None:
            raise ConfigurationError(
                "loss_weight needs automatic optimization, where a step has one loss, and this module has "
                "automatic_optimization=False. Leave it out: a mean cross-entropy is weighted by its labels anyway."
            )
        with self._context.engine.forward():
            self.step.begin(plan_is_known="batch" in kwargs)
            advance(kwargs)
        stateful = [*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs)]
        # The step's updates are made, so a survivor goes on to the end of the batch, where it can be rescued.
        with suppress(RankFailedError) if self._context.options.rescue_dir else nullcontext():
            if self.step.end([*stateful, trainer.precision_plugin, self._loop.optim_step_progress]):
                self._metrics.forget_computed()
        if "weight" in self._loop._output:
            self._context.notices.once(
                "manual weight",
                "The 'weight' in training_step's result has no effect under manual optimization, since backward is "
                "over by then. Gradients are weighted by each rank's samples, or a cross-entropy's by its labels.",
            )
