"""`on_oom="split"`: a rank that runs out of memory takes its step back, and runs the batch again in parts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from lightning.pytorch.utilities.memory import garbage_collection_cuda, is_oom_error

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.held_logs import HeldLogs
from lightning_lockstep.adapters.trainer.logs import Logs
from lightning_lockstep.adapters.trainer.metrics import Metrics
from lightning_lockstep.adapters.trainer.split_notice import SplitNotice
from lightning_lockstep.adapters.trainer.step_output import loss_and_weight
from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.data import randomness, structures
from lightning_lockstep.data.partition import split
from lightning_lockstep.data.rows import copied, has_rows, join_rows, take_rows
from lightning_lockstep.engine.records import Stage
from lightning_lockstep.engine.split_loss import Gradients, SplitLoss, collected, hand_over, weighted_part
from lightning_lockstep.errors import LockstepError
from lightning_lockstep.gradients.buffers import BufferCopy

T = TypeVar("T")

_CANNOT_SPLIT = "and cannot split its batch, since {}. Lower the batch size."
_COMMUNICATES = _CANNOT_SPLIT.format("the step makes collectives, which the other ranks would not repeat")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or is_oom_error(error)


@dataclass
class _Step:
    """The call of the step in hand.

    The step may edit `batch`, so parts are cut from its copy `spare`. `restore` takes metrics, buffers and the random
    state back to before the step.
    """

    stage: Stage
    run: Callable[..., Any]
    batch: Any
    spare: Any
    more: tuple[Any, ...]
    rows: int
    calls_before: int
    restore: Callable[[], None]
    loss: SplitLoss | None = None
    logged: list[Any] = field(default_factory=list)


class Splitting:
    """Runs each step so that it can be taken back, and halves the size of its parts until they fit."""

    def __init__(self, context: Context, metrics: Metrics, logs: Logs) -> None:
        self._context, self._engine, self._trainer, self._metrics = context, context.engine, context.trainer, metrics
        self._losses, self._held = logs.losses, HeldLogs(context, logs.losses)
        self.is_on = context.options.on_oom == "split"
        self._most_rows: dict[Stage, int] = {}  # the size of a part, in each stage that has run out of memory
        self._step: _Step | None = None
        self._is_repeating = False
        self.notice = SplitNotice(context, self._most_rows) if self.is_on else None

    @property
    def loss(self) -> SplitLoss | None:
        """Between a training step and its backward, if the batch was split."""
        return self._step.loss if self._step else None

    def patch(self) -> None:
        if self.is_on:
            self._held.patch()
            for stage in Stage:
                self._context.patches.wrap(self._trainer.strategy, stage.value, partial(self._run_step, stage))

    def backward(self, graph: Any, whole: Callable[[], None], share: Scalar, rates: Sequence[Scalar]) -> None:
        """Run `whole`, the usual backward, or else parts. `graph` has Lightning's tensors that keep the graph alive."""
        engine, step, self._step = self._engine, self._step, None
        assert step is not None
        gradients: Gradients | None = None
        if step.loss is None:
            try:
                with collected(engine) as found:
                    whole()
                gradients = found
            except Exception as error:
                self._halve(step, engine.batch.plan.rows, error)
        elif step.loss.is_one_mean:
            gradients = step.loss.scaled(share, rates)
        if engine.is_standing_in and (step.loss is not None or gradients is None):
            return
        if gradients is None:
            self._let_go(step, graph)
            gradients = self._repeat(step, share, rates)
        hand_over(engine, gradients)

    def _run_step(self, stage: Stage, run: Callable[..., Any], batch: Any, *more: Any) -> Any:
        engine = self._engine
        if self._is_repeating:
            return run(batch, *more)
        plan = (engine.batch.plan.parts or [engine.batch.plan])[0]
        rows = plan.count if stage is Stage.TRAINING and 0 < plan.count < plan.rows else plan.rows  # no padding
        step = _Step(stage, run, batch, copied(batch), more, rows, engine.collectives.calls, self._remember())
        output, release = self._until_it_fits(step, self._attempt)
        release()
        self._step = step if stage is Stage.TRAINING and self._context.module.automatic_optimization else None
        return output

    def _until_it_fits(self, step: _Step, attempt: Callable[[_Step, list[range]], T]) -> T:
        while True:
            held = self._engine.batch.plan.rows
            most, runs = self._most_rows.get(step.stage, held), [range(held)]
            if most < held and (self._is_repeating or not self._obstacle(step, held)):
                parts = -(-step.rows // most)
                runs = split(step.rows, parts, parts)
            try:
                if len(runs[0]) == held:
                    return attempt(step, runs)
                with self._engine.collectives.refused(partial(self._refusal, step, _COMMUNICATES)):
                    return attempt(step, runs)
            except Exception as error:
                self._halve(step, len(runs[0]), error)
            step.loss, step.logged = None, []
            self._free()  # here, where the error's traceback no longer holds the attempt's tensors
            step.restore()

    def _attempt(self, step: _Step, runs: list[range]) -> tuple[Any, Callable[[], None]]:
        """Returns the step's output, and a function that logs its values."""
        if len(runs[0]) == self._engine.batch.plan.rows:
            with self._held.holding() as calls:
                return step.run(step.batch, *step.more), partial(self._held.release, calls)
        with self._metrics.in_parts() as end_part:
            run_part = partial(self._run_part, step, end_part)
            outputs = self._train_parts(step, runs, run_part) if step.stage is Stage.TRAINING else map(run_part, runs)
            kept = [(output, len(run)) for output, run in zip(outputs, runs, strict=True) if output is not None]
        output: Any = join_rows(*zip(*kept, strict=True)) if kept else None
        if step.loss is not None and kept:
            whole, like = step.loss.finish(), output["loss"]
            output["loss"] = torch.as_tensor(whole.value, dtype=like.dtype, device=like.device).clone().requires_grad_()
            output.update({"weight": whole.weight} if "weight" in output else {})
        return output, partial(self._held.release_joined, step.logged, step.rows)

    def _train_parts(self, step: _Step, runs: list[range], run_part: Callable[[range], Any]) -> list[Any]:
        engine = self._engine
        step.loss = loss = SplitLoss(engine, self._differentiate, len(runs))
        if loss.is_one_mean and engine.attempt.accumulation.is_first:
            self._trainer.optimizers[0].zero_grad()  # Lightning does so only after the step, and memory is short
        with collected(engine) as loss.gradients:
            return list(map(run_part, runs))

    def _run_part(self, step: _Step, end_part: Callable[[], None], run: range) -> Any:
        part = self._part(step, run)
        with self._held.holding() as calls:
            output = step.run(part, *step.more)
        end_part()
        loss = weight = None
        if step.loss is not None:
            self._context.lightning.ClosureResult.from_training_step_output(output)  # It refuses a malformed output.
            loss, weight = loss_and_weight(self._context, output, part)
        step.logged.append(self._held.read(calls, len(run), loss, weight))
        if step.loss is not None and loss is not None:
            step.loss.add(loss, weight, self._samples(run))
            output = dict(output) if isinstance(output, Mapping) else {"loss": loss}
        return structures.map_tensors(torch.Tensor.detach, output)

    def _repeat(self, step: _Step, share: Scalar, rates: Sequence[Scalar]) -> Gradients:
        """Run the parts for their gradients alone. The batch's logs, metrics and buffers have counted already."""

        def run_part(run: range) -> None:
            part = self._part(step, run)
            with self._held.holding():
                output = self._context.lightning.call._call_strategy_hook(self._trainer, step.stage, part, *step.more)
            loss, weight = loss_and_weight(self._context, output, part)
            if loss is not None:
                loss = weighted_part(self._engine, loss, weight, self._samples(run), share, rates)
            if loss is not None:
                self._differentiate(loss)

        def attempt(_: _Step, runs: list[range]) -> Gradients:
            with collected(self._engine) as gradients:
                for run in runs:
                    run_part(run)
            return gradients

        restore_counted, self._is_repeating = self._remember(), True
        try:
            step.restore()
            return self._until_it_fits(step, attempt)
        finally:
            self._is_repeating = False
            restore_counted()

    def _part(self, step: _Step, run: range) -> Any:
        return take_rows(step.spare, self._engine.batch.plan.rows, run, keep=copied)

    def _samples(self, run: range) -> int:
        """A rank's weight counts the samples of all its loaders."""
        return len(run) * (len(self._engine.batch.plan.parts) or 1)

    def _differentiate(self, loss: torch.Tensor) -> None:
        trainer = self._trainer
        plugin, loss = trainer.precision_plugin, loss / trainer.accumulate_grad_batches
        scaler = getattr(plugin, "scaler", None)
        plugin.backward(loss if scaler is None else scaler.scale(loss), self._context.module, trainer.optimizers[0])

    def _remember(self) -> Callable[[], None]:
        device = self._context.agreement.world.device
        restore_metrics, buffers = self._metrics.remember(), BufferCopy(self._context.module)
        random_state = randomness.capture(device)

        def restore() -> None:
            restore_metrics()
            buffers.restore()
            randomness.restore(random_state, device)

        return restore

    def _let_go(self, step: _Step, graph: Any) -> None:
        """Free a graph whose backward has failed, or the parts' gradients if they are of no use."""
        step.loss = None
        for tensor in graph:
            tensor.detach_()
        self._engine.attempt.drop_graph()
        self._losses.forget_given()
        self._free()

    def _free(self) -> None:
        self._engine.divisors.reader.forget()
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
