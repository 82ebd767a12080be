"""`rescue_dir`: a rank that outlives another saves the last committed step, and the next fit goes on from there.

Every rank has the weights, the optimizer's state and the logged totals. The checkpoint is the one that any exception
gives, except that the ranks mirror their Metrics, and that a survivor has time to finish the hooks after an update.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_lockstep.adapters.checkpoints import averaging
from lightning_lockstep.adapters.checkpoints.choice import STEP_CUT_OFF
from lightning_lockstep.adapters.checkpoints.entry import KEY
from lightning_lockstep.adapters.checkpoints.marks import Marks
from lightning_lockstep.adapters.checkpoints.points import Cursor, Point
from lightning_lockstep.adapters.checkpoints.rescue_folder import RescueFolder, model_digest
from lightning_lockstep.adapters.checkpoints.saving import Saving
from lightning_lockstep.adapters.checkpoints.unpickling import without_running_code
from lightning_lockstep.adapters.checkpoints.writing import has_torchs_format, without_background, write_whole
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.errors import ConfigurationError, NonFiniteGradientError, ReplicaMismatchError

log = logging.getLogger("lightning.pytorch.lockstep")

_NAME = "rescue_dir"
_BAD_WEIGHTS = (NonFiniteGradientError.__name__, ReplicaMismatchError.__name__)


class Rescue:
    """Lasts for one fit."""

    def __init__(self, context: Context, cursor: Cursor, marks: Marks, saving: Saving, path: str) -> None:
        self._context = context
        self._cursor = cursor
        self._marks = marks
        self._saving = saving
        self._path = path
        self._trainer = context.trainer
        self._world = context.agreement.world
        self._folder: RescueFolder | None = None
        self._first_step = 0
        context.patches.defer(self._world.postpone_failures_while(self._cannot_go_back))

    def save(self) -> None:
        """Save a fit that has failed or is stopping for a signal. An error of its own is only logged."""
        world, step, cause = self._world, self._trainer.global_step, self._world.cause
        if self._folder is None or self._cursor.point is Point.FIT_START or step <= self._first_step:
            return
        if cause is not None and (cause.kind in ("parted", "interrupted") or cause.error_name in _BAD_WEIGHTS):
            return
        # All ranks make this one together. Should one die meanwhile, the error brings the others here again.
        whole = None if world.failed else self._trainer._checkpoint_connector.dump_checkpoint()
        if whole is not None and world.rank:
            return
        if whole is None and (reason := self._obstacle()):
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

    def check_fetcher(self, fetcher: Any) -> None:
        if isinstance(fetcher, self._context.lightning.DataLoaderIterDataFetcher):
            raise ConfigurationError(
                "rescue_dir must know a batch's samples before its step, but this training_step takes "
                "`dataloader_iter` and fetches its own. Take the batch as an argument, or leave rescue_dir out."
            )

    def _cannot_go_back(self) -> bool:
        """Whether a checkpoint would have to go on from here, so that no update or hook may be left half done."""
        engine, point, last_update = self._context.engine, self._cursor.point, self._marks.after_update
        if point in (Point.FIT_START, Point.VALIDATION):
            return False
        if point is Point.BATCH and self._marks.batch is not None:
            has_updated = last_update is not None and last_update.weights_version != engine.weights_version
            return engine.is_updating or has_updated
        return True

    def _obstacle(self) -> str | None:
        if not self._world.device_is_at_rest():
            return "its device has not come to rest"
        if STEP_CUT_OFF in self._saving.amendment().entry["shortfalls"]:
            return "the batch had made an update and was not finished"
        return self._context.engine.why_not_committed(sums_were_awaited=True)

    def _write(self, whole: dict[str, Any] | None, path: str) -> None:
        checkpoint, writer = whole or self._dump_alone(), self._trainer.strategy.checkpoint_io
        if has_torchs_format(writer):
            write_whole(checkpoint, path)
        else:  # it will be the one to read the file
            without_background(writer).save_checkpoint(checkpoint, path)

    def _dump_alone(self) -> dict[str, Any]:
        checkpoint, last_update = self._trainer._checkpoint_connector.dump_checkpoint(), self._marks.after_update
        is_after_update = checkpoint[KEY]["point"] != Point.BATCH or self._marks.batch is None
        if is_after_update and last_update is not None and last_update.tensors and not self._world.device_ended_well():
            log.warning("The buffers of the last step were lost on their way, so those from before it are saved.")
            weights, buffers = averaging.trained_weights(checkpoint), dict(self._context.module.named_buffers())
            for name in last_update.tensors.keys() & buffers.keys() & weights.keys():
                weights[name] = last_update.tensors[name]
        return checkpoint
