"""Automatic optimization, in which the engine runs the closure of `training_step` and its backward."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from typing_extensions import override

from lightning_lockstep.adapters.namespaces import combine
from lightning_lockstep.adapters.patches import Subclass
from lightning_lockstep.adapters.trainer.step_output import empty_extras, loss_and_weight
from lightning_lockstep.collectives.batch import Stage
from lightning_lockstep.data.structures import map_tensors
from lightning_lockstep.engine.records import Accumulation, Totals
from lightning_lockstep.engine.step import Backward
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.losses.step_loss import LocalLoss, like

if TYPE_CHECKING:
    from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult, _AutomaticOptimization

    from lightning_lockstep.adapters.trainer.run import TrainerRun
else:
    Closure = _AutomaticOptimization = object


class AutomaticLoop(Subclass, _AutomaticOptimization):
    """`local_loss` is what the latest step has returned on this rank."""

    replaces_a_method = True

    @override
    def attach(self, run: "TrainerRun") -> None:
        self.local_loss = LocalLoss()
        self._run = run
        self._step_result: ClosureResult | None = None
        self._awaited: Backward | None = None
        self._continues_window = False

    @override
    def run(self, optimizer: Any, batch_idx: int, kwargs: Any) -> Any:
        marks = self._run.marks
        # After a resume with another batch size, gradients may be waiting where a window would begin.
        self._continues_window = marks.gradients.restored is not None
        marks.begin_step()
        marks.outputs = super().run(optimizer, batch_idx, kwargs)
        return marks.outputs

    @override
    def _make_closure(self, kwargs: Any, optimizer: Any, batch_idx: int) -> "Closure":
        plain = super()._make_closure(kwargs, optimizer, batch_idx)
        closure = combine(_Closure, type(plain))(plain._step_fn, plain._backward_fn, plain._zero_grad_fn)
        closure.loop = self
        return closure

    def run_closure(self, closure: "Closure") -> "ClosureResult":
        """Lightning's three parts of a closure, in the engine's protocol."""
        trainer, run = self.trainer, self._run
        epoch_loop, length = trainer.fit_loop.epoch_loop, trainer.accumulate_grad_batches
        accumulation = Accumulation(
            length=length,
            is_first=epoch_loop.batch_idx % length == 0 and not self._continues_window,
            is_last=not (run.blocks_sync or epoch_loop._should_accumulate()),
        )

        def run_step() -> LocalLoss:
            self._step_result = closure._step_fn()
            return self.local_loss

        def backward(share: torch.Tensor, totals: Totals, engines_backward: Backward) -> None:
            assert self._step_result is not None
            self._step_result.closure_loss = loss = share / length if length > 1 else share
            self._awaited = engines_backward
            if run.splitting is not None and self.local_loss.parts:
                self._awaited = partial(run.splitting.backward, engines_backward, totals, [share, loss])
            if closure._backward_fn is not None:  # It calls the strategy's `backward`, which comes back to ours.
                closure._backward_fn(self._step_result.closure_loss)

        try:
            zero_grad = None if self._continues_window else closure._zero_grad_fn
            return self._with_global_loss(run.engine.closure(accumulation, run_step, zero_grad or _nothing, backward))
        finally:
            self._step_result = None
            self._awaited = None
            self.local_loss.release_graph()

    def take_backward(self) -> Backward | None:
        """What must go around the backward that the closure is waiting for, if it is."""
        awaited = self._awaited
        self._awaited = None
        return awaited

    @override
    def _training_step(self, kwargs: Any) -> "ClosureResult":
        """Lightning's own refuses a step that returns None when there are several ranks."""
        trainer, run = self.trainer, self._run
        context, engine = run.context, run.engine
        if context.options.loss_weight is not None and "batch" not in kwargs:
            raise ConfigurationError(
                "loss_weight is a function of the batch, but this training_step takes `dataloader_iter` and fetches "
                'its own. Return {"loss": loss, "weight": units} from the step instead.'
            )
        output = context.lightning.call._call_strategy_hook(trainer, Stage.TRAINING.value, *kwargs.values())
        trainer.strategy.post_training_step()
        result = self.output_result_cls.from_training_step_output(output, trainer.accumulate_grad_batches)

        loss, weight = loss_and_weight(context, output, kwargs.get("batch"))
        local = engine.losses.read(loss, weight, engine.batch.plan)
        local.has_extras = bool(result.extra)
        if loss is not None and local.is_by_weight:
            run.logs.weigh_loss(run.logs.held, loss, local)
        result.closure_loss = None  # The engine says what to differentiate.
        if run.splitting is not None:
            run.splitting.stand_for_parts(local)
            result.extra = map_tensors(torch.Tensor.detach, result.extra)  # A backward that fails must free its graph.
        self.local_loss = local
        return result

    def _with_global_loss(self, totals: Totals) -> "ClosureResult":
        """The optimizer's closure returns this loss, so LBFGS takes the same path on all ranks. Hooks see it too."""
        result, engine = self._step_result, self._run.engine
        assert result is not None
        if totals.results.without_result:
            self._run.metrics.forget_computed()
        if totals.loss is None:
            self._run.context.lightning.Closure.warning_cache.warn(
                "`training_step` returned `None`. If this was on purpose, ignore this warning..."
            )
            result.loss = None
            return result

        length, device = self.trainer.accumulate_grad_batches, engine.agreement.world.device
        own = engine.replica.reducer.arrivals.parameters[0].new_empty(()) if result.loss is None else result.loss
        result.loss = like(own, totals.loss.value / length if length > 1 else totals.loss.value)
        if totals.results.without_result and totals.results.with_extras:
            # The hooks of a rank that returned None get the usual keys in `outputs`, with no samples in them.
            empty = empty_extras(engine, result.extra)
            result.extra = result.extra or move_data_to_device(empty, device)
        return result


class _Closure(Closure):
    loop: AutomaticLoop

    @override
    @torch.enable_grad()
    def closure(self, *args: Any, **kwargs: Any) -> "ClosureResult":
        return self.loop.run_closure(self)


def _nothing() -> None:
    pass
