"""Where a resumed fit goes on. That is the checkpoint's point, unless the fit's limits have changed since."""

from typing import Any, NamedTuple

from lightning_lockstep.adapters.checkpoints.entry import Entry
from lightning_lockstep.adapters.checkpoints.points import MODULE, Point


class Goal(NamedTuple):
    """A `to_come` of None means all calls."""

    point: Point
    epoch: int
    to_come: list[str] | None = None
    continues_cut_epoch: bool = False

    @property
    def needs_epochs_attributes(self) -> bool:
        """Whether the module has yet to run in an epoch whose `on_train_epoch_start` is left out, or a part of it."""
        if self.point is Point.EPOCH_START:
            return self.to_come is not None
        if self.point is Point.EPOCH_END:
            return self.to_come is None or MODULE in self.to_come
        return self.point.is_in_epoch


def find_goal(saved: Entry, trainer: Any) -> Goal:
    """Call this once Lightning has restored its counters."""
    point, epoch = Point(saved["point"]), trainer.current_epoch
    if saved["is_cut_short"]:
        cut_epoch = epoch if point.is_in_epoch else epoch - 1
        has_steps_left = trainer.max_steps == -1 or trainer.global_step < trainer.max_steps
        if has_steps_left and _may_run(cut_epoch, saved, trainer) and not trainer.should_stop:
            return _before_batch(saved, cut_epoch)._replace(continues_cut_epoch=True)
    if point.is_in_epoch and not _may_run(epoch, saved, trainer):
        return Goal(Point.FINISHED, epoch)
    return _before_batch(saved, epoch) if point is Point.BATCH else Goal(point, epoch, saved["to_come"])


def _before_batch(saved: Entry, epoch: int) -> Goal:
    has_drawn_order = saved["ranks"][0]["bookmarks"] is not None or saved["batches_done"] > 0
    return Goal(Point.BATCH, epoch) if has_drawn_order else Goal(Point.EPOCH_START, epoch, to_come=[])


def _may_run(epoch: int, saved: Entry, trainer: Any) -> bool:
    """A hook may have raised `max_epochs`, which is then among the settings that have yet to be restored."""
    initial, raised = saved["ranks"][0]["settings"]["changed"].get(("fit loop", "max_epochs"), (None, None))
    limit = raised if initial == trainer.max_epochs else trainer.max_epochs
    return limit in (None, -1) or epoch < limit
