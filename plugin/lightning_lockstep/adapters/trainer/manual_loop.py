"""Manual optimization, whose backwards and updates reach the engine through the strategy."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

from typing_extensions import override

from lightning_lockstep.adapters.patches import Subclass
from lightning_lockstep.engine.manual import ManualStep
from lightning_lockstep.errors import ConfigurationError, RankFailedError
from lightning_lockstep.timing.clock import Part

if TYPE_CHECKING:
    from lightning.pytorch.loops.optimization.manual import _ManualOptimization

    from lightning_lockstep.adapters.trainer.run import TrainerRun
else:
    _ManualOptimization = object


class ManualLoop(Subclass, _ManualOptimization):
    @override
    def attach(self, run: "TrainerRun") -> None:
        self.step = ManualStep(run.engine)
        self._run = run

    @override
    def advance(self, kwargs: Any) -> None:
        trainer, context = self.trainer, self._run.context
        if context.options.loss_weight is not None:
            raise ConfigurationError(
                "loss_weight needs automatic optimization, where a step has one loss, and this module has "
                "automatic_optimization=False. Leave it out: a mean is weighted by its own divisor anyway."
            )
        self._run.marks.begin_step()
        self.step.begin()
        with context.engine.forward():
            super().advance(kwargs)
        self._run.marks.outputs = self._output

        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        stateful = [*trainer.optimizers, *schedulers, trainer.precision_plugin, self.optim_step_progress]
        # The step's updates are made, so a survivor goes on to the end of the batch, where it can be saved.
        with suppress(RankFailedError) if self._run.marks.saves_when_stopped else nullcontext():
            if self.step.end(stateful):
                self._run.metrics.forget_computed()
        if "weight" in self._output:
            context.notices.once(
                "manual weight",
                "The 'weight' in training_step's result has no effect under manual optimization, since backward is "
                "over by then. A mean is weighted by its own divisor anyway.",
            )

    def update(self, optimizer: Any, closure: Callable[[], Any], step: Callable[[Callable[[], Any]], Any]) -> Any:
        """Call `step` with a closure that ends with all of `optimizer`'s gradients averaged, and returns one loss."""

        def averaging_closure() -> Any:
            engine, loss = self._run.engine, None
            if closure is not self._run.context.lightning.optimizer.do_nothing_closure:
                with engine.random.own(), engine.losses.recorder.resumed(), engine.clock.during(Part.FORWARD):
                    loss = closure()
            engine.losses.check_own_backward(engine.batch.plan)
            return self.step.before_update(optimizer, loss)

        result = step(averaging_closure)
        self.step.after_update(optimizer)
        return result
