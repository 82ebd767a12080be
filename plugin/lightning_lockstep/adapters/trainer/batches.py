"""The beginning and the end of a batch, which are the same in all of Lightning's loops."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from inspect import unwrap
from typing import Any

from lightning_lockstep.adapters.namespaces import is_lightnings
from lightning_lockstep.adapters.trainer.combined_reader import CombinedReader, Fetched
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.metrics import Metrics
from lightning_lockstep.adapters.trainer.signals import REQUEUE, TERMINATE, SignalGuard
from lightning_lockstep.collectives.batch import Stage
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.records import RecordContributor
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.engine.records import Votes


class Batches:
    """Lightning reads `trainer.should_stop` between hooks, so the ranks pool it before each such read."""

    def __init__(self, context: Context, metrics: Metrics, signals: SignalGuard) -> None:
        self.contributors: list[RecordContributor] = []  # to the record that ends a batch
        self._context = context
        self._engine = context.engine
        self._trainer = context.trainer
        self._metrics = metrics
        self._signals = signals

    def begin(self, stage: Stage, plan: BatchPlan, loader: int = 0, needs_everyone: bool = False) -> bool:
        """Returns whether this rank runs the batch."""
        runs = self._engine.begin_batch(stage, plan, loader, needs_everyone)
        self._metrics.begin_batch(plan, runs)
        return runs

    @contextmanager
    def fetched_by_step(self, stage: Stage, reader: CombinedReader, loader: int = 0) -> Iterator[list[Fetched]]:
        """Begin a batch whose step takes `dataloader_iter`. Its plan grows with the list of what it has fetched."""
        steps: list[Fetched] = []
        recorder = self._engine.losses.recorder

        def follow() -> Any:
            with recorder.paused():
                steps.append(reader.take())
                if recorder.tape is not None:
                    recorder.tape.add_batch(steps[-1].batch, steps[-1].plan)
            self._engine.replan(BatchPlan.joined([step.plan for step in steps]))
            self._metrics.begin_batch(self._engine.batch.plan)
            return steps[-1].batch

        self.begin(stage, BatchPlan.even(self._context.agreement.size), loader)
        with reader.calling(follow):
            yield steps

    def end(self, reader: CombinedReader | None, can_stop: bool = True, validate: bool = False) -> Votes:
        """All ranks call this after the batch's hooks, with the `reader` to read ahead from, if any."""
        self._metrics.end_batch()
        contributors = self.contributors if reader is None else [reader, *self.contributors]
        return self._obey(self._engine.end_batch(self._votes(validate), contributors), can_stop)

    def leave(self) -> None:
        """Call this after every batch, since it may have ended early and without `end`."""
        self._engine.random.use(own=False)
        self._engine.losses.recorder.release()
        if self._engine.in_batch:
            self._metrics.end_batch()
            self._engine.leave_batch()

    def vote(self) -> None:
        """All ranks call this after hooks that run between batches."""
        self._obey(self._engine.vote(Phase.VOTE, self._votes()), not self._trainer.fit_loop._should_accumulate())

    def validating(self) -> AbstractContextManager[None]:
        """Around a validation. A signal usually ends it at once, but waits where a resumed run would then differ.

        That is a sanity check, which the run would repeat, and an epoch's last validation if the user has an
        `on_train_epoch_end`, which may need lists that the epoch's batches have filled.
        """
        trainer = self._trainer
        has_own_hook = bool(users_hooks(self._context, "on_train_epoch_end"))
        must_finish = trainer.sanity_checking or (
            has_own_hook and trainer.fit_loop.epoch_loop._num_ready_batches_reached()
        )
        return self._signals.postponed() if must_finish else nullcontext()

    def mention_borrowed_batch(self) -> None:
        """For an evaluation step that has fetched for itself."""
        if 0 in self._engine.batch.plan.counts:
            self._context.notices.once(
                "dataloader_iter",
                "A step that takes `dataloader_iter` cannot be sat out, so a rank that has run out of samples is "
                "padded with another rank's batch. Its logs and metrics do not count. See `strategy.is_standing_in`.",
            )

    def _votes(self, validate: bool = False) -> Votes:
        pending = self._signals.pending
        return Votes(
            stop=bool(self._trainer.should_stop),
            validate=validate,
            terminate=bool(pending & TERMINATE),
            requeue=bool(pending & REQUEUE),
        )

    def _obey(self, votes: Votes, can_stop: bool) -> Votes:
        self._trainer.should_stop = votes.stop > 0
        if can_stop and (votes.terminate or votes.requeue):
            self._signals.act(TERMINATE * (votes.terminate > 0) | REQUEUE * (votes.requeue > 0))
        return votes


def users_hooks(context: Context, name: str) -> list[Any]:
    """The module's and the callbacks' hooks of this name that are not Lightning's."""
    owners = (context.module, *context.trainer.callbacks)
    hooks = (unwrap(getattr(owner, name)) for owner in owners if hasattr(owner, name))
    return [hook for hook in hooks if not is_lightnings(getattr(hook, "__module__", ""))]


def reader_to_read_ahead(loop: Any) -> CombinedReader | None:
    """The loop's reader, if the counts of its next batch would otherwise need an exchange of their own."""
    reader = loop._combined_loader
    return reader if not loop._data_fetcher.done and reader.can_read_ahead else None


def count_as_run(progress: Any) -> None:
    """Lightning's counters of batches must be the same on a rank that sat one out."""
    progress.total.increment_by(1)
    progress.current.increment_by(1)
