"""`on_oom="split"`: a rank that runs out of memory takes its step back, and runs the batch again in parts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from lightning.pytorch.utilities.memory import garbage_collection_cuda, is_oom_error
from torchmetrics import Metric

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.log_calls import CallName, LogCall, joined_call
from lightning_lockstep.adapters.trainer.logs import Logs, named
from lightning_lockstep.adapters.trainer.metrics import Metrics
from lightning_lockstep.adapters.trainer.snapshot import Snapshot
from lightning_lockstep.adapters.trainer.split_notice import SplitNotice
from lightning_lockstep.adapters.trainer.step_output import loss_and_weight
from lightning_lockstep.collectives.batch import Stage
from lightning_lockstep.data import structures
from lightning_lockstep.data.partition import BatchPlan, split
from lightning_lockstep.data.rows import copied, has_rows, join_rows, take_rows
from lightning_lockstep.engine.records import Totals
from lightning_lockstep.engine.step import Backward
from lightning_lockstep.errors import LockstepError
from lightning_lockstep.losses.replay.values import LocalValue, own_mean
from lightning_lockstep.losses.step_loss import LocalLoss, like

T = TypeVar("T")

_CANNOT_SPLIT = "and cannot split its batch, since {}. Lower the batch size."
_COMMUNICATES = _CANNOT_SPLIT.format("the step makes collectives, which the other ranks would not repeat")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or is_oom_error(error)


@dataclass
class _Step:
    """The call of the step in hand.

    The step may edit `batch`, so parts are cut from its copy `spare`. `before` is from before the step.
    """

    stage: Stage
    run: Callable[..., Any]
    batch: Any
    spare: Any
    more: tuple[Any, ...]
    rows: int
    calls_before: int
    before: Snapshot
    losses: list[LocalValue] | None = None  # of a training batch that has run in parts


class _Part(NamedTuple):
    """What one part of a batch has given, without any graph."""

    output: Any
    rows: int
    losses: list[LocalValue]
    calls: dict[CallName, LogCall]


class Splitting:
    """Runs each step so that it can be taken back, and halves the size of its parts until they fit.

    A rank's share of the loss is known only once all parts have run, but a part's backward must come before the next
    part's forward. So the parts of a training batch run twice: for their outputs, and then for their gradients. It is
    all local. No bucket leaves until the rank has its whole gradient, so the other ranks only wait.
    """

    def __init__(self, context: Context, metrics: Metrics, logs: Logs) -> None:
        self._context = context
        self._engine = context.engine
        self._metrics = metrics
        self._logs = logs
        self._most_rows: dict[Stage, int] = {}  # the size of a part, in each stage that has run out of memory
        self._step: _Step | None = None
        self._is_repeating = False
        self.notice = SplitNotice(context, self._most_rows)

    def step(self, stage: Stage, run: Callable[..., Any], batch: Any, *more: Any) -> Any:
        engine = self._engine
        if self._is_repeating:
            return run(batch, *more)
        plan = (engine.batch.plan.parts or [engine.batch.plan])[0]
        rows = plan.count if stage is Stage.TRAINING and 0 < plan.count < plan.rows else plan.rows  # no padding
        step = _Step(stage, run, batch, copied(batch), more, rows, engine.collectives.calls, self._snapshot())
        output = self._until_it_fits(step, self._attempt)
        self._step = step if stage is Stage.TRAINING and self._context.module.automatic_optimization else None
        return output

    def stand_for_parts(self, local: LocalLoss) -> None:
        """The joined loss of a split batch has no graph, so give it the parts' values."""
        if self._step and self._step.losses is not None and local.parts:
            local.parts = self._step.losses
            local.formula = None

    def backward(
        self,
        engines_backward: Backward,
        totals: Totals,
        graph: list[torch.Tensor],
        scaled: torch.Tensor,
        differentiate: Callable[[torch.Tensor], object],
    ) -> None:
        """A `Backward` that falls back on the parts'. The tensors in `graph` keep the step's graph alive."""
        engines_backward(scaled, partial(self._whole_or_in_parts, totals, graph, differentiate))

    def _whole_or_in_parts(
        self, totals: Totals, graph: list[torch.Tensor], differentiate: Callable[..., object], scaled: torch.Tensor
    ) -> None:
        step, reducer = self._step, self._engine.replica.reducer
        assert step is not None
        self._step = None
        if step.losses is None:
            try:
                with reducer.collecting(self._context.module.parameters()) as gradients:
                    differentiate(scaled)
            except Exception as error:
                self._halve(step, self._engine.batch.plan.rows, error)
            else:
                return reducer.accumulate_all(gradients)
        for tensor in (*graph, scaled):
            tensor.detach_()
        self._free()
        reducer.accumulate_all(self._repeat(step, totals))

    def _until_it_fits(self, step: _Step, attempt: Callable[[_Step, list[range]], T]) -> T:
        while True:
            batch_rows = self._engine.batch.plan.rows
            most, ranges = self._most_rows.get(step.stage, batch_rows), [range(batch_rows)]
            if most < batch_rows and (self._is_repeating or not self._obstacle(step, batch_rows)):
                parts = -(-step.rows // most)
                ranges = split(step.rows, parts, parts)
            try:
                if len(ranges[0]) == batch_rows:
                    return attempt(step, ranges)
                with self._engine.collectives.refused(partial(self._refusal, step, _COMMUNICATES)):
                    return attempt(step, ranges)
            except Exception as error:
                self._halve(step, len(ranges[0]), error)
            self._free()  # here, where the error's traceback no longer holds the attempt's tensors
            step.before.restore()

    def _attempt(self, step: _Step, ranges: list[range]) -> Any:
        """Returns the step's output."""
        if len(ranges[0]) == self._engine.batch.plan.rows:
            return step.run(step.batch, *step.more)
        with self._metrics.in_parts() as end_part:
            parts = [self._run_part(step, end_part, rows) for rows in ranges]
        self._join_logs(parts, step.rows)

        kept = [part for part in parts if part.output is not None]
        if not kept:
            return None
        output = join_rows([part.output for part in kept], [part.rows for part in kept])
        if step.stage is Stage.TRAINING:
            step.losses = [loss for part in kept for loss in part.losses]
            output["loss"] = like(output["loss"], own_mean(step.losses)).requires_grad_()
            if "weight" in output:
                output["weight"] = sum(loss.weight for loss in step.losses)
        return output

    def _run_part(self, step: _Step, end_part: Callable[[], None], rows: range) -> _Part:
        batch, logs = self._cut(step, rows), self._logs
        first_call = len(logs.held)
        local = LocalLoss()
        with self._in_part(rows):
            output = step.run(batch, *step.more)
            end_part()
            self._engine.statistics.end_part()
            if step.stage is Stage.TRAINING:
                self._context.lightning.ClosureResult.from_training_step_output(output)  # It refuses a malformed one.
                loss, local = self._read_loss(output, batch, rows)
                if loss is not None:
                    if local.is_by_weight:
                        logs.weigh_loss(logs.held[first_call:], loss, local)
                    output = dict(output) if isinstance(output, Mapping) else {"loss": loss}
        calls = logs.held[first_call:]
        del logs.held[first_call:]
        for call in calls:
            call.given = None
        return _Part(structures.map_tensors(torch.Tensor.detach, output), len(rows), local.parts, named(calls))

    def _join_logs(self, parts: list[_Part], rows: int) -> None:
        """Hold the calls that the whole batch would have made. A Metric has seen all parts by itself."""
        for name in dict.fromkeys(name for part in parts for name in part.calls):
            logged = [part for part in parts if name in part.calls]
            logged = [part for part in logged if part.calls[name].counts] or logged
            call = logged[-1].calls[name]
            if isinstance(call.logged, Metric):
                joined = self._logs.metric_call(call.key.settings, call.logged, self._engine.batch.plan.count)
                joined.counts = call.counts
            else:
                joined = joined_call([part.calls[name] for part in logged], [part.rows for part in logged], rows)
            self._logs.held.append(joined)

    def _repeat(self, step: _Step, totals: Totals) -> dict[torch.Tensor, torch.Tensor]:
        """Run the parts for their gradients alone. The batch's logs, metrics and buffers have counted already."""
        context = self._context

        def run_part(rows: range, parts: int) -> None:
            batch = self._cut(step, rows)
            with self._in_part(rows):
                output = context.lightning.call._call_strategy_hook(context.trainer, step.stage, batch, *step.more)
                self._logs.held.clear()
                _, local = self._read_loss(output, batch, rows)
            if local.parts:
                # As among ranks, the parts' shares average to 1, so a gradient that a layer injects is averaged too.
                self._differentiate(self._engine.share_of(local, totals, parts))

        def attempt(_: _Step, ranges: list[range]) -> dict[torch.Tensor, torch.Tensor]:
            with self._engine.replica.reducer.collecting(context.module.parameters()) as gradients:
                for rows in ranges:
                    run_part(rows, len(ranges))
            for gradient in gradients.values():
                gradient.div_(len(ranges))
            return gradients

        self._is_repeating = True
        try:
            with self._snapshot().rolled_back():
                step.before.restore()
                return self._until_it_fits(step, attempt)
        finally:
            self._is_repeating = False

    @contextmanager
    def _in_part(self, rows: range) -> Iterator[None]:
        self._engine.part = self._plan_of(rows)
        try:
            yield
        finally:
            self._engine.part = None
            self._engine.losses.recorder.release()

    def _cut(self, step: _Step, rows: range) -> Any:
        return take_rows(step.spare, self._engine.batch.plan.rows, rows, keep=copied)

    def _plan_of(self, rows: range) -> BatchPlan:
        """A rank's weight counts the samples of all its loaders."""
        return BatchPlan.joined([BatchPlan.of([len(rows)], 0)] * (len(self._engine.batch.plan.parts) or 1))

    def _read_loss(self, output: Any, batch: Any, rows: range) -> tuple[torch.Tensor | None, LocalLoss]:
        loss, weight = loss_and_weight(self._context, output, batch)
        return loss, self._engine.losses.read(loss, weight, self._plan_of(rows))

    def _differentiate(self, loss: torch.Tensor) -> None:
        trainer = self._context.trainer
        plugin, loss = trainer.precision_plugin, loss / trainer.accumulate_grad_batches
        scaler = getattr(plugin, "scaler", None)
        plugin.backward(loss if scaler is None else scaler.scale(loss), self._context.module, trainer.optimizers[0])

    def _snapshot(self) -> Snapshot:
        return Snapshot(self._context, self._metrics, self._logs)

    def _free(self) -> None:
        self._engine.losses.recorder.release()
        garbage_collection_cuda()

    def _halve(self, step: _Step, rows: int, error: Exception) -> None:
        """Halve the parts. Raises `error` unless it is a lack of memory, and another if parts cannot help."""
        if not is_out_of_memory(error):
            raise error
        if reason := self._obstacle(step, rows):
            raise self._refusal(step, reason) from error
        self._most_rows[step.stage] = -(-rows // 2)

    def _refusal(self, step: _Step, reason: str) -> LockstepError:
        return LockstepError(f"Rank {self._context.agreement.rank} ran out of memory in {step.stage}, {reason}")

    def _obstacle(self, step: _Step, rows: int) -> str | None:
        plan = self._engine.batch.plan
        if step.stage is Stage.TRAINING and not self._context.module.automatic_optimization:
            return _CANNOT_SPLIT.format("under manual optimization each part would make its own update")
        if self._engine.collectives.calls > step.calls_before:
            return _COMMUNICATES
        if isinstance(step.batch, self._context.lightning.DataFetcherWrapper):
            return _CANNOT_SPLIT.format("the step takes `dataloader_iter` and fetches for itself")
        if rows <= 1:
            return "and even one sample does not fit. Shorten the longest samples, or make the model smaller."
        if len({(part.rows, part.count) for part in plan.parts}) > 1:
            return _CANNOT_SPLIT.format("its loaders give different numbers of samples")
        if not has_rows(step.spare, plan.rows):
            return _CANNOT_SPLIT.format(f"no tensor or list in it has an entry for each of its {plan.rows} samples")
        return None
