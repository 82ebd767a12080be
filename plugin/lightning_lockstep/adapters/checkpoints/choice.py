"""Which point a checkpoint stands for, whoever asks for it."""

from dataclasses import dataclass, field, replace

from lightning_lockstep.adapters.checkpoints.marks import Mark, Marks
from lightning_lockstep.adapters.checkpoints.points import Cursor, Point
from lightning_lockstep.adapters.trainer.context import Context

STEP_CUT_OFF = "the rest of a step that had made an update when it failed"
_NOT_TAKEN_BACK = "the buffers, Metrics, logged totals and random state from before the batches that it repeats"
_GRADIENTS = "the gradients that manual optimization had accumulated before its last update"


@dataclass
class Choice:
    """A point and the mark that holds its state. If `saves_live_gradients` is false, the mark's gradients are saved."""

    point: Point
    mark: Mark
    to_come: list[str] | None = None
    saves_live_gradients: bool = True
    repeats_batches: bool = False
    is_past_update: bool = False  # It is from within a step, which counts as done.
    shortfalls: list[str] = field(default_factory=list)


def choose(context: Context, cursor: Cursor, marks: Marks, is_stopping: bool, is_alone: bool) -> Choice:
    """`is_stopping` is for an exception or a signal. A rank `is_alone` after a failure."""
    point, last_update = cursor.point, marks.after_update
    to_come = cursor.to_come(running_is_done=not is_stopping)
    cause = context.agreement.world.cause
    if marks.fit_end is not None and cause is not None and cause.rank == 0:
        return Choice(Point.FIT_END, marks.fit_end, saves_live_gradients=False)
    if marks.cut is not None:
        return Choice(point, marks.cut, to_come, saves_live_gradients=False)

    batches = context.trainer.fit_loop.epoch_loop.batch_progress.current
    has_updated = last_update is not None and last_update.weights_version != context.engine.weights_version
    is_in_step = point is Point.BATCH and batches.started > batches.processed
    if is_in_step and has_updated:
        return _past_update(marks, is_stopping)
    is_in_window = point.is_in_epoch and point is not Point.EPOCH_END and not has_updated
    if last_update is not None and (is_in_step or (is_alone and is_in_window and marks.gradients.differ_by_rank())):
        return _back_to_update(marks, last_update, is_stopping)

    validation = marks.validation
    # The hooks that end a validation may have put back a part of what those at its start had swapped.
    repeats_end = is_stopping and validation is not None and validation.weights is not None
    if validation is not None and (point is Point.VALIDATION or repeats_end):
        # A hook that saves in here wants the weights that are being validated.
        mark = validation if is_stopping else replace(validation, weights=None)
        return Choice(Point.VALIDATION, mark)
    if point is Point.BATCH and marks.batch is not None:
        return Choice(point, marks.before_start_hooks())
    return Choice(point, marks.take(), to_come)


def _past_update(marks: Marks, is_stopping: bool) -> Choice:
    mark = marks.take()
    mark.batches += 1
    mark.total_batches += 1
    _, mark.bookmarks = marks.bookmarks_around_step()
    return Choice(Point.BATCH_END, mark, is_past_update=True, shortfalls=[STEP_CUT_OFF] if is_stopping else [])


def _back_to_update(marks: Marks, last_update: Mark, is_stopping: bool) -> Choice:
    weights = marks.validation.weights if is_stopping and marks.validation else None
    mark = replace(last_update, weights=weights)
    choice = Choice(Point.BATCH, mark, saves_live_gradients=False, repeats_batches=True)
    if last_update.totals is None:
        marks.copies_for_rollback = True  # for the next time
        choice.shortfalls.append(_NOT_TAKEN_BACK)
    if last_update.loses_gradients:
        choice.shortfalls.append(_GRADIENTS)
    return choice
