"""Cutting the user's loop into the engine's batches, which it runs as manual optimization.

A batch begins when it is fetched, and becomes a training step at its first backward. It ends when the optimizers have
stepped, or else at the next fetch. So after `optimizer.step()` no exchange is pending, and the loop may `break`.

The loss's recorder starts when a batch is fetched or, in a loop without a loader, at the next forward of a model. If a
MeanMetric or a padded batch needs it, the recorder goes on after the step, and records evaluation too.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_lockstep.adapters.fabric.draws import OrderCheck
from lightning_lockstep.adapters.fabric.held_batches import HeldBatch, HeldBatches, Pass
from lightning_lockstep.adapters.fabric.metrics import FabricMetrics
from lightning_lockstep.adapters.fabric.models import Models
from lightning_lockstep.adapters.fabric.times import PostedTimes
from lightning_lockstep.collectives.batch import Stage
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.engine.manual import ManualStep
from lightning_lockstep.engine.step import Engine
from lightning_lockstep.job.notices import Notices
from lightning_lockstep.timing.clock import Part


class Steps:
    """All ranks make the same calls."""

    def __init__(self, engine: Engine, models: Models, metrics: FabricMetrics, notices: Notices) -> None:
        self._engine = engine
        self._models = models
        self._metrics = metrics
        self._notices = notices
        self._recorder = engine.losses.recorder
        self._recorder.layers.on_idle_call = self._record_from_forward
        self._thread = threading.get_ident()
        self._reads_ahead = False
        self.held = HeldBatches(notices, on_pass_end=metrics.end_pass)
        engine.contributors.append(OrderCheck(lambda: self._step_batches or ()))
        self.times = PostedTimes(engine)
        self._manual: ManualStep | None = None
        self._fetched: HeldBatch | None = None  # the engine's batch, until it ends or becomes a step
        self._step_batches: list[HeldBatch] | None = None  # those of the training step that is under way, if any
        # The ids of the optimizers that have stepped in this step, in the last step, and since the last backward.
        self._stepped: set[int] = set()
        self._stepped_before: set[int] = set()
        self._stepped_since_backward: set[int] | None = None

    def begin_batch(self, held: HeldBatch) -> bool:
        """Returns whether the loop gets the batch.

        With gradients off, a rank without samples waits to see whether the others need it.
        """
        self._fetched = held
        runs = self._engine.begin_batch(Stage.TRAINING if held.looks_like_training else Stage.VALIDATION, held.plan)
        held.was_sat_out = not runs
        self._reads_ahead |= held.follows_unused and held.looks_like_training
        if not held.looks_like_training or self._recorder.is_provisional:
            self.stop_recording()
        with self._recorder.paused():
            self._metrics.take_batch(held, self.held.current)
            self._engine.clock.switch(Part.FORWARD)
            self._engine.statistics.begin_step()
        if self._recorder.tape is not None:
            with self._recorder.paused():
                self._recorder.tape.add_batch(held.batch, held.plan)
        elif runs and held.looks_like_training:
            self._record(is_batch_known=not self._reads_ahead)
        elif runs and self._metrics.needs_recording and threading.get_ident() == self._thread:
            self._recorder.start(Stage.VALIDATION, [(each.batch, each.plan) for each in self._metrics.batches])
            self._recorder.go_on_provisionally()
        return runs

    def end_batch(self, finished: Pass | None = None) -> None:
        """End the engine's batch. `finished` is a pass that is being asked for its next batch, so its last is done."""
        if self._step_batches is not None or self._recorder.is_provisional:
            self.stop_recording()
        self._end_batch(finished)

    def stop_recording(self) -> None:
        if threading.get_ident() == self._thread:
            self._recorder.release()

    def wake(self, origin: Pass | None = None) -> None:
        """Have a rank that waits to sit this batch out run it after all. With `origin`, only if it is from there."""
        if self._fetched is not None and origin in (None, self._fetched.origin):
            self._engine.collectives.need_everyone(self._engine.batch)

    def restart(self) -> None:
        """Before a model or an optimizer is added. The next backward starts training anew."""
        self.end_batch()
        self.stop_recording()
        self._manual = None
        self._stepped_before = set()
        self._models.stop_training()
        self._await_backward(BatchPlan.even(self._engine.agreement.size))
        self._engine.clock.start(Part.OTHER)

    @torch.compiler.disable
    def backward(self, loss: torch.Tensor, run: Callable[[torch.Tensor], object]) -> None:
        with self._recorder.paused():
            manual = self._begin_step_on(self.held.take_for_backward())
            share, backward = manual.begin_backward(loss, syncs=not self._models.blocks_sync)
            backward(share, run)
        self._stepped_since_backward = set()
        if not self._models.optimizers:  # The step of an optimizer that was not set up cannot be seen.
            self._end_step()

    @torch.compiler.disable
    def average(self, optimizer: Optimizer, loss: Any = None) -> Any:
        """Average `optimizer`'s gradients before they are used. Returns a closure's `loss` as one process's."""
        batches = self._step_batches or []
        if self._stepped_since_backward is None or id(optimizer) in self._stepped_since_backward:
            batches = batches or self.held.take_for_backward()
            self._mention_own_backward(optimizer)
        with self._recorder.paused():
            return self._begin_step_on(batches).before_update(optimizer, loss)

    @torch.compiler.disable
    def update(self, optimizer: Optimizer, step: Callable[..., Any], closure: Callable[[], Any] | None) -> Any:
        """Run the optimizer's `step` on averaged gradients, and end the training step if it was the last to come."""

        def averaging_closure() -> Any:
            assert closure is not None
            with self._recorder.resumed(), self._engine.clock.during(Part.FORWARD):
                loss = closure()
            return self.average(optimizer, loss)

        self._manual_step()  # so that the optimizer has its hooks
        with self._engine.update():
            if closure is None:
                self.average(optimizer)
                result = step()
            else:
                result = step(closure=averaging_closure)
        self._manual_step().after_update(optimizer)
        if self._stepped_since_backward is not None:
            self._stepped_since_backward.add(id(optimizer))
        is_repeated = id(optimizer) in self._stepped
        self._stepped.add(id(optimizer))
        # The step is over once the optimizers of the last step have stepped again, or in the first step all of them.
        if is_repeated or self._stepped >= (self._stepped_before or set(map(id, self._models.optimizers))):
            self._end_step()
        return result

    def check_replicas(self, when: str) -> None:
        """Sync the ranks' buffers, compare their weights, and post their step times."""
        self.wake()
        if self._manual is not None:
            self._engine.replica.sync_buffers()
            self._engine.replica.check_equal(when)
            self.times.post()

    def _record(self, is_batch_known: bool) -> None:
        if threading.get_ident() == self._thread:
            self._recorder.start(Stage.TRAINING, [(held.batch, held.plan) for held in self.held.current])
            if self._recorder.tape is not None and not is_batch_known:
                self._recorder.tape.sizes.has_loose_data = True

    def _record_from_forward(self, module: torch.nn.Module) -> None:
        """Called when a model runs while no step is being recorded. That may begin a step that has fetched no batch."""
        may_train = module.training and torch.is_grad_enabled() and self._models.may_train
        if may_train and self._engine.phase is not Phase.BACKWARD:
            self._engine.clock.switch(Part.FORWARD)
            self._engine.statistics.begin_step()
            self._record(is_batch_known=False)
        elif self._fetched is None and not module.training and self._recorder.is_provisional:
            self.stop_recording()  # The step is over, and an evaluation has begun.

    def _manual_step(self) -> ManualStep:
        """The `ManualStep`. The first call after a setup has the engine begin training."""
        self.wake()
        if self._manual is None:
            self._models.start_training()
            self._manual = ManualStep(self._engine)
        return self._manual

    def _begin_step_on(self, batches: list[HeldBatch]) -> ManualStep:
        """Begin a training step on these batches, unless it is under way. A step on other batches is ended first."""
        engine = self._engine
        manual = self._manual_step()
        if self._step_batches not in (None, batches):
            self.end_batch()
        if self._step_batches is None:
            plan = (
                BatchPlan.joined([held.plan for held in batches]) if batches else BatchPlan.even(engine.agreement.size)
            )
            if not engine.in_batch:
                engine.begin_batch(Stage.TRAINING, plan)
            self._fetched = None
            self._step_batches = batches
            engine.replan(plan, Stage.TRAINING)
            manual.begin()
        return manual

    def _end_batch(self, finished: Pass | None) -> None:
        engine = self._engine
        held = self._fetched
        if self._step_batches is not None:
            assert self._manual is not None
            self._manual.end(self._models.optimizers)
            self._stepped_before = self._stepped or self._stepped_before
            self._stepped = set()
        elif held is None:
            return engine.leave_batch()
        else:
            if held.origin is not finished:
                self.wake()
            held.was_sat_out |= engine.batch.has_idle_ranks
            if 0 in held.plan.counts and not (held.was_sat_out or held.plan.is_padded):
                self._mention_stand_in(held)
            engine.replan(engine.batch.plan, Stage.VALIDATION)
        was_a_step = self._step_batches is not None
        self._fetched = None
        self._step_batches = None
        engine.clock.switch(Part.OTHER)
        with self._recorder.paused():
            if was_a_step or self._needs_exchange(held, finished):
                engine.end_batch()
            else:
                engine.end_batch_alone()
        if was_a_step:
            engine.clock.finish()
            engine.clock.start(Part.OTHER)

    def _needs_exchange(self, held: HeldBatch | None, finished: Pass | None) -> bool:
        """Whether a batch that had no backward must end with an exchange.

        That takes something to share, and proof that all ranks have had the batch and it was no peek.
        """
        if held is None or finished is None or not self.held.is_open(held.origin):
            return False
        engine = self._engine
        has_communicated = held.origin.is_stream or held.was_sat_out or engine.batch.calls > 0
        return has_communicated or engine.statistics.is_pending or self._metrics.means.are_in_use

    def _end_step(self) -> None:
        if self._metrics.needs_recording and threading.get_ident() == self._thread:
            self._recorder.stop()
            self._end_batch(None)
            self._recorder.go_on_provisionally()
        else:
            self.end_batch()
        self._metrics.end_step()
        self._await_backward(self._engine.batch.plan)

    def _await_backward(self, plan: BatchPlan) -> None:
        """Begin a batch in case a step follows with no fetch, so that the engine sees its forward's collectives."""
        self._engine.begin_batch(Stage.TRAINING, plan)

    def _mention_stand_in(self, held: HeldBatch) -> None:
        if not held.origin.has_trained:
            self._notices.once(
                "padding",
                "A rank that has run out of samples was given another rank's batch, since the loop communicates, "
                "reads a second loader, or has gradients on. What the loop adds up by itself counts that batch twice. "
                "Run it under `torch.no_grad()` and reduce once after it. Or before the next fetch, update a "
                "torchmetrics Metric or check `fabric.strategy.is_standing_in`.",
            )

    def _mention_own_backward(self, optimizer: Optimizer) -> None:
        if any(p.grad is not None for group in optimizer.param_groups for p in group["params"]):
            self._notices.once(
                "own backward",
                "Gradients that do not come from fabric.backward are averaged only in fabric.clip_gradients or "
                "optimizer.step. Until then `.grad` is this rank's own. The result is not exact when accumulating "
                "over a ragged batch, or for a loss that is no mean over samples. Call "
                "`fabric.backward(loss)` in the place of `loss.backward()`.",
            )
