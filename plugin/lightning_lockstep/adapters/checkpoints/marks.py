"""The earlier moments of a fit that a checkpoint may have to stand for, and what this rank's state was then.

Within a step the state is not whole, and neither are a window's gradients once a rank has failed. Such a checkpoint
goes back to the last update. One from within a validation goes back to its start, and one after an epoch that
`max_steps` has cut short goes back to the cut.
"""

import inspect
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from lightning_lockstep.adapters.checkpoints import rollback
from lightning_lockstep.adapters.checkpoints.cut import BeforeCut, copy_before_cut
from lightning_lockstep.adapters.checkpoints.entry import Bookmarks, RankLoaders
from lightning_lockstep.adapters.checkpoints.loader_states import SharedLoaders, readers_of, take_loaders
from lightning_lockstep.adapters.checkpoints.logged_totals import Total, take_totals
from lightning_lockstep.adapters.checkpoints.metric_states import ByRank, MirroredMetrics, NamedMetrics
from lightning_lockstep.adapters.checkpoints.reloads import Reloads
from lightning_lockstep.adapters.checkpoints.settings import HookSettings, SavedSettings, Values
from lightning_lockstep.adapters.checkpoints.unapplied import SavedWindow, UnappliedGradients
from lightning_lockstep.adapters.trainer.batches import users_hooks
from lightning_lockstep.adapters.trainer.combined_reader import Fetched
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.metrics import Metrics
from lightning_lockstep.callers import names_in
from lightning_lockstep.data.random_streams import FrozenStreams
from lightning_lockstep.data.randomness import RandomState
from lightning_lockstep.metrics.metric_states import SavedMetric

_HOOKS_IN_STEP = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")


class Generators(NamedTuple):
    streams: FrozenStreams
    before_read_ahead: RandomState | None  # the state from which the next batch was loaded, if it has been
    loaders: RankLoaders


class Totals(NamedTuple):
    """All that the batches add up."""

    logged: dict[str, Total]
    callback_metrics: dict[str, Any]
    metrics: dict[str, SavedMetric]
    mirrored: ByRank | None
    attributes: Values


@dataclass
class Mark:
    """Counters and loader positions are cheap, so every mark has them. The rest is filled if it may be needed."""

    weights_version: int
    batches: int
    total_batches: int
    logger_steps: int
    bookmarks: Bookmarks | None
    others: list[SharedLoaders] | None
    generators: Generators | None = None
    totals: Totals | None = None
    gradients: SavedWindow | None = None
    loses_gradients: bool = False
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    callback_states: dict[str, Any] | None = None
    weights: rollback.Weights | None = None


class Marks:
    """The loops call this as they go. Each mark is None where it does not apply.

    | Mark | Taken | Lasts until |
    |---|---|---|
    | `after_update` | before the first batch after an update | the next such batch |
    | `batch` | before each batch | its step has ended |
    | `validation` | before a validation | the next batch |
    | `cut` | where a limit ends an epoch early | training goes on |
    | `fit_end` | before `on_train_end`, on the ranks that might rescue rank 0 | the end |

    Only a fit that `copies_for_rollback` gives `after_update` its totals and copies of its tensors.

    It also owns the helpers that save and restore settings, reloaded loaders, gradients and Metrics.
    """

    def __init__(self, context: Context, metrics: Metrics) -> None:
        self.settings = HookSettings(context)
        self.reloads = Reloads(context, self.settings)
        self.gradients = UnappliedGradients(context)
        self.metrics = NamedMetrics(context, metrics)
        self.mirrored: MirroredMetrics | None = None
        if context.options.rescue_dir is not None and context.agreement.size > 1:
            self.mirrored = MirroredMetrics(context, metrics, self.metrics)
            context.engine.contributors.append(self.mirrored)

        self.at_start: FrozenStreams | None = None
        self.after_update: Mark | None = None
        self.batch: Mark | None = None
        self.validation: Mark | None = None
        self.cut: Mark | None = None
        self.fit_end: Mark | None = None
        self.before_cut: BeforeCut | None = None
        self.final_settings: SavedSettings | None = None  # from before the hooks that end training
        self.bookmarks: Bookmarks | None = None  # after the latest batch whose update was made
        self.before_last_batch: Bookmarks | None = None
        self.outputs: Any = None  # of the latest step, until its batch ends

        self.saves_when_stopped = False
        self.copies_for_rollback = False
        self._context = context
        self._fit = context.trainer.fit_loop
        self._tensors = rollback.StepTensors(context)
        self._steps: list[Fetched] = []
        self._others: list[SharedLoaders] | None = None
        self._shared_laps: list[int | None] | None = None

    def begin_fit(self, may_requeue: bool) -> None:
        """A fit that can only be saved at its points pays nothing for going back."""
        context = self._context
        self.at_start = context.engine.random.freeze()
        self.saves_when_stopped = may_requeue or context.options.rescue_dir is not None or _saves_on_exception(context)
        has_hooks_in_step = any(users_hooks(context, name) for name in _HOOKS_IN_STEP)
        self.copies_for_rollback = self.saves_when_stopped or has_hooks_in_step or _step_saves(context.module)

    def begin_epoch(self) -> None:
        self.after_update = None
        self.batch = None
        self.bookmarks = None
        self._shared_laps = None
        self._go_on_training()

    def begin_batch(self) -> None:
        """Call this before the batch is fetched. For an epoch's first, that is before its loaders are started."""
        if self.batch is not None:
            return
        self._steps = []
        self._go_on_training()
        engine, last_update = self._context.engine, self.after_update
        if last_update is not None and last_update.weights_version == engine.weights_version and self.gradients.exist():
            self.batch = self.take(generators=False, totals=False)
            return
        self.after_update = None  # Its copies are about to be overwritten.
        everything = self.copies_for_rollback
        mark = self.take(generators=everything, totals=everything, searches=last_update is None)
        mark.gradients = self.gradients.restored
        if everything:
            if self._context.options.rescue_dir is not None and (last_update is None or last_update.tensors):
                self._context.agreement.world.wait_for_device()  # The last batch's buffers may still be on their way.
            mark.tensors = self._tensors.copy(follows_hooks=last_update is None)
            mark.gradients = self.gradients.save_alone()
        mark.loses_gradients = (
            mark.gradients is None and self.gradients.exist() and not self._context.module.automatic_optimization
        )
        self.after_update = self.batch = mark

    def set_fetched(self, steps: list[Fetched]) -> None:
        """`steps` has, or will have, what the batch fetches."""
        self._steps = steps

    def after_fetch(self) -> None:
        """All ranks call this for each training batch, before its hooks."""
        if not self._steps or self.batch is None:
            return
        items = self._steps[0].items
        if self.batch.generators is None:  # The order cannot be drawn again, so the mark needs the one that was.
            self.batch.bookmarks = [item and item.before for item in items]
        # A loader that starts again in mid-epoch, as in a CombinedLoader, draws a new order.
        if self.saves_when_stopped and (laps := [item and item.after["lap"] for item in items]) != self._shared_laps:
            self._shared_laps = laps
            self.share_loaders([item and item.after for item in items])

    def begin_step(self) -> None:
        self.gradients.restored = None

    def end_step(self) -> None:
        self.batch = None
        self.before_last_batch, self.bookmarks = self.bookmarks_around_step()

    def bookmarks_around_step(self) -> tuple[Bookmarks | None, Bookmarks | None]:
        if not self._steps:
            return None, self.bookmarks
        first, last = self._steps[0], self._steps[-1]
        return [item and item.before for item in first.items], [item and item.after for item in last.items]

    def begin_validation(self) -> None:
        mark = self.take()
        if self.saves_when_stopped:
            if rollback.may_swap_for_validation(self._context):
                mark.weights = rollback.copy_weights(self._context)
            mark.callback_states = rollback.copy_callback_states(self._context)
            if self.after_update is not None and self.after_update.callback_states is None:
                self.after_update.callback_states = mark.callback_states
        self.validation = mark

    def end_epoch(self) -> None:
        """All ranks call this before the hooks at an epoch's end."""
        self.batch = None
        self.share_loaders(self.bookmarks)

    def cut_epoch(self) -> None:
        """All ranks call this before anything that runs only because a limit has ended the epoch early."""
        if self.cut is not None:
            return
        mark = self.take()
        mark.gradients = self.gradients.save_together()
        self.final_settings = self.settings.save(self.settings.attributes())
        if self._context.agreement.rank == 0 or self._context.options.rescue_dir is not None:
            self.before_cut = copy_before_cut(self._context)
        self.cut = mark

    def begin_fit_end(self) -> None:
        """`on_train_end` often exports the model on rank 0 alone. If that rank is lost, all of it has to run again."""
        context = self._context
        self.final_settings = self.final_settings or self.settings.save(self.settings.attributes())
        if context.options.rescue_dir is not None and context.agreement.rank and users_hooks(context, "on_train_end"):
            self.fit_end = replace(self.cut or self.take(), weights=rollback.copy_weights(context))

    def _go_on_training(self) -> None:
        self.cut = None
        self.fit_end = None
        self.before_cut = None
        self.final_settings = None

    def share_loaders(self, bookmarks: Bookmarks | None) -> None:
        """All ranks call this where a loader may have drawn what no other rank can know."""
        if self.saves_when_stopped and self._context.agreement.size > 1:
            own = SharedLoaders(take_loaders(self._fit), bookmarks)
            self._others = self._context.agreement.gather_objects("sharing the loaders' places", own)

    def take(self, generators: bool = True, totals: bool = True, searches: bool = True) -> Mark:
        """A mark of this moment."""
        loop = self._fit.epoch_loop
        return Mark(
            weights_version=self._context.engine.weights_version,
            batches=loop.batch_progress.current.processed,
            total_batches=loop.batch_progress.total.processed,
            logger_steps=loop._batches_that_stepped,
            bookmarks=self.bookmarks,
            others=self._others,
            generators=self.take_generators() if generators else None,
            totals=self.take_totals(searches) if totals else None,
        )

    def take_generators(self) -> Generators:
        earlier = (reader.random_state_before_read_ahead for reader in readers_of(self._fit))
        return Generators(
            self._context.engine.random.freeze(), next(filter(None, earlier), None), take_loaders(self._fit)
        )

    def before_start_hooks(self) -> Mark:
        """For a checkpoint from a batch that has been fetched, or is being, and whose step has not begun."""
        assert self.batch is not None
        batches = self._fit.epoch_loop.batch_progress.current
        if self.batch.generators is not None or batches.ready == batches.processed:
            return self.batch
        streams = self._context.engine.random.freeze_before_loading()
        return replace(self.batch, generators=self.take_generators()._replace(streams=streams))

    def take_totals(self, searches: bool = True) -> Totals:
        return Totals(
            logged=take_totals(self._fit.epoch_loop._results),
            callback_metrics=dict(self._context.trainer._logger_connector._callback_metrics),
            metrics=self.metrics.save(searches),
            mirrored=None if self.mirrored is None else self.mirrored.states,
            attributes=self.settings.attributes(),
        )


def _saves_on_exception(context: Context) -> bool:
    """Whether anything has an `on_exception` that may save a checkpoint."""
    trainer, callbacks = context.trainer, context.lightning.callbacks

    def may_save(owner: Any) -> bool:
        if isinstance(owner, callbacks.ProgressBar) or type(owner).__module__.startswith("lightning_lockstep."):
            return False
        if isinstance(owner, callbacks.ModelCheckpoint) and not _overrides(owner, callbacks.ModelCheckpoint):
            return getattr(owner, "save_on_exception", False)  # Lightning 2.5.0 lacks it.
        return bool(context.lightning.is_overridden("on_exception", owner))

    return any(map(may_save, (*trainer.callbacks, trainer.datamodule)))


def _overrides(callback: Any, base: Any) -> bool:
    return type(callback).on_exception is not base.on_exception


def _step_saves(module: Any) -> bool:
    """Whether `training_step` is seen to save checkpoints. If it does so unseen, the first one says what it lacks."""
    code = getattr(inspect.unwrap(module.training_step), "__code__", None)
    return code is not None and "save_checkpoint" in names_in(code)
