"""`rescue_dir`: a rank that outlives another saves the last committed step, and the next fit goes on from there.

Every rank has the weights and the optimizer's state. What only rank 0 knows, its random state and the order that it has
drawn, goes to all ranks when it changes: at an epoch's first batch, and after a validation.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from lightning_lockstep.adapters.checkpoints.entry import KEY, CheckpointEntry, readers_of
from lightning_lockstep.adapters.checkpoints.rescue_folder import RescueFolder, model_digest
from lightning_lockstep.adapters.checkpoints.unpickling import without_running_code
from lightning_lockstep.adapters.checkpoints.writing import write_whole
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.errors import ConfigurationError, NonFiniteGradientError, ReplicaMismatchError
from lightning_lockstep.gradients.buffers import BufferCopy

log = logging.getLogger("lightning.pytorch.lockstep")

_NAME = "rescue_dir"
_STOPPING = "should_stop"  # Lightning does not save it, so a fit that EarlyStopping had ended would train on
_BAD_WEIGHTS = (NonFiniteGradientError.__name__, ReplicaMismatchError.__name__)


class _WindowStart(NamedTuple):
    """Where a fit was before the first batch of the update under way. A lost rank takes its gradients along."""

    step: int
    epochs: int
    total: int
    current: int
    loader_states: list[Any] | None
    first_rank: dict[str, Any] | None
    buffers: BufferCopy


class Rescue:
    """Lasts for one fit."""

    def __init__(self, context: Context, entry: CheckpointEntry, path: str) -> None:
        self._context = context
        self._entry = entry
        self._path = path
        self._trainer = context.trainer
        self._world = context.agreement.world
        self._fit = context.trainer.fit_loop
        self._progress = self._fit.epoch_loop.batch_progress
        self._folder: RescueFolder | None = None
        self._first_step = 0
        self._start: _WindowStart | None = None
        self._first_rank: dict[str, Any] | None = None
        self._cycles: list[Any] = []
        context.patches.defer(self._world.postpone_failures_while(self._is_between_steps))

    def save(self) -> None:
        """Save a fit that has failed or is stopping for a signal. An error of its own is only logged."""
        world, step, cause = self._world, self._trainer.global_step, self._world.cause
        if self._folder is None or self._start is None or step <= self._first_step:
            return
        if cause is not None and (cause.kind in ("parted", "interrupted") or cause.error_name in _BAD_WEIGHTS):
            return
        # All ranks make this one together. Should one die meanwhile, the error brings the others here again.
        whole = None if world.failed else self._trainer._checkpoint_connector.dump_checkpoint()
        if whole is not None and world.rank:
            return
        if whole is None and (reason := self._obstacle(self._start)):
            log.error("Rank %d cannot rescue step %d, since %s.", world.rank, step, reason)
            return
        try:
            with world.saving():
                path = self._folder.add(step, partial(self._write, whole))
        except Exception as error:
            log.error("Rank %d could not rescue step %d: %s", world.rank, step, error)
        else:
            if path is not None:
                log.warning("Rank %d has saved step %d to %s. The next fit goes on from there.", world.rank, step, path)

    def finish(self) -> None:
        if self._folder is not None and self._world.rank == 0:
            self._folder.clear()

    def load_if_later(self, load: Callable[[str], None], checkpoint_path: Any) -> None:
        """All ranks call this once `checkpoint_path`, if any, is loaded. A later rescued step takes its place."""
        if self._folder is not None:  # the Tuner is undoing a trial
            return
        self._folder = RescueFolder(self._path, model_digest(self._context.module))
        loaded = self._trainer._checkpoint_connector._loaded_checkpoint
        self._first_step = loaded.get("global_step", self._trainer.global_step)
        latest = self._context.agreement.broadcast_object(_NAME, None if self._world.rank else self._look(self._folder))
        if latest is not None and latest.step > self._first_step:
            if self._world.rank == 0:
                instead = f", which is later than {checkpoint_path}" if checkpoint_path else ""
                log.warning("Resuming from the rescued step %d in %s%s.", latest.step, latest.path, instead)
            with without_running_code(self._trainer.strategy, latest.path):
                load(latest.path)
            self._first_step = latest.step
            entry = self._trainer._checkpoint_connector._loaded_checkpoint.get(KEY, {})
            self._trainer.should_stop |= entry.get(_STOPPING, False)

    def _look(self, folder: RescueFolder) -> Any:
        try:
            latest, others = folder.latest(), folder.of_other_models()
        except OSError as error:
            raise ConfigurationError(f"rescue_dir={str(self._path)!r} cannot be used: {error}") from error
        if others and latest is None:
            self._context.notices.once(
                _NAME,
                f"{others[0]} was rescued from another model, so this fit does not go on from it: the class, the "
                "parameters' shapes or the hyperparameters differ. To use it all the same, pass it as ckpt_path.",
            )
        return latest

    def before_batch(self, fetcher: Any) -> None:
        if isinstance(fetcher, self._context.lightning.DataLoaderIterDataFetcher):
            raise ConfigurationError(
                "rescue_dir must know a batch's samples before its step, but this training_step takes "
                "`dataloader_iter` and fetches its own. Take the batch as an argument, or leave rescue_dir out."
            )
        total, current = self._progress.total.processed, self._progress.current.processed
        if self._start is None or current % self._trainer.accumulate_grad_batches == 0:
            if self._start is None or self._start.buffers:
                self._world.wait_for_device()  # the last batch's buffers may still be on their way
            place = self._trainer.global_step, self._fit.epoch_progress.total.processed, total, current
            buffers = BufferCopy(self._context.module)
            self._start = _WindowStart(*place, self._entry.loader_states(), self._first_rank, buffers)

    def after_fetch(self) -> None:
        """All ranks call this for each training batch."""
        # A loader that starts again in mid-epoch, as in a CombinedLoader, draws a new order.
        pairs = zip(self._entry.loader_states() or (), readers_of(self._fit), strict=False)
        cycles = [state["lap"] for state, reader in pairs if state and reader.rule.kind != "own"]
        has_restarted = cycles != self._cycles
        self._cycles = cycles
        if self._first_rank is None or not self._progress.current.processed or has_restarted:
            self.share_rank_zeros_state()

    def share_rank_zeros_state(self) -> None:
        """All ranks call this."""
        own = None if self._world.rank else self._entry.present_state()
        self._first_rank = self._context.agreement.broadcast_object(_NAME, own)

    def _is_in_window(self, start: _WindowStart) -> bool:
        return (start.step, start.epochs) == (self._trainer.global_step, self._fit.epoch_progress.total.processed)

    def _is_between_steps(self) -> bool:
        """From an update until the next batch, counters, schedulers and callbacks catch up with the weights."""
        engine, start = self._context.engine, self._start
        if start is None or self._trainer.validating:
            return start is not None and not engine.in_batch
        return not engine.in_batch or engine.is_updating or engine.committed_step != start.step

    def _obstacle(self, start: _WindowStart) -> str | None:
        current = self._progress.current
        if not self._world.device_is_at_rest():
            return "its device has not come to rest"
        if current.started > current.processed and not self._is_in_window(start):
            return "the batch had made an update and was not finished"
        return self._context.engine.why_not_committed(sums_were_awaited=True)

    def _write(self, whole: dict[str, Any] | None, path: str) -> None:
        checkpoint, writer = whole or self._dump_alone(), self._trainer.strategy.checkpoint_io
        checkpoint[KEY][_STOPPING], lightning = bool(self._trainer.should_stop), self._context.lightning
        if type(writer) is lightning.plugins.TorchCheckpointIO or isinstance(writer, lightning.WrappingCheckpointIO):
            write_whole(checkpoint, path)
        else:  # it will be the one to read the file
            writer.save_checkpoint(checkpoint, path)

    def _dump_alone(self) -> dict[str, Any]:
        """A checkpoint made without the other ranks. If an update was under way, it is from before its batches."""
        start = self._start
        assert start is not None
        goes_back = self._is_in_window(start)
        if lost_buffers := not goes_back and start.buffers and not self._world.device_ended_well():
            log.warning("The buffers of the last step were lost on their way, so those from before it are saved.")
        if goes_back or lost_buffers:
            start.buffers.restore()
        checkpoint = self._trainer._checkpoint_connector.dump_checkpoint()
        state, loop = checkpoint[KEY], checkpoint["loops"]["fit_loop"]
        (own,) = state["ranks"]
        first_rank, loader_states = self._first_rank, own["bookmarks"]
        if goes_back:
            first_rank, loader_states = start.first_rank, start.loader_states
            progress = loop["epoch_loop.batch_progress"]
            for name, count in (("total", start.total), ("current", start.current)):
                progress[name] = dict.fromkeys(progress[name], count)
            progress["is_last_batch"], state["batches_done"], state["validation_due"] = False, start.current, False
        assert first_rank is not None
        # A stream's own state is this rank's alone, so all ranks read theirs again up to the place.
        loop["state_dict"].pop("combined_loader", None)
        pairs = zip(first_rank["bookmarks"] or (), loader_states or (), strict=False)
        loader_states = [mine and {**theirs, "position": mine["position"], "loader": None} for theirs, mine in pairs]
        own.update(first_rank, bookmarks=loader_states if state["batches_done"] else None, streams=[])
        return checkpoint
