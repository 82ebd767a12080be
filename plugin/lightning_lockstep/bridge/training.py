"""One training batch: from its arrival, through the step and backward, to the agreement at its end."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.trainer.call import _call_strategy_hook
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_lockstep.bridge.averaging import Averaging
from lightning_lockstep.bridge.collectives import Collectives
from lightning_lockstep.bridge.combined import Step
from lightning_lockstep.bridge.context import Context
from lightning_lockstep.bridge.control import Control
from lightning_lockstep.bridge.logs import Logs, StepRecord
from lightning_lockstep.bridge.ragged import RaggedSteps, emptied
from lightning_lockstep.gradients.replication import BufferSync
from lightning_lockstep.gradients.side_effects import SideEffects
from lightning_lockstep.gradients.weighting import Window, read_weight, weighted_mean
from lightning_lockstep.group import objects
from lightning_lockstep.group.agreement import Scalar
from lightning_lockstep.sharding.rows import take_rows

KIND = "training_step"


class Batches:
    """Tells which step the loop is on, and prepares each rank for it."""

    def __init__(
        self, context: Context, logs: Logs, control: Control, ragged: RaggedSteps, buffers: BufferSync | None
    ) -> None:
        self._context, self._logs, self._control, self._ragged, self._buffers = context, logs, control, ragged, buffers
        agreement = context.agreement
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
        self.sync_buffers()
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
            self._buffers.sync(self._buffer_source)

    def take(self) -> None:
        loader: Any = self._fit._combined_loader
        if steps := loader.take(self._fit._data_fetcher):
            counts = [sum(column) for column in zip(*(step.counts for step in steps), strict=True)]
            self.step = Step(counts, steps[-1].rank, steps[-1].items)
            self.number = self._fit.epoch_loop.batch_progress.current.processed
            self._logs.count = self.step.count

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
        trainer = self._context.trainer
        if trainer.training:
            # A signal waits for the end of the accumulation window, so that the step is finished.
            self._control.end_batch(KIND, can_stop=not self._fit._should_accumulate())
        on_batch_end()


class Backward:
    """Runs a backward, and averages its gradients unless they are only being accumulated."""

    def __init__(self, context: Context, averaging: Averaging, collectives: Collectives) -> None:
        self._context, self._averaging, self._collectives = context, averaging, collectives
        self.reducer = averaging.reducer
        self.blocked = False
        self._holds_collectives: bool | None = None

    def run(self, differentiate: Callable[[], None], trainable: list[bytes], scale: Scalar, sync: bool) -> bytes:
        """All ranks call this. With `sync`, `.grad` ends as `scale` times the ranks' sum; returns whose does."""
        if not sync:
            differentiate()
            return b""
        self.reducer.begin(trainable, scale, self._may_overlap())
        calls = self._collectives.torch_calls()
        differentiate()
        if not self._averaging.has_comm_hook:  # whose own calls would count
            self._holds_collectives = bool(self._holds_collectives) or self._collectives.torch_calls() != calls
        return self.reducer.finish(self._context.trainer.global_step)

    def _may_overlap(self) -> bool:
        """A rank with unused parameters launches late. NCCL can deadlock if that changes the order of two groups'
        collectives, and a communication hook may be using the very group that backward does.
        """
        if self._context.agreement.world.backend != "nccl" and not self._averaging.has_comm_hook:
            return True
        if self._holds_collectives or self._collectives.crossings:
            return False
        manual = not self._context.module.automatic_optimization
        known = self._holds_collectives is not None and not manual
        return known or not (self._collectives.has_communicated(KIND))


class _Offer(NamedTuple):
    """What a rank brings to backward."""

    dtype: torch.dtype | None
    by_weight: bool
    has_extras: bool
    trainable: bytes
    logged: StepRecord


class AutomaticSteps:
    """Takes the place of Lightning's `_training_step`, which refuses None when there are several ranks."""

    def __init__(
        self,
        context: Context,
        batches: Batches,
        backward: Backward,
        averaging: Averaging,
        collectives: Collectives,
        logs: Logs,
    ) -> None:
        self._context, self._batches, self._backward = context, batches, backward
        self._averaging, self._collectives, self._logs = averaging, collectives, logs
        self._agreement, self._trainer = context.agreement, context.trainer
        self.window = Window()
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
        if not gives and (step.count or result.closure_loss is None):  # a borrowed batch's loss has a share of 0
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
