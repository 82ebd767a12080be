"""Automatic optimization: from the step's result to each rank's share of the loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.trainer.call import _call_strategy_hook
from lightning.pytorch.utilities import move_data_to_device

from lightning_lockstep.adapters.trainer.backward import Backward
from lightning_lockstep.adapters.trainer.batches import KIND, Batches
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.logs import StepRecord
from lightning_lockstep.comm import objects
from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.data.rows import take_rows
from lightning_lockstep.gradients.side_effects import SideEffects
from lightning_lockstep.gradients.weighting import Window, read_weight, weighted_mean


class _Offer(NamedTuple):
    """What a rank brings to backward."""

    dtype: torch.dtype | None
    by_weight: bool
    has_extras: bool
    trainable: bytes
    logged: StepRecord


class AutomaticSteps:
    """Takes the place of Lightning's `_training_step`, which refuses None when there are several ranks."""

    def __init__(self, context: Context, batches: Batches, backward: Backward) -> None:
        self._batches, self._backward = batches, backward
        self._averaging, self._collectives, self._logs = backward.averaging, backward.collectives, batches.logs
        self._agreement, self._trainer = context.agreement, context.trainer
        self.window = Window()
        self.leaves_its_graph_out = False
        self._side_effects = SideEffects(context.agreement, context.module)
        self._prepared: tuple[Scalar, list[bytes]] | None = None
        loop = self._trainer.fit_loop.epoch_loop.automatic_optimization
        context.patches.set(loop, "_training_step", self._training_step)

    @property
    def is_prepared(self) -> bool:
        return self._prepared is not None

    def backward(self, loss: torch.Tensor, differentiate: Callable[[torch.Tensor], None]) -> None:
        assert self._prepared is not None
        (share, trainable), self._prepared = self._prepared, None
        if isinstance(share, torch.Tensor) or share != 1:
            loss = loss * share
        self._finish(lambda: differentiate(loss), trainable)

    def _finish(self, differentiate: Callable[[], None], trainable: list[bytes]) -> None:
        scale = self.window.correction(self._trainer.accumulate_grad_batches) / self._agreement.size
        self._collectives.standing_in = not self._batches.step.count  # activation checkpointing runs forward again
        self._backward.run(differentiate, trainable, scale, sync=not self._backward.blocked)
        self._collectives.standing_in = False
        self._collectives.crossings.clear()
        self._backward.reducer.unused.end_step()

    def _training_step(self, kwargs: dict[str, Any]) -> ClosureResult:
        trainer, agreement = self._trainer, self._agreement
        self._prepared = None
        if trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches == 0:
            self.window = Window()
        self._averaging.refresh()
        self._collectives.crossings.clear()
        counts, parameters = self._batches.step.counts, self._backward.reducer.arrivals.parameters
        self._side_effects.before_step(counts, parameters)
        output = self._batches.run_step(kwargs, self._call_step, must_run=False)
        self._side_effects.after_step(counts, parameters, self._batches.sat_out)
        trainer.strategy.post_training_step()
        result = ClosureResult.from_training_step_output(output, trainer.accumulate_grad_batches)

        step = self._batches.step
        by_weight = "weight" in result.extra
        weight: Scalar = step.count if result.loss is not None else 0
        if weight and by_weight:
            weight = read_weight(result.extra["weight"], agreement.scalars_stay_on_device)
        gives = isinstance(weight, torch.Tensor) or weight > 0
        logged, scalars = self._logs.outgoing()
        if gives and result.loss is not None:
            scalars.update(loss=result.loss.mean() if result.loss.dim() else result.loss, weight=weight)
        dtype = result.loss.dtype if gives and result.loss is not None else None
        offer = _Offer(dtype, by_weight, bool(result.extra), self._backward.reducer.arrivals.trainable(), logged)
        offers, everyone = agreement.exchange_with_scalars("the end of training_step", offer, scalars)
        if any(offer.logged for offer in offers):
            self._logs.merge_step([offer.logged for offer in offers], everyone)

        givers = [rank for rank, offer in enumerate(offers) if offer.dtype is not None]
        trainable = [offer.trainable for offer in offers]
        if len(givers) < agreement.size:
            self._batches.forget_computed_metrics()
        if not givers:
            if self.window.by_weight is not None and not self._backward.blocked:
                self._finish(lambda: None, trainable)  # the window's earlier batches still need averaging
            return ClosureResult(None)
        weights = [scalars.get("weight", 0.0) for scalars in everyone]
        share = self.window.share(weights, agreement.rank, [offers[rank].by_weight for rank in givers])
        self._prepared = (share, trainable)
        has_no_loss = not gives and (step.count > 0 or result.closure_loss is None)  # a borrowed one has a share of 0
        self.leaves_its_graph_out = has_no_loss and not self._collectives.crossings
        if has_no_loss:
            result.closure_loss = self._nothing()
        # The optimizer's closure returns this, so LBFGS takes the same path on all ranks. Hooks see it too.
        mean = weighted_mean([everyone[rank]["loss"] for rank in givers], [weights[rank] for rank in givers])
        loss = torch.as_tensor(mean, dtype=offers[givers[0]].dtype, device=agreement.world.device)
        result.loss = loss if result.loss is None or result.loss.numel() != 1 else loss.reshape(result.loss.shape)
        if len(givers) < agreement.size and offers[givers[0]].has_extras:
            self._lend_extras(result, givers[0])
        return result

    def _call_step(self, kwargs: dict[str, Any]) -> Any:
        with self._averaging.graphs_split_at_buckets():
            return _call_strategy_hook(self._trainer, KIND, *kwargs.values())

    def _nothing(self) -> torch.Tensor:
        """A loss of zero whose backward still joins those of the other ranks' collectives."""
        zero = torch.zeros((), device=self._agreement.world.device, requires_grad=True)
        return sum((crossing.sum() * 0 for crossing in self._collectives.crossings), zero)

    def _lend_extras(self, result: ClosureResult, lender: int) -> None:
        """The hooks of a rank that gave nothing get the keys that they expect in `outputs`, with no samples in them."""
        step, extras = self._batches.step, {}
        for key, value in result.extra.items() if self._agreement.rank == lender else ():
            try:
                extras[key] = objects.pack(0 if key == "weight" else take_rows(value, step.count, []))
            except Exception:  # whatever cannot be pickled is None on that rank
                extras[key] = objects.pack(None)
        extras = self._agreement.exchange("the end of training_step", extras)[lender]
        if not step.count or not result.extra:
            unpacked = {key: objects.unpack(value) for key, value in extras.items()}
            result.extra = move_data_to_device(unpacked, self._agreement.world.device)
