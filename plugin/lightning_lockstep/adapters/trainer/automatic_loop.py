"""Automatic optimization, in which the engine runs the closure of `training_step` and its backward."""

from collections.abc import Callable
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
from lightning_lockstep.engine.step import Differentiate
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.losses.step_loss import LocalLoss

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
        self._engines_backward: Callable[[Differentiate], None] | None = None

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
            is_first=epoch_loop.batch_idx % length == 0,
            is_last=not (run.blocks_sync or epoch_loop._should_accumulate()),
        )

        def run_step() -> LocalLoss:
            self._step_result = closure._step_fn()
            return self.local_loss

        def backward(engines_backward: Callable[[Differentiate], None]) -> None:
            assert self._step_result is not None and self._step_result.closure_loss is not None
            self._engines_backward = engines_backward
            if closure._backward_fn is not None:  # It calls the strategy's `backward`, which comes back to ours.
                closure._backward_fn(self._step_result.closure_loss)

        try:
            totals = run.engine.closure(accumulation, run_step, closure._zero_grad_fn or _nothing, backward)
            return self._with_global_loss(totals)
        finally:
            self._step_result = None
            self._engines_backward = None
            self.local_loss.release_graph()

    @property
    def awaits_backward(self) -> bool:
        return self._engines_backward is not None

    def backward(self, scaled: torch.Tensor, run_backward: Callable[[torch.Tensor], None]) -> None:
        """`scaled` is the loss as Lightning has divided it for accumulation, and as a loss scaler has left it."""
        engines_backward, splitting = self._engines_backward, self._run.splitting
        assert engines_backward is not None and self._step_result is not None
        self._engines_backward = None
        differentiate: Differentiate = partial(self._run.engine.differentiate, self.local_loss, scaled, run_backward)
        if splitting is not None and self.local_loss.is_differentiable:
            graph = scaled, self._step_result.closure_loss
            differentiate = partial(splitting.backward, self.local_loss, graph, differentiate)
        engines_backward(differentiate)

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
        local = engine.losses.read(loss, weight, engine.batch.plan, bool(engine.batch.collective_outputs))
        local.has_extras = bool(result.extra)
        if loss is not None:
            run.logs.recognise(run.logs.held, loss, local)
        if not local.is_differentiable:
            result.closure_loss = engine.zero_loss()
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

        like = engine.replica.reducer.arrivals.parameters[0] if result.loss is None else result.loss
        shape = like.shape if like is result.loss and like.numel() == 1 else ()
        length, device = self.trainer.accumulate_grad_batches, engine.agreement.world.device
        value = totals.loss.value / length if length > 1 else totals.loss.value
        result.loss = torch.as_tensor(value, dtype=like.dtype, device=device).reshape(shape)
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
