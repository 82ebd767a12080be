"""The beginning and the end of a batch, which are the same in all of Lightning's loops."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from inspect import unwrap
from typing import Any

from lightning_lockstep.adapters.namespaces import is_lightnings
from lightning_lockstep.adapters.trainer.combined_reader import CombinedReader, Fetched
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.logs import Logs
from lightning_lockstep.adapters.trainer.metrics import Metrics
from lightning_lockstep.adapters.trainer.signals import REQUEUE, TERMINATE, SignalGuard
from lightning_lockstep.adapters.trainer.splitting import Splitting
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.engine.records import Stage, Votes


class Batches:
    """Lightning reads `trainer.should_stop` between hooks, so the ranks pool it before each such read."""

    def __init__(self, context: Context, logs: Logs, metrics: Metrics, signals: SignalGuard) -> None:
        self._context, self._engine, self._trainer = context, context.engine, context.trainer
        self._logs, self._metrics, self._signals = logs, metrics, signals
        self.splitting = Splitting(context, metrics, logs)

    def begin(self, stage: Stage, plan: BatchPlan, loader: int = 0) -> bool:
        """Returns whether this rank runs the batch."""
        runs = self._engine.begin_batch(stage, plan, loader)
        if 0 in plan.counts or not runs:
            self._metrics.forget_computed()
        if self._engine.is_standing_in:
            self._metrics.set_aside()
        return runs

    @contextmanager
    def fetched_by_step(self, stage: Stage, reader: CombinedReader, loader: int = 0) -> Iterator[list[Fetched]]:
        """Begin a batch whose step takes `dataloader_iter`. Its plan grows with the list of what it has fetched."""
        steps: list[Fetched] = []

        def follow() -> Any:
            steps.append(reader.take())
            self._engine.replan(BatchPlan.joined([step.plan for step in steps]))
            if self._engine.is_standing_in:
                self._metrics.set_aside()
            else:
                self._metrics.put_back()
            return steps[-1].batch

        self.begin(stage, BatchPlan.even(self._context.agreement.size), loader)
        with reader.calling(follow):
            yield steps

    def end(self, reader: CombinedReader | None, can_stop: bool = True, validate: bool = False) -> Votes:
        """All ranks call this after the batch's hooks, with the `reader` that the loop will ask next, if it will."""
        self._metrics.put_back()
        self._logs.count_samples(self._engine.batch.plan.count)
        votes = self._engine.end_batch(self._votes(validate), (reader, self.splitting.notice))
        return self._obey(votes, can_stop)

    def leave(self) -> None:
        """Call this after every batch, since it may have ended early and without `end`."""
        self._metrics.put_back()
        self._engine.leave_batch()

    def vote(self) -> None:
        """All ranks call this after hooks that run between batches."""
        self._obey(self._engine.vote(Phase.VOTE, self._votes()), not self._trainer.fit_loop._should_accumulate())
        if self._trainer.training and self._trainer._logger_connector._first_loop_iter is None:
            self._logs.merge()

    def validating(self) -> AbstractContextManager[None]:
        """Around a validation. A signal usually ends it at once, but waits where a resumed run would then differ.

        That is a sanity check, which the run would repeat, and an epoch's last validation if the user has an
        `on_train_epoch_end`, which may need lists that the epoch's batches have filled.
        """
        trainer = self._trainer
        hooks = [unwrap(owner.on_train_epoch_end) for owner in (self._context.module, *trainer.callbacks)]
        has_own_hook = any(not is_lightnings(getattr(hook, "__module__", "")) for hook in hooks)
        must_finish = trainer.sanity_checking or (
            has_own_hook and trainer.fit_loop.epoch_loop._num_ready_batches_reached()
        )
        return self._signals.postponed() if must_finish else nullcontext()

    def _votes(self, validate: bool = False) -> Votes:
        pending = self._signals.pending
        return Votes(bool(self._trainer.should_stop), validate, bool(pending & TERMINATE), bool(pending & REQUEUE))

    def _obey(self, votes: Votes, can_stop: bool) -> Votes:
        self._trainer.should_stop = votes.stop > 0
        if can_stop:
            self._signals.act(TERMINATE * (votes.terminate > 0) | REQUEUE * (votes.requeue > 0))
        return votes


def next_reader(loop: Any) -> CombinedReader | None:
    """The loop's reader, unless it has given its last batch."""
    return None if loop._data_fetcher.done else loop._combined_loader
