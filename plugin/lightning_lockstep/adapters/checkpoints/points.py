"""The points of a fit at which its state is whole, and which of them the fit has come to.

Every checkpoint stands for one. Most points are followed by a series of calls, such as `on_train_epoch_end` of each
callback and of the module, and then the schedulers. A checkpoint from within a series lists the calls that are still to
come, and a resumed fit makes only those.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from typing import Any

from lightning_lockstep.adapters.checkpoints.settings import HookSettings
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.logs import Logs
from lightning_lockstep.errors import LockstepError

MODULE = "the module"


class Point(StrEnum):
    """Each is named after the hook or the work that runs next. Checkpoints store the values."""

    FIT_START = "fit start"
    EPOCH_START = "epoch start"
    BATCH = "batch"
    BATCH_END = "batch end"  # The update is made.
    VALIDATION = "validation"
    VALIDATION_END = "validation end"  # Its values are logged.
    EPOCH_END = "epoch end"
    FIT_END = "fit end"
    FINISHED = "finished"

    @property
    def is_in_epoch(self) -> bool:
        return self not in (Point.FIT_START, Point.EPOCH_START, Point.FIT_END, Point.FINISHED)


_HOOKS = {
    Point.EPOCH_START: "on_train_epoch_start",
    Point.BATCH_END: "on_train_batch_end",
    Point.VALIDATION_END: "on_validation_end",
    Point.EPOCH_END: "on_train_epoch_end",
    Point.FIT_END: "on_train_end",
}


def scheduler_name(index: int, is_plateau: bool) -> str:
    return f"plateau scheduler {index}" if is_plateau else f"scheduler {index}"


class Cursor:
    """The loops `enter` each point, and the hooks and schedulers that follow it are ticked off as they return."""

    def __init__(self, context: Context, logs: Logs, settings: HookSettings) -> None:
        self.point = Point.FIT_START
        self._context = context
        self._logs = logs
        self._settings = settings
        self._receivers: dict[Point, dict[str, Any]] = {point: {} for point in Point}  # those that have its hook
        self._names: dict[int, str] = {}  # by the receiver's id
        self._callbacks: list[Any] | None = None  # the Trainer's, when the receivers were last looked for
        self._done: set[str] = set()
        self._running: str | None = None
        self._goal: tuple[Point, list[str] | None] | None = None
        self._is_at_goal = False
        self._is_in_resumed_epoch = False

    def watch_calls(self) -> None:
        context = self._context
        self._find_receivers()
        for point, hook in _HOOKS.items():
            if MODULE in self._receivers[point]:
                context.patches.wrap(context.module, hook, partial(self._call_module, point))
        # A callback may save its `vars` as its state, so its hooks cannot be wrapped. Lightning's function that calls
        # them is wrapped instead, and passes on the calls of any other Trainer untouched.
        context.patches.wrap(context.lightning.call, "_call_callback_hooks", self._call_callbacks)
        context.patches.wrap(context.module, "lr_scheduler_step", self._step_scheduler)

    def enter(self, point: Point) -> None:
        self._find_receivers()
        self.point = point
        self._running = None
        self._done = set()
        self._is_at_goal = False
        if point is Point.EPOCH_START:
            self._is_in_resumed_epoch = self._goal is not None and self._goal[0].is_in_epoch
        if self._goal is not None:
            self._leave_out_done_calls(*self._goal)

    def is_at(self, *points: Point) -> bool:
        """Whether the loop itself is at one of these points, and not within one of the calls that follow it."""
        return self.point in points and self._running is None

    def skip_to(self, point: Point, to_come: list[str] | None) -> None:
        """For a resumed fit, which passes its epoch's start on the way. A `to_come` of None means all calls."""
        self._goal = point, to_come

    def to_come(self, running_is_done: bool) -> list[str] | None:
        """A call that asks for a checkpoint counts as done, and one that raises does not."""
        done = self._done | ({self._running} if running_is_done and self._running else set())
        calls = self._calls()
        return [name for name in calls if name not in done] if done.intersection(calls) else None

    def any_reads_batch(self, to_come: list[str] | None) -> bool:
        """Whether one of these calls after a batch may need that batch and its outputs."""
        callbacks = self._context.lightning.callbacks
        return any(
            not isinstance(receiver, callbacks.Checkpoint | callbacks.ProgressBar)
            for name, receiver in self._receivers[Point.BATCH_END].items()
            if to_come is None or name in to_come
        )

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Around a fit within the fit, such as the learning rate finder's."""
        before = dict(vars(self))
        self._goal = None
        try:
            yield
        finally:
            vars(self).update(before)

    def _find_receivers(self) -> None:
        """A hook may have added callbacks or removed some."""
        context = self._context
        if self._callbacks is not None and list(map(id, self._callbacks)) == list(map(id, context.trainer.callbacks)):
            return
        self._callbacks = list(context.trainer.callbacks)
        named = named_receivers(context)
        self._names = {id(receiver): name for name, receiver in named.items()}
        self._receivers = {point: {} for point in Point}
        for name, receiver in named.items():
            for point, hook in _HOOKS.items():
                if context.lightning.is_overridden(hook, receiver):
                    self._receivers[point][name] = receiver

    def _calls(self) -> list[str]:
        configs = self._context.trainer.lr_scheduler_configs
        schedulers = [scheduler_name(index, config.reduce_on_plateau) for index, config in enumerate(configs)]
        return [*self._receivers[self.point], *schedulers]

    def _leave_out_done_calls(self, goal: Point, to_come: list[str] | None) -> None:
        receivers = self._receivers[self.point]
        bars = {
            name for name, each in receivers.items() if isinstance(each, self._context.lightning.callbacks.ProgressBar)
        }
        if self.point is Point.EPOCH_START and goal.is_in_epoch:
            self._done = receivers.keys() - bars  # A bar learns the epoch's length here.
        elif self.point is goal:
            self._goal = None
            self._is_at_goal = True
            self._done = set() if to_come is None else set(self._calls()) - set(to_come)
            if goal in (Point.BATCH_END, Point.VALIDATION_END):
                self._done |= bars  # They would close what this process has not opened.
        elif not goal.is_in_epoch:  # The fit's limits have changed, so it will not come to that point.
            self._goal = None

    def _call_callbacks(
        self,
        original: Callable[..., None],
        trainer: Any,
        hook: str,
        *args: Any,
        monitoring_callbacks: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """Lightning's function, except that it ticks off the calls that follow the present point."""
        is_in_series = hook == _HOOKS.get(self.point) and trainer is self._context.trainer and self._running is None
        if not is_in_series:
            return original(trainer, hook, *args, monitoring_callbacks=monitoring_callbacks, **kwargs)
        module, kinds = self._context.module, self._context.lightning.callbacks
        outer_hook, module._current_fx_name = module._current_fx_name, hook
        for callback in trainer.callbacks:
            is_monitoring = isinstance(callback, (kinds.EarlyStopping, kinds.Checkpoint))
            if monitoring_callbacks not in (None, is_monitoring) or not callable(method := getattr(callback, hook)):
                continue
            if not self._waits_for_module(callback):
                # It has no name yet if an earlier call of this series has added it.
                name = self._names.get(id(callback)) or f"new callback {id(callback)}"
                with trainer.profiler.profile(f"[Callback]{callback.state_key}.{hook}"):
                    self._call_hook(name, partial(method, trainer, module, *args, **kwargs))
        module._current_fx_name = outer_hook

    def _call_module(self, point: Point, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.is_at(point):  # It is a sanity check's, or the user's own call.
            return hook(*args, **kwargs)
        was_done = MODULE in self._done
        self._call_hook(MODULE, partial(hook, *args, **kwargs))
        if point is Point.BATCH_END and not was_done:  # Now for the callbacks that have waited.
            call = self._context.lightning.call._call_callback_hooks
            call(self._context.trainer, _HOOKS[point], *args, monitoring_callbacks=True, **kwargs)
        return None

    def _call_hook(self, name: str, call: Callable[[], Any]) -> None:
        if self.point is Point.EPOCH_START and name not in self._done and self._may_set_values(name):
            with self._settings.watching(name):
                return self._once(name, call)
        self._once(name, call)

    def _may_set_values(self, name: str) -> bool:
        callbacks, receiver = self._context.lightning.callbacks, self._receivers[Point.EPOCH_START].get(name)
        return receiver is not None and not isinstance(receiver, callbacks.ProgressBar | callbacks.LearningRateMonitor)

    def _waits_for_module(self, callback: Any) -> bool:
        """After a batch, checkpoint callbacks come after the module, as Lightning has them at an epoch's end.

        Their files then hold what its hook does, and need not hold the step's outputs for it.
        """
        is_to_come = self.point is Point.BATCH_END and MODULE in self._receivers[self.point].keys() - self._done
        return is_to_come and isinstance(callback, self._context.lightning.callbacks.Checkpoint)

    def _step_scheduler(self, step: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> None:
        configs = self._context.trainer.lr_scheduler_configs
        index = next((index for index, config in enumerate(configs) if config.scheduler is scheduler), None)
        if index is None or self._running is not None or self.point not in _HOOKS:
            return step(scheduler, *args, **kwargs)
        self._once(scheduler_name(index, configs[index].reduce_on_plateau), partial(step, scheduler, *args, **kwargs))

    def _once(self, name: str, call: Callable[[], Any]) -> None:
        if name in self._done:
            return
        self._running = name
        held = len(self._logs.held)
        try:
            call()
        except Exception as error:
            del self._logs.held[held:]  # A resumed fit makes the call again.
            if self.point is Point.EPOCH_END and self._is_in_resumed_epoch and not isinstance(error, LockstepError):
                error.add_note(
                    "The run resumed within this epoch, so any list that the epoch's batches fill is short or empty "
                    "in on_train_epoch_end. If that is the cause, allow for it there, or save the list in "
                    "on_save_checkpoint."
                )
            if not self._lacks_earlier_hook(name, error):
                raise
            self._context.notices.once(
                ("resumed call", name),
                f"The checkpoint was saved just before {_HOOKS[self.point]} of {name}. That call has now raised "
                f"{error!r}, so the run goes on without it. If it needs what an earlier hook has kept, save that in "
                "on_save_checkpoint.",
            )
        self._running = None
        self._done.add(name)

    def _lacks_earlier_hook(self, name: str, error: Exception) -> bool:
        """The end of a batch or a validation may need what its start has kept in memory, such as a time.

        Lightning alone never makes these calls after a resume, so such a program must not become unable to resume.
        """
        ends_what_has_not_begun = self._is_at_goal and self.point in (Point.BATCH_END, Point.VALIDATION_END)
        is_missing = isinstance(error, AttributeError | LookupError | TypeError)
        return ends_what_has_not_begun and is_missing and name in self._receivers[self.point]


def named_receivers(context: Context) -> dict[str, Any]:
    """The callbacks and the module, by names that stay the same if a resumed fit has other callbacks beside them."""
    receivers: dict[str, Any] = {}
    seen = Counter[str]()
    for callback in context.trainer.callbacks:
        key = callback.state_key
        seen[key] += 1
        receivers[key if seen[key] == 1 else f"{key} {seen[key]}"] = callback
    return {**receivers, MODULE: context.module}
